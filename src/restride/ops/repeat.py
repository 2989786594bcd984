"""repeat, a copy whose source has stride 0 over each new copy, and the ids that repeat_interleave selects by."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from restride.ir.nodes import Copy, RunLengthDecode
from restride.ops.operand import Layout, Lowering, Operand, parts, require, result_of
from restride.symbolic.tracer import largest


def repeat(out: Operand | None, source: Operand, repeats: Sequence[int]) -> Lowering:
    added = len(repeats) - source.rank
    require(added >= 0, "there are fewer repeats than axes")
    require(all(times >= 0 for times in repeats), "a repeat is negative")
    lengths, strides = (1,) * added + source.shape, (0,) * added + source.strides
    result = result_of(out, [times * length for times, length in zip(repeats, lengths, strict=True)], source.dtype)
    shape: list[int] = []
    read: list[int] = []
    written: list[int] = []
    for times, length, source_stride, target_stride in zip(repeats, lengths, strides, result.strides, strict=True):
        shape += (times, length)
        read += (0, source_stride)
        written += (length * target_stride, target_stride)
    return Lowering(result, [Copy((*shape, parts(source.dtype)), result.view(written), source.view(read))])


def repeat_bytes(source: Layout, repeats: Sequence[int]) -> int:
    return source.nbytes * prod(repeats)


def run_ids(out: Operand | None, counts: Operand, ends: Operand, least: Operand, shape: Sequence[int]) -> Lowering:
    result = result_of(out, shape, counts.dtype)
    runs = ends.view().strided(()), ends.numel(), least.view().strided(())
    return Lowering(result, [RunLengthDecode(result.shape, result.view().strided((1,)), *runs)])


def run_ids_arguments(counts: Tensor, size: int | None = None) -> tuple[Any, ...]:
    """Without a size, this waits for the device once. With one, the kernel checks it."""
    require(counts.dim() == 1 and counts.dtype in (torch.int32, torch.int64), "the counts are not a list of integers")
    require(counts.numel() and (size is None or size > 0), "there is nothing to repeat")
    ends, least = counts.cumsum(0, dtype=torch.int64), counts.min()
    if size is None:
        require(not counts.is_meta, "the counts have no values")
        size = int(ends[-1].where(least >= 0, -1))
        require(size >= 0, "a count is negative")
    return counts, ends, least, [size]


def run_ids_bytes(counts: Layout, size: int | None = None) -> int:
    return largest(counts.numel(), size or 0) * counts.dtype.itemsize
