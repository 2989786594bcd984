"""The same elements in another order: flip, which rot90 arrives as, roll, and the shuffles."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from restride.ir.arithmetic import dense_strides
from restride.ir.nodes import Copy
from restride.ir.views import View, Window
from restride.ops.copy import through
from restride.ops.layouts import channels_last_order, is_contiguous, looks_channels_last
from restride.ops.operand import (
    Layout,
    Lowering,
    Operand,
    parts,
    require,
    result_in_format,
    result_like,
    result_of,
    wrap_axis,
)


def flip(out: Operand | None, source: Operand, dims: Sequence[int]) -> Lowering:
    axes = {wrap_axis(dim, source.rank) for dim in dims}
    require(len(axes) == len(dims), "a dim is repeated")
    windows = [Window("reversed", 0, n) if axis in axes and n > 1 else None for axis, n in enumerate(source.shape)]
    result = result_like(out, source)
    return Lowering(result, [through(windows, result, source)])


def roll(out: Operand | None, source: Operand, shifts: Sequence[int], dims: Sequence[int] = ()) -> Lowering:
    """Without `dims`, the elements roll in row-major order."""
    require(len(shifts) == (len(dims) or 1) and (source.rank or not dims), "the shifts do not match the dims")
    result = result_of(out, source.shape, source.dtype)
    if not source.numel():
        return Lowering(result_like(out, source) if source.on_cpu and dims else result)
    if not dims:
        step = min((stride for stride, n in zip(source.strides, source.shape, strict=True) if n > 1), default=1)
        flat = source._replace(shape=(source.numel(),), strides=(step,))
        return Lowering(result, roll(result._replace(shape=flat.shape, strides=(1,)), flat, shifts, (0,)).nodes)
    totals = [0] * source.rank
    for shift, dim in zip(shifts, dims, strict=True):
        totals[wrap_axis(dim, source.rank)] += shift
    if source.on_cpu and _rolls_channels_last(source, shifts, dims):
        result = result_of(out, source.shape, source.dtype, channels_last_order(source.rank))
    windows = [
        Window("circular", shift % n, n) if shift % n else None for shift, n in zip(totals, source.shape, strict=True)
    ]
    return Lowering(result, [through(windows, result, source)])


def roll_needs_adapting(source: Layout, shifts: Sequence[int], dims: Sequence[int] = ()) -> bool:
    return not (dims or is_contiguous(source.shape, source.stride()))


def roll_arguments(source: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> tuple[Any, ...]:
    """To roll in row-major order, a tensor must have one stride in that order."""
    return source.reshape(-1).view(source.shape), shifts, dims


def pixel_shuffle(out: Operand | None, source: Operand, factor: int) -> Lowering:
    require(
        source.rank >= 3 and factor > 0 and source.shape[-3] % (factor * factor) == 0,
        "the shape does not suit the factor",
    )
    *batch, channels, height, width = source.shape
    result = result_in_format(
        out,
        source,
        (*batch, channels // (factor * factor), height * factor, width * factor),
        keeps_format=source.on_cpu,
    )
    shape, image, planes = _blocks(result, source, factor)
    return Lowering(result, [Copy(shape, image, planes)])


def pixel_unshuffle(out: Operand | None, source: Operand, factor: int) -> Lowering:
    require(source.rank >= 3 and factor > 0, "there are too few axes, or the factor is not positive")
    *batch, channels, height, width = source.shape
    require(height % factor == width % factor == 0, "the shape does not suit the factor")
    require(source.numel() or not source.on_cpu, "PyTorch returns an empty tensor in its own shape")
    result = result_in_format(
        out,
        source,
        (*batch, channels * (factor * factor), height // factor, width // factor),
        keeps_format=source.on_cpu,
    )
    shape, image, planes = _blocks(source, result, factor)
    return Lowering(result, [Copy(shape, planes, image)])


def channel_shuffle(out: Operand | None, source: Operand, groups: int) -> Lowering:
    require(source.rank > 2 and groups > 0 and source.shape[1] % groups == 0, "the shape does not suit the groups")
    require(source.numel(), "PyTorch returns an empty tensor itself")
    result = result_in_format(out, source, source.shape, keeps_format=source.on_cpu)
    size = source.shape[1] // groups
    written, read = result.strides, source.strides
    target = result.view((written[0], written[1] * groups, *written[1:]))
    view = source.view((*read[:2], read[1] * size, *read[2:]))
    shape = (source.shape[0], size, groups, *source.shape[2:], parts(source.dtype))
    return Lowering(result, [Copy(shape, target, view)])


def channel_shuffle_refusal(source: Layout, groups: int) -> str | None:
    """On a GPU, PyTorch then returns a view of the input."""
    idle = len(source.shape) > 2 and groups in (1, source.shape[1]) and is_contiguous(source.shape, source.stride())
    return "a shuffle that moves nothing" if idle else None


def _rolls_channels_last(source: Operand, shifts: Sequence[int], dims: Sequence[int]) -> bool:
    """On the CPU, PyTorch concatenates two slices for each dim, and cat picks the layout."""
    shape, strides = source.shape, source.strides
    for shift, dim in zip(shifts, dims, strict=True):
        axis = dim % source.rank
        lengths = (shift % shape[axis], -shift % shape[axis])
        if not all(looks_channels_last((*shape[:axis], n, *shape[axis + 1 :]), strides) for n in lengths):
            return False
        strides = dense_strides(shape, channels_last_order(source.rank))
    return True


def _blocks(image: Operand, planes: Operand, factor: int) -> tuple[tuple[int, ...], View, View]:
    """The pixels of `image` in square blocks, each of which is spread over the channels of `planes`."""
    *batch, channels, _, _ = image.shape
    (*image_batch, colour, down, across), (*planes_batch, plane, row, column) = image.strides, planes.strides
    shape = (*batch, channels, planes.shape[-2], factor, planes.shape[-1], factor, parts(image.dtype))
    whole = image.view((*image_batch, colour, down * factor, down, across * factor, across))
    return shape, whole, planes.view((*planes_batch, plane * (factor * factor), row, plane * factor, column, plane))
