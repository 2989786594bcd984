"""Sums through an index: index_add and scatter_add. In their in-place forms `out` is `base`."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from restride.ir.transfer import Transfer
from restride.ops.operand import (
    Lowering,
    Operand,
    parts,
    require,
    require_index,
    require_something_to_index,
    result_of,
    wrap_axis,
)
from restride.ops.select import require_fits, spread

LOW_PRECISION = frozenset({torch.float16, torch.bfloat16, torch.complex32})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
SUMMABLE = LOW_PRECISION | INTEGERS | {torch.bool, torch.float32, torch.float64, torch.complex64, torch.complex128}


def index_add(
    out: Operand | None, base: Operand, dim: int, index: Operand, source: Operand, alpha: complex = 1
) -> Lowering:
    axis = wrap_axis(dim, base.rank)
    require_index(index)
    require(index.rank <= 1, "the index has more than one axis")
    expected = tuple(index.numel if other == axis else length for other, length in enumerate(base.shape))
    require(source.shape == expected and (base.rank or index.numel == 1), "the source has the wrong shape")
    source = source.at_least_1d()
    return _sum(out, base, axis, index, spread(index, axis, source.rank), source, alpha)


def scatter_add(out: Operand | None, base: Operand, dim: int, index: Operand, source: Operand) -> Lowering:
    axis = wrap_axis(dim, base.rank)
    index, source = index.at_least_1d(), source.at_least_1d()
    if index.numel:
        require_index(index)
        require_fits(index, base.at_least_1d(), axis)
        require_fits(index, source, None)
    return _sum(out, base, axis, index, index.strides, source._replace(shape=index.shape), 1)


def sum_bytes(base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: complex = 1) -> float:
    """Sums are ours at any size where PyTorch would round at every step, or sort to be deterministic."""
    if base.dtype in LOW_PRECISION or torch.are_deterministic_algorithms_enabled():
        return math.inf
    return source.numel() * source.element_size()


def _sum(
    out: Operand | None,
    base: Operand,
    axis: int,
    index: Operand,
    index_strides: tuple[int, ...],
    source: Operand,
    alpha: complex,
) -> Lowering:
    dtype = base.dtype
    require(source.dtype == dtype and dtype in SUMMABLE, "the dtypes differ, or cannot be added")
    real, imaginary = _checked_alpha(alpha, dtype)
    result = result_of(out, base.shape, dtype)
    target, base = result.at_least_1d(), base.at_least_1d()
    copies = [] if base.slot == target.slot else [Transfer((*base.shape, parts(dtype)), target.view(), (base.view(),))]
    bound = base.shape[axis]
    require_something_to_index(bound, index, source.numel)
    if source.numel == 0:
        return Lowering(result, copies)

    shape = (*source.shape, parts(dtype))
    add = Transfer(shape, target.view(), (source.view(),), axis, index.index_view(index_strides), bound, real)
    covers_base = bool(copies) and add.shape_with(bound) == copies[0].shape
    transfers = [replace(add, base=base.view())] if covers_base else [*copies, add]
    if imaginary:
        # i * (x + iy) = -y + ix: two more sums, each from one half of the source to the other half of the target.
        half = replace(add, shape=(*source.shape, 1))
        transfers.append(replace(half, sources=(add.source.advanced(1),), alpha=-imaginary))
        transfers.append(replace(half, target=add.target.advanced(1), alpha=imaginary))
    return Lowering(result, transfers)


def _checked_alpha(alpha: complex, dtype: torch.dtype) -> tuple[float, float]:
    """The real and imaginary parts of `alpha`, which must fit `dtype` as PyTorch requires."""
    if dtype == torch.bool:
        return bool(alpha), 0
    require(dtype.is_complex or alpha.imag == 0, "alpha is complex")
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        wraps = limits.min == 0 and isinstance(alpha, int)  # PyTorch lets a negative integer wrap into uint8
        require((-limits.max if wraps else limits.min) <= alpha.real <= limits.max, "alpha overflows the dtype")
        return int(alpha.real), 0
    largest = torch.finfo(dtype.to_real()).max
    for part in (alpha.real, alpha.imag):
        require(abs(part) <= largest or not math.isfinite(part), "alpha overflows the dtype")
    return float(alpha.real), float(alpha.imag)
