"""Running a plan: the code cache, the plan cache and the launcher."""
