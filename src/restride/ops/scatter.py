"""Scatters with an id for each element: scatter, scatter_add and scatter_reduce."""

import torch

from restride.ir.reduction import SUM, WRITE, Reduction, Update
from restride.ops.operand import Layout, Lowering, Operand, is_tensor, require, require_index, result_of, wrap_axis
from restride.ops.select import require_fits
from restride.ops.space import Space
from restride.ops.update import lower_update, weight

REDUCTIONS: dict[str, Reduction] = {
    **{name: name for name in ("sum", "mean", "prod", "amax", "amin")},
    **{"max": "amax", "min": "amin"},
}
SCATTER_UPDATES = {None: WRITE, "add": SUM, "multiply": Update("prod")}
FLOAT16_MAX = 65_504

# Where ids collide, PyTorch's atomic sums queue up from about 8,192 of them. Its other reductions retry a
# compare-and-swap, or take many launches, and lose from 256.
SUM_DISCOUNT, RETRY_DISCOUNT = 2, 64


def scatter(
    out: Operand | None, base: Operand, dim: int, index: Operand, source: Operand | complex, reduce: str | None = None
) -> Lowering:
    require(reduce in SCATTER_UPDATES, "there is no such reduction")
    return _scatter(out, base, dim, index, source, SCATTER_UPDATES[reduce])


def scatter_add(out: Operand | None, base: Operand, dim: int, index: Operand, source: Operand) -> Lowering:
    return _scatter(out, base, dim, index, source, SUM)


def scatter_reduce(
    out: Operand | None,
    base: Operand,
    dim: int,
    index: Operand,
    source: Operand,
    reduce: str,
    include_self: bool = True,
) -> Lowering:
    require(reduce in REDUCTIONS, "there is no such reduction")
    return _scatter(out, base, dim, index, source, Update(REDUCTIONS[reduce], include_self))


def scatter_bytes(
    base: Layout, dim: int, index: Layout, source: Layout | complex, reduce: str | None = None, _: bool = True
) -> float:
    entries = index.shape[dim] if -len(index.shape) <= dim < len(index.shape) else 1
    return weight(entries, index.numel() * base.dtype.itemsize, base.dtype, reduce)


def scatter_add_bytes(base: Layout, dim: int, index: Layout, source: Layout) -> float:
    return scatter_bytes(base, dim, index, source, "sum")


def discount(base: Layout, dim: int, index: Layout, source: object, reduce: str | None = None, _: bool = True) -> int:
    return 1 if reduce is None else SUM_DISCOUNT if reduce in ("sum", "add") else RETRY_DISCOUNT


def sum_discount(*_: object) -> int:
    return SUM_DISCOUNT


def is_unordered(base: Layout, dim: int, index: Layout, source: Layout | complex, reduce: str | None = None) -> bool:
    """A fill is deterministic as it is."""
    return reduce is not None or is_tensor(source)


def sends_number(base: Layout, dim: int, index: Layout, source: Layout | complex, reduce: str | None = None) -> bool:
    return not is_tensor(source)


def may_overflow_its_counts(base: Layout, dim: int, index: Layout, source: Layout, reduce: str, _: bool = True) -> bool:
    """PyTorch's derivatives count a mean's terms, and an extreme's ties, in the tensor's own type."""
    if not base.dtype == source.dtype == torch.float16 or reduce in ("sum", "prod"):
        return False
    length = source.shape[dim] if -len(source.shape) <= dim < len(source.shape) else 0
    return isinstance(length, torch.SymInt) or length >= FLOAT16_MAX  # a size in a graph may be any


def _scatter(
    out: Operand | None, base: Operand, dim: int, index: Operand, source: Operand | complex, update: Update
) -> Lowering:
    axis = wrap_axis(dim, base.rank)
    index = index.at_least_1d()
    source = source.at_least_1d() if isinstance(source, Operand) else source
    if index.numel():
        require_index(index)
        require_fits(index, base.at_least_1d(), axis)
        if isinstance(source, Operand):
            require_fits(index, source, None)
    space = Space.along(axis, index.shape, index, index.strides)
    return lower_update(result_of(out, base.shape, base.dtype), base, space, source, update)
