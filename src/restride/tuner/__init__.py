"""`restride tune`: the search for a device's tile rules and thresholds."""
