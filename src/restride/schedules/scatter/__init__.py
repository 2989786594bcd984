"""Writing or reducing through an index. `choice.py` says which schedule takes what."""
