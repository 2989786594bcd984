"""The derivatives of padding. Folding the borders back is its transpose, so each is the other's gradient."""

import contextlib
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

import restride.dispatch.invoke as calls
from restride.dispatch.gradients import Gradients, Input, Rule, is_plain, zeros
from restride.errors import Unsupported


def _pad(grad: Tensor, source: Input, amounts: Sequence[int], mode: str, value: float) -> Gradients:
    if mode == "constant":
        return (calls.invoke("pad", grad, [-amount for amount in amounts], mode, 0),)
    if mode != "circular":
        return (calls.invoke("pad_backward", grad, zeros(grad, source.shape), amounts, mode),)
    grown, cropped = [max(amount, 0) for amount in amounts], [max(-amount, 0) for amount in amounts]
    shape = list(grad.shape)
    for axis, (before, after) in enumerate(zip(grown[::2], grown[1::2], strict=True), 1):
        shape[-axis] -= before + after
    folded = None
    if is_plain(grad):
        with contextlib.suppress(Unsupported):  # the drop-in's may be of a type that has no kernel
            folded = calls.invoke("pad_backward", grad, zeros(grad, shape), grown, mode)
    if folded is None:
        folded = _wrapped_by_pytorch(grad, shape, grown[::2])
    return (torch.nn.functional.pad(folded, cropped) if any(cropped) else folded,)


def folded_by_pytorch(grad: Tensor, source: Tensor, amounts: Sequence[int], mode: str, ids: object = ()) -> Tensor:
    if mode == "circular":
        return _wrapped_by_pytorch(grad, source.shape, amounts[::2]).contiguous()
    name = f"{'reflection' if mode == 'reflect' else 'replication'}_pad{len(amounts) // 2}d_backward"
    return cast(Tensor, getattr(torch.ops.aten, name)(grad, source, amounts))


def _wrapped_by_pytorch(grad: Tensor, shape: Sequence[int], starts: Sequence[int]) -> Tensor:
    dtype, grad = grad.dtype, grad.to(torch.promote_types(grad.dtype, torch.float32))
    for axis, start in enumerate(starts, 1):
        length = shape[-axis]
        whole = torch.nn.functional.pad(
            grad, (*(0, 0) * (axis - 1), length - start, 2 * length + start - grad.shape[-axis])
        )
        before, inside, after = whole.chunk(3, -axis)
        grad = before + inside + after
    return grad.to(dtype)


def _fold(grad: Tensor, padded: Input, source: Input, amounts: Sequence[int], mode: str, ids: object = ()) -> Gradients:
    if mode == "circular":  # through the dispatcher, for the same reason
        return torch.nn.functional.pad(grad, amounts, mode), None
    return calls.invoke("pad", grad, amounts, mode, 0), None


PAD: Rule = Rule(_pad, index_position=None, constant=3)
FOLD: Rule = Rule(_fold, index_position=4)
