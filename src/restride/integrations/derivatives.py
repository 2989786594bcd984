"""The few derivatives that are ours.

Note [Own derivatives]
PyTorch has no derivative for circular padding, which it writes in terms of copies. In fp16 it counts a mean's terms and
an extreme's ties in fp16, which ends at 65,504. For direct calls, a few more of its formulas are missing or wrong.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from restride.compiler.arguments import tensors_in, with_tensors
from restride.integrations.twins import twin
from restride.ops.scatter import may_overflow_its_counts
from restride.runtime import private

Function = Callable[..., Tensor]


def levels(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what each `torch.func` transform has wrapped."""
    yield tensor
    if (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
        yield from levels(inner)


def is_transformed(tensors: Iterable[Tensor]) -> bool:
    return any(torch.func.debug_unwrap(tensor, recurse=False) is not tensor for tensor in tensors)


def has_tangent(tensors: Iterable[Tensor]) -> bool:
    return any(not _is_batched(tensor) and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def is_tracked(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd, in either direction, or a transform may have to see a call on these."""
    recorded = torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), tensors))
    return recorded or (private.may_be_transforming() and (is_transformed(tensors) or has_tangent(tensors)))


def call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """PyTorch's function `name`, or the same result by a way whose derivatives are right."""
    if name == "pad" and len(args) > 2 and args[2] == "circular" and not any(args[3:]):
        return circular_pad(*args[:2])
    functional = name.removesuffix("_")
    places, find = EXACT.get(functional, ((), None))
    is_sound = "out" not in kwargs and all(isinstance(args[place], Tensor) for place in places)
    if find and is_sound and (exact := find(*args, **kwargs)) and is_tracked(tensors_in(args)):
        return applied(exact, twin(functional), None if functional == name else twin(name), args, kwargs)
    return twin(name)(*args, **kwargs)


def applied(
    exact: Function, function: Function, in_place: Function | None, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    """`exact` stands for `function`, which it takes first. Any `in_place` form of that is what was called."""
    if not in_place:
        return exact(function, *args, **kwargs)
    target, tensors = args[0], tensors_in(args)
    result = exact(function, target.clone(), *args[1:], **kwargs)
    if private.is_tracing() or is_transformed(tensors) or has_tangent(tensors):
        return cast(Tensor, target.copy_(result))
    _Overwritten.apply(target, result)  # a real copy would store to places that no id names
    in_place(*with_tensors(args, map(Tensor.detach, tensors)), **kwargs)
    return cast(Tensor, target)


def wide(argument: Any) -> Any:
    """A tensor of floats in 32 bits or more."""
    is_float = isinstance(argument, Tensor) and (argument.is_floating_point() or argument.is_complex())
    return argument.to(torch.promote_types(argument.dtype, torch.float32)) if is_float else argument


def widened(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    """In 32 bits the result is the same, and PyTorch's own derivative is rounded once."""
    return function(*map(wide, args), **kwargs).to(args[0].dtype)


def circular_pad(source: Tensor, amounts: Sequence[int]) -> Tensor:
    return cast(Tensor, _CircularPad.apply(source, amounts, False))


def counted(
    function: Function, base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **kwargs: Any
) -> Tensor:
    """A mean or an extreme whose gradient counts in integers."""
    return cast(Tensor, _Counted.apply(base, source, index, (function, dim, reduce, kwargs.get("include_self", True))))


class _CircularPad(torch.autograd.Function):
    """Summing the borders back is the transpose of padding, so each is the other's gradient."""

    @staticmethod
    def forward(tensor: Tensor, amounts: Sequence[int], transposed: bool) -> Tensor:
        if not transposed:
            return cast(Tensor, torch.ops.restride.served__pad_circular(tensor, amounts))
        grown, cropped = [max(amount, 0) for amount in amounts], [max(-amount, 0) for amount in amounts]
        shape = list(tensor.shape)
        for axis, (before, after) in enumerate(zip(grown[::2], grown[1::2], strict=True), 1):
            shape[-axis] -= before + after
        summed = torch.ops.restride.served__pad_circular_backward(tensor, tensor.new_zeros(()).expand(shape), grown)
        return cast(Tensor, torch.constant_pad_nd(summed, cropped) if any(cropped) else summed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.amounts, ctx.transposed = inputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return _CircularPad.apply(grads[0], ctx.amounts, not ctx.transposed), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _CircularPad.apply(tangents[0], ctx.amounts, ctx.transposed)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int]:
        batch = args[0].movedim(in_dims[0], 0)
        return _CircularPad.apply(batch.flatten(0, 1), *args[1:]).unflatten(0, batch.shape[:2]), 0


def circular_pad_backward(grad: Tensor, source: Tensor, amounts: Sequence[int]) -> Tensor:
    """In PyTorch's operators, rounded once."""
    total: Tensor = wide(grad)
    for axis, start in enumerate(amounts[::2], 1):
        length = source.shape[-axis]
        sides = (*(0, 0) * (axis - 1), length - start, 2 * length + start - total.shape[-axis])
        before, inside, after = torch.constant_pad_nd(total, sides).chunk(3, -axis)
        total = before + inside + after
    return total.to(grad.dtype).contiguous()


class _Overwritten(torch.autograd.Function):
    """To autograd, `target.copy_(result)`."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, result: Tensor) -> Tensor:
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return torch.zeros_like(grads[0]), grads[0]


class _Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, base: Tensor, source: Tensor, index: Tensor, options: tuple[Any, ...]) -> Tensor:
        function, ctx.dim, ctx.reduce, ctx.include_self = options
        result: Tensor = function(base, ctx.dim, index, source, ctx.reduce, include_self=ctx.include_self)
        compared = () if ctx.reduce == "mean" else (base, source, result)
        ctx.save_for_backward(_as_elements(index, ctx.dim, source), *compared)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        (grad,), dim, (index, *compared) = grads, ctx.dim, ctx.saved_tensors
        if compared:  # as in PyTorch, the base takes its share of a tie even where it is left out
            base, source, result = compared
            base_wins, source_wins = base == result, source == result.gather(dim, index)
            shared = _shared_out(grad, base_wins.int().scatter_add(dim, index, source_wins.int()))
            kept, taken = shared * base_wins, shared.gather(dim, index) * source_wins
        else:
            kept = _shared_out(grad, _counts(grad.shape, dim, index) + ctx.include_self)
            taken = kept.gather(dim, index)
        return kept if ctx.include_self else kept.scatter(dim, index, 0), taken, None, None


def _reduction(base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **_: Any) -> Function | None:
    tensors = base, source
    if may_overflow_its_counts(base, dim, index, source, reduce):
        return partial(_with_tangent, widened) if is_transformed(tensors) or has_tangent(tensors) else counted
    return partial(_with_tangent, None) if has_tangent(tensors) else None


def _with_tangent(
    way: Function | None,
    function: Function,
    base: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    **kwargs: Any,
) -> Tensor:
    """PyTorch has no forward mode for index_reduce, and none for a product, whose slopes are its gradient for ones."""
    index = _as_elements(index, dim, source)

    def reduced(base: Tensor, source: Tensor) -> Tensor:
        return (partial(way, torch.scatter_reduce) if way else torch.scatter_reduce)(
            base, dim, index, source, reduce, **kwargs
        )

    if reduce != "prod":
        return reduced(base, source)
    primals, tangents = zip(*map(forward_ad.unpack_dual, (base, source)), strict=True)
    result, pull = torch.func.vjp(reduced, *primals)[:2]
    slopes = (slope.conj() for slope in pull(torch.ones_like(result)))
    of_base, of_source = (
        slope * (0 if tangent is None else tangent) for slope, tangent in zip(slopes, tangents, strict=True)
    )
    return cast(Tensor, forward_ad.make_dual(result, of_base.scatter_add(dim, index, of_source)))


def _index_add(base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: complex = 1) -> Function | None:
    """PyTorch's gradient does not conjugate a complex `alpha`."""

    def scaled(function: Function, *args: Any, alpha: complex) -> Tensor:
        return widened(function, *args[:3], wide(args[3]) * alpha)

    return scaled if isinstance(alpha, complex) and base.dtype == source.dtype and base.is_complex() else None


def _index_fill(base: Tensor, dim: int, index: Tensor, value: Tensor) -> Function | None:
    """PyTorch's gradient of `value` takes the distinct ids, whose count Inductor gets wrong in torch 2.11."""

    def by_mask(function: Function, *args: Any) -> Tensor:
        filled = function(*args[:3], value.detach())
        shape = [length if axis == dim % base.dim() else 1 for axis, length in enumerate(base.shape)]
        chosen = function(base.new_zeros(shape, dtype=torch.bool), dim, index, True)
        return torch.where(chosen, value.to(filled), filled)

    return by_mask if value.requires_grad and private.is_tracing() else None


def _embedding_backward(grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool) -> Function | None:
    """PyTorch's derivative ignores `scale_grad_by_freq`, and takes a padding id for a row."""

    def by_rows(function: Function, *_: Any) -> Tensor:
        ignored = index.reshape(-1, 1).long() == padding
        ids, terms = index.reshape(-1, 1).masked_fill(ignored, 0), wide(grad).reshape(index.numel(), grad.shape[-1])
        if by_frequency:
            terms = _shared_out(
                terms, ids.new_zeros(rows, 1).scatter_add(0, ids, (~ignored).to(ids.dtype)).gather(0, ids)
            )
        return function(terms.masked_fill(ignored, 0), ids[:, 0], rows, padding, False).to(grad.dtype)

    return by_rows


# For each call, which arguments are tensors, and a function that may have another way for it.
EXACT: dict[str, tuple[tuple[int, ...], Callable[..., Function | None]]] = {
    "index_reduce": ((0, 2, 3), _reduction),
    "scatter_reduce": ((0, 2, 3), _reduction),
    "index_add": ((0, 3), _index_add),
    "index_fill": ((0, 2, 3), _index_fill),
    "embedding_dense_backward": ((0, 1), _embedding_backward),
}


def _is_batched(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor, recurse=False).dim() > tensor.dim()


def _as_elements(index: Tensor, dim: int, source: Tensor) -> Tensor:
    """index_reduce's index as scatter_reduce's, which is left as it is."""
    if index.dim() == source.dim():
        return index
    return index.reshape([index.numel() if a == dim % source.dim() else 1 for a in range(source.dim())]).expand_as(
        source
    )


def _counts(shape: Sequence[int], dim: int, index: Tensor) -> Tensor:
    """How often a scatter's index names each element. An axis that it is expanded over is counted once."""
    shape = list(shape)
    for axis, (length, stride) in enumerate(zip(shape, index.stride(), strict=False)):
        if not stride and axis != dim % len(shape) and 1 < length == index.shape[axis]:
            shape[axis], index = 1, index.narrow(axis, 0, 1)
    return index.new_zeros(shape).scatter_add_(dim, index, index.new_ones(()).expand_as(index))


def _shared_out(grad: Tensor, counts: Tensor) -> Tensor:
    """A count of 0 leaves it as it is."""
    return (grad / counts.clamp(min=1).to(torch.promote_types(grad.dtype, torch.float32))).to(grad.dtype)
