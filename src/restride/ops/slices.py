"""Scatters with an id for each slice: index_add, index_reduce, index_copy and index_fill."""

from typing import Any

import torch
from torch import Tensor

from restride.ir.reduction import SUM, WRITE, Update
from restride.ops import scalars
from restride.ops.operand import (
    Layout,
    Lowering,
    Operand,
    is_tensor,
    require,
    require_index,
    result_like,
    result_of,
    single_value,
    wrap_axis,
)
from restride.ops.scatter import REDUCTIONS
from restride.ops.select import index_select_bytes, spread
from restride.ops.space import Space
from restride.ops.update import lower_update, weight


def index_add(
    out: Operand | None, base: Operand, dim: int, index: Operand, source: Operand, alpha: complex = 1
) -> Lowering:
    require(source.rank == base.rank, "the source has another rank")
    return _from_slices(out, base, dim, index, source, SUM, alpha)


def index_reduce(
    out: Operand | None,
    base: Operand,
    dim: int,
    index: Operand,
    source: Operand,
    reduce: str,
    include_self: bool = True,
) -> Lowering:
    require(reduce in ("mean", "prod", "amax", "amin"), "there is no such reduction")
    require(source.rank == base.rank, "the source has another rank")
    require(not base.dtype.is_complex and base.dtype != torch.bool, "the dtype is not one of index_reduce's")
    return _from_slices(out, base, dim, index, source, Update(REDUCTIONS[reduce], include_self))


def index_copy(out: Operand | None, base: Operand, dim: int, index: Operand, source: Operand) -> Lowering:
    require(index.dtype == torch.int64, "the index is not int64")
    return _from_slices(out, base, dim, index, source, WRITE)


def index_fill(out: Operand | None, base: Operand, dim: int, index: Operand, value: Operand | complex) -> Lowering:
    require(index.dtype == torch.int64, "the index is not int64")
    space = _space(base, dim, index)._replace(wraps=True)
    if isinstance(value, Operand):
        require(value.rank == 0, "the value is not 0-d")
        value = value._replace(strides=(0,) * len(space.shape))
    return lower_update(result_like(out, base), base, space, value, WRITE)


def index_fill_needs_adapting(base: Layout, dim: int, index: Layout, value: Layout | complex) -> bool:
    return is_tensor(value) and not value.shape and (value.dtype, value.device) != (base.dtype, base.device)


def index_fill_arguments(base: Tensor, dim: int, index: Tensor, value: Tensor) -> tuple[Any, ...]:
    """A tensor's value is read on the device. Only one of another dtype is waited for, to see that it fits."""
    if value.dtype != base.dtype:
        require(base.is_complex() or not value.is_complex(), "the value is complex")
        scalars.element(value.item(), base.dtype, as_bits=True)
    return base, dim, index, single_value(value.to(base.dtype), base.device)


def has_alpha(base: Layout, dim: int, index: Layout, source: Layout, alpha: complex = 1) -> bool:
    return isinstance(alpha, (float, complex)) or alpha != 1


def index_add_bytes(base: Layout, dim: int, index: Layout, source: Layout, alpha: complex = 1) -> float:
    return weight(index.numel(), source.nbytes, base.dtype, "sum")


def slices_bytes(
    base: Layout, dim: int, index: Layout, source: Layout, reduce: str | None = None, _: bool = True
) -> float:
    return weight(index.numel(), source.nbytes, base.dtype, reduce)


def index_fill_bytes(base: Layout, dim: int, index: Layout, value: Layout | complex) -> float:
    return weight(index.numel(), index_select_bytes(base, dim, index), base.dtype, None)


def _space(base: Operand, dim: int, index: Operand) -> Space:
    axis = wrap_axis(dim, base.rank)
    require_index(index)
    require(index.rank <= 1, "the index has more than one axis")
    shape = tuple(index.numel() if other == axis else length for other, length in enumerate(base.at_least_1d().shape))
    return Space.along(axis, shape, index, spread(index, axis, len(shape)))


def _from_slices(
    out: Operand | None,
    base: Operand,
    dim: int,
    index: Operand,
    source: Operand,
    update: Update,
    alpha: complex | None = None,
) -> Lowering:
    space, source = _space(base, dim, index), source.at_least_1d()
    require(source.shape == space.shape, "the source has the wrong shape")
    return lower_update(result_of(out, base.shape, base.dtype), base, space, source, update, alpha)
