"""The operators that PyTorch does not have: `gather_reduce`, and the functions over groups."""
