"""The steps of `gather_reduce` as operators that no tracer can see into. `ops/contract.py` has their arguments."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from restride.backends import detect
from restride.compiler.arguments import tensors_in
from restride.errors import Invalid
from restride.fused import reference
from restride.integrations import serving
from restride.integrations.graph_operators import SERVED, define_opaque, library
from restride.ops import CONTRACT, SORT, Operator
from restride.ops.contract import sort_length
from restride.runtime import private, settings
from restride.runtime.request import Request


def sort(index: Tensor, size: int) -> Tensor:
    return serving.by_force(SORT.name, (index, [size]), partial(_sort_by_python, index, [size]))


def contract(*args: Any) -> Tensor:
    """Unseen by autograd."""
    return serving.by_force(CONTRACT.name, args, partial(_contract_by_python, *args))


def define_contract(tracked: Callable[..., Tensor]) -> None:
    """`tracked` takes the calls that autograd has to see."""
    arguments = "Tensor kept, Tensor? neighbours, bool neighbours_are_kept, Tensor[] factors, str rows, int tested"
    schema = f"contract({arguments}, SymInt[] sizes, ScalarType dtype, str? reduce) -> Tensor"
    define_opaque(schema, _contract, _contract_traced, tracked)


def _sort_by_python(index: Tensor, sizes: list[int]) -> Tensor:
    """The way through the dispatcher and back takes about 15 µs, so plain tensors skip it."""
    return cast(Tensor, (torch.ops.restride.sort if private.needs_dispatcher([index]) else _sort)(index, sizes))


def _contract_by_python(*args: Any) -> Tensor:
    if not private.needs_dispatcher(tensors_in(args)):
        return _contract(*args)
    with private.BelowAutograd():
        return cast(Tensor, torch.ops.restride.contract(*args))


def _sort(index: Tensor, sizes: list[int]) -> Tensor:
    # A saved `Segments` may be loaded anywhere.
    if settings.is_disabled() or detect.for_device(index.device) is None:
        with _kept_at_exit():
            return reference.sort(index, sizes)
    return _run(SORT, (index, sizes), reference.sort)


def _contract(*args: Any) -> Tensor:
    *_, tested, _, dtype, _ = args
    if settings.is_disabled():
        with _kept_at_exit():
            return reference.contract(*args).to(dtype)
    # Other terms would tie in float64, so those calls have no exact result to be verified by.
    return _run(CONTRACT, args, None if tested else reference.contract)


def _kept_at_exit() -> AbstractContextManager[Any]:
    return private.KeepingTensors() if sys.is_finalizing() else nullcontext()


def _run(operator: Operator, args: tuple[Any, ...], pytorch: Callable[..., Tensor] | None) -> Tensor:
    request = Request(operator, operator.overloads[0], args, {}, settings.forced())
    try:
        return serving.serve(request, pytorch)
    except Invalid as error:
        raise ValueError(f"{operator.name}(): {error}") from None


def _sort_traced(index: Tensor, sizes: Sequence[int]) -> Tensor:
    return index.new_empty(sort_length(index.shape[0], sizes[0]), dtype=torch.int32)


def _sort_each(info: Any, in_dims: Sequence[int], index: Tensor, sizes: Sequence[int]) -> tuple[Tensor, int]:
    return torch.stack([sort(ids, sizes[0]) for ids in index.unbind(in_dims[0])]), 0


def _contract_traced(kept: Tensor, *args: Any) -> Tensor:
    *_, sizes, dtype, _ = args
    return kept.new_empty(sizes[1:], dtype=dtype)


define_opaque("sort(Tensor index, SymInt[] sizes) -> Tensor", _sort, _sort_traced)
torch.library.register_vmap("restride::sort", _sort_each, lib=library)
SERVED.update({f"restride::{step.overloads[0]}": (step, step.overloads[0]) for step in (SORT, CONTRACT)})
