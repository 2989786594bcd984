"""`Transfer`: the one description that every operator lowers to."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from operator import mul
from typing import Literal, NamedTuple

from restride.ir.dtypes import DType
from restride.ir.reduction import EXTREMES, WRITE, Update
from restride.ir.symbols import largest

VECTOR_BYTES = 16  # the widest access of one thread, and so the most alignment worth knowing

# A view's slot says which buffer it lies in. A call's tensors count from 1.
RESULT, SCRATCH, TABLE = 0, -1, -2
ZEROS = -3  # no buffer: a base that is known to be zero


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
    """A stretch of the special axis."""

    start: int
    length: int


class Index(NamedTuple):
    """A tensor of ids, and where on the special axis they lead.

    Ids count over `lengths` in row-major order, and each digit is worth its step. Only `put` has
    more than one digit, and only several indices together have steps other than 1.
    """

    view: View
    lengths: tuple[int, ...]
    steps: tuple[int, ...] = (1,)
    wraps: bool = False  # a negative id counts from the end
    trusted: bool = False  # an earlier call has checked the ids, and nothing else can write to them
    ignored: int | None = None  # an id whose entries an update leaves out, even if it is out of range


class Sorted(NamedTuple):
    """An update's entries in the order of their keys, as plain arrays."""

    keys: View
    order: View  # the entry at each sorted position
    edges: View  # dense: where each owner's run starts, and the last ends; else where the run starting here ends


Row = Literal["entry", "position", "key", "far"]


class Product(NamedTuple):
    """How an entry's term is made of several sources. See Note [Products]."""

    rows: tuple[Row, ...]  # for each source, what its coordinate on the special axis is
    tested: int = 0
    far: Index | None = None  # with one stride, for the special axis; its bound fits 32 bits


Edge = Literal["constant", "reflect", "replicate", "circular", "reversed"]


class Window(NamedTuple):
    """Where the source's axis lies on an axis of the walk, and what is seen past its ends."""

    edge: Edge  # "reversed" fills the axis, back to front
    start: int
    length: int
    per_word: int = 1  # elements that were packed into each word, and are reversed within it too

    @property
    def is_shift(self) -> bool:
        """Whether neighbours stay neighbours, in order, so that they may travel together."""
        return self.edge in ("constant", "circular")

    def copies(self, length: int) -> int:
        """In a fold onto an axis of `length`: how many places of the source one element may have to add up."""
        before, after = max(self.start, 0), max(self.length - self.start - length, 0)
        if self.edge == "replicate":
            return 1 + (max(before, after) if length > 1 else before + after)
        borders_meet = before + after > length - 2 * (self.edge == "reflect")
        return 3 if before and after and borders_meet else 2


class Mask(NamedTuple):
    """Booleans that choose points of the walk. One side holds only the chosen ones, packed in the walk's order."""

    view: View
    capacity: int | None = None  # bytes of a packed source; without it the target is packed, and made to measure


class Runs(NamedTuple):
    """Consecutive stretches of a walk along one axis."""

    ends: View  # the last must be the walk's length
    number: int
    least: View  # the shortest's length, to be checked


@dataclass(frozen=True)
class Transfer:
    """A walk over `shape` that carries one element from a source to the target at each point.

    Note [The special axis]
    Every view is addressed by its strides, except along `axis`, where one of these holds:

    - a lookup (`indices`): the source's coordinate is the sum of where they lead, below `bound`;
    - an update (`indices` and `update`): the target's coordinate is. The target starts as `base`, or as
      itself without one. An axis along which it has stride 0 is pooled: it only brings more entries.
      With a `part`, the target is only that stretch of the axis, and entries that lead elsewhere are left out;
    - a join (`spans`): each source fills its own span, and counts from that span's start.

    `scalar` multiplies the source, or stands in for it if there is none; in a move or a write it is then
    the element's bits. It is complex only where the elements are halves of complex numbers, with the real ones
    at even offsets. Elements are converted to the target's type.

    Note [Windows, masks and runs]
    A transfer without a special axis may have one of these instead:

    - `windows`, one or None for each axis, move the source's coordinates; a constant edge is `scalar`.
      A transfer that `folds` is the transpose: the target gets the sum of all that it would have been copied to;
    - with a `mask`, the packed side has the strides that it would have if every point were chosen. Points
      that are not chosen get `base`, if there is one;
    - with `runs` there is no source: each point gets the number of the run that it lies in.

    Note [Products]
    With a `product`, the special axis comes first, and its one index is already `sorted`. A point's term is the product
    of the sources. Each is read at the entry, at its position in sorted order, at its key, or at what a second, `far`
    index holds for it. The last `tested` sources make a factor of 0 or 1: whether the product of the others among them,
    rounded as the last one is, equals it. An update combines the terms by key. Without one they go to the entry's own
    row, and are added up along the axes where the target has stride 0.

    A transfer that is `sorted` and has no product makes that sort, and copies the ids to its target.
    """

    shape: tuple[int, ...]
    target: View
    sources: tuple[View, ...]
    axis: int | None = None
    indices: tuple[Index, ...] = ()
    update: Update | None = None
    scalar: complex | None = None
    base: View | None = None
    part: Span | None = None
    spans: tuple[Span, ...] = ()
    windows: tuple[Window | None, ...] = ()
    folds: bool = False
    mask: Mask | None = None
    runs: Runs | None = None
    sorted: Sorted | None = None
    product: Product | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def source(self) -> View:
        return self.sources[0]

    @property
    def is_arithmetic(self) -> bool:
        return self.folds or self.product is not None or self.update not in (None, WRITE)

    @property
    def rounds(self) -> bool:
        """Whether the order of an update's entries shows in its last bits."""
        exact = self.update is None or self.update.reduction in ("write", *EXTREMES)
        return self.target.dtype.is_float and not exact

    @property
    def leaves_entries_out(self) -> bool:
        return self.part is not None or any(index.ignored is not None for index in self.indices)

    def window(self, axis: int) -> Window | None:
        return self.windows[axis] if self.windows else None

    @cached_property
    def whole_bound(self) -> int:
        return 1 + sum((n - 1) * step for i in self.indices for n, step in zip(i.lengths, i.steps, strict=True))

    @property
    def bound(self) -> int:
        return self.part.length if self.part else self.whole_bound

    @property
    def has_gaps(self) -> bool:
        """Whether some coordinates below the bound belong to no id, and so must not be touched."""
        return self.whole_bound != prod(length for index in self.indices for length in index.lengths)

    def is_pooled(self, axis: int) -> bool:
        return self.update is not None and axis != self.axis and not self.target.strides[axis]

    def index_varies(self, axis: int) -> bool:
        return any(index.view.strides[axis] for index in self.indices)

    def count(self, axes: Iterable[int]) -> int:
        return prod(self.shape[axis] for axis in axes)

    def shape_with(self, length: int) -> tuple[int, ...]:
        """The shape, with another length along the special axis."""
        shape, axis = self.shape, self.axis
        return shape if axis is None else (*shape[:axis], length, *shape[axis + 1 :])

    @cached_property
    def target_shape(self) -> tuple[int, ...]:
        if self.update is None:
            return self.shape
        return tuple(1 if self.is_pooled(axis) else n for axis, n in enumerate(self.shape_with(self.bound)))

    @cached_property
    def extents(self) -> list[tuple[View, tuple[int, ...]]]:
        """Each view with the shape that it can touch: target, sources, base, mask, indices."""
        read = self.shape_with(self.bound) if self.indices and not self.update else self.shape
        if self.windows:
            read = tuple(window.length if window else n for n, window in zip(read, self.windows, strict=True))
        shapes = [self.shape_with(span.length) for span in self.spans] or [read] * len(self.sources)
        if product := self.product:
            bounds = {"key": self.bound, "far": product.far.lengths[0] if product.far else 0}
            shapes = [self.shape_with(bounds.get(row, self.shape[0])) for row in product.rows]
        views = [(self.target, self.target_shape), *zip(self.sources, shapes, strict=True)]
        views += [(self.base, self.target_shape)] if self.base else []
        views += [(self.mask.view, self.shape)] if self.mask else []
        return views + [(index.view, self.shape) for index in self.indices]

    def reach(self) -> int:
        """The largest offset, in elements, that any view is asked for."""
        offsets = (sum(map(mul, shape, view.strides)) - sum(view.strides) for view, shape in self.extents)
        return largest(self.whole_bound, *offsets)

    def least_bytes(self) -> int:
        """Bytes that must cross the memory bus, if an index spreads as widely as it can."""
        points = prod(self.shape)
        total = 0
        for view, shape in self.extents:
            held = prod(n for n, stride in zip(shape, view.strides, strict=True) if stride)
            whole = self.base is not None and view in (self.target, self.base)
            total += (held if whole else min(held, points)) * view.dtype.size
        return total

    def reshaped(
        self,
        shape: Iterable[int],
        axis: int | None,
        change: Callable[[View], View],
        windows: Iterable[Window | None] = (),
    ) -> "Transfer":
        """The same transfer over other axes: `change` says how each view sees them."""
        return replace(
            self,
            shape=tuple(shape),
            axis=axis,
            target=change(self.target),
            sources=tuple(map(change, self.sources)),
            indices=tuple(index._replace(view=change(index.view)) for index in self.indices),
            base=self.base and change(self.base),
            mask=self.mask and self.mask._replace(view=change(self.mask.view)),
            windows=tuple(windows) if any(self.windows) else (),
        )

    def half(self, number: int) -> "Transfer":
        """The real or the imaginary parts alone, of a walk whose last axis is over the two."""
        return replace(
            self,
            shape=(*self.shape[:-1], 1),
            target=self.target.advanced(number),
            sources=tuple(source.advanced(number) for source in self.sources),
            base=self.base and self.base.advanced(number),
        )

    def cut(self, axis: int, start: int, length: int) -> "Transfer":
        """An update of this stretch of the target alone."""

        def moved(view: View) -> View:
            return view.advanced(start * view.strides[axis])

        if axis != self.axis:
            return self.reshaped((*self.shape[:axis], length, *self.shape[axis + 1 :]), self.axis, moved)
        part = Span(start + (self.part.start if self.part else 0), length)
        return replace(self, target=moved(self.target), base=self.base and moved(self.base), part=part)

    def along(self, axes: Sequence[int]) -> "Transfer":
        """Only these axes, in this order."""
        axis = None if self.axis is None else axes.index(self.axis)
        shape, windows = (self.shape[a] for a in axes), map(self.window, axes)
        return self.reshaped(shape, axis, lambda view: view.strided(view.strides[a] for a in axes), windows)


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
