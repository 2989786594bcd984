"""Padding in every mode, and its gradient."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from restride.ir.nodes import Copy, Fill, Node, WindowSum
from restride.ir.reduction import SUM
from restride.ir.views import ZEROS, Window, WindowMode
from restride.ops import scalars
from restride.ops.copy import through
from restride.ops.operand import Layout, Lowering, Operand, parts, require, result_in_format, result_like
from restride.ops.space import Space
from restride.ops.update import lower_update, weight

MODES = {"reflection": "reflect", "replication": "replicate", "constant": "constant", "": "circular"}
MAX_WINDOW_TERMS = 27  # every element is tested for each; 27 is the most that mirroring on three axes can need
MAX_QUICK_TERMS = 16  # past this, PyTorch's atomics are as fast

Pads = list[tuple[int, int]]  # before and after each axis


def pad(out: Operand | None, source: Operand, amounts: Sequence[int], mode: WindowMode, value: complex = 0) -> Lowering:
    require(mode == "constant" or (mode in MODES.values() and not value), "the mode is unknown, or takes no value")
    pads = _pads(source, amounts, mode)
    shape = [length + before + after for length, (before, after) in zip(source.shape, pads, strict=True)]
    result = result_in_format(
        out, source, shape, keeps_format=mode == "constant" or (source.on_cpu and mode != "circular")
    )
    skipped = 0
    if mode in ("constant", "circular"):  # these crop first, and the others look past a negative pad
        skipped = sum(max(-before, 0) * stride for (before, _), stride in zip(pads, source.strides, strict=True))
        kept = tuple(n + min(before, 0) + min(after, 0) for n, (before, after) in zip(source.shape, pads, strict=True))
        source, pads = source._replace(shape=kept), [(max(before, 0), max(after, 0)) for before, after in pads]
    if mode == "constant" and not any(map(any, pads)):
        result = result_like(out, source)
    copy = through(_windows(mode, pads, source.shape), result, source)
    copy = replace(copy, source=copy.source.advanced(skipped * parts(source.dtype)))
    if mode != "constant" or not copy.windows:
        return Lowering(result, [copy])
    halves = [int(bits) for bits in scalars.element(value, source.dtype, as_bits=True)]
    if len(set(halves)) == 1:
        return Lowering(result, [_filled(copy, halves[0])])
    # The two halves of a complex number move apart if their fills differ.
    return Lowering(result, [_filled(copy.half(number), bits) for number, bits in enumerate(halves)])


def pad_bytes(source: Layout, amounts: Sequence[int], *others: object) -> int:
    size = source.nbytes
    for length, before, after in zip(source.shape[::-1], amounts[::2], amounts[1::2], strict=False):
        size = size // (length or 1) * (length + before + after)
    return size


def is_circular(source: Layout, amounts: Sequence[int], mode: str, value: complex) -> bool:
    return mode == "circular"


def rounds_each_axis(source: Layout, *_: object) -> bool:
    """The gradient of PyTorch's circular pad adds each border in turn, in the tensor's own type."""
    return source.dtype in scalars.LOW_PRECISION


def pad_overload(overload: str, source: Tensor, amounts: Sequence[int], value: complex = 0.0) -> tuple[Any, ...]:
    return source, amounts, _mode(overload, amounts), value


def pad_backward(
    out: Operand | None,
    grad: Operand,
    source: Operand,
    amounts: Sequence[int],
    mode: WindowMode,
    ids: Sequence[Operand] = (),
) -> Lowering:
    """Of `source`, only the layout counts. Circular pads must not be negative."""
    pads = _pads(source, amounts, mode)
    padded = tuple(length + before + after for length, (before, after) in zip(source.shape, pads, strict=True))
    require(grad.shape == padded and grad.dtype == source.dtype, "the gradient does not match the padded input")
    require(grad.dtype.is_floating_point or grad.dtype.is_complex, "the gradient is not a float")
    require(grad.dtype in scalars.ARITHMETIC, "the dtype has no arithmetic")
    result = result_in_format(out, source, source.shape, keeps_format=source.on_cpu)
    if ids:
        space = Space.advanced(result, [*[None] * (source.rank - len(ids)), *ids])
        return lower_update(result, Operand(ZEROS, result.shape, (0,) * result.rank, grad.dtype), space, grad, SUM)
    copy = through(_windows(mode, pads, grad.shape), result, grad)
    return Lowering(result, [WindowSum(copy.shape, copy.target, copy.source, copy.windows) if copy.windows else copy])


def pad_backward_needs_adapting(grad: Layout, source: Layout, amounts: Sequence[int], mode: str, *_: object) -> bool:
    """Wide replicated borders bring their ends too many terms for a `WindowSum`. They are summed through an index."""
    return mode == "replicate" and _replicas(grad, source, amounts) > MAX_WINDOW_TERMS


def pad_backward_arguments(grad: Tensor, source: Tensor, amounts: Sequence[int], mode: WindowMode) -> tuple[Any, ...]:
    axes = zip(source.shape[::-1], grad.shape[::-1], amounts[::2], strict=False)
    ids = [
        torch.arange(-start, padded - start, device=grad.device).clamp_(0, length - 1).view(-1, *(1,) * inner)
        for inner, (length, padded, start) in enumerate(axes)
    ]
    return grad, source, amounts, mode, ids[::-1]


def pad_backward_bytes(grad: Layout, source: Layout, amounts: Sequence[int], mode: str) -> float:
    wide = mode == "replicate" and _replicas(grad, source, amounts) > MAX_QUICK_TERMS
    return weight(0, 0 if wide else grad.nbytes, grad.dtype, "sum")


def pad_backward_overload(overload: str, grad: Tensor, source: Tensor, amounts: Sequence[int]) -> tuple[Any, ...]:
    return grad, source, amounts, _mode(overload, amounts)


def _replicas(grad: Layout, source: Layout, amounts: Sequence[int]) -> int:
    """The most copies that replicating makes of one element."""
    axes = zip(source.shape[::-1], grad.shape[::-1], amounts[::2], strict=False)
    return prod(Window("replicate", start, padded).copies(length) for length, padded, start in axes)


def _mode(overload: str, amounts: Sequence[int]) -> str:
    """From a name such as reflection_pad2d.out, whose digit says how many axes it pads."""
    kind, _, rest = overload.partition("_pad")
    require(not rest[:1].isdigit() or len(amounts) == 2 * int(rest[0]), "the pads are for another number of axes")
    return MODES[kind]


def _pads(source: Operand, amounts: Sequence[int], mode: WindowMode) -> Pads:
    count = len(amounts) // 2
    require(len(amounts) % 2 == 0 and count <= source.rank, "the pads are not pairs, or are too many")
    pads = [(0, 0)] * (source.rank - count) + list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode != "constant":
        require(1 <= count <= 3 and source.rank - count in (1, 2), "the pads are for another rank")
        require(0 not in source.shape[source.rank - count - 1 :], "an axis other than the batch is empty")
    for length, (before, after) in zip(source.shape[source.rank - count :], pads[source.rank - count :], strict=True):
        kept = length + min(before, 0) + min(after, 0)
        require(length + before + after > 0, "a padded axis would be empty")
        most = {"reflect": length - 1, "circular": kept}.get(mode)
        require(most is None or max(before, after) <= most, "a pad is longer than what it copies")
        require(kept >= 0 or mode != "constant", "more is cropped than there is")
    return pads


def _windows(mode: WindowMode, pads: Pads, lengths: Sequence[int]) -> list[Window | None]:
    return [Window(mode, pair[0], length) if any(pair) else None for pair, length in zip(pads, lengths, strict=True)]


def _filled(copy: Copy, bits: int) -> Node:
    return Fill(copy.shape, copy.target, bits) if 0 in copy.extents["source"].shape else replace(copy, padding=bits)
