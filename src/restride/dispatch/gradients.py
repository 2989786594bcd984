"""Autograd for direct calls. Every operator is linear, and its gradient is another of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

import restride
from restride.dispatch.call import Call, split_arguments


class Input(NamedTuple):
    """What a gradient needs to know about a differentiable argument."""

    shape: torch.Size
    dtype: torch.dtype
    wanted: bool


# Takes the result's gradient and the call's arguments, with an `Input` for each tensor but the index.
# Returns a gradient per tensor.
Rule = Callable[..., Sequence[Tensor | None]]


def gather(grad: Tensor, source: Input, dim: int, index: Tensor, sparse: bool = False) -> Sequence[Tensor | None]:
    return restride.gather_backward(grad, _zeros(grad, source), dim, index, sparse), None


def gather_sparse(grad: Tensor, source: Input, dim: int, index: Tensor) -> Sequence[Tensor | None]:
    return gather(grad, source, dim, index, sparse=True)


def index_select(grad: Tensor, source: Input, dim: int, index: Tensor) -> Sequence[Tensor | None]:
    return restride.index_add(_zeros(grad, source), dim, index, grad), None


def index_add(
    grad: Tensor, base: Input, dim: int, index: Tensor, source: Input, alpha: complex
) -> Sequence[Tensor | None]:
    if not source.wanted:
        return grad, None, None
    rows = restride.index_select(grad, dim, index)
    return grad, None, rows if alpha == 1 else rows * alpha.conjugate()


def scatter_add(grad: Tensor, base: Input, dim: int, index: Tensor, source: Input) -> Sequence[Tensor | None]:
    return grad, None, restride.gather(grad, dim, index) if source.wanted else None


def repeat(grad: Tensor, source: Input, repeats: Sequence[int]) -> Sequence[Tensor | None]:
    lengths = (1,) * (len(repeats) - len(source.shape)) + source.shape
    copies = grad.reshape([n for pair in zip(repeats, lengths, strict=True) for n in pair])
    return (copies.sum(tuple(range(0, copies.dim(), 2))).reshape(source.shape),)


def cat(grad: Tensor, inputs: Sequence[Input], dim: int) -> Sequence[Tensor | None]:
    grads, start = [], 0
    for shape, dtype, wanted in inputs:
        length = 0 if shape == (0,) else shape[dim]
        part = grad.new_zeros(0) if shape == (0,) else grad.narrow(dim, start, length)
        grads.append((part if dtype.is_complex else part.real) if wanted else None)
        start += length
    return grads


def is_tracked(tensors: Iterable[Tensor]) -> bool:
    """Whether autograd, in either direction, has to record a call on these."""
    recording = torch.is_grad_enabled()
    return any(
        (recording and tensor.requires_grad) or forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def run(call: Call, rule: Rule, args: Sequence[Any], out: Tensor | None, in_place: bool) -> Tensor:
    """Run a direct call, and do for autograd what the dispatcher would have."""
    tensors, _ = split_arguments(args)
    if out is not None and out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
    if not is_tracked(tensors):
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return call.run()
    result = cast(Tensor, _Linear.apply(*tensors, (call, rule, args, in_place)))
    return call.run() if in_place else result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, (call, ctx.rule, args, ctx.in_place) = inputs
        # Only the index is kept: the other tensors' memory may be freed before the backward pass.
        indices = [arg for arg in args[2:3] if isinstance(arg, Tensor)]
        described = (Input(t.shape, t.dtype, wanted) for t, wanted in zip(tensors, ctx.needs_input_grad, strict=False))
        ctx.name, ctx.args = call.name, _with_tensors(args, described)
        ctx.save_for_backward(*indices)
        ctx.save_for_forward(*indices)
        if not ctx.in_place:
            return cast(Tensor, call.run())
        # Autograd objects to a leaf only once this returns, so the write comes after.
        ctx.mark_dirty(tensors[0])
        return cast(Tensor, tensors[0])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return (*ctx.rule(grads[0], *_with_index(ctx.args, ctx.saved_tensors)), None)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        """A linear operator is its own derivative."""
        device = next(tangent for tangent in tangents if tangent is not None).device
        inputs = ctx.args[0] if isinstance(ctx.args[0], list) else [arg for arg in ctx.args if isinstance(arg, Input)]
        filled = (
            torch.zeros((), dtype=given.dtype, device=device).expand(given.shape) if tangent is None else tangent
            for given, tangent in zip(inputs, tangents, strict=False)
        )
        args = _with_index(_with_tensors(ctx.args, filled), ctx.saved_tensors)
        options = {"alpha": args.pop()} if ctx.name == "index_add" else {}
        return cast(Tensor, getattr(restride, ctx.name + "_" * ctx.in_place)(*args, **options))


def _with_tensors(args: Sequence[Any], tensors: Iterable[Any]) -> list[Any]:
    """The arguments, with these in place of their tensors."""
    if isinstance(args[0], list):
        return [list(tensors), *args[1:]]
    remaining = iter(tensors)
    return [next(remaining) if isinstance(arg, (Tensor, Input)) else arg for arg in args]


def _with_index(args: Sequence[Any], saved: Sequence[Tensor]) -> list[Any]:
    return [*args[:2], *saved, *args[2 + len(saved) :]]


def _zeros(grad: Tensor, like: Input) -> Tensor:
    """Zeros that take no memory: a sum reads them as its base, and writes each element once."""
    return grad.new_zeros(()).expand(like.shape)
