"""`Transfer`: the one description that every operator lowers to."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from operator import mul
from typing import NamedTuple

VECTOR_BYTES = 16  # the widest access of one thread, and so the most alignment worth knowing

# A view's slot says which buffer it lies in. A call's tensors count from 1.
RESULT, SCRATCH, TABLE = 0, -1, -2


class DType(NamedTuple):
    """An element type, by torch's name. Complex numbers arrive as pairs of reals."""

    name: str
    size: int


def word(size: int) -> DType:
    """The integer type that carries `size` bytes."""
    return DType(f"int{8 * size}", size)


INT32, INT64, FLOAT32 = word(4), word(8), DType("float32", 4)


def accumulator(dtype: DType) -> DType:
    """The type in which sums of `dtype` are formed."""
    if dtype.size >= 4:
        return dtype
    return FLOAT32 if "float" in dtype.name else INT32


class View(NamedTuple):
    """A buffer seen through strides, one per axis of the iteration space."""

    slot: int
    dtype: DType
    strides: tuple[int, ...]  # in elements
    alignment: int = VECTOR_BYTES  # bytes that divide the address of the first element
    offset: int = 0  # bytes from the buffer's address to the first element

    def strided(self, strides: Iterable[int]) -> "View":
        return View(self.slot, self.dtype, tuple(strides), self.alignment, self.offset)

    def advanced(self, elements: int) -> "View":
        step = elements * self.dtype.size
        return self._replace(alignment=power_dividing(self.alignment, step), offset=self.offset + step)


class Span(NamedTuple):
    """The part of the joined axis that one source fills."""

    start: int
    length: int


@dataclass(frozen=True)
class Transfer:
    """A walk over `shape` that carries one element from a source to the target at each point.

    Note [The special axis]
    Every view is addressed by its strides, except along `axis`, where one of these holds:

    - a lookup (`index`): the source's coordinate is the index's value, below `bound`;
    - a sum (`index` and `alpha`): the target's coordinate is, and `alpha * source` is added there.
      The target starts as `base`, or as itself without one;
    - a join (`spans`): each source fills its own span, and counts from that span's start.

    With no source at all the target is zeroed. Elements are converted to the target's type.
    """

    shape: tuple[int, ...]
    target: View
    sources: tuple[View, ...]
    axis: int | None = None
    index: View | None = None
    bound: int = 0
    alpha: float | None = None
    base: View | None = None
    spans: tuple[Span, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def source(self) -> View:
        return self.sources[0]

    @property
    def is_sum(self) -> bool:
        return self.alpha is not None

    def count(self, axes: Iterable[int]) -> int:
        return prod(self.shape[axis] for axis in axes)

    def shape_with(self, length: int) -> tuple[int, ...]:
        """The shape, with another length along the special axis."""
        shape, axis = self.shape, self.axis
        return shape if axis is None else (*shape[:axis], length, *shape[axis + 1 :])

    @cached_property
    def extents(self) -> list[tuple[View, tuple[int, ...]]]:
        """Each view with the shape that it can touch: target, sources, base, index."""
        indexed = self.shape_with(self.bound) if self.index else self.shape
        written, read = (indexed, self.shape) if self.is_sum else (self.shape, indexed)
        shapes = [self.shape_with(span.length) for span in self.spans] or [read] * len(self.sources)
        views = [(self.target, written), *zip(self.sources, shapes, strict=True)]
        return views + [(view, shape) for view, shape in ((self.base, written), (self.index, self.shape)) if view]

    def reach(self) -> int:
        """The largest offset, in elements, that any view is asked for."""
        return max(
            self.bound, *(sum(map(mul, shape, view.strides)) - sum(view.strides) for view, shape in self.extents)
        )

    def least_bytes(self) -> int:
        """Bytes that must cross the memory bus, if an index spreads as widely as it can."""
        points = prod(self.shape)
        total = 0
        for view, shape in self.extents:
            held = prod(n for n, stride in zip(shape, view.strides, strict=True) if stride)
            whole = self.base is not None and view in (self.target, self.base)
            total += (held if whole else min(held, points)) * view.dtype.size
        return total

    def reshaped(self, shape: Iterable[int], axis: int | None, change: Callable[[View], View]) -> "Transfer":
        """The same transfer over other axes: `change` says how each view sees them."""
        return replace(
            self,
            shape=tuple(shape),
            axis=axis,
            target=change(self.target),
            sources=tuple(map(change, self.sources)),
            index=self.index and change(self.index),
            base=self.base and change(self.base),
        )

    def along(self, axes: Sequence[int]) -> "Transfer":
        """Only these axes, in this order."""
        axis = None if self.axis is None else axes.index(self.axis)
        return self.reshaped((self.shape[a] for a in axes), axis, lambda v: v.strided(v.strides[a] for a in axes))


def power_dividing(most: int, *values: int) -> int:
    """The largest power of two, up to `most`, that divides all the values."""
    bits = most
    for value in values:
        bits |= value
    return bits & -bits


def dense_strides(shape: Sequence[int], axes: Iterable[int]) -> tuple[int, ...]:
    """Strides that number the points of `axes` in order, and ignore the other axes."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(list(axes)):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
