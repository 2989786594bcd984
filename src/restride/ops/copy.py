"""Copies between layouts: clone, which contiguous and reshape arrive as, and copy_."""

from collections.abc import Sequence

import torch

from restride.errors import Unsupported
from restride.ir.nodes import Copy
from restride.ir.views import Window
from restride.ops.layouts import channels_last_order, is_contiguous, is_dense
from restride.ops.operand import Layout, Lowering, Operand, expanded_strides, parts, require, result_like, result_of
from restride.ops.scalars import CONVERTIBLE

FORMAT_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}
PLAIN = "a plain copy"


def clone(out: Operand | None, source: Operand, memory_format: torch.memory_format | None = None) -> Lowering:
    if memory_format in (None, torch.preserve_format):
        return _copied(result_like(out, source), source)
    require(FORMAT_RANKS.get(memory_format, source.rank) == source.rank, "the memory format is for another rank")
    order = channels_last_order(source.rank) if memory_format in FORMAT_RANKS else None
    return _copied(result_of(out, source.shape, source.dtype, order), source)


def clone_refusal(source: Layout, memory_format: torch.memory_format | None = None) -> str | None:
    shape, strides = source.shape, source.stride()
    if memory_format in (None, torch.preserve_format):
        return PLAIN if is_dense(shape, strides) else None
    order = channels_last_order(len(shape)) if FORMAT_RANKS.get(memory_format) == len(shape) else range(len(shape))
    return PLAIN if is_contiguous([shape[axis] for axis in order], [strides[axis] for axis in order]) else None


def copy(out: Operand | None, target: Operand, source: Operand, non_blocking: bool = False) -> Lowering:
    dtypes = {target.dtype, source.dtype}
    converts = (
        dtypes <= CONVERTIBLE
        and torch.can_cast(source.dtype, target.dtype)
        and parts(source.dtype) == parts(target.dtype)
    )
    if len(dtypes) > 1 and not converts:
        raise Unsupported("the cast is to another kind of number")
    return _copied(result_of(out, target.shape, target.dtype), source)


def copy_refusal(target: Layout, source: Layout, non_blocking: bool = False) -> str | None:
    if target.device != source.device:
        return "a copy between devices"
    pairs = zip(target.shape, target.stride(), source.stride(), strict=False)
    alike = target.shape == source.shape and all(length == 1 or own == other for length, own, other in pairs)
    return PLAIN if alike and is_dense(target.shape, target.stride()) else None


def first_bytes(tensor: Layout, *others: object) -> int:
    """The size of an operator whose result is as large as its first argument."""
    return tensor.nbytes


def through(windows: Sequence[Window | None], result: Operand, source: Operand) -> Copy:
    """A copy that sees the source through these windows, if any."""
    shape = (*result.shape, parts(result.dtype))
    return Copy(shape, result.view(), source.view(), (*windows, None) if any(windows) else ())


def _copied(result: Operand, source: Operand) -> Lowering:
    return Lowering(result, [through((), result, source._replace(strides=expanded_strides(source, result.shape)))])
