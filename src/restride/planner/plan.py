"""What the planner decides: a list of launches, and the scratch memory between them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from restride.backends.extension import Kernel
from restride.backends.profile import Backend
from restride.ir.arithmetic import INT32_LIMIT, ceil_div
from restride.ir.dtypes import DType
from restride.ir.symbols import largest
from restride.ir.transfer import SCRATCH, Transfer, View

SCRATCH_ALIGNMENT = 256  # no two scratch arrays share a cache line
MIN_STREAMED = 2  # caches; a fair part of anything smaller is still there for the next operator


class Tiling(NamedTuple):
    """How programs share an iteration space.

    Note [Rows, columns and outer axes]
    Every kernel sees its axes as three groups, each flattened into one counter. A program takes
    `height` rows by `width` columns, at one point of the remaining, outer axes.
    """

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    height: int
    width: int
    warps: int
    slabs: bool = False  # finish a slab of columns, down all rows, before starting the next
    flush: tuple[str, ...] = ()  # "row", "column": the last tile steps back to end with that side, and needs no mask

    def outer(self, rank: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(rank) if axis not in self.rows and axis not in self.columns)


@dataclass(frozen=True)
class Launch:
    """One kernel launch. The template's own inputs, beside the transfer's, are given by name."""

    schedule: str
    template: str
    transfer: Transfer
    tiling: Tiling
    views: Mapping[str, View] = field(default_factory=dict)
    numbers: Mapping[str, int] = field(default_factory=dict)  # known at run time
    options: Mapping[str, Hashable] = field(default_factory=dict)  # compiled in
    rows: int | None = None  # how many, where that is not the size of their axes
    columns: int | None = None
    streams: int = 1  # tiles are dealt out in turn from so many stretches of the walk
    reach: int = 0  # the largest offset into `views`
    wide: bool = False  # count in 64 bits even if 32 would do
    kernel: Kernel | None = None  # a back end's own, in place of the template and the tiling

    def streamed(self, passing_bytes: int, backend: Backend) -> "Launch":
        """What passes once, and is too large for the cache anyway, should not push out what is used again."""
        if passing_bytes <= MIN_STREAMED * backend.cache_bytes:
            return self
        return replace(self, options={**self.options, "streamed": True})

    @property
    def row_count(self) -> int:
        return self.rows or self.transfer.count(self.tiling.rows)

    @property
    def column_count(self) -> int:
        return self.columns or self.transfer.count(self.tiling.columns)

    @property
    def from_table(self) -> bool:
        return self.template in ("table", "interleaved")

    @property
    def by_piece(self) -> bool:
        """Whether each source of a join is tiled on its own."""
        return self.template == "table"

    @property
    def column_tiles(self) -> int:
        """That have programs of their own."""
        return 1 if self.template in ("whole_rows", "dots") else ceil_div(self.column_count, self.tiling.width)

    def piece_rows(self) -> list[int]:
        transfer = self.transfer
        per_position = transfer.count(axis for axis in self.tiling.rows if axis != transfer.axis)
        return [per_position * span.length for span in transfer.spans]

    @cached_property
    def tile_count(self) -> int:
        tiling = self.tiling
        if self.by_piece:
            return sum(ceil_div(rows, tiling.height) for rows in self.piece_rows())
        outer = self.transfer.count(tiling.outer(self.transfer.rank))
        return outer * ceil_div(self.row_count, tiling.height) * self.column_tiles

    @property
    def wide_counts(self) -> bool:
        """Whether counters need 64 bits. They may run past their end by a tile, or by a grid."""
        counts = (self.row_count + self.tiling.height, self.column_count + self.tiling.width, 2 * self.tile_count)
        shifted = (
            abs(w.start) + w.length + 2 * self.transfer.shape[a] for a, w in enumerate(self.transfer.windows) if w
        )
        return self.wide or largest(*counts, *shifted, *self.transfer.shape, *self.numbers.values()) >= INT32_LIMIT

    @property
    def wide_offsets(self) -> bool:
        return self.wide_counts or largest(self.transfer.reach(), self.reach) >= INT32_LIMIT


class Measure(NamedTuple):
    """For a result that is made to measure: the steps before the last count its rows, and the host reads that."""

    rows: View
    row_bytes: int


@dataclass
class Plan:
    backend: Backend
    steps: list[Launch] = field(default_factory=list)
    scratch_bytes: int = 0
    measure: Measure | None = None

    def scratch(self, dtype: DType, length: int, strides: tuple[int, ...] = ()) -> View:
        """Reserve an array that lives for the length of the call."""
        view = View(SCRATCH, dtype, strides, offset=self.scratch_bytes)
        self.scratch_bytes += ceil_div(length * dtype.size, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return view

    def follow_with(self, other: "Plan") -> None:
        """Its steps come next, and use the same scratch."""
        self.steps += other.steps
        self.scratch_bytes = max(self.scratch_bytes, other.scratch_bytes)

    @property
    def schedule(self) -> str:
        """The steps' names in order, as the log and the benchmark print them."""
        return "+".join(dict.fromkeys(step.schedule for step in self.steps)) or "empty"
