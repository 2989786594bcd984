"""Reads through indices of any shape: `x[...]` and take."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.ir.transfer import VECTOR_BYTES, Transfer, dense_strides
from restride.ops import masked
from restride.ops.layouts import clone_strides, expand_strides, is_contiguous, iterator_strides, view_strides
from restride.ops.operand import Lowering, Operand, parts, require, result_of
from restride.ops.walk import Walk, as_ids, selected_bytes

MAX_PACKED_ROW_BYTES = 128  # past this, ids weigh little beside their rows, and skip the rest of a sparse mask
# A mask's ids are of a new number each time, so the call is planned anew while the device waits.
REPLANNING = 4
STOCK_ROW_BYTES = 1024  # PyTorch moves aligned rows this long at the floor, which leaves nothing to pay for that


def index(out: Operand | None, source: Operand, indices: Sequence[Operand | None]) -> Lowering:
    if len(indices) == 1 and (mask := indices[0]) and mask.dtype == torch.bool:
        require(out is None, "out would have to be resized in mid-call")
        return masked.masked_rows(source, mask)
    walk = Walk.advanced(source, indices)
    result = result_of(out, walk.shape, source.dtype)
    if out is None or out.shape != walk.shape:
        result = result._replace(strides=_result_strides(source, walk))
    return _read(result, source, walk.with_special_axis())


def index_arguments(source: Tensor, indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return source, list(indices) if _packs(source, indices) else as_ids(source, indices)


def index_bytes(source: Tensor, indices: Sequence[Tensor | None]) -> float:
    """How much a mask selects is not known yet, so it counts as all."""
    if found := selected_bytes(source, indices):
        return found[0] * found[1]
    if _packs(source, indices):
        return source.nbytes
    by_rows = len(indices) == 1 and indices[0] is not None and indices[0].dim() == 1 and source.is_contiguous()
    row = source.stride(0) * source.element_size() if by_rows else 0
    return 0 if row >= STOCK_ROW_BYTES and row % VECTOR_BYTES == 0 else source.nbytes / REPLANNING


def counted_bytes(given: tuple[Any, ...], adapted: tuple[Any, ...]) -> float:
    found = selected_bytes(*given) is None and selected_bytes(*adapted)
    return found[0] * found[1] / REPLANNING if found else math.inf


def take(out: Operand | None, source: Operand, index: Operand) -> Lowering:
    return _read(result_of(out, index.shape, source.dtype), source.at_least_1d(), Walk.flat(source, index))


def take_bytes(source: Tensor, index: Tensor) -> int:
    return index.numel() * source.element_size()


def _read(result: Operand, source: Operand, walk: Walk) -> Lowering:
    if 0 in walk.shape:
        return Lowering(result)
    view, indices = walk.numbering(source)
    target = result.view((*result.strides, 1)[: len(walk.shape)])
    return Lowering(result, [Transfer((*walk.shape, parts(source.dtype)), target, (view,), walk.special_axis, indices)])


def _packs(source: Tensor, indices: Sequence[Tensor | None]) -> bool:
    """Whether the index is one mask that chooses elements or narrow rows, for a contiguous result."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool or mask.device != source.device or not mask.dim():
        return False
    if mask.shape != source.shape[: mask.dim()] or not source.numel():
        return False
    in_order = mask.dim() == source.dim() or (source.is_contiguous() and 1 not in source.shape[mask.dim() :])
    return in_order and source.nbytes <= MAX_PACKED_ROW_BYTES * mask.numel()


def _result_strides(source: Operand, walk: Walk) -> tuple[int, ...]:
    """PyTorch walks the source and the indices, laid over the result's shape, and orders the result as they lie."""
    indexed = [axis for axis, followed in enumerate(walk.follows) if followed is None]
    common = [walk.shape[axis] for axis in indexed]
    shape = [length if axis in indexed else 1 for axis, length in enumerate(walk.shape)]
    if 0 in shape and tuple(shape) == walk.shape:
        return iterator_strides(shape)
    laid = []
    for tensor, *_ in walk.ids:
        expanded = expand_strides(tensor.shape, tensor.strides, common)
        widened = expanded if tensor.dtype == torch.int64 else clone_strides(common, expanded)
        laid.append(view_strides(shape, common, widened))
    if not source.on_cpu and laid.count(laid[0]) < len(laid):
        dense = dense_strides([max(length, 1) for length in shape], range(len(shape)))
        laid = [own if is_contiguous(shape, own) else dense for own in laid]
    broadcast = [[stride * (n == m) for stride, n, m in zip(own, shape, walk.shape, strict=True)] for own in laid]
    read = [0 if followed is None else source.strides[followed] for followed in walk.follows]
    return iterator_strides(walk.shape, read, *broadcast)
