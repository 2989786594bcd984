"""A tensor laid into another, or into zeros: the scatters and gradients of slice, select and diagonal; triangles."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from torch import Tensor

from restride.errors import Unsupported
from restride.ir.arithmetic import dense_strides
from restride.ir.dtypes import INT32
from restride.ir.nodes import Banded
from restride.ir.views import VECTOR_BYTES, ZEROS, Span, View, Window
from restride.ops.copy import through
from restride.ops.entries import require_some
from restride.ops.layouts import is_dense
from restride.ops.operand import Layout, Lowering, Operand, parts, require, result_like, result_of, wrap_axis
from restride.symbolic.formula import INT64_MAX
from restride.symbolic.tracer import largest, smallest

MIN_SCALAR_BYTES = 4  # such elements move at the floor even one by one
MAX_RAGGED_RATIO = 3  # of the whole to the part
MAX_DIAGONAL = 8  # for each byte of an element; in a larger matrix, PyTorch's second pass costs next to nothing
STEPPED = "a step other than 1"


def slice_scatter(
    out: None,
    base: Operand,
    source: Operand,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Lowering:
    return _sliced(result_like(None, base), base, source, dim, start or 0, INT64_MAX if end is None else end)


def slice_backward(
    out: None, grad: Operand, shape: Sequence[int], dim: int, start: int, end: int, step: int
) -> Lowering:
    return _sliced(_new(shape, grad), None, grad, dim, start, end)


def select_scatter(out: None, base: Operand, source: Operand, dim: int, index: int) -> Lowering:
    return _selected(result_like(None, base), base, source, dim, index)


def select_backward(out: None, grad: Operand, shape: Sequence[int], dim: int, index: int) -> Lowering:
    return _selected(_new(shape, grad), None, grad, dim, index)


def diagonal_scatter(
    out: None, base: Operand, source: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Lowering:
    return _on_diagonal(result_like(None, base), base, source, offset, dim1, dim2)


def diagonal_backward(out: None, grad: Operand, shape: Sequence[int], offset: int, dim1: int, dim2: int) -> Lowering:
    return _on_diagonal(_new(shape, grad), None, grad, offset, dim1, dim2)


def tril(out: None, source: Operand, diagonal: int = 0) -> Lowering:
    return _triangle(source, -INT64_MAX, diagonal)


def triu(out: None, source: Operand, diagonal: int = 0) -> Lowering:
    return _triangle(source, diagonal, INT64_MAX)


def whole_base(base: Tensor, *rest: Any) -> tuple[Any, ...]:
    """PyTorch's result is a copy of the base's whole storage, which `as_strided` may then read."""
    if base.untyped_storage().nbytes() != base.nbytes or not is_dense(base.shape, base.stride()):
        raise Unsupported("a base that is only a part of its storage")
    return base, *rest


def slice_scatter_refusal(
    base: Layout, source: Layout, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> str | None:
    return None if step == 1 else STEPPED


def slice_backward_refusal(grad: Layout, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> str | None:
    return None if step == 1 else STEPPED


def scatter_bytes(base: Layout, source: Layout, dim: int = 0, *_: Any) -> int:
    return backward_bytes(source, base.shape, dim)


def backward_bytes(part: Layout, shape: Sequence[int], dim: int, *_: Any) -> int:
    """Narrow elements that fit no vectors take us longer than PyTorch's fill, which only a large part makes up for."""
    size, whole = part.dtype.itemsize, prod(shape)
    is_ragged = size < MIN_SCALAR_BYTES and shape and prod(shape[dim % len(shape) + 1 :]) * size % VECTOR_BYTES
    return 0 if is_ragged and whole > MAX_RAGGED_RATIO * part.numel() else whole * size


def diagonal_scatter_bytes(base: Layout, source: Layout, *_: Any) -> int:
    return diagonal_backward_bytes(source, base.shape)


def diagonal_backward_bytes(part: Layout, shape: Sequence[int], *_: Any) -> int:
    size, whole = part.dtype.itemsize, prod(shape)
    return whole * size if whole <= MAX_DIAGONAL * min(size, MIN_SCALAR_BYTES) * part.numel() else 0


def gauge(strides: Sequence[int]) -> View:
    """See `Banded`. Both halves of a complex number have the same."""
    return View(ZEROS, INT32, (*strides, 0))


def _new(shape: Sequence[int], grad: Operand) -> Operand:
    require(all(length >= 0 for length in shape), "a length is negative")
    return result_of(None, shape, grad.dtype)


def _sliced(result: Operand, base: Operand | None, source: Operand, dim: int, start: int, end: int) -> Lowering:
    require(result.rank, "the tensor is 0-d")
    length = result.shape[axis := wrap_axis(dim, result.rank)]
    start, end = (smallest(largest(place + length if place < 0 else place, 0), length) for place in (start, end))
    shape = (*result.shape[:axis], largest(end - start, 0), *result.shape[axis + 1 :])
    _require_part(source, shape, result)
    windows = [Window("constant", start, shape[axis]) if other == axis else None for other in range(result.rank)]
    copy = through(windows, result, source)
    return Lowering(result, [replace(copy, base=base.view()) if base else replace(copy, padding=0)])


def _selected(result: Operand, base: Operand | None, source: Operand, dim: int, index: int) -> Lowering:
    require(result.rank == source.rank + 1, "the source has the wrong shape")
    length = result.shape[axis := wrap_axis(dim, result.rank)]
    require(-length <= index < length, "the index is out of range")
    shape, strides = source.shape, source.strides
    # With the stride of the axes inside it, the new axis merges with them.
    inner = shape[axis] * strides[axis] if axis < source.rank else 1
    source = source._replace(shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], inner, *strides[axis:]))
    return _sliced(result, base, source, axis, index % length, index % length + 1)


def _on_diagonal(result: Operand, base: Operand | None, source: Operand, offset: int, dim1: int, dim2: int) -> Lowering:
    down, across = wrap_axis(dim1, result.rank), wrap_axis(dim2, result.rank)
    require(down != across, "the two dims are one")
    others = [axis for axis in range(result.rank) if axis not in (down, across)]
    length = smallest(result.shape[down] + smallest(offset, 0), result.shape[across] - largest(offset, 0))
    _require_part(source, (*(result.shape[axis] for axis in others), largest(length, 0)), result)
    # The smaller of its two coordinates is an element's place on the diagonal.
    strides = dict(zip((*others, down if offset >= 0 else across), source.strides, strict=True))
    return _banded(
        result, base, source.view([strides.get(axis, 0) for axis in range(result.rank)]), down, across, Span(offset, 1)
    )


def _triangle(source: Operand, lowest: int, highest: int) -> Lowering:
    require(source.rank >= 2, "the tensor is not a matrix")
    rows, columns = source.shape[-2:]
    lowest, highest = (smallest(largest(diagonal, -rows), columns) for diagonal in (lowest, highest))
    result, band = result_of(None, source.shape, source.dtype), Span(lowest, highest - lowest + 1)
    return _banded(result, None, source.view(), source.rank - 2, source.rank - 1, band)


def _banded(result: Operand, base: Operand | None, source: View, down: int, across: int, band: Span) -> Lowering:
    target, gauges = result.view(), tuple(gauge(dense_strides(result.shape, [axis])) for axis in (across, down))
    around = base.view() if base else target._replace(slot=ZEROS)
    return Lowering(result, [Banded((*result.shape, parts(result.dtype)), target, source, around, gauges, (band,))])


def _require_part(source: Operand, shape: tuple[int, ...], result: Operand) -> None:
    require((source.shape, source.dtype) == (shape, result.dtype), "the source has the wrong shape or dtype")
    require_some(*shape)
