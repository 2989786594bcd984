"""One call, whichever way it came in: its arguments, its signature, its plan, and the check of its ids."""
