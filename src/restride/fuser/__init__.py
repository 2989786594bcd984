"""The fuser, which rewrites a graph's reductions over indices; see docs/architecture.md. `graph_pass.py` is its top."""
