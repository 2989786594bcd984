"""The benchmark: workloads in plain PyTorch, and how they are timed and reported."""
