"""The derivatives of direct calls, written in direct calls so that they can be differentiated again."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

import restride
from restride.backends import detect
from restride.runtime import private


class Input(NamedTuple):
    """What a gradient needs to know about a differentiable argument."""

    shape: torch.Size
    dtype: torch.dtype
    wanted: bool


Gradients = Sequence[Tensor | None]


class Rule(NamedTuple):
    """`backward` takes the result's gradient and the call's arguments, and returns one for each tensor but an index.

    Most operators are linear. They are their own forward derivative, and only their index is saved: the other
    tensors come as `Input`s. One that is not has a `forward` rule, and both its rules get the result first.
    """

    backward: Callable[..., Gradients]
    index_position: int | None = 2
    forward: Callable[..., Tensor] | None = None
    constant: int | None = None  # an argument that may be a number, whose derivative is 0


def gather(grad: Tensor, source: Input, dim: int, index: Tensor, sparse: bool = False) -> Gradients:
    return (restride.gather_backward(grad, zeros(grad, source.shape), dim, index, sparse),)


def index_select(grad: Tensor, source: Input, dim: int, index: Tensor) -> Gradients:
    return (restride.index_add(zeros(grad, source.shape), dim, index, grad),)


def index(grad: Tensor, source: Input, indices: list[Tensor | None]) -> Gradients:
    return (restride.index_put_(grad.new_zeros(source.shape), indices, grad, accumulate=True),)


def take(grad: Tensor, source: Input, index: Tensor) -> Gradients:
    return (restride.put(zeros(grad, source.shape), index, grad, accumulate=True),)


def masked_select(grad: Tensor, source: Input, mask: Tensor) -> Gradients:
    return (restride.masked_scatter(zeros(grad, source.shape), mask, grad).sum_to_size(source.shape),)


def masked_scatter(grad: Tensor, base: Input, mask: Tensor, source: Input) -> Gradients:
    kept = grad.masked_fill(mask, 0).sum_to_size(base.shape) if base.wanted else None
    if not source.wanted:
        return kept, None
    used = restride.masked_select(grad, mask)
    return kept, restride.cat([used, zeros(grad, (prod(source.shape) - used.shape[0],))])


def index_add(grad: Tensor, base: Input, dim: int, index: Tensor, source: Input, alpha: complex) -> Gradients:
    if not source.wanted:
        return grad, None
    rows = restride.index_select(grad, dim, index)
    return grad, rows if alpha == 1 else rows * alpha.conjugate()


def index_copy(grad: Tensor, base: Input, dim: int, index: Tensor, source: Input) -> Gradients:
    kept = restride.index_fill(grad, dim, index, 0) if base.wanted else None
    return kept, restride.index_select(grad, dim, index).reshape(source.shape) if source.wanted else None


def index_fill(grad: Tensor, base: Input, dim: int, index: Tensor, value: Input | complex) -> Gradients:
    kept = restride.index_fill(grad, dim, index, 0) if base.wanted else None
    if not isinstance(value, Input) or not value.wanted:
        return kept, None
    line = [length if axis == dim % grad.dim() else 1 for axis, length in enumerate(grad.shape)]
    filled = restride.index_fill_(grad.new_zeros(line, dtype=torch.bool), dim, index, True)
    return kept, grad.where(filled, 0).sum()


def scatter(grad: Tensor, base: Input, dim: int, index: Tensor, source: Input | complex) -> Gradients:
    kept = restride.scatter(grad, dim, index, 0) if base.wanted else None
    return kept, restride.gather(grad, dim, index) if isinstance(source, Input) and source.wanted else None


def scatter_with_reduce(*args: object) -> NoReturn:
    raise NotImplementedError("as in PyTorch, scatter with reduce= has no derivative; scatter_reduce has")


def scatter_add(grad: Tensor, base: Input, dim: int, index: Tensor, source: Input) -> Gradients:
    return grad, restride.gather(grad, dim, index) if source.wanted else None


def index_put(
    grad: Tensor, base: Input, indices: list[Tensor | None], values: Input | complex, accumulate: bool
) -> Gradients:
    kept = grad if accumulate or not base.wanted else restride.index_put(grad, indices, grad.new_zeros(()))
    if not isinstance(values, Input) or not values.wanted:
        return kept, None
    return kept, restride.index(grad, indices).sum_to_size(values.shape)


def put(grad: Tensor, base: Input, index: Tensor, source: Input, accumulate: bool) -> Gradients:
    kept = grad if accumulate or not base.wanted else restride.put(grad, index, zeros(grad, source.shape))
    return kept, restride.take(grad, index) if source.wanted else None


def embedding_backward(
    grad: Tensor, output: Input, index: Tensor, rows: int, padding: int, by_frequency: bool
) -> Gradients:
    ignored = index.reshape(-1, 1).long() == padding
    ids = index.reshape(-1, 1).masked_fill(ignored, 0)
    if by_frequency:
        grad = shared_out(grad, restride.scatter_add(zeros(ids, (rows, 1)), 0, ids, (~ignored).to(ids.dtype)))
    return (restride.index_select(grad, 0, ids[:, 0]).masked_fill(ignored, 0).view(output.shape),)


def repeat(grad: Tensor, source: Input, repeats: Sequence[int]) -> Gradients:
    lengths = (1,) * (len(repeats) - len(source.shape)) + source.shape
    copies = grad.reshape([n for pair in zip(repeats, lengths, strict=True) for n in pair])
    return (copies.sum(tuple(range(0, copies.dim(), 2))).reshape(source.shape),)


def cat(grad: Tensor, inputs: Sequence[Input], dim: int) -> Gradients:
    grads, start = [], 0
    for shape, dtype, wanted in inputs:
        length = 0 if shape == (0,) else shape[dim]
        part = grad.new_zeros(0) if shape == (0,) else grad.narrow(dim, start, length)
        grads.append((part if dtype.is_complex else part.real) if wanted else None)
        start += length
    return grads


def flip(grad: Tensor, source: Input, dims: Sequence[int]) -> Gradients:
    return (restride.flip(grad, dims),)


def roll(grad: Tensor, source: Input, shifts: Sequence[int], dims: Sequence[int]) -> Gradients:
    return (restride.roll(grad, [-shift for shift in shifts], dims),)


def pixel_shuffle(grad: Tensor, source: Input, factor: int) -> Gradients:
    return (restride.pixel_unshuffle(grad, factor),)


def pixel_unshuffle(grad: Tensor, source: Input, factor: int) -> Gradients:
    return (restride.pixel_shuffle(grad, factor),)


def channel_shuffle(grad: Tensor, source: Input, groups: int) -> Gradients:
    return (restride.channel_shuffle(grad, source.shape[1] // groups),)


def clone(grad: Tensor, source: Input, memory_format: torch.memory_format) -> Gradients:
    return (grad,)


def copy(grad: Tensor, target: Input, source: Input) -> Gradients:
    return zeros(grad, target.shape), grad


def is_plain(grad: Tensor) -> bool:
    """Whether direct calls take it. A derivative that the drop-in has too may get one batched, or under a mode."""
    backend = detect.current()
    return private.is_tracing() or (backend is not None and private.is_ordinary(grad, backend.dispatch_key))


def zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros that take no memory: a sum reads them as its base, and writes each element once."""
    return like.new_zeros(()).expand(shape)


def count(target: Tensor, dim: int, index: Tensor) -> Tensor:
    """How often a scatter's index names each element. An axis that it is expanded over is counted once."""
    shape = list(target.shape)
    for axis, (length, stride) in enumerate(zip(shape, index.stride(), strict=False)):
        if not stride and axis != dim % len(shape) and 1 < length == index.shape[axis]:
            shape[axis], index = 1, index.narrow(axis, 0, 1)
    return restride.scatter_(index.new_zeros(shape), dim, index, 1, reduce="add")


def shared_out(grad: Tensor, counts: Tensor) -> Tensor:
    """Divided by the counts, which a 16-bit type might not hold. A count of 0 leaves it as it is."""
    return (grad / counts.clamp(min=1).to(torch.promote_types(grad.dtype, torch.float32))).to(grad.dtype)


COPY = Rule(copy, index_position=None)
UNDEFINED = Rule(scatter_with_reduce, forward=scatter_with_reduce)
RULES = {
    "gather": Rule(gather),
    "index_select": Rule(index_select),
    "index": Rule(index, index_position=1),
    "take": Rule(take, index_position=1),
    "masked_select": Rule(masked_select, index_position=1),
    "masked_scatter": Rule(masked_scatter, index_position=1),
    "index_add": Rule(index_add),
    "index_copy": Rule(index_copy),
    "index_fill": Rule(index_fill, constant=3),
    "scatter": Rule(scatter, constant=3),
    "scatter_add": Rule(scatter_add),
    "index_put": Rule(index_put, index_position=1, constant=2),
    "put": Rule(put, index_position=1),
    "embedding_dense_backward": Rule(embedding_backward, index_position=1),
    "repeat": Rule(repeat, index_position=None),
    "cat": Rule(cat, index_position=None),
    "flip": Rule(flip, index_position=None),
    "roll": Rule(roll, index_position=None),
    "pixel_shuffle": Rule(pixel_shuffle, index_position=None),
    "pixel_unshuffle": Rule(pixel_unshuffle, index_position=None),
    "channel_shuffle": Rule(channel_shuffle, index_position=None),
    "clone": Rule(clone, index_position=None),
}
