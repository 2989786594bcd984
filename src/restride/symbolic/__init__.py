"""Integer code, traced once on symbolic sizes into a formula that is plain data."""
