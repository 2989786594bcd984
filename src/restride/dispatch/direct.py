"""The operators as plain functions: torch's signatures, differentiable, and always our kernels."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from restride.dispatch import gradients
from restride.dispatch.invoke import exactly, integer, integers, invoke, number, tensor_list, tensors


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None) -> Tensor:
    """`torch.gather`."""
    return invoke("gather", *_indexed(input, dim, index), out=out, sparse_grad=sparse_grad)


def gather_backward(grad: Tensor, self: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    """`torch.ops.aten.gather_backward`: the gradient for `self`, of which only the shape is read."""
    tensors(grad=grad, self=self)
    if sparse_grad:  # only relabels `grad`, so there is nothing to move
        return cast(Tensor, torch.ops.aten.gather_backward(grad, self, dim, index, True))
    return scatter_add(gradients.zeros(grad, self.shape), dim, index, grad)


def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.index_select`."""
    return invoke("index_select", *_indexed(input, dim, index), out=out)


def index(input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """`input[indices]`, for ids and masks. None stands for a whole axis."""
    return invoke("index", *tensors(input=input), tensor_list("indices", indices, gaps=True))


def take(input: Tensor, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.take`."""
    return invoke("take", *tensors(input=input, index=index), out=out)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """`torch.masked_select`."""
    return invoke("masked_select", *tensors(input=input, mask=mask))


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`torch.masked_scatter`."""
    return invoke("masked_scatter", *tensors(input=input, mask=mask, source=source))


def masked_scatter_(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`Tensor.masked_scatter_`."""
    return invoke("masked_scatter_", *tensors(input=input, mask=mask, source=source))


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1, out: Tensor | None = None
) -> Tensor:
    """`torch.index_add`."""
    return invoke("index_add", *_indexed(input, dim, index, source=source), alpha=number("alpha", alpha), out=out)


def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1) -> Tensor:
    """`Tensor.index_add_`."""
    return invoke("index_add_", *_indexed(input, dim, index, source=source), alpha=number("alpha", alpha))


def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.index_reduce`."""
    return _reduce("index_reduce", _indexed(input, dim, index, source=source), reduce, include_self, out)


def index_reduce_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`Tensor.index_reduce_`."""
    return _reduce("index_reduce_", _indexed(input, dim, index, source=source), reduce, include_self)


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.index_copy`."""
    return invoke("index_copy", *_indexed(input, dim, index, source=source), out=out)


def index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`Tensor.index_copy_`."""
    return invoke("index_copy_", *_indexed(input, dim, index, source=source))


def index_fill(input: Tensor, dim: int, index: Tensor, value: Tensor | complex) -> Tensor:
    """`torch.index_fill`."""
    return invoke("index_fill", *_indexed(input, dim, index), _tensor_or_number("value", value))


def index_fill_(input: Tensor, dim: int, index: Tensor, value: Tensor | complex) -> Tensor:
    """`Tensor.index_fill_`."""
    return invoke("index_fill_", *_indexed(input, dim, index), _tensor_or_number("value", value))


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | complex | None = None,
    *,
    value: complex | None = None,
    reduce: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.scatter`."""
    return _scatter("scatter", _indexed(input, dim, index), src, value, reduce, out)


def scatter_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | complex | None = None,
    *,
    value: complex | None = None,
    reduce: str | None = None,
) -> Tensor:
    """`Tensor.scatter_`."""
    return _scatter("scatter_", _indexed(input, dim, index), src, value, reduce)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.scatter_add`."""
    return invoke("scatter_add", *_indexed(input, dim, index, src=src), out=out)


def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`Tensor.scatter_add_`."""
    return invoke("scatter_add_", *_indexed(input, dim, index, src=src))


def scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.scatter_reduce`."""
    return _reduce("scatter_reduce", _indexed(input, dim, index, src=src), reduce, include_self, out)


def scatter_reduce_(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`Tensor.scatter_reduce_`."""
    return _reduce("scatter_reduce_", _indexed(input, dim, index, src=src), reduce, include_self)


def index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """`torch.index_put`. None stands for a whole axis."""
    return _index_put("index_put", input, indices, values, accumulate)


def index_put_(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """`Tensor.index_put_`. None stands for a whole axis."""
    return _index_put("index_put_", input, indices, values, accumulate)


def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """`torch.put`."""
    return invoke("put", *tensors(input=input, index=index, source=source), exactly(bool, "accumulate", accumulate))


def put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """`Tensor.put_`."""
    return invoke("put_", *tensors(input=input, index=index, source=source), exactly(bool, "accumulate", accumulate))


def embedding_dense_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int = -1, scale_grad_by_freq: bool = False
) -> Tensor:
    """`torch.ops.aten.embedding_dense_backward`: the gradient of an embedding's table. -1 means no padding."""
    return invoke(
        "embedding_dense_backward",
        *tensors(grad_output=grad_output, indices=indices),
        integer("num_weights", num_weights),
        integer("padding_idx", padding_idx),
        exactly(bool, "scale_grad_by_freq", scale_grad_by_freq),
    )


def repeat(input: Tensor, *sizes: int | Sequence[int], repeats: Sequence[int] | None = None) -> Tensor:
    """`Tensor.repeat`: the repeats come one by one, or as one sequence."""
    if (len(sizes) > 0) == (repeats is not None):
        raise TypeError("repeat() takes the repeats once: repeat(x, 2, 3) or repeat(x, (2, 3))")
    given: Sequence[Any] = sizes if repeats is None else repeats
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        given = sizes[0]
    return invoke("repeat", *tensors(input=input), [integer("repeats", n) for n in given])


def repeat_interleave(
    input: Tensor, repeats: Tensor | int | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """`torch.repeat_interleave`."""
    tensors(input=input)
    size = None if output_size is None else integer("output_size", output_size)
    if repeats is None:
        return invoke("repeat_interleave", input, output_size=size)
    source, axis = (input.flatten(), 0) if dim is None else (input, integer("dim", dim))
    length, axis = source.size(axis), axis % source.dim()
    if isinstance(repeats, Tensor):
        if repeats.shape in ((), (1,), (length,)):
            return index_select(source, axis, repeat_interleave(repeats.expand(length), output_size=size))
    elif (times := integer("repeats", repeats)) >= 0 and size in (None, times * length):
        copies = source.unsqueeze(axis + 1).expand(*source.shape[: axis + 1], times, *source.shape[axis + 1 :])
        return clone(copies, memory_format=torch.contiguous_format).flatten(axis, axis + 1)
    return torch.repeat_interleave(input, repeats, dim, output_size=size)  # raises PyTorch's own error


def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`torch.cat`."""
    return invoke("cat", tensor_list("tensors", tensors), integer("dim", dim), out=out)


def vstack(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
    """`torch.vstack`."""
    if not (rows := tensor_list("tensors", tensors)):
        raise RuntimeError("vstack expects a non-empty list of tensors")
    return cat([row if row.dim() >= 2 else row.reshape(1, row.numel()) for row in rows], out=out)


def flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    """`torch.flip`."""
    return invoke("flip", *tensors(input=input), integers("dims", dims))


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Tensor:
    """`torch.roll`."""
    shifts, dims = (given if isinstance(given, Sequence) else [given] for given in (shifts, dims))
    return invoke("roll", *tensors(input=input), integers("shifts", shifts), integers("dims", dims))


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """`torch.pixel_shuffle`."""
    return invoke("pixel_shuffle", *tensors(input=input), integer("upscale_factor", upscale_factor))


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """`torch.pixel_unshuffle`."""
    return invoke("pixel_unshuffle", *tensors(input=input), integer("downscale_factor", downscale_factor))


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """`torch.channel_shuffle`."""
    return invoke("channel_shuffle", *tensors(input=input), integer("groups", groups))


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`torch.nn.functional.pad`."""
    fill = 0 if value is None else number("value", value)
    if isinstance(fill, complex):
        raise TypeError("argument 'value' must be a real number, not complex")
    return invoke("pad", *tensors(input=input), integers("pad", pad), exactly(str, "mode", mode), float(fill))


def clone(input: Tensor, *, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    """`torch.clone`."""
    return invoke(
        "clone", *tensors(input=input), memory_format=exactly(torch.memory_format, "memory_format", memory_format)
    )


def _indexed(input: Tensor, dim: int, index: Tensor, **others: Tensor) -> tuple[Any, ...]:
    return *tensors(input=input), integer("dim", dim), *tensors(index=index, **others)


def _tensor_or_number(name: str, value: Any) -> Tensor | complex:
    return value if isinstance(value, Tensor) else number(name, value)


def _reduce(name: str, args: tuple[Any, ...], reduce: str, include_self: bool, out: Tensor | None = None) -> Tensor:
    included = exactly(bool, "include_self", include_self)
    return invoke(name, *args, exactly(str, "reduce", reduce), include_self=included, out=out)


def _scatter(
    name: str, args: tuple[Any, ...], src: Any, value: Any, reduce: str | None, out: Tensor | None = None
) -> Tensor:
    if (src is None) == (value is None):
        raise TypeError(f"{name}() takes either src or value")
    source = number("value", value) if src is None else _tensor_or_number("src", src)
    if reduce is None:
        return invoke(name, *args, source, out=out)
    return invoke(name, *args, source, reduce=exactly(str, "reduce", reduce), out=out)


def _index_put(name: str, input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    listed, accumulates = tensor_list("indices", indices, gaps=True), exactly(bool, "accumulate", accumulate)
    return invoke(name, *tensors(input=input), listed, *tensors(values=values), accumulates)
