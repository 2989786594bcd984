"""Scatters through indices of any shape: index_put, put, and the gradient of an embedding."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from restride.ir.reduction import SUM, WRITE, Update
from restride.ir.views import ZEROS
from restride.ops.operand import (
    Layout,
    Lowering,
    Operand,
    expanded_strides,
    is_tensor,
    require,
    require_index,
    result_like,
    result_of,
    single_value,
)
from restride.ops.space import Ids, Space, as_ids, needs_ids, selected_bytes
from restride.ops.update import lower_update, weight
from restride.symbolic.tracer import largest

# PyTorch sorts for index_put's sums, and mostly for an embedding's. Programs rely on their repeating in any mode.
# Its sort and its pass along each run of equal ids take about as long as moving this many times their bytes.
SORTED_SUM_WEIGHT = 32
SORTED_SUM_DISCOUNT = 8  # for index_put it sorts even a few ids, in a dozen launches


def index_put(
    out: Operand | None,
    base: Operand,
    indices: Sequence[Operand | None],
    values: Operand | complex,
    accumulate: bool,
) -> Lowering:
    space = Space.advanced(base, indices)
    strides = expanded_strides(values, space.shape) if isinstance(values, Operand) else ()
    space = space.with_indexed_axis()
    values = values._replace(strides=(*strides, 0)[: len(space.shape)]) if isinstance(values, Operand) else values
    update = Update("sum", repeatable=True) if accumulate else WRITE
    return lower_update(result_like(out, base), base, space, values, update)


def index_put_overload(
    _: str,
    base: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> tuple[Any, ...]:
    return base, indices, values, accumulate


def index_put_needs_adapting(base: Layout, indices: Sequence[Layout | None], values: Layout | complex, _: bool) -> bool:
    return needs_ids(base, indices) or (is_tensor(values) and values.device != base.device)


def index_put_arguments(
    base: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> tuple[Any, ...]:
    masks = [index.dtype == torch.bool for index in indices if index is not None]
    fills_mask = masks == [True] and values.numel() == 1 and values.is_cpu and not accumulate
    require(not fills_mask, "one value under a mask is masked_fill")
    require(values.dtype == base.dtype, "the dtypes differ")
    return base, as_ids(base, indices), single_value(values, base.device) if values.dim() == 0 else values, accumulate


def accumulates(base: Layout, indices: Sequence[Layout | None], values: Layout | complex, accumulate: bool) -> bool:
    return accumulate


def index_put_discount(base: Layout, indices: Sequence[Layout | None], values: object, accumulate: bool) -> int:
    return SORTED_SUM_DISCOUNT if accumulate else 1


def index_put_bytes(base: Layout, indices: Sequence[Layout | None], values: Layout, accumulate: bool) -> float:
    """What the ids stand for. How much a mask selects shows only in the values."""
    entries, per_entry = selected_bytes(base, indices) or (0, 0)
    size = largest(entries * per_entry, values.nbytes)
    if accumulate:
        return SORTED_SUM_WEIGHT * weight(entries, size, base.dtype, "sum")
    return weight(entries, size, base.dtype, None)


def put(out: Operand | None, base: Operand, index: Operand, source: Operand, accumulate: bool = False) -> Lowering:
    update = SUM if accumulate else WRITE
    return lower_update(result_like(out, base), base, Space.flat(base, index), source.at_least_1d(), update)


def put_needs_adapting(base: Layout, index: Layout, source: Layout, accumulate: bool = False) -> bool:
    return index.shape != source.shape


def put_arguments(base: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> tuple[Any, ...]:
    require(index.numel() == source.numel(), "the index and the source differ in size")
    # Reshaping a contiguous tensor copies nothing.
    if source.is_contiguous():
        return base, index, source.view(index.shape), accumulate
    return base, index.reshape(source.shape), source, accumulate


def put_bytes(base: Layout, index: Layout, source: Layout, accumulate: bool = False) -> float:
    return weight(index.numel(), index.numel() * base.dtype.itemsize, base.dtype, "sum" if accumulate else None)


def embedding_backward(
    out: Operand | None, grad: Operand, index: Operand, rows: int, padding: int, by_frequency: bool
) -> Lowering:
    require_index(index)
    require(grad.rank and grad.shape[:-1] == index.shape, "the gradient does not match the index")
    require(grad.dtype.is_floating_point and rows >= 0, "the gradient is not real, or the table's size is negative")
    width, index = grad.shape[-1], index.at_least_1d()
    grad = grad._replace(strides=expanded_strides(grad, (*index.shape, width)))
    ids = Ids(index, (*index.strides, 0), (0,))
    space = Space((*index.shape, width), (*(None,) * index.rank, 1), [ids], ignored=padding)
    result = result_of(out, (rows, width), grad.dtype)
    update = Update("mean", include_self=False, repeatable=True) if by_frequency else Update("sum", repeatable=True)
    return lower_update(result, Operand(ZEROS, result.shape, (0, 0), grad.dtype), space, grad, update)


def embedding_backward_needs_adapting(grad: Layout, index: Layout, *options: Any) -> bool:
    return index.shape != grad.shape[:-1] and index.numel() == prod(grad.shape[:-1])


def embedding_backward_arguments(grad: Tensor, index: Tensor, *options: Any) -> tuple[Any, ...]:
    return grad, index.reshape(grad.shape[:-1]), *options


def embedding_backward_bytes(grad: Layout, index: Layout, *options: Any) -> float:
    return SORTED_SUM_WEIGHT * weight(index.numel(), grad.nbytes, grad.dtype, "sum")
