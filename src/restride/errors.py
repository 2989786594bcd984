"""The ways in which a call can fail to run."""


class Invalid(Exception):
    """The call breaks one of PyTorch's rules. It goes to PyTorch, which raises its own error."""


class Unsupported(NotImplementedError):
    """PyTorch may accept the call, but no kernel here serves it."""


class BadIndex(IndexError, RuntimeError):
    """An index, a count or a mask leads out of range. PyTorch raises either base class, depending on the operator."""
