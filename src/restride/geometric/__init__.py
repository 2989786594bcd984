"""Fusing the layers of PyTorch Geometric in eager mode: `patching`, `calls`, `capture`, `stages` and then `passes`."""
