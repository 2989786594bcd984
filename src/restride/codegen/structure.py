"""Splitting a step into what is compiled in, its structure, and what is passed to it.

Note [Structure]
Source is written from a `Structure` alone, and a structure holds no size: only ranks, tiles, types, terms,
which strides are 0 or 1, and which numbers are multiples of a vector. So a new shape reuses a kernel.
"""

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, NamedTuple

from restride.codegen.specializer import KernelSource
from restride.codegen.step import Step, Tiling
from restride.ir.arithmetic import ceil_div, dense_strides, division_constants, power_dividing
from restride.ir.dtypes import DType, accumulator, bits_of
from restride.ir.nodes import Computed, Indexed, OverSegments, ScatterReduce, numbered_name
from restride.ir.reduction import Update
from restride.ir.terms import Row, Term
from restride.ir.views import VECTOR_BYTES, ZEROS, View, WindowMode
from restride.symbolic.tracer import largest


class Access(NamedTuple):
    """What a kernel knows about a view."""

    dtype: DType
    strides: tuple[int | None, ...]  # 0, 1, or None where passed at run time
    linear_rows: bool = False  # the row counter, unsplit, addresses it
    linear_columns: bool = False
    is_zeros: bool = False
    by_bin: bool = False  # it is shaped like a scatter's target, whose rows are bins and not entries


class Integer(NamedTuple):
    """What a kernel knows about an integer argument."""

    wide: bool = False
    multiple: int = 1


class IndexForm(NamedTuple):
    """What a kernel knows about an index."""

    digits: int  # 0 if its ids are the coordinate as they are
    wraps: bool


class Structure(NamedTuple):
    name: str
    kernel: KernelSource
    rank: int
    axis: int | None
    tiling: Tiling
    indices: tuple[IndexForm, ...]
    windows: tuple[tuple[int, WindowMode, int], ...]  # axis, mode, elements per word
    outputs: tuple[tuple[Term, Update], ...]
    rows: tuple[Row | int, ...] | None
    scalar_type: DType | None
    views: tuple[tuple[str, Access], ...]
    groups: tuple[tuple[str, Any], ...]  # for each argument that is a tuple, its items' names
    integers: tuple[tuple[str, Integer], ...]
    constants: tuple[tuple[str, Hashable], ...]
    wide_counts: bool
    wide_offsets: bool
    loops: bool  # the grid is shorter than the work
    one_column_tile: bool
    whole_columns: bool  # no column of any tile lies past the end
    interpreted: bool


class Arguments:
    """Everything that a step could pass, by name. Its kernel takes those that its text mentions."""

    def __init__(self, step: Step) -> None:
        self.step, self.node = step, step.node
        self.wide_counts, self.wide_offsets = step.wide_counts, step.wide_offsets
        self.pointers: dict[str, View] = {}
        self.values: dict[str, int] = {}
        self._accesses: dict[str, Access] = {}
        self._integers: dict[str, Integer] = {}
        self._indices = self._add_indices(self.node) if isinstance(self.node, Indexed) else ()
        for name, (view, shape) in self.node.extents.items():
            self._add_view(name, view, shape)
        self._add_counts()
        if isinstance(self.node, OverSegments) and self.node.padding is not None:
            self._add("padding", self.node.padding, False)
        given = ((name, self._add_argument(name, value)) for name, value in step.arguments.items())
        self._groups = tuple((name, names) for name, names in given if names != name)
        self._scalar_type = accumulator(self.node.target.dtype) if self.node.constants else None
        for number, scalar in enumerate(self.node.constants):
            self._add_scalar(numbered_name("scalar", number), scalar)

    def structure(self, max_programs: int, interpreted: bool) -> Structure:
        step, node = self.step, self.node
        assert isinstance(step.kernel, KernelSource)
        outputs = node.outputs if isinstance(node, Computed) else ()
        return Structure(
            step.name,
            step.kernel,
            node.rank,
            node.axis,
            step.tiling,
            self._indices,
            tuple((axis, w.mode, w.per_word) for axis in range(node.rank) if (w := node.window(axis))),
            tuple((output.term, output.update._replace(repeatable=False)) for output in outputs),
            node.rows if isinstance(node, OverSegments) else None,
            self._scalar_type,
            tuple(self._accesses.items()),
            self._groups,
            tuple(self._integers.items()),
            tuple(step.constants.items()),
            self.wide_counts,
            self.wide_offsets,
            loops=step.tile_count > max_programs,
            one_column_tile=step.column_tiles <= 1,
            whole_columns=step.column_count == step.tiling.width or "column" in step.tiling.flush,
            interpreted=interpreted,
        )

    def _add(self, name: str, value: int, wide: bool, multiple: int = 1) -> None:
        self.values[name], self._integers[name] = value, Integer(wide, multiple)

    def _add_divisor(self, name: str, value: int, multiple: int = 1, wide: bool = False) -> None:
        self._add(name, value, wide or self.wide_counts, multiple)
        magic, shift = division_constants(value)
        self._add(f"{name}_magic", magic, False)
        self._add(f"{name}_shift", shift, False)

    def _add_argument(self, name: str, value: Any) -> Any:
        """Returns its name, or for a tuple theirs."""
        if isinstance(value, View):
            self._add_view(name, value, self.node.shape)
        elif isinstance(value, tuple):
            return tuple(self._add_argument(f"{name}_{number}", item) for number, item in enumerate(value))
        else:
            self._add(name, value, self.wide_counts)
        return name

    def _add_indices(self, node: Indexed) -> tuple[IndexForm, ...]:
        indices, wide = node.indices, self.wide_offsets
        whole_axis = [node.axis] * self.step.tiling.loads_whole_axis
        self._add_divisor("bound", node.bound, self._multiple(whole_axis, node.bound), wide)
        if indices[0].ignored is not None:
            self._add("ignored_id", indices[0].ignored, True)
        if node.part:
            self._add("part_start", node.part.start, wide)
        elif [index.steps for index in indices] == [(1,)]:
            return (IndexForm(0, indices[0].wraps),)
        for number, index in enumerate(indices):
            name = numbered_name("index", number)
            self._add(f"{name}_bound", prod(index.lengths), wide)
            for digit, (length, step) in enumerate(zip(index.lengths, index.steps, strict=True)):
                self._add_divisor(f"{name}_length{digit}", length, wide=wide)
                self._add(f"{name}_step{digit}", step, wide)
        return tuple(IndexForm(len(index.lengths), index.wraps) for index in indices)

    def _add_view(self, name: str, view: View, shape: tuple[int, ...]) -> None:
        node, tiling, strides = self.node, self.step.tiling, view.strides
        scatters = isinstance(node, ScatterReduce)
        linear_rows = _is_linear(node.shape, strides, tiling.rows)
        linear_columns = not scatters and len(tiling.columns) > 1 and _is_linear(node.shape, strides, tiling.columns)
        classes = tuple(stride if stride in (0, 1) else None for stride in strides)
        by_bin = scatters and name.startswith(("target", "base"))
        self.pointers[name] = view
        self._accesses[name] = Access(view.dtype, classes, linear_rows, linear_columns, view.slot == ZEROS, by_bin)
        # Triton lays a tile out for vectors wherever addresses allow, even if a ragged mask then splits
        # them into scattered elements. So alignment is claimed only as far as the length shares it.
        steps = [length if stride == 1 else stride for length, stride in zip(shape, strides, strict=False)]
        # Axes that one counter steps through contiguously count as one.
        run = tiling.columns if linear_columns else tiling.rows if linear_rows and tiling.vector_rows == "all" else ()
        run = run if run and strides[run[-1]] == 1 else ()
        steps = [node.count(run) if axis in run else step for axis, step in enumerate(steps)]
        multiple = self._vector_multiple(view.dtype, steps) if 1 in strides else 1
        for axis, stride in enumerate(strides):
            if stride > 1:
                self._add(f"{name}_stride{axis}", stride, self.wide_offsets, 1 if axis in run else multiple)

    def _multiple(self, axes: Sequence[int], *values: int) -> int:
        """A mask that ends inside a vector splits it. That matters only on a contiguous axis."""
        dtypes = {view.dtype for view in self.node.views("target", "source") if axes and view.strides[axes[-1]] == 1}
        return max((self._vector_multiple(dtype, values) for dtype in dtypes), default=1)

    def _vector_multiple(self, dtype: DType, values: Sequence[int]) -> int:
        """An indexed axis has two lengths that change with the data. So where it is the last, a part of a vector counts
        as none: each class of one length would have a kernel for each of the other."""
        most = VECTOR_BYTES // dtype.size
        multiple = power_dividing(most, *values)
        return largest(multiple // most * most, 1) if self.node.axis == self.node.rank - 1 else multiple

    def _add_counts(self) -> None:
        step, node, tiling, wide = self.step, self.node, self.step.tiling, self.wide_counts
        self._add("tile_count", step.tile_count, wide)
        rows = () if tiling.peeled or tiling.vector_rows == "none" else tiling.rows
        self._add("row_count", step.row_count, wide, self._multiple(rows, step.row_count))
        self._add("column_count", step.column_count, wide, self._multiple(tiling.columns, step.column_count))
        self._add_divisor("row_tiles", ceil_div(step.row_count, tiling.height))
        self._add_divisor("column_tiles", step.column_tiles)
        if step.streams > 1:
            self._add_divisor("streams", step.streams)
            self._add("turns", step.tile_count // step.streams, wide)
        for axis, length in enumerate(node.shape):
            whole_axis = [axis] * (tiling.loads_whole_axis and axis == node.axis)
            self._add_divisor(f"length{axis}", length, self._multiple(whole_axis, length))
            if window := node.window(axis):
                self._add(f"window_start{axis}", window.start, wide)
                self._add(f"window_length{axis}", window.length, wide)

    def _add_scalar(self, name: str, scalar: float) -> None:
        """Passed as its bits: a Python float would arrive as fp32."""
        dtype = accumulator(self.node.target.dtype)
        self._add(f"{name}_bits", bits_of(scalar, dtype), dtype.size == 8)


def _is_linear(shape: Sequence[int], strides: Sequence[int], axes: Sequence[int]) -> bool:
    """Whether a counter over `axes`, times the stride of the last, is the offset."""
    numbering = dense_strides(shape, axes)
    return bool(strides) and all(strides[axis] == numbering[axis] * strides[axes[-1]] for axis in axes)
