"""repeat: a copy whose source has stride 0 over each new copy."""

from collections.abc import Sequence
from math import prod

from torch import Tensor

from restride.ir.transfer import Transfer
from restride.ops.operand import Lowering, Operand, parts, require, result_of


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
    return Lowering(result, [Transfer((*shape, parts(source.dtype)), result.view(written), (source.view(read),))])


def repeat_bytes(source: Tensor, repeats: Sequence[int]) -> int:
    return source.nbytes * prod(repeats)
