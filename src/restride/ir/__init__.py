"""The description of a data movement, and its geometry. Plain Python: no torch, no Triton."""
