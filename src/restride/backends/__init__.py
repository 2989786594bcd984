"""One profile per vendor. No vendor's name appears outside this package."""
