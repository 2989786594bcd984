"""Padding in every mode, and its gradient."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from restride.ir.reduction import SUM
from restride.ir.transfer import ZEROS, Edge, Transfer, Window
from restride.ops import scalars
from restride.ops.copy import through
from restride.ops.operand import Lowering, Operand, parts, require, result_in_format, result_like
from restride.ops.update import lower_update, weight
from restride.ops.walk import Walk

MODES = {"reflection": "reflect", "replication": "replicate", "constant": "constant", "": "circular"}
MAX_FOLDED_TERMS = 27  # every element is tested for each; 27 is the most that mirroring on three axes can need
MAX_QUICK_TERMS = 16  # past this, PyTorch's atomics are as fast

Pads = list[tuple[int, int]]  # before and after each axis


def pad(out: Operand | None, source: Operand, amounts: Sequence[int], mode: Edge, value: complex = 0) -> Lowering:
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
    transfer = through(_windows(mode, pads, source.shape), result, source)
    transfer = replace(transfer, sources=(transfer.source.advanced(skipped * parts(source.dtype)),))
    if mode != "constant" or not transfer.windows:
        return Lowering(result, [transfer])
    transfer = transfer if source.numel else replace(transfer, sources=(), windows=())
    return Lowering(result, _filled(transfer, scalars.element(value, source.dtype, as_bits=True)))


def pad_bytes(source: Tensor, amounts: Sequence[int], *others: object) -> int:
    size = source.nbytes
    for length, before, after in zip(source.shape[::-1], amounts[::2], amounts[1::2], strict=False):
        size = size // (length or 1) * (length + before + after)
    return max(size, 0)


def rounds_each_axis(source: Tensor, amounts: Sequence[int]) -> bool:
    """The gradient of PyTorch's circular pad adds each border in turn, in the tensor's own type."""
    return source.dtype in scalars.LOW_PRECISION


def pad_overload(overload: str, source: Tensor, amounts: Sequence[int], value: complex = 0) -> tuple[Any, ...]:
    return source, amounts, _mode(overload, amounts), value


def pad_backward(
    out: Operand | None, grad: Operand, source: Operand, amounts: Sequence[int], mode: Edge, ids: Sequence[Operand] = ()
) -> Lowering:
    """Of `source`, only the layout counts. Circular pads must not be negative."""
    pads = _pads(source, amounts, mode)
    padded = tuple(length + before + after for length, (before, after) in zip(source.shape, pads, strict=True))
    require(grad.shape == padded and grad.dtype == source.dtype, "the gradient does not match the padded input")
    require(grad.dtype.is_floating_point or grad.dtype.is_complex, "the gradient is not a float")
    require(grad.dtype in scalars.ARITHMETIC, "the dtype has no arithmetic")
    result = result_in_format(out, source, source.shape, keeps_format=source.on_cpu)
    if ids:
        walk = Walk.advanced(result, [*[None] * (source.rank - len(ids)), *ids])
        return lower_update(result, Operand(ZEROS, result.shape, (0,) * result.rank, grad.dtype), walk, grad, SUM)
    transfer = through(_windows(mode, pads, grad.shape), result, grad)
    return Lowering(result, [replace(transfer, folds=bool(transfer.windows))])


def pad_backward_arguments(
    grad: Tensor, source: Tensor, amounts: Sequence[int], mode: Edge, *_: object
) -> tuple[Any, ...]:
    """Wide replicated borders bring their edges too many terms to fold. They are summed through an index."""
    if mode != "replicate" or _replicas(grad, source, amounts) <= MAX_FOLDED_TERMS:
        return grad, source, amounts, mode
    axes = zip(source.shape[::-1], grad.shape[::-1], amounts[::2], strict=False)
    ids = [
        torch.arange(-start, padded - start, device=grad.device).clamp_(0, length - 1).view(-1, *(1,) * inner)
        for inner, (length, padded, start) in enumerate(axes)
    ]
    return grad, source, amounts, mode, ids[::-1]


def pad_backward_bytes(grad: Tensor, source: Tensor, amounts: Sequence[int], overload: str) -> float:
    wide = overload.startswith("replication") and _replicas(grad, source, amounts) > MAX_QUICK_TERMS
    return weight(0, 0 if wide else grad.nbytes, grad.dtype, "sum")


def pad_backward_overload(overload: str, grad: Tensor, source: Tensor, amounts: Sequence[int]) -> tuple[Any, ...]:
    return grad, source, amounts, _mode(overload, amounts)


def _replicas(grad: Tensor, source: Tensor, amounts: Sequence[int]) -> int:
    """The most copies that replicating makes of one element."""
    axes = zip(source.shape[::-1], grad.shape[::-1], amounts[::2], strict=False)
    return prod(Window("replicate", start, padded).copies(length) for length, padded, start in axes)


def _mode(overload: str, amounts: Sequence[int]) -> str:
    """From a name such as reflection_pad2d.out, whose digit says how many axes it pads."""
    kind, _, rest = overload.partition("_pad")
    require(not rest[:1].isdigit() or len(amounts) == 2 * int(rest[0]), "the pads are for another number of axes")
    return MODES[kind]


def _pads(source: Operand, amounts: Sequence[int], mode: Edge) -> Pads:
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


def _windows(mode: Edge, pads: Pads, lengths: Sequence[int]) -> list[Window | None]:
    return [Window(mode, pair[0], length) if any(pair) else None for pair, length in zip(pads, lengths, strict=True)]


def _filled(transfer: Transfer, halves: Sequence[float]) -> list[Transfer]:
    """The two halves of a complex number move apart if their fills differ."""
    if len(set(halves)) == 1:
        return [replace(transfer, scalar=halves[0])]
    return [replace(transfer.half(n), scalar=bits) for n, bits in enumerate(halves)]
