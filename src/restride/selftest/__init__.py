"""The conformance set behind `restride selftest`."""
