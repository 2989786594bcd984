"""The one decision: whether and how a call is served. Pure, and its answer is plain data."""
