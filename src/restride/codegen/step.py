"""`Step`: one launch of a kernel, as a schedule asks for it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from restride.backends.extension import Kernel
from restride.codegen.specializer import KernelSource
from restride.ir.arithmetic import INT32_LIMIT, ceil_div
from restride.ir.nodes import Node
from restride.symbolic.tracer import largest


class Tiling(NamedTuple):
    """How programs share an iteration space.

    Note [Rows, columns and outer axes]
    Every kernel sees its node's axes as three groups, each flattened into one counter. A program takes a tile of
    `height` rows by `width` columns, at one point of the remaining, outer axes.
    """

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    height: int
    width: int
    warps: int
    column_major: bool = False  # finish a block of columns, down all rows, before starting the next
    loops_over_columns: bool = False  # one program takes all the tiles of its rows
    flush: tuple[str, ...] = ()  # "row", "column": the last tile steps back to end with that side, and needs no mask
    peeled: bool = False  # only the last tile is masked: a mask that may end inside a vector would split every access
    # Where Triton cannot see which side of a tile is contiguous, a helper lays the threads along it. "crossed" is
    # "scattered" with the offsets of rows and of columns added in turn.
    loader: Literal["tile", "scattered", "crossed", "down"] = "tile"
    # Which of the rows' axes a vector may run along. Their lengths' factors are compiled in, which makes more kernels.
    vector_rows: Literal["none", "last", "all"] = "last"
    loads_whole_axis: bool = False  # the same for the indexed axis

    def outer(self, rank: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(rank) if axis not in self.rows and axis not in self.columns)


@dataclass(frozen=True)
class Step:
    """The kernel gets the node's views, and by name these `arguments` and `constants`."""

    kernel: KernelSource | Kernel  # or a back end's own, which needs no tiling
    node: Node
    tiling: Tiling
    arguments: Mapping[str, Any] = field(default_factory=dict)  # integers, views, and tuples of them
    constants: Mapping[str, Hashable] = field(default_factory=dict)
    alias: str = ""  # its name, where several schedules share the kernel. No name decides anything.
    rows: int | None = None  # how many, where that is not the size of their axes
    columns: int | None = None
    streams: int = 1  # tiles are dealt out in turn from so many stretches of the rows
    reach: int = 0  # the largest offset into `arguments`
    wide: bool = False  # count in 64 bits even if 32 would do

    @property
    def name(self) -> str:
        return self.alias or getattr(self.kernel, "name", "")

    def given(self, **values: Any) -> "Step":
        """With more arguments and, in capitals, constants."""
        constants = {name: values.pop(name) for name in list(values) if name.isupper()}
        return replace(self, arguments={**self.arguments, **values}, constants={**self.constants, **constants})

    @property
    def row_count(self) -> int:
        return self.rows or self.node.count(self.tiling.rows)

    @property
    def column_count(self) -> int:
        return self.columns or self.node.count(self.tiling.columns)

    @property
    def column_tiles(self) -> int:
        """That have programs of their own."""
        return 1 if self.tiling.loops_over_columns else ceil_div(self.column_count, self.tiling.width)

    @cached_property
    def tile_count(self) -> int:
        tiling = self.tiling
        outer = self.node.count(tiling.outer(self.node.rank))
        return outer * ceil_div(self.row_count, tiling.height) * self.column_tiles

    @property
    def wide_counts(self) -> bool:
        """Whether counters need 64 bits. They may run past their end by a tile, or by a grid."""
        node, tiling = self.node, self.tiling
        counts = (self.row_count + tiling.height, self.column_count + tiling.width, 2 * self.tile_count)
        shifted = (abs(w.start) + w.length + 2 * n for axis, n in enumerate(node.shape) if (w := node.window(axis)))
        given = (item for value in self.arguments.values() for item in (value if type(value) is tuple else (value,)))
        integers = (value for value in given if not isinstance(value, tuple))
        return self.wide or largest(*counts, *shifted, *node.shape, *integers) >= INT32_LIMIT

    @property
    def wide_offsets(self) -> bool:
        return self.wide_counts or largest(self.node.reach(), self.reach) >= INT32_LIMIT
