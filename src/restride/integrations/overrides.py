"""What stands in for one of PyTorch's kernels under the drop-in: it serves a call, or hands it back."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from restride.compiler import pipeline
from restride.compiler.arguments import Result
from restride.diagnostics import record
from restride.errors import CompileFailed, Declined, Refused, Unsupported
from restride.integrations import serving
from restride.ops import Operator
from restride.runtime import fast_path, private, settings, signature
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
    route: Any  # the fast path's kernel in front of the override, if there is one

    def catch_up(self) -> None: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor: ...


def override(beneath: Beneath) -> Kernel:
    operator, (overload, _), is_finalizing = beneath.operator, beneath.place, sys.is_finalizing
    takes_numbers = operator.name in ("clone", "copy_", "sparse_add")

    @private.hidden_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Result:
        # PyTorch copies the 1 of `x + 1` as a tensor, but passes it to Python as a number, and takes none back.
        if takes_numbers:
            args = (*map(_as_tensor, args[:2]), *args[2:])
        # Once Python is finalizing, it imports nothing, and any module may have been emptied.
        if is_finalizing() or (active := settings_for(beneath)) is None:
            return beneath(keyset, *args, **kwargs)
        request = Request(operator, overload, args, kwargs, active)
        try:
            return serving.serve(request, partial(beneath, keyset))
        except Refused as refusal:
            if beneath.is_missing:
                lacks = f"PyTorch has no aten::{overload} for this device"
                raise Unsupported(f"{operator.name}(): {refusal}; and {lacks}") from None
            hand_back(beneath, request, refusal)
            args = (isinstance(refusal, Declined) and refusal.arguments) or args
        return beneath(keyset, *args, **kwargs)

    return kernel


def settings_for(beneath: Beneath) -> Settings | None:
    """None if the override is to pass the call on. See Note [Entries stay]."""
    if beneath.route is None:
        beneath.catch_up()
    active = settings.active
    if active is None or beneath.is_retired or beneath.operator.name not in active.operators:
        return None
    return active._replace(min_bytes=0) if beneath.is_missing else None if record.thread.bypassed else active


def hand_back(beneath: Beneath, request: Request, refusal: Refused) -> None:
    """The fast path learns a refusal that holds for the call's layouts alone."""
    global _warned_of_compiling
    operator = request.operator
    serving.note_handed_back(operator.name, refusal)
    if isinstance(refusal, Declined) and not refusal.arguments and may_tell(beneath, request.settings):
        config, out = request.config(), request.out
        guards = signature.guards(
            lambda *args: pipeline.decline(operator, args, config), operator, request.arguments(), out
        )
        fast_path.declined(fast_path.Verdict(operator.name, False, str(refusal)), *guards)
    if isinstance(refusal, CompileFailed) and not _warned_of_compiling:
        _warned_of_compiling = True
        message = f"{refusal}. PyTorch takes the calls of any kernel that fails; restride.record() lists them."
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def may_tell(beneath: Beneath, active: Settings) -> bool:
    return beneath.route is not None and serving.may_skip_python(active) and fast_path.is_listening()


def _as_tensor(value: Tensor | complex) -> Tensor:
    if isinstance(value, Tensor):
        return value
    dtype = torch.uint64 if type(value) is int and value >= 2**63 else WRAPPED_TYPES[type(value)]
    return torch.full((), value, dtype=dtype, device="cpu")
