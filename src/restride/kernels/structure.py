"""Splitting a launch into what is compiled in, its structure, and what is passed to it.

Note [Structure]
Source is written from a `Structure` alone, and a structure holds no size: only ranks, tiles, types,
which strides are 0 or 1, and which numbers are multiples of a vector. So a new shape reuses a kernel.
"""

import struct
from collections.abc import Hashable, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from restride.ir.arithmetic import ceil_div, division_constants, power_below, signed
from restride.ir.dtypes import INT64, DType, accumulator
from restride.ir.reduction import Update
from restride.ir.transfer import TABLE, VECTOR_BYTES, ZEROS, Edge, View, dense_strides, power_dividing
from restride.planner.plan import Launch, Tiling

PEELED = ("strided", "fat", "keys", "arrange", "finish", "folded", "tally", "masked", "runs")


class Access(NamedTuple):
    """What a kernel knows about a view."""

    dtype: str
    strides: tuple[int | None, ...]  # 0, 1, or None where passed at run time
    linear: bool  # the row counter, unsplit, addresses it
    linear_columns: bool = False


class Number(NamedTuple):
    """What a kernel knows about an integer argument."""

    wide: bool = False
    multiple: int = 1


class Numbering(NamedTuple):
    """What a kernel knows about an index."""

    view: str
    digits: int  # 0 if its ids are the coordinate as they are
    wraps: bool
    ignores: bool = False


class Structure(NamedTuple):
    schedule: str
    template: str
    rank: int
    axis: int | None
    tiling: Tiling
    indices: tuple[Numbering, ...]
    windows: tuple[tuple[int, Edge, int], ...]  # axis, edge, elements per word
    update: Update | None
    accumulator: DType
    views: tuple[tuple[str, Access], ...]
    numbers: tuple[tuple[str, Number], ...]
    per_piece: tuple[str, ...]  # the numbers that come from the table, in the order of its columns
    options: tuple[tuple[str, Hashable], ...]
    wide_counts: bool
    wide_offsets: bool
    loops: bool  # the grid is shorter than the work
    one_column_tile: bool
    whole_columns: bool  # no column of any tile lies past the end
    peeled: bool  # only the last tile is masked: a mask that may end inside a vector would split every access


class Arguments:
    """Everything that a launch could pass, by name. The kernel takes those that its text mentions."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.wide_counts, self.wide_offsets = launch.wide_counts, launch.wide_offsets
        self.tile_count = launch.tile_count
        self.pointers: dict[str, View] = {}
        self.values: dict[str, int] = {}
        self.table: dict[str, Sequence[int]] = {}
        self._accesses: dict[str, Access] = {}
        self._numbers: dict[str, Number] = {}
        self._options = dict(launch.options)
        self._peeled = launch.schedule in PEELED and not launch.tiling.columns
        self._indices: list[Numbering] = []
        self._add_indices()
        self._add_views()
        self._add_counts()
        if launch.from_table:
            self._add_table()
        if (scalar := launch.transfer.scalar) is not None:
            self._add_scalar("scalar", scalar.real)
            if scalar.imag:
                self._add_scalar("imaginary", scalar.imag)

    def structure(self, max_programs: int) -> Structure:
        launch = self.launch
        return Structure(
            launch.schedule,
            launch.template,
            launch.transfer.rank,
            launch.transfer.axis,
            launch.tiling,
            tuple(self._indices),
            tuple((axis, w.edge, w.per_word) for axis, w in enumerate(launch.transfer.windows) if w),
            launch.transfer.update and launch.transfer.update._replace(repeatable=False),
            accumulator(launch.transfer.target.dtype),
            tuple(self._accesses.items()),
            tuple(self._numbers.items()),
            tuple(self.table),
            tuple(self._options.items()),
            self.wide_counts,
            self.wide_offsets,
            loops=self.tile_count > max_programs,
            one_column_tile=launch.column_tiles <= 1,
            whole_columns=launch.column_count == launch.tiling.width or "column" in launch.tiling.flush,
            peeled=self._peeled,
        )

    def _add(self, name: str, value: int, wide: bool, multiple: int = 1) -> None:
        self.values[name], self._numbers[name] = value, Number(wide, multiple)

    def _add_divisor(self, name: str, value: int, multiple: int = 1, wide: bool = False) -> None:
        self._add(name, value, wide or self.wide_counts, multiple)
        magic, shift = division_constants(value)
        self._add(f"{name}_magic", magic, False)
        self._add(f"{name}_shift", shift, False)

    def _add_column(self, name: str, values: Sequence[int], wide: bool, multiple: int = 1) -> None:
        self.table[name], self._numbers[name] = values, Number(wide, multiple)

    def _add_indices(self) -> None:
        indices, part, wide = self.launch.transfer.indices, self.launch.transfer.part, self.wide_offsets
        if ignores := bool(indices) and indices[0].ignored is not None:
            self._add("ignored_id", indices[0].ignored or 0, True)
        if part:
            self._add("part_start", part.start, wide)
        elif [index.steps for index in indices] == [(1,)]:
            self._indices.append(Numbering("index", 0, indices[0].wraps, ignores))
            return
        for number, index in enumerate(indices):
            name = f"index{number}"
            self._indices.append(Numbering(name, len(index.lengths), index.wraps, ignores))
            self._add(f"{name}_bound", prod(index.lengths), wide)
            for digit, (length, step) in enumerate(zip(index.lengths, index.steps, strict=True)):
                self._add_divisor(f"{name}_length{digit}", length, wide=wide)
                self._add(f"{name}_step{digit}", step, wide)

    def _add_views(self) -> None:
        launch, transfer = self.launch, self.launch.transfer
        indices = {known.view: index.view for known, index in zip(self._indices, transfer.indices, strict=True)}
        views = {"target": transfer.target, "base": transfer.base, **indices, **launch.views}
        if transfer.mask:
            views["choices"] = transfer.mask.view
        if product := transfer.product:
            views["far_ids"] = product.far and product.far.view
            self._options |= {"factors": product.rows, "tested": product.tested}
        if transfer.base and transfer.base.slot == ZEROS:
            self._options["blank"] = True
        if not launch.from_table:
            numbered = len(transfer.sources) > 1
            views |= {f"source{n}" if numbered else "source": view for n, view in enumerate(transfer.sources)}
            self._options["sources"] = len(transfer.sources)
        if transfer.spans:
            self._options["alignment"] = _join_alignment(launch)
        rows, columns = launch.tiling.rows, launch.tiling.columns
        shapes = {} if launch.from_table else {id(view): shape for view, shape in transfer.extents}
        for name, view in views.items():
            if view is None:
                continue
            strides = view.strides
            linear = not launch.by_piece and _is_linear(transfer.shape, strides, rows)
            linear_columns = not transfer.update and len(columns) > 1 and _is_linear(transfer.shape, strides, columns)
            self.pointers[name] = view
            classes = tuple(stride if stride in (0, 1) else None for stride in strides)
            self._accesses[name] = Access(view.dtype.name, classes, linear, linear_columns)
            # Triton lays a tile out for vectors wherever addresses allow, even if a ragged mask then splits
            # them into scattered elements. So alignment is claimed only as far as the length shares it.
            shape = shapes.get(id(view), transfer.shape)
            steps = [length if stride == 1 else stride for length, stride in zip(shape, strides, strict=False)]
            # Axes that one counter walks contiguously count as one.
            run = columns if linear_columns else rows if linear and launch.schedule == "transposing" else ()
            run = run if run and strides[run[-1]] == 1 else ()
            steps = [transfer.count(run) if axis in run else step for axis, step in enumerate(steps)]
            multiple = _vector_multiple(view.dtype, steps) if 1 in strides else 1
            for axis, stride in enumerate(strides):
                if stride > 1:
                    self._add(f"{name}_stride{axis}", stride, self.wide_offsets, 1 if axis in run else multiple)

    def _add_counts(self) -> None:
        launch, transfer, tiling = self.launch, self.launch.transfer, self.launch.tiling

        def multiple(axes: Sequence[int | None], *values: int) -> int:
            # A mask or a span that ends inside a vector splits it. That matters only on a contiguous axis.
            if not axes or (last := axes[-1]) is None:
                return 1
            dtypes = {view.dtype for view in (transfer.target, *transfer.sources) if view.strides[last] == 1}
            return max((_vector_multiple(dtype, values) for dtype in dtypes), default=1)

        wide = self.wide_counts
        self._add("tile_count", self.tile_count, wide)
        # Where a row is an entry or a chunk, no access spans rows, and their number's factors would only add kernels.
        apart = self._peeled or launch.schedule in ("owners", "chunks") or launch.options.get("dense") is False
        apart |= transfer.product is not None
        self._add("row_count", launch.row_count, wide, 1 if apart else multiple(tiling.rows, launch.row_count))
        self._add("column_count", launch.column_count, wide, multiple(tiling.columns, launch.column_count))
        self._add_divisor("row_tiles", ceil_div(launch.row_count, tiling.height))
        self._add_divisor("column_tiles", launch.column_tiles)
        if launch.streams > 1:
            self._add_divisor("streams", launch.streams)
            self._add("turns", self.tile_count // launch.streams, wide)
        whole_axis = [transfer.axis] if launch.schedule in ("staged", "scanned", "lines") else []
        for axis, length in enumerate(transfer.shape):
            self._add_divisor(f"length{axis}", length, multiple(whole_axis, length) if axis == transfer.axis else 1)
        if transfer.indices:
            self._add_divisor("bound", transfer.bound, multiple(whole_axis, transfer.bound), self.wide_offsets)
        starts = [span.start for span in transfer.spans]
        common = multiple([transfer.axis], *starts)
        if launch.from_table:
            self._add_column("start", starts, wide, common)
        else:
            for number, start in enumerate(starts):
                self._add(f"start{number}", start, wide, common)
        if launch.by_piece:
            rows = launch.piece_rows()
            self._add_column("row_count", rows, wide, multiple(tiling.rows, *rows))
        for axis, window in enumerate(transfer.windows):
            if window:
                self._add(f"start{axis}", window.start, wide)
                self._add(f"extent{axis}", window.length, wide)
        for name, value in launch.numbers.items():
            self._add(name, value, wide)

    def _add_table(self) -> None:
        """What differs between a join's sources. The table's first column, not listed, holds their addresses."""
        launch, transfer = self.launch, self.launch.transfer
        sources, wide = transfer.sources, self.wide_counts
        if launch.by_piece:
            tiles = [ceil_div(rows, launch.tiling.height) for rows in self.table["row_count"]]
            self._add_column("first_tile", [0, *accumulate(tiles[:-1])], wide)
        if launch.by_piece and transfer.axis:
            name, lengths = f"length{transfer.axis}", [span.length for span in transfer.spans]
            magics, shifts = zip(*map(division_constants, lengths), strict=True)
            self._add_column(name, lengths, wide)
            self._add_column(f"{name}_magic", magics, False)
            self._add_column(f"{name}_shift", shifts, False)
        columns = list(zip(*(source.strides for source in sources), strict=True))
        classes = tuple(next((n for n in (0, 1) if column.count(n) == len(column)), None) for column in columns)
        passed = {axis: column for axis, column in enumerate(columns) if classes[axis] is None}
        multiple = _vector_multiple(sources[0].dtype, [stride for column in passed.values() for stride in column])
        for axis, column in passed.items():
            self._add_column(f"source_stride{axis}", column, self.wide_offsets, multiple)
        self._accesses["source"] = Access(sources[0].dtype.name, classes, False)
        self.pointers["table"] = View(TABLE, INT64, ())
        self._add("pieces", len(sources), False)
        self._add("first_step", power_below(len(sources)), False)

    def _add_scalar(self, name: str, scalar: float) -> None:
        """Passed as its bits: a Python float would arrive as fp32."""
        dtype = accumulator(self.launch.transfer.target.dtype)
        if dtype.is_float:
            scalar = int.from_bytes(struct.pack("<d" if dtype.size == 8 else "<f", scalar), "little")
        self._add(f"{name}_bits", signed(int(scalar), 8 * dtype.size), dtype.size == 8)


def _is_linear(shape: Sequence[int], strides: Sequence[int], axes: Sequence[int]) -> bool:
    """Whether a counter over `axes`, times the stride of the last, is the offset."""
    numbering = dense_strides(shape, axes)
    return bool(strides) and all(strides[axis] == numbering[axis] * strides[axes[-1]] for axis in axes)


def _join_alignment(launch: Launch) -> int:
    """Bytes that divide the address of every contiguous run of every source, and its place in the walk."""
    transfer = launch.transfer
    assert transfer.axis is not None
    alignment = VECTOR_BYTES
    for source, span in zip(transfer.sources, transfer.spans, strict=True):
        steps = [*(s for s in source.strides if s != 1), *(edge * source.strides[transfer.axis] for edge in span)]
        alignment = power_dividing(min(alignment, source.alignment), *(step * source.dtype.size for step in steps))
    return alignment


def _vector_multiple(dtype: DType, values: Sequence[int]) -> int:
    return power_dividing(VECTOR_BYTES // dtype.size, *values)
