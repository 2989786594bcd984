"""Running a plan: the caches, the compiler, the launcher and the gate."""
