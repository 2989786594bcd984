class UserError(Exception):
    """Something for the user to put right: printed as one line, with no traceback."""
