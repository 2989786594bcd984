"""The steps as operators that no tracer can see into. `ops/contract.py` and `ops/groups.py` have their arguments."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from restride.backends import detect
from restride.compiler.arguments import Result, tensors_in
from restride.errors import Invalid
from restride.fused import reference
from restride.integrations import serving
from restride.integrations.graph_operators import SERVED, define_opaque, library
from restride.ops import CONTRACT, FORMULA, SORT, STATISTICS, Operator
from restride.ops.contract import sort_length
from restride.ops.groups import statistics_types
from restride.runtime import private, settings
from restride.runtime.request import Request


def sort(index: Tensor, size: int) -> Tensor:
    return cast(Tensor, _step(SORT, _sort, index, [size]))


def contract(*args: Any) -> Tensor:
    return cast(Tensor, _step(CONTRACT, _contract, *args))


def statistics(kept: Tensor, factors: list[Tensor], kind: str) -> tuple[Tensor, Tensor]:
    return cast(tuple[Tensor, Tensor], _step(STATISTICS, _statistics, kept, factors, kind))


def formula(kept: Tensor, own: list[Tensor], shared: list[Tensor], name: str) -> Tensor:
    return cast(Tensor, _step(FORMULA, _formula, kept, own, shared, name))


def define_contract(tracked: Callable[..., Tensor]) -> None:
    """`tracked` takes the calls that autograd has to see."""
    arguments = "Tensor kept, Tensor? neighbours, bool neighbours_are_kept, Tensor[] factors, str rows, int tested"
    schema = f"contract({arguments}, SymInt[] sizes, ScalarType dtype, str? reduce) -> Tensor"
    define_opaque(schema, _contract, _contract_traced, tracked)


def has_kernels(device: torch.device) -> bool:
    return not settings.is_disabled() and detect.for_device(device) is not None


def _step(operator: Operator, run: Callable[..., Result], *args: Any) -> Result:
    """Unseen by autograd."""
    return serving.by_force(operator.name, args, partial(_by_python, operator, run, args))


def _by_python(operator: Operator, run: Callable[..., Result], args: Sequence[Any]) -> Result:
    """The way through the dispatcher and back takes about 15 µs, so plain tensors skip it."""
    if not private.needs_dispatcher(tensors_in(args)):
        return run(*args)
    with private.BelowAutograd():
        return getattr(torch.ops.restride, operator.overloads[0])(*args)


def _sort(index: Tensor, sizes: list[int]) -> Result:
    return _anywhere(SORT, (index, sizes), reference.sort)  # a saved `Segments` may be loaded on any device


def _contract(*args: Any) -> Result:
    *_, tested, _, dtype, _ = args
    if settings.is_disabled():
        with _kept_at_exit():
            return reference.contract(*args).to(dtype)
    # Other terms would tie in float64, so those calls have no exact result to be verified by.
    return _run(CONTRACT, args, None if tested else reference.contract)


def _statistics(*args: Any) -> Result:
    return _anywhere(STATISTICS, args, reference.statistics) if args[1][0].numel() else reference.statistics(*args)


def _formula(*args: Any) -> Result:
    return _anywhere(FORMULA, args, _formula_by_reference)


def _formula_by_reference(kept: Tensor, own: list[Tensor], *rest: Any) -> Tensor:
    return torch.empty_like(own[0]).copy_(reference.formula(kept, own, *rest))


def _anywhere(operator: Operator, args: tuple[Any, ...], pytorch: Callable[..., Result]) -> Result:
    if has_kernels(args[0].device):
        return _run(operator, args, pytorch)
    with _kept_at_exit():
        return pytorch(*args)


def _kept_at_exit() -> AbstractContextManager[Any]:
    return private.KeepingTensors() if sys.is_finalizing() else nullcontext()


def _run(operator: Operator, args: tuple[Any, ...], pytorch: Callable[..., Result] | None) -> Result:
    request = Request(operator, operator.overloads[0], args, {}, settings.forced())
    try:
        return serving.serve(request, pytorch)
    except Invalid as error:
        raise ValueError(f"{operator.name}(): {error}") from None


def sort_traced(index: Tensor, sizes: Sequence[int], wraps: bool = False) -> Tensor:
    return index.new_empty(sort_length(index.shape[0], sizes[0]), dtype=torch.int32)


def _sort_each(info: Any, in_dims: Sequence[int], index: Tensor, sizes: Sequence[int]) -> tuple[Tensor, int]:
    return torch.stack([sort(ids, sizes[0]) for ids in index.unbind(in_dims[0])]), 0


def _contract_traced(kept: Tensor, *args: Any) -> Tensor:
    *_, sizes, dtype, _ = args
    return kept.new_empty(sizes[1:], dtype=dtype)


def _statistics_traced(kept: Tensor, factors: Sequence[Tensor], kind: str) -> tuple[Tensor, Tensor]:
    (count, *features), (first, second) = factors[0].shape, statistics_types(factors[0].dtype, kind)
    shape = [kept.shape[0] - sort_length(count, 0), *features]
    return kept.new_empty(shape, dtype=first), kept.new_empty([0] if kind == "sum" else shape, dtype=second)


define_opaque(
    "statistics(Tensor kept, Tensor[] factors, str kind) -> (Tensor, Tensor)",
    _statistics,
    _statistics_traced,
    reference.statistics,
)
define_opaque(
    "formula(Tensor kept, Tensor[] own, Tensor[] shared, str name) -> Tensor",
    _formula,
    lambda kept, own, *_: torch.empty_like(own[0]),
    _formula_by_reference,
)
define_opaque("sort(Tensor index, SymInt[] sizes) -> Tensor", _sort, sort_traced)
torch.library.register_vmap("restride::sort", _sort_each, lib=library)
SERVED.update(
    {f"restride::{step.overloads[0]}": (step, step.overloads[0]) for step in (SORT, CONTRACT, STATISTICS, FORMULA)}
)
