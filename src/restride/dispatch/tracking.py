"""Doing for autograd, in a direct call, what the dispatcher would have."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from restride.dispatch.gradients import Input, Rule
from restride.engine.arguments import tensors_in, with_tensors


def is_tracked(tensors: Iterable[Tensor]) -> bool:
    """Whether autograd, in either direction, has to record a call on these."""
    recording = torch.is_grad_enabled()
    return any(
        (recording and tensor.requires_grad) or forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def run(
    call: Callable[[], Tensor], rule: Rule, args: Sequence[Any], out: Tensor | None, again: Callable[..., Tensor]
) -> Tensor:
    """`again` makes the same call on other arguments. A tracked call has an `out` only if it is in place."""
    tensors = tensors_in(args)
    if out is not None and out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
    if not is_tracked(tensors):
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return call()
    result = cast(Tensor, _Tracked.apply(*tensors, (call, rule, args, again, out is not None)))
    return result if out is None else call()


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, (call, ctx.rule, args, ctx.again, in_place) = inputs
        position = ctx.rule.index_position
        first, end = (len(tensors_in(args[: position + n])) if position else 0 for n in (0, 1))
        ctx.index_slots = range(first, end)
        ctx.inputs = [Input(t.shape, t.dtype, wanted) for t, wanted in zip(tensors, ctx.needs_input_grad, strict=False)]
        ctx.args = with_tensors(args, ctx.inputs)
        # Autograd objects to a leaf only once this returns, so the write comes after.
        result = tensors[0] if in_place else call()
        if in_place:
            ctx.mark_dirty(result)
        saved = (result, *tensors) if ctx.rule.forward else tensors[first:end]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        return cast(Tensor, result)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if ctx.rule.forward:
            result, *tensors = ctx.saved_tensors
            found = ctx.rule.backward(result, grads[0], *with_tensors(ctx.args, tensors, Input))
        else:
            found = ctx.rule.backward(grads[0], *_with_indices(ctx, ctx.inputs))
        remaining = iter(found)
        return (
            *(None if n in ctx.index_slots else _shaped(next(remaining), one) for n, one in enumerate(ctx.inputs)),
            None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        device = next(tangent for tangent in tangents if tangent is not None).device
        filled = [
            torch.zeros((), dtype=given.dtype, device=device).expand(given.shape) if tangent is None else tangent
            for given, tangent in zip(ctx.inputs, tangents, strict=False)
        ]
        if ctx.rule.forward:
            result, *tensors = ctx.saved_tensors
            moving = [tangent for slot, tangent in enumerate(filled) if slot not in ctx.index_slots]
            return cast(Tensor, ctx.rule.forward(result, moving, *with_tensors(ctx.args, tensors, Input)))
        args = _with_indices(ctx, filled)
        if ctx.rule.constant and not isinstance(args[ctx.rule.constant], Tensor):
            args[ctx.rule.constant] = 0
        return cast(Tensor, ctx.again(*args))


def _with_indices(ctx: Any, others: Sequence[Any]) -> list[Any]:
    """A linear call's arguments: its saved indices, and these for its other tensors."""
    slots = ctx.index_slots
    return with_tensors(ctx.args, (*others[: slots.start], *ctx.saved_tensors, *others[slots.stop :]), Input)


def _shaped(grad: Tensor | None, given: Input) -> Tensor | None:
    """A traced call's arguments are not adapted, so the source of `put` or `masked_scatter` may have any shape."""
    reshapes = grad is not None and grad.shape != given.shape and grad.numel() == prod(given.shape)
    return grad.reshape(given.shape) if grad is not None and reshapes else grad
