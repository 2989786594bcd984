"""The ways in which a call can fail to run."""


class Invalid(Exception):
    """The call breaks one of PyTorch's rules. It goes to PyTorch, which raises its own error."""


class Unsupported(NotImplementedError):
    """PyTorch may accept the call, but no kernel here serves it."""


class BadIndex(IndexError, RuntimeError):
    """An index, a count or a mask leads out of range. PyTorch raises either base class, depending on the operator."""


class CompileFailed(Unsupported):
    """Triton could not build or load one of the call's kernels. Nothing has been written."""


class ShortOfMemory(Exception):
    """No schedule's scratch fits. The call goes to PyTorch, whose kernel keeps the guarantees for it."""


class EmptyAxis(BadIndex):
    """There are ids for an axis of length 0, which needs no look at their values."""

    def __init__(self, message: str, slot: int = 0) -> None:
        super().__init__(message)
        self.slot = slot


class BadSetting(ValueError):
    """A back end's name, its profile or its tuning file cannot be used."""
