"""Which calls the drop-in takes."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from restride.backends import detect
from restride.backends.profile import Backend
from restride.ops import OPERATORS, Operator
from restride.runtime import private

SMALL = "below min_bytes"
BY_DEFAULT = frozenset(name for name, operator in OPERATORS.items() if not operator.opt_in)


class Routing(NamedTuple):
    backend: Backend
    operators: frozenset[str] = BY_DEFAULT
    min_bytes: int | None = None  # by default, each device's own
    checks: bool = False
    choice: detect.Choice = None

    def least_bytes(self, first: Tensor | list[Tensor]) -> int:
        """The size from which a call with this first argument is served."""
        if self.min_bytes is not None:
            return self.min_bytes
        inputs = first if isinstance(first, list) else ()
        backend = detect.for_device((first[0] if isinstance(first, list) else first).device) or self.backend
        # Looking at an input in Python takes as long as moving a good many bytes.
        return max(backend.min_bytes, backend.min_bytes_per_input * len(inputs))

    def refusal(self, operator: Operator, overload: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why the call is better left to PyTorch, if it is. It may look only at what the gate's fingerprint covers."""
        keyword = overload if operator.translate else kwargs and kwargs.get("reduce", kwargs.get("output_size"))
        size = operator.size(*args, keyword) if keyword else operator.size(*args)
        return SMALL if size < self.least_bytes(args[0]) else outright_refusal(operator, args, kwargs)


active: Routing | None = None  # what the dispatcher follows now


def can_override() -> bool:
    """The drop-in has to fetch the stock kernels, which torch can from 2.9."""
    return hasattr(torch.library, "get_kernel")


def checks_all() -> bool:
    return active is not None and active.checks


def is_disabled() -> bool:
    """Once Python is finalizing, it imports nothing, and so compiles nothing."""
    return detect.is_set("RESTRIDE_DISABLE") or sys.is_finalizing()


def outright_refusal(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The same, whatever the call's size."""
    if operator.refusal is None:
        return None
    # The dispatcher makes lazy tensors real by copying them, so only the copying operators ever see one.
    if any(isinstance(arg, Tensor) and private.is_lazy(arg) for arg in args):
        return "a lazily conjugated, negated or zero tensor"
    return operator.refusal(*args, **kwargs)
