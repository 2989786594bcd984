"""`gather_reduce`: the one operator that PyTorch does not have."""
