"""The ways in which a call can fail to run."""

from typing import Any


class Refused(Exception):
    """restride does not serve the call, and has written nothing."""


class Declined(Refused):
    """For its size or its layout, PyTorch's kernel is as good."""

    arguments: tuple[Any, ...] | None = None  # for PyTorch to take instead, if work has gone into them


class Pending(Refused):
    """A kernel is still being compiled."""


class Invalid(Refused):
    """The call breaks one of PyTorch's rules. It goes to PyTorch, which raises its own error."""


class Unsupported(Refused, NotImplementedError):
    """PyTorch may accept the call, but no kernel here serves it."""


class CompileFailed(Unsupported):
    """Triton could not build or load one of the call's kernels."""


class ShortOfMemory(Refused):
    """No schedule's scratch fits. The call goes to PyTorch, whose kernel keeps the guarantees for it."""


class BadIndex(IndexError, RuntimeError):
    """An index, a count or a mask leads out of range. PyTorch raises either base class, depending on the operator."""


class EmptyAxis(BadIndex):
    """There are ids for an axis of length 0, which needs no look at their values."""

    def __init__(self, message: str, slot: int = 0) -> None:
        super().__init__(message)
        self.slot = slot


class BadSetting(ValueError):
    """A back end's name, its profile or its tuning file cannot be used."""
