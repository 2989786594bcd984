"""Packing the elements that a mask chooses, and unpacking them."""

from typing import Any

import torch
from torch import Tensor

from restride.ir.arithmetic import dense_strides
from restride.ir.nodes import Compact, Expand
from restride.ops.layouts import is_contiguous
from restride.ops.operand import Layout, Lowering, Operand, broadcast_shape, expanded_strides, parts, require, result_of
from restride.symbolic.tracer import largest


def masked_select(out: None, source: Operand, mask: Operand) -> Lowering:
    shape = broadcast_shape(source.shape, mask.shape)
    source, mask = (one._replace(shape=shape, strides=expanded_strides(one, shape)) for one in (source, mask))
    return masked_rows(source, mask)


def masked_rows(source: Operand, mask: Operand) -> Lowering:
    """The mask covers the leading axes. The result is described as if it chose everything."""
    require(mask.dtype == torch.bool, "the mask is not boolean")
    row = source.shape[mask.rank :]
    result = result_of(None, (mask.numel(), *row), source.dtype)
    packed = result.view(dense_strides(source.shape, range(source.rank)))
    choices = mask.index_view((*mask.strides, *(0,) * len(row)))
    return Lowering(
        result, [Compact((*source.shape, parts(source.dtype)), packed, source.view(), choices)], measured=[result.slot]
    )


def masked_scatter(out: Operand | None, base: Operand, mask: Operand, source: Operand) -> Lowering:
    require(mask.dtype == torch.bool, "the mask is not boolean")
    require(source.dtype == base.dtype, "the dtypes differ")
    shape = broadcast_shape(base.shape, mask.shape) if out is None else base.shape
    result = result_of(out, shape, base.dtype)
    choices = mask.index_view(expanded_strides(mask, shape))
    # An empty source has no address, and is never read.
    step = source.strides[0] if source.rank == 1 else 1
    packed = (source if source.numel() else base).view([n * step for n in dense_strides(shape, range(len(shape)))])
    kept = base.view(expanded_strides(base, shape)) if out is None else None
    return Lowering(result, [Expand((*shape, parts(base.dtype)), result.view(), packed, choices, source.nbytes, kept)])


def masked_scatter_needs_adapting(base: Layout, mask: Layout, source: Layout) -> bool:
    return len(source.shape) > 1 and not is_contiguous(source.shape, source.stride())


def masked_scatter_arguments(base: Tensor, mask: Tensor, source: Tensor) -> tuple[Any, ...]:
    return base, mask, source.reshape(-1)


def masked_bytes(tensor: Layout, mask: Layout, source: Layout | None = None) -> int:
    """The mask is read whole, whatever it chooses."""
    return largest(tensor.numel(), mask.numel()) * tensor.dtype.itemsize
