"""The nodes that operators lower to. Each visits the points of `shape`, and addresses its views by their strides."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from operator import mul
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from restride.ir.reduction import EXTREMES, WRITE, Update
from restride.ir.terms import Row, Term
from restride.ir.views import Index, Segments, Span, View, Window
from restride.symbolic.tracer import largest, smallest

AnyNode = TypeVar("AnyNode", bound="Node")

LISTED_PIECES = 8  # whose starts and pitches any `Concat` knows
DATA_FIELDS = ("target", "source", "sources", "base", "outputs")
VIEW_FIELDS = (*DATA_FIELDS, "mask", "indices", "gauges")


class Extent(NamedTuple):
    """A view, with the shape that it can touch."""

    view: View
    shape: tuple[int, ...]


class Output(NamedTuple):
    """One result of a node, with an accumulator of its own."""

    target: View
    term: Term
    update: Update = WRITE
    base: View | None = None  # what the target starts as; without one, itself


@dataclass(frozen=True)
class Node:
    """An iteration space. The subclasses say what happens at each point."""

    shape: tuple[int, ...]
    axis: int | None = field(default=None, init=False, repr=False)  # the one that is indexed or concatenated

    if TYPE_CHECKING:  # a field of most nodes, and the first output's in the others

        @property
        def target(self) -> View: ...

    def __str__(self) -> str:
        lines = [f"{type(self).__name__:<12} {self.shape}{'' if self.axis is None else f', along axis {self.axis}'}"]
        for name in ("target", "source", "index"):
            if views := self.views(name):
                others = f", and {len(views) - 1:,} more" if len(views) > 1 else ""
                lines.append(f"{name:<13}{views[0].dtype.name}, strides {views[0].strides}{others}")
        return "\n".join(lines)

    @cached_property
    def extents(self) -> dict[str, Extent]:
        """By the names that a kernel knows them by."""
        return {}

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_arithmetic(self) -> bool:
        return False

    @property
    def constants(self) -> tuple[float, ...]:
        """The scalars that its kernel is passed."""
        return ()

    def views(self, *names: str) -> list[View]:
        """Those whose names start with one of these."""
        return [view for name, (view, _) in self.extents.items() if name.startswith(names)]

    def window(self, axis: int) -> Window | None:
        return None

    def is_pooled(self, axis: int) -> bool:
        return False

    def index_varies(self, axis: int) -> bool:
        return any(view.strides[axis] for view in self.views("index"))

    def count(self, axes: Iterable[int]) -> int:
        return prod(self.shape[axis] for axis in axes)

    def shape_with(self, length: int) -> tuple[int, ...]:
        """The shape, with another length along `axis`."""
        shape, axis = self.shape, self.axis
        return shape if axis is None else (*shape[:axis], length, *shape[axis + 1 :])

    def reach(self) -> int:
        """The largest offset, in elements, that any view is asked for."""
        offsets = (sum(map(mul, shape, view.strides)) - sum(view.strides) for view, shape in self.extents.values())
        return largest(0, *offsets)

    def least_bytes(self) -> int:
        """Bytes that must cross the memory bus, if an index spreads as widely as it can."""
        points, total = prod(self.shape), 0
        for name, (view, shape) in self.extents.items():
            held = prod(n for n, stride in zip(shape, view.strides, strict=True) if stride)
            whole = "base" in self.extents and name.startswith(("target", "base"))
            total += (held if whole else smallest(held, points)) * view.dtype.size
        return total

    def mapped(
        self: AnyNode, change: Callable[[View], View], of: Sequence[str] = VIEW_FIELDS, **fields: Any
    ) -> AnyNode:
        """With `change` applied to the views in the fields `of`, and these other fields replaced."""
        views = {name: _mapped(getattr(self, name), change) for name in of if name in self.__dataclass_fields__}
        return replace(self, **views, **fields)

    def reshaped(self: AnyNode, shape: Iterable[int], axis: int | None, change: Callable[[View], View]) -> AnyNode:
        """The same node over other axes: `change` says how each view sees them."""
        return self.mapped(change, VIEW_FIELDS, shape=tuple(shape), **({} if self.axis is None else {"axis": axis}))

    def with_windows(self: AnyNode, windows: Iterable[Window | None]) -> AnyNode:
        return self

    def along(self: AnyNode, axes: Sequence[int]) -> AnyNode:
        """Only these axes, in this order."""
        axis = None if self.axis is None else axes.index(self.axis)
        node = self.reshaped((self.shape[a] for a in axes), axis, lambda v: v.strided(v.strides[a] for a in axes))
        return node.with_windows(map(self.window, axes))

    def half(self: AnyNode, number: int) -> AnyNode:
        """The real or the imaginary parts alone, of a node whose last axis is over the two."""
        return self.mapped(lambda view: view.advanced(number), DATA_FIELDS, shape=(*self.shape[:-1], 1))

    def _named(self, **views: View | None) -> dict[str, Extent]:
        return {name: Extent(view, self.shape) for name, view in views.items() if view}


@dataclass(frozen=True)
class Fill(Node):
    target: View
    bits: int = 0

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._named(target=self.target)

    @property
    def constants(self) -> tuple[float, ...]:
        return (self.bits,)


@dataclass(frozen=True)
class Windowed(Node):
    """`windows`, one or None for each axis, move the source's coordinates."""

    target: View
    source: View
    windows: tuple[Window | None, ...] = ()

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._both_sides()

    def _both_sides(self) -> dict[str, Extent]:
        read = tuple(window.length if (window := self.window(axis)) else n for axis, n in enumerate(self.shape))
        return {**self._named(target=self.target), "source": Extent(self.source, read)}

    def window(self, axis: int) -> Window | None:
        return self.windows[axis] if self.windows else None

    def with_windows(self: "AnyWindowed", windows: Iterable[Window | None]) -> "AnyWindowed":
        return replace(self, windows=tuple(windows)) if self.windows else self


AnyWindowed = TypeVar("AnyWindowed", bound=Windowed)


@dataclass(frozen=True)
class Copy(Windowed):
    """Elements are converted to the target's type. Past a constant window lie the bits of `padding`, or `base`."""

    padding: int | None = None
    base: View | None = None

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return {**self._both_sides(), **self._named(base=self.base)}

    @property
    def constants(self) -> tuple[float, ...]:
        return () if self.padding is None else (self.padding,)


@dataclass(frozen=True)
class WindowSum(Windowed):
    """The transpose of a `Copy`: each element of the target gets the sum of all that it would have been copied to."""

    @property
    def is_arithmetic(self) -> bool:
        return True


@dataclass(frozen=True)
class Banded(Node):
    """A copy of the points that lie within every band. The others get `base`.

    Band n holds the points at which gauge 2n less gauge 2n + 1 lies in its span. A gauge is a view with no memory,
    whose offsets are the numbers: for a triangle, the column and the row. `shift` is taken off the source's offsets.
    """

    target: View
    source: View
    base: View
    gauges: tuple[View, ...]
    bands: tuple[Span, ...]
    shift: int | None = None

    @cached_property
    def extents(self) -> dict[str, Extent]:
        gauges = _numbered("gauge", [Extent(gauge, self.shape) for gauge in self.gauges])
        return {**self._named(target=self.target, source=self.source, base=self.base), **gauges}

    def least_bytes(self) -> int:
        return 2 * prod(self.shape) * self.target.dtype.size


class Slide(NamedTuple):
    """Tap t of the window at place p lies at `p * step + t * dilation - padding` on an axis."""

    axis: int
    places: int
    taps: int
    place_stride: int  # in the source
    tap_stride: int
    step: int
    dilation: int = 1
    padding: int = 0


@dataclass(frozen=True)
class OverlapSum(Node):
    """Each element gets the sum of the taps of all sliding windows that lie on it. The source ignores their axes."""

    target: View
    source: View
    slides: tuple[Slide, ...]  # one or two

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._named(target=self.target, source=self.source)

    def reach(self) -> int:
        return super().reach() + sum(s.places * s.place_stride + s.taps * s.tap_stride for s in self.slides)

    def least_bytes(self) -> int:
        read = (
            prod(self.shape) // self.count(s.axis for s in self.slides) * prod(s.places * s.taps for s in self.slides)
        )
        return (prod(self.shape) + read) * self.target.dtype.size


@dataclass(frozen=True)
class Stack(Node):
    """Sources of one layout, each of which fills one position of `axis`."""

    axis: int = field()
    target: View
    sources: tuple[View, ...]

    @cached_property
    def extents(self) -> dict[str, Extent]:
        sources = [Extent(source, self.shape_with(1)) for source in self.sources]
        return {**self._named(target=self.target), **_numbered("source", sources)}


@dataclass(frozen=True)
class Concat(Node):
    """The call's first tensors, which have the target's type, end to end along `axis`. See Note [Pieces].

    All but `inputs` counts in bytes.
    """

    axis: int = field()
    target: View
    inputs: int
    position_bytes: int  # that one position on `axis` takes of a row
    are_matrices: bool  # the inputs and the target; if not, only their strides can address them
    alignment: int  # which divides every address, width and pitch
    max_pitch: int
    min_width: int
    starts: tuple[int, ...]  # of the first few
    pitches: tuple[int, ...]

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._named(target=self.target)

    @property
    def width(self) -> int:
        return self.shape[self.axis] * self.position_bytes

    @property
    def rows(self) -> int:
        return prod(self.shape) * self.target.dtype.size // self.width

    def least_bytes(self) -> int:
        return 2 * super().least_bytes()


@dataclass(frozen=True)
class Compact(Node):
    """The points that `mask` chooses, packed in order into a target that is made to measure.

    The packed side has the strides that it would have if every point were chosen.
    """

    target: View
    source: View
    mask: View

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._named(target=self.target, source=self.source, mask=self.mask)


@dataclass(frozen=True)
class Expand(Compact):
    """The reverse: the source is packed, and holds `capacity` bytes. Points that are not chosen get any `base`."""

    capacity: int
    base: View | None = None

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._named(target=self.target, source=self.source, base=self.base, mask=self.mask)


@dataclass(frozen=True)
class Nonzero(Node):
    """The coordinates of the points that `mask` chooses: all on the first axis, then all on the second, and so on."""

    found: View  # a plain array, made to measure
    mask: View

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._named(mask=self.mask)


@dataclass(frozen=True)
class Partition(Node):
    """Checks the `starts` of so many consecutive segments of one axis, and makes `Segments` of them.

    If it `covers` the axis, the first starts at 0 and the last ends with the axis. Otherwise one more start says where
    the last ends, and an entry that lies in none gets the key of the first or the last.
    """

    starts: View
    segment_count: int
    covers: bool
    segments: Segments
    lengths: View | None = None  # a plain array for those of the segments

    def least_bytes(self) -> int:
        return self.segment_count * self.starts.dtype.size


@dataclass(frozen=True)
class RunLengthDecode(Node):
    """Each point of one axis gets the number of the run that it lies in."""

    target: View
    ends: View  # the last must be the axis's length
    runs: int
    shortest: View  # the least of the runs' lengths, to be checked

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._named(target=self.target)


@dataclass(frozen=True)
class Indexed(Node):
    """At each point the `indices` lead to a coordinate on `axis`: the sum of where each leads, below `bound`.

    With a `part`, coordinates count from the start of that stretch, and points that lead elsewhere are left out.
    """

    axis: int = field()
    indices: tuple[Index, ...]
    part: Span | None = field(default=None, kw_only=True)

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._indices()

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

    @property
    def leaves_entries_out(self) -> bool:
        return self.part is not None or any(index.ignored is not None for index in self.indices)

    def reach(self) -> int:
        return largest(self.whole_bound, super().reach())

    def _indices(self) -> dict[str, Extent]:
        return _numbered("index", [Extent(index.view, self.shape) for index in self.indices])


@dataclass(frozen=True)
class Gather(Indexed):
    """The indices give the source's coordinate."""

    target: View
    source: View

    @cached_property
    def extents(self) -> dict[str, Extent]:
        source = Extent(self.source, self.shape_with(self.bound))
        return {**self._named(target=self.target), "source": source, **self._indices()}


@dataclass(frozen=True)
class Sort(Indexed):
    """Checks one axis of ids, copies them to `target`, and sorts them stably into dense `segments`."""

    target: View
    segments: Segments

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return {**self._named(target=self.target), **self._indices()}


@dataclass(frozen=True)
class Distinct(Indexed):
    """The different ids on one axis, in ascending order. All three are plain arrays."""

    target: View  # made to measure, as `counts` is
    row_bytes: int  # of the call's first result, for each
    inverse: View | None = None  # where in the target each entry's id is
    counts: View | None = None


@dataclass(frozen=True)
class Computed(Node):
    """Each output gets a term over the sources and the scalars. The scalars of a write are the element's bits."""

    outputs: tuple[Output, ...]
    sources: tuple[View, ...] = ()
    scalars: tuple[float, ...] = ()

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._data(self.shape, [self.shape] * len(self.sources))

    @property
    def target(self) -> View:
        return self.outputs[0].target

    @property
    def update(self) -> Update:
        return self.outputs[0].update

    @property
    def base(self) -> View | None:
        """Either all outputs have one, or none has."""
        return self.outputs[0].base

    @property
    def is_arithmetic(self) -> bool:
        return len(self.outputs) > 1 or self.update != WRITE

    @property
    def constants(self) -> tuple[float, ...]:
        return self.scalars

    def with_outputs(self: "AnyComputed", **fields: Any) -> "AnyComputed":
        return replace(self, outputs=tuple(output._replace(**fields) for output in self.outputs))

    def _data(self, written: tuple[int, ...], read: Sequence[tuple[int, ...]]) -> dict[str, Extent]:
        return {
            **_numbered("target", [Extent(output.target, written) for output in self.outputs]),
            **_numbered("source", list(map(Extent, self.sources, read))),
            **_numbered("base", [Extent(output.base, written) for output in self.outputs if output.base]),
        }


AnyComputed = TypeVar("AnyComputed", bound=Computed)


@dataclass(frozen=True)
class ScatterReduce(Computed, Indexed):
    """The indices give the targets' coordinate, and each output's `update` combines the terms that meet there.

    An axis along which the target has stride 0 is pooled: it only brings more entries.
    """

    axis: int = field()

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return {**self._data(self.target_shape, [self.shape] * len(self.sources)), **self._indices()}

    @cached_property
    def target_shape(self) -> tuple[int, ...]:
        return tuple(1 if self.is_pooled(axis) else n for axis, n in enumerate(self.shape_with(self.bound)))

    @property
    def rounds(self) -> bool:
        """Whether the order of the entries shows in the last bits."""
        return any(o.target.dtype.is_float and o.update.reduction not in ("write", *EXTREMES) for o in self.outputs)

    def is_pooled(self, axis: int) -> bool:
        return axis != self.axis and not self.target.strides[axis]

    def cut(self, axis: int, start: int, length: int) -> "ScatterReduce":
        """Into this stretch of the target alone."""

        def moved(view: View) -> View:
            return view.advanced(start * view.strides[axis])

        if axis != self.axis:
            return self.mapped(moved, shape=(*self.shape[:axis], length, *self.shape[axis + 1 :]))
        return self.mapped(moved, ["outputs"], part=Span(start + (self.part.start if self.part else 0), length))


@dataclass(frozen=True, kw_only=True)
class OverSegments(Computed, Indexed):
    """The first axis runs over entries, such as a graph's edges, whose one index is sorted into `segments`.
    Without those, the schedule sorts it.

    Each source is read at its own kind of row: at the entry, at its position in sorted order, at its key, or at what
    the index `neighbours` holds for it. So `weight[e] * x[source[e]]` reads rows ("entry", "neighbour").
    A number for a row names another source, which holds a checked id for each entry.
    """

    axis: int = field(kw_only=False)
    segments: Segments | None
    rows: tuple[Row | int, ...]
    neighbours: Index | None = None  # with one stride, for the first axis; its bound fits 32 bits
    padding: int | None = None  # the neighbour that `IsPadding` asks about
    most_rows: int = 0  # of a source that is read at another's ids

    @property
    def is_arithmetic(self) -> bool:
        return True

    def _extents(self, written: tuple[int, ...]) -> dict[str, Extent]:
        bounds: dict[Row | int, int] = {"entry": self.shape[0], "position": self.shape[0], "key": self.bound}
        bounds["neighbour"] = self.neighbours.lengths[0] if self.neighbours else 0
        read = [self.shape_with(bounds.get(row, self.most_rows)) for row in self.rows]
        return {**self._data(written, read), **self._indices()}


@dataclass(frozen=True)
class SegmentReduce(OverSegments, ScatterReduce):
    """The outputs have a row for each key, which combines that segment's terms."""

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._extents(self.target_shape)


@dataclass(frozen=True)
class EdgeMap(OverSegments):
    """The outputs have a row for each entry. Terms are added up along the axes where the targets have stride 0."""

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return self._extents(self.shape)


Move = Fill | Copy | Gather | Stack  # each element of the target is written once, with bits that are only moved


def numbered_name(name: str, number: int) -> str:
    return f"{name}{number or ''}"


def _numbered(name: str, extents: Sequence[Extent]) -> dict[str, Extent]:
    return {numbered_name(name, number): extent for number, extent in enumerate(extents)}


def _mapped(value: Any, change: Callable[[View], View]) -> Any:
    match value:
        case View():
            return change(value)
        case Index(view):
            return value._replace(view=change(view))
        case Output(target, _, _, base):
            return value._replace(target=change(target), base=base and change(base))
    return value and tuple(_mapped(item, change) for item in value)
