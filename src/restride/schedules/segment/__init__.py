"""Reductions and maps over entries that are sorted into segments."""
