"""The ways in from PyTorch: overrides in its dispatcher, a dispatch mode for direct calls, and operators for graphs."""
