"""Updates with an id for each element: scatter, scatter_add and scatter_reduce."""

import torch
from torch import Tensor

from restride.ir.reduction import SUM, WRITE, Reduction, Update
from restride.ops.operand import Lowering, Operand, require, require_index, result_of, wrap_axis
from restride.ops.select import require_fits
from restride.ops.update import ENTRY_BYTES, lower_update, weight
from restride.ops.walk import Walk

REDUCTIONS: dict[str, Reduction] = {
    **{name: name for name in ("sum", "mean", "prod", "amax", "amin")},
    **{"max": "amax", "min": "amin"},
}
SCATTER_UPDATES = {None: WRITE, "add": SUM, "multiply": Update("prod")}
FLOAT16_MAX = 65_504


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
    base: Tensor, dim: int, index: Tensor, source: Tensor | complex, reduce: str | None = None, _: bool = True
) -> float:
    shape, size = index.shape, index.numel() * base.element_size()
    entries = shape[dim] if -len(shape) <= dim < len(shape) else 1
    if reduce is None and not isinstance(source, Tensor):
        return max(size, entries * ENTRY_BYTES)  # a fill is deterministic as it is
    return weight(entries, size, base.dtype, reduce)


def scatter_add_bytes(base: Tensor, dim: int, index: Tensor, source: Tensor) -> float:
    return scatter_bytes(base, dim, index, source, "sum")


def may_overflow_its_counts(base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> bool:
    """PyTorch's derivatives count a mean's terms, and an extreme's ties, in the tensor's own type."""
    if not base.dtype == source.dtype == torch.float16 or reduce in ("sum", "prod"):
        return False
    return -source.dim() <= dim < source.dim() and source.shape[dim] >= FLOAT16_MAX


def _scatter(
    out: Operand | None, base: Operand, dim: int, index: Operand, source: Operand | complex, update: Update
) -> Lowering:
    axis = wrap_axis(dim, base.rank)
    index = index.at_least_1d()
    source = source.at_least_1d() if isinstance(source, Operand) else source
    if index.numel:
        require_index(index)
        require_fits(index, base.at_least_1d(), axis)
        if isinstance(source, Operand):
            require_fits(index, source, None)
    walk = Walk.along(axis, index.shape, index, index.strides)
    return lower_update(result_of(out, base.shape, base.dtype), base, walk, source, update)
