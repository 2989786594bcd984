"""The operators as plain functions: PyTorch's own, always with restride's kernels. See Note [Force]."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from restride.integrations import graph_operators
from restride.integrations.force import forced
from restride.runtime import private


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None) -> Tensor:
    """`torch.gather`."""
    if sparse_grad and torch.compiler.is_compiling():  # which no graph can hold
        return torch.gather(input, dim, index, sparse_grad=True, out=out)
    return _call("gather", input, dim, index, sparse_grad=sparse_grad, out=out)


def gather_backward(grad: Tensor, self: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    """`torch.ops.aten.gather_backward`: the gradient for `self`, of which only the shape is read."""
    if sparse_grad:  # only relabels `grad`, so there is nothing to move
        return cast(Tensor, torch.ops.aten.gather_backward(grad, self, dim, index, True))
    return scatter_add(grad.new_zeros(()).expand(self.shape), dim, index, grad)


def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.index_select`."""
    return _call("index_select", input, dim, index, out=out)


def index(input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """`input[indices]`, for ids and masks. None stands for a whole axis."""
    return _call("index", input, indices)


def take(input: Tensor, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.take`."""
    return _call("take", input, index, out=out)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """`torch.masked_select`."""
    return _call("masked_select", input, mask)


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`torch.masked_scatter`."""
    return _call("masked_scatter", input, mask, source)


def masked_scatter_(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`Tensor.masked_scatter_`."""
    return _call("masked_scatter_", input, mask, source)


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1, out: Tensor | None = None
) -> Tensor:
    """`torch.index_add`."""
    return _call("index_add", input, dim, index, source, alpha=alpha, out=out)


def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1) -> Tensor:
    """`Tensor.index_add_`."""
    return _call("index_add_", input, dim, index, source, alpha=alpha)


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
    return _call("index_reduce", input, dim, index, source, reduce, include_self=include_self, out=out)


def index_reduce_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`Tensor.index_reduce_`."""
    return _call("index_reduce_", input, dim, index, source, reduce, include_self=include_self)


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.index_copy`."""
    return _call("index_copy", input, dim, index, source, out=out)


def index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`Tensor.index_copy_`."""
    return _call("index_copy_", input, dim, index, source)


def index_fill(input: Tensor, dim: int, index: Tensor, value: Tensor | complex) -> Tensor:
    """`torch.index_fill`."""
    return _call("index_fill", input, dim, index, value)


def index_fill_(input: Tensor, dim: int, index: Tensor, value: Tensor | complex) -> Tensor:
    """`Tensor.index_fill_`."""
    return _call("index_fill_", input, dim, index, value)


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
    return _scatter("scatter", (input, dim, index), src, value, reduce, out)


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
    return _scatter("scatter_", (input, dim, index), src, value, reduce)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.scatter_add`."""
    return _call("scatter_add", input, dim, index, src, out=out)


def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`Tensor.scatter_add_`."""
    return _call("scatter_add_", input, dim, index, src)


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
    return _call("scatter_reduce", input, dim, index, src, reduce, include_self=include_self, out=out)


def scatter_reduce_(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`Tensor.scatter_reduce_`."""
    return _call("scatter_reduce_", input, dim, index, src, reduce, include_self=include_self)


def index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """`torch.index_put`. None stands for a whole axis."""
    return _call("index_put", input, indices, values, accumulate)


def index_put_(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """`Tensor.index_put_`. None stands for a whole axis."""
    return _call("index_put_", input, indices, values, accumulate)


def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """`torch.put`."""
    return _call("put", input, index, source, accumulate)


def put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """`Tensor.put_`."""
    return _call("put_", input, index, source, accumulate)


def embedding_dense_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int = -1, scale_grad_by_freq: bool = False
) -> Tensor:
    """`torch.ops.aten.embedding_dense_backward`: the gradient of an embedding's table. -1 means no padding."""
    return _call("embedding_dense_backward", grad_output, indices, num_weights, padding_idx, scale_grad_by_freq)


def repeat(input: Tensor, *sizes: int | Sequence[int], repeats: Sequence[int] | None = None) -> Tensor:
    """`Tensor.repeat`: the repeats come one by one, or as one sequence."""
    if (len(sizes) > 0) == (repeats is not None):
        raise TypeError("repeat() takes the repeats once: repeat(x, 2, 3) or repeat(x, (2, 3))")
    given = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    return _call("repeat", input, given if repeats is None else repeats)


def repeat_interleave(
    input: Tensor, repeats: Tensor | int | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """`torch.repeat_interleave`."""
    return _call("repeat_interleave", input, *(() if repeats is None else (repeats, dim)), output_size=output_size)


def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`torch.cat`."""
    return _call("cat", tensors, dim, out=out)


def vstack(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
    """`torch.vstack`."""
    return _call("vstack", tensors, out=out)


def flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    """`torch.flip`."""
    return _call("flip", input, dims)


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Tensor:
    """`torch.roll`."""
    return _call("roll", input, *(given if isinstance(given, Sequence) else [given] for given in (shifts, dims)))


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """`torch.pixel_shuffle`."""
    return _call("pixel_shuffle", input, upscale_factor)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """`torch.pixel_unshuffle`."""
    return _call("pixel_unshuffle", input, downscale_factor)


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """`torch.channel_shuffle`."""
    return _call("channel_shuffle", input, groups)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`torch.nn.functional.pad`."""
    return _call("pad", input, pad, mode, value)


def clone(input: Tensor, *, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    """`torch.clone`."""
    return _call("clone", input, memory_format=memory_format)


def _scatter(
    name: str, args: tuple[Any, ...], src: Any, value: Any, reduce: str | None, out: Tensor | None = None
) -> Tensor:
    if (src is None) == (value is None):
        raise TypeError(f"{name}() takes either src or value")
    return _call(name, *args, value if src is None else src, out=out, **({} if reduce is None else {"reduce": reduce}))


@private.hidden_from_dynamo
def _call(name: str, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    """Dynamo traces this function into its caller's graph. See Note [Graph operators]."""
    if not graph_operators.is_recording():
        return forced(name, *args, **kwargs) if out is None else forced(name, *args, **kwargs, out=out)
    if name.endswith("_") and args[0].is_complex():  # Inductor takes no operator that writes to complex numbers
        return cast(Tensor, args[0].copy_(_call(name[:-1], args[0].clone(), *args[1:], **kwargs)))
    result = graph_operators.call(name, *args, **kwargs)
    if out is not None and out.shape != result.shape:
        out.resize_(result.shape)
    return result if out is None else out.copy_(result)
