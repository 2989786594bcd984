"""What stands in for one of PyTorch's kernels under the drop-in: it serves a call, or hands it back."""

import logging
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from restride.diagnostics import record
from restride.errors import CompileFailed, Declined, Refused, Unsupported
from restride.integrations import serving
from restride.log import logger
from restride.ops import Operator
from restride.runtime import fast_path, private, settings
from restride.runtime.request import Request
from restride.runtime.settings import Settings

Kernel = Callable[..., Tensor]

WRAPPED_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

_warned_of_compiling = False


class Beneath(Protocol):
    """The kernel that would take the call without restride."""

    place: fast_path.Place
    operator: Operator
    is_missing: bool  # so the override takes calls of any size
    is_retired: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor: ...


def override(beneath: Beneath) -> Kernel:
    operator, (overload, _), is_finalizing = beneath.operator, beneath.place, sys.is_finalizing
    copies = operator.name in ("clone", "copy_")

    @private.hidden_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        # PyTorch copies the 1 of `x + 1` as a tensor, but passes it to Python as a number, and takes none back.
        if copies:
            args = (*map(_as_tensor, args[:2]), *args[2:])
        # Once Python is finalizing, it imports nothing, and any module may have been emptied.
        if is_finalizing() or (active := settings_for(beneath)) is None:
            return beneath(keyset, *args, **kwargs)
        request = Request(operator, overload, args, kwargs, active)
        try:
            call = serving.ready(request)
        except Refused as refusal:
            if beneath.is_missing:
                lacks = f"PyTorch has no aten::{overload} for this device"
                raise Unsupported(f"{operator.name}(): {refusal}; and {lacks}") from None
            hand_back(request, refusal)
            args = (isinstance(refusal, Declined) and refusal.arguments) or args
        else:
            result = serving.run(request, call, partial(beneath, keyset))
            if call.is_repeatable and call.is_only_launches and _may_skip_python(active):
                fast_path.served(operator.name, call.launcher)
            return result
        return beneath(keyset, *args, **kwargs)

    return kernel


def settings_for(beneath: Beneath) -> Settings | None:
    """None if the override is to pass the call on. See Note [Entries stay]."""
    active = settings.active
    if active is None or beneath.is_retired or beneath.operator.name not in active.operators:
        return None
    return active._replace(min_bytes=0) if beneath.is_missing else None if record.thread.bypassed else active


def hand_back(request: Request, refusal: Refused) -> None:
    """The fast path remembers a refusal that holds for all calls of these layouts."""
    global _warned_of_compiling
    serving.note_handed_back(request.operator.name, refusal)
    if isinstance(refusal, Declined) and not refusal.arguments and _may_skip_python(request.settings):
        fast_path.declined(request.operator.name, str(refusal))
    if isinstance(refusal, CompileFailed) and not _warned_of_compiling:
        _warned_of_compiling = True
        message = f"{refusal}. PyTorch takes the calls of any kernel that fails; restride.record() lists them."
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _may_skip_python(active: Settings) -> bool:
    return not (active.checks or (record.OPEN and record.reruns()) or logger.isEnabledFor(logging.DEBUG))


def _as_tensor(value: Tensor | complex) -> Tensor:
    if isinstance(value, Tensor):
        return value
    dtype = torch.uint64 if type(value) is int and value >= 2**63 else WRAPPED_TYPES[type(value)]
    return torch.full((), value, dtype=dtype, device="cpu")
