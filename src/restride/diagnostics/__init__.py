"""Showing the work: counting calls, and running PyTorch beside them."""
