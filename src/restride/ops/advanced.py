"""Reads through indices of any shape: `x[...]` and take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.ir.arithmetic import dense_strides
from restride.ir.nodes import Gather
from restride.ir.views import VECTOR_BYTES
from restride.ops import masked
from restride.ops.layouts import clone_strides, expand_strides, is_contiguous, iterator_strides, view_strides
from restride.ops.operand import Layout, Lowering, Operand, parts, require, result_of
from restride.ops.space import Space, as_ids, needs_ids, selected_bytes

MAX_PACKED_ROW_BYTES = 128  # past this, ids weigh little beside their rows, and skip the rest of a sparse mask
# A mask's ids are of a new number each time, so the call is planned anew while the device waits.
REPLANNING = 4
LONG_ROW_BYTES = 1024  # PyTorch moves aligned rows this long at the floor, which leaves nothing to pay for that


def index(out: Operand | None, source: Operand, indices: Sequence[Operand | None]) -> Lowering:
    if len(indices) == 1 and (mask := indices[0]) and mask.dtype == torch.bool:
        require(out is None, "out would have to be resized in mid-call")
        return masked.masked_rows(source, mask)
    space = Space.advanced(source, indices)
    result = result_of(out, space.shape, source.dtype)
    if out is None or out.shape != space.shape:
        result = result._replace(strides=_result_strides(source, space))
    return _read(result, source, space.with_indexed_axis())


def index_needs_adapting(source: Layout, indices: Sequence[Layout | None]) -> bool:
    return needs_ids(source, indices) and not _packs(source, indices)


def index_arguments(source: Tensor, indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return source, as_ids(source, indices)


def index_bytes(source: Layout, indices: Sequence[Layout | None]) -> int:
    """How much a mask selects is not known yet, so it counts as all."""
    if found := selected_bytes(source, indices):
        return found[0] * found[1]
    if _packs(source, indices):
        return source.nbytes
    by_rows = len(indices) == 1 and indices[0] is not None and len(indices[0].shape) == 1 and len(source.shape) > 0
    row = source.stride()[0] * source.dtype.itemsize if by_rows and is_contiguous(source.shape, source.stride()) else 0
    return 0 if row >= LONG_ROW_BYTES and row % VECTOR_BYTES == 0 else source.nbytes // REPLANNING


def replanning(source: Layout, indices: Sequence[Layout | None]) -> int:
    return REPLANNING if selected_bytes(source, indices) is None else 0


def take(out: Operand | None, source: Operand, index: Operand) -> Lowering:
    return _read(result_of(out, index.shape, source.dtype), source.at_least_1d(), Space.flat(source, index))


def take_bytes(source: Layout, index: Layout) -> int:
    return index.numel() * source.dtype.itemsize


def _read(result: Operand, source: Operand, space: Space) -> Lowering:
    if 0 in space.shape:
        return Lowering(result)
    view, indices = space.numbering(source)
    target = result.view((*result.strides, 1)[: len(space.shape)])
    return Lowering(result, [Gather((*space.shape, parts(source.dtype)), space.indexed_axis, indices, target, view)])


def _packs(source: Layout, indices: Sequence[Layout | None]) -> bool:
    """Whether the index is one mask that chooses elements or narrow rows, for a contiguous result."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool or mask.device != source.device or not mask.shape:
        return False
    if mask.shape != source.shape[: len(mask.shape)] or not source.numel():
        return False
    row = source.shape[len(mask.shape) :]
    in_order = not row or (is_contiguous(source.shape, source.stride()) and 1 not in row)
    return in_order and source.nbytes <= MAX_PACKED_ROW_BYTES * mask.numel()


def _result_strides(source: Operand, space: Space) -> tuple[int, ...]:
    """PyTorch lays the source and the indices over the result's shape, and orders the result as they lie."""
    indexed = [axis for axis, followed in enumerate(space.follows) if followed is None]
    common = [space.shape[axis] for axis in indexed]
    shape = [length if axis in indexed else 1 for axis, length in enumerate(space.shape)]
    if 0 in shape and tuple(shape) == space.shape:
        return iterator_strides(shape)
    laid = []
    for tensor, *_ in space.ids:
        expanded = expand_strides(tensor.shape, tensor.strides, common)
        widened = expanded if tensor.dtype == torch.int64 else clone_strides(common, expanded)
        laid.append(view_strides(shape, common, widened))
    if not source.on_cpu and laid.count(laid[0]) < len(laid):
        dense = dense_strides([max(length, 1) for length in shape], range(len(shape)))
        laid = [own if is_contiguous(shape, own) else dense for own in laid]
    broadcast = [[stride * (n == m) for stride, n, m in zip(own, shape, space.shape, strict=True)] for own in laid]
    read = [0 if followed is None else source.strides[followed] for followed in space.follows]
    return iterator_strides(space.shape, read, *broadcast)
