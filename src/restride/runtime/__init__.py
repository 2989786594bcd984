"""Running what `compile` has decided: caches, memory, loading kernels, launching, and the fast path."""
