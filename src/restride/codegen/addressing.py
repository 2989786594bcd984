"""What kernels call for all that depends on rank and strides. See Note [Kernels]: each method expands in place.

A *counter* is a tile of row or column numbers, and must be a variable. Over several axes it is split into their
coordinates where those are first needed: `row` over axes 0 and 1 gives `row0` and `row1`.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from restride.codegen.specializer import Body, Code
from restride.codegen.structure import Access, Structure
from restride.ir.dtypes import DType
from restride.ir.nodes import numbered_name

Value = Any  # to a kernel a `tl.tensor`, and to these methods its source text


def triton_type(dtype: DType) -> Code:
    """A bool is a byte in memory."""
    return Code("tl.uint8" if dtype.name == "bool" else f"tl.{dtype.name}")


def integer_type(wide: bool) -> Code:
    return Code("tl.int64" if wide else "tl.int32")


class Coordinates:
    """A program's tile. See Note [Rows, columns and outer axes]."""

    def __init__(self, structure: Structure, body: Body, is_full: bool) -> None:
        self.structure, self.body, self._is_full, self._tiling = structure, body, is_full, structure.tiling
        self.height, self.width = structure.tiling.height, structure.tiling.width
        self.axis: Any = structure.axis
        self.rank, self.has_columns = structure.rank, bool(structure.tiling.columns)
        self.has_wide_offsets = structure.wide_offsets
        self.number: Value = Code("tile")
        self.count: Value = Code("tile_count")
        self.row_count: Value = Code("row_count")
        self.column_count: Value = Code("column_count")
        self.counter_type, self.offset_type = integer_type(structure.wide_counts), integer_type(structure.wide_offsets)

    def row_tile(self) -> Value:
        """The tile's number down the rows."""
        structure, number = self.structure, "tile"
        parts = ["row_tile"] if structure.one_column_tile else ["column_tile", "row_tile"]
        parts = parts[::-1] if self._tiling.column_major else parts
        parts += ["outer"] if self._tiling.outer(self.rank) else []
        if "streams" in dict(structure.integers):
            self.body.derive(_peeled(number, [("stream", "streams"), ("turn", "turns")]), number)
            self.body.derive("dealt = tl.where(turn < turns, stream * turns + turn, tile)", number)
            number = "dealt"
        self.body.derive(_peeled(number, [(part, f"{part}s") for part in parts]), "tile")
        return number if len(parts) == 1 else "row_tile"

    def rows(self, scattered: bool = False, row_tile: Value = None) -> Value:
        """A column of row numbers. `scattered` stores take a row to a thread, and loads had better do so too."""
        rows = f"{self._first('row', row_tile or self.row_tile(), self.height)} + tl.arange(0, {self.height})[:, None]"
        return f"tl.max_contiguous({rows}, [1, 1])" if scattered else rows

    def columns(self, singly: bool = False) -> Value:
        """A row of column numbers, or None if there are no columns. `singly` gives no thread a vector of them."""
        if not self._tiling.columns:
            return None
        columns = self.from_first_column(f"tl.arange(0, {self.width})[None, :]")
        return f"tl.multiple_of({columns}, [1, 1])" if singly else columns

    def from_first_column(self, distance: Value) -> Value:
        if self.structure.one_column_tile:
            return distance
        self.row_tile()
        return f"{self._first('column', 'column_tile', self.width)} + {distance}"

    def has_row(self, row: Value) -> Value:
        is_whole = self._is_full or "row" in self._tiling.flush
        return f"tl.full(({self.height}, 1), 1, tl.int1)" if is_whole else f"{row} < row_count"

    def within(self, rows: Value, column: Value) -> Value:
        """The mask of a whole tile, given the mask of its rows."""
        return rows if self.structure.whole_columns else f"({rows}) & ({column} < column_count)"

    def mask(self, row: Value, column: Value) -> Value:
        return self.within(self.has_row(row), column)

    def length(self, axis: int) -> Value:
        return f"length{axis}"

    def coordinate(self, axis: int, row: Value, column: Value = None, by_bin: bool = False) -> Value:
        """Bins count the indexed axis to its bound, and pooled axes not at all."""
        groups = ((row, self._tiling.rows), (column, self._tiling.columns), ("outer", self._tiling.outer(self.rank)))
        counter, axes = next(group for group in groups if axis in group[1])
        if counter == "outer":
            self.row_tile()
        if by_bin := by_bin and axes is self._tiling.rows:
            strides = dict(self.structure.views)["target"].strides
            axes = tuple(other for other in axes if other == self.axis or strides[other] != 0)
        if len(axes) == 1:
            return counter
        name = f"{counter}_bin" if by_bin else counter
        digits = [(f"{name}{a}", "bound" if by_bin and a == self.axis else f"length{a}") for a in reversed(axes)]
        self.body.derive(_peeled(counter, digits), counter)
        return f"{name}{axis}"

    def type_of(self, dtype: DType) -> Value:
        return triton_type(dtype)

    def convert(self, values: Value, dtype: DType, to: DType) -> Value:
        """PyTorch's cast, which reaches a 16-bit float through fp32."""
        if dtype == to:
            return values
        if "bool" in (dtype.name, to.name):
            return f"truth({values})" if to.name == "bool" else self.convert(f"truth({values})", DType("uint8", 1), to)
        if self.structure.interpreted and "bfloat16" in (dtype.name, to.name):
            return f"cast_by_bits({values}, {triton_type(to)})"
        through = ".to(tl.float32)" * (to.is_float and to.size == 2 and dtype.name != "float32")
        return f"({values}){through}.to({triton_type(to)})"

    def _first(self, side: str, tile: str, size: int) -> str:
        first = f"{tile} * {size}"
        return f"tl.minimum({first}, {side}_count - {size})" if side in self._tiling.flush else first


class Array:
    """A strided view, addressed by counters. In arithmetic it is its pointer."""

    def __init__(self, name: str, access: Access, tile: Coordinates) -> None:
        self.dtype, self.type, self.is_zeros = access.dtype, triton_type(access.dtype), access.is_zeros
        self._name, self._access, self._tile, self._tiling = name, access, tile, tile.structure.tiling
        self._pinned: dict[int, str] = {}

    def __repr__(self) -> str:
        return self._name

    def __add__(self, offset: Value) -> Value:
        return Code(f"({self._name} + {offset})")

    def at(self, position: Value, axis: int | None = None) -> "Array":
        """With this coordinate on `axis`, by default the node's own. None changes nothing."""
        if position is None:
            return self
        moved = copy.copy(self)
        moved._pinned = self._pinned | (
            {self._tile.axis: position} if axis is None else {axis: self._tile.body.assign("at", position)}
        )
        return moved

    def offset(self, row: Value, column: Value = None, scalar: bool = False) -> Value:
        """In elements, at each point of the tile, or with no `column` at the start of each row."""
        access, pinned, rows, columns = self._access, self._pinned, self._tiling.rows, self._tiling.columns
        by_bin = access.by_bin and not pinned
        axes, whole = {axis for axis in range(self._tile.rank) if column or axis not in columns}, {}
        sides = (rows, row, access.linear_rows and not by_bin), (columns, column, access.linear_columns)
        for side, counter, is_linear in sides:
            if counter and is_linear and pinned.keys().isdisjoint(side):  # the counter need not be split
                axes, whole[side[-1]] = axes.difference(side), counter
        known = whole | pinned
        terms = {
            axis: (known.get(axis) or self._tile.coordinate(axis, row, column, by_bin))
            + ("" if access.strides[axis] else f" * {self._name}_stride{axis}")
            for axis in sorted({*axes, *known})
            if access.strides[axis] != 0
        }
        # Triton does not broadcast a store's pointers to its mask, and never a scalar.
        is_target, zeros = self._name.startswith("target"), []
        if is_target and self._tile.axis in pinned and self._tile.axis in columns and self._tile.axis not in terms:
            zeros.append(f"0 * {pinned[self._tile.axis]}")  # a target of one position
        if not scalar and terms.keys().isdisjoint(rows if is_target else (*rows, *columns)):
            zeros.append(f"0 * {row}")
        elif self._tiling.loader == "crossed":
            # Added to the pointer after the row's, the constant steps between columns become immediate offsets.
            sums = ([term for axis, term in terms.items() if axis in side] for side in (rows, columns))
            return " + ".join(map(_sum, filter(None, sums)))
        return _sum([*terms.values(), *zeros])

    def pointers(self, row: Value, column: Value = None) -> Value:
        return f"{self._name} + {self.offset(row, column)}"

    def stride(self, axis: int) -> Value:
        return f"{self._name}_stride{axis}" if (known := self._access.strides[axis]) is None else known

    def spans_columns(self) -> bool:
        return any(self._access.strides[axis] != 0 for axis in self._tiling.columns)

    def mask(self, row: Value, column: Value) -> Value:
        """For loading it only once along the axes that it is broadcast over."""
        if not self.spans_columns():
            return self._tile.has_row(row)
        if any(self._access.strides[axis] != 0 for axis in self._tiling.rows):
            return self._tile.mask(row, column)
        return None if self._tile.structure.whole_columns else f"{column} < column_count"

    def load(
        self, row: Value, column: Value, mask: Value = None, other: Value = None, streaming: bool = False
    ) -> Value:
        """Without a `mask`, all that the tile covers. `streaming` spares the cache what is read only once."""
        if mask is None:
            mask = self.mask(row, column) if self._tiling.loader == "tile" else self._tile.mask(row, column)
        return self.load_from(self.pointers(row, column), mask, other, streaming)

    def load_from(self, pointers: Value, mask: Value, other: Value = None, streaming: bool = False) -> Value:
        loader = "scattered" if self._tiling.loader == "crossed" else self._tiling.loader
        return f"load_{loader}({pointers}, mask={mask}, other={other}{', streaming=True' * bool(streaming)})"

    def store(
        self, row: Value, column: Value, values: Value, mask: Value, of: DType | None = None, streaming: bool = False
    ) -> Value:
        """`values` are converted, if they are `of` another type."""
        values, hint = self._tile.convert(values, of or self.dtype, self.dtype), ', eviction_policy="evict_first"'
        return f"tl.store({self.pointers(row, column)}, {values}, mask={mask}{hint * bool(streaming)})"


class Ids:
    """A node's indices, as the one coordinate that they lead to."""

    def __init__(self, arrays: Sequence[Array], tile: Coordinates) -> None:
        self._arrays, self._tile, self._integers = arrays, tile, dict(tile.structure.integers)
        self.bound: Value = Code("bound")
        self.has_ignored_id, self.has_part = "ignored_id" in self._integers, "part_start" in self._integers

    def at(self, position: Value) -> "Ids":
        return Ids([array.at(position) for array in self._arrays], self._tile)

    def spans_columns(self) -> bool:
        return any(array.spans_columns() for array in self._arrays)

    def load(
        self,
        row: Value,
        column: Value = None,
        mask: Value = None,
        dtype: Value = None,
        checked: bool = True,
        scattered: bool = False,
    ) -> Value:
        """The coordinates, and whether each is one to go to. See `load_index`."""
        body, terms, valid = self._tile.body, [], []
        ignored = "ignored_id" if self.has_ignored_id else None
        for number, (array, form) in enumerate(zip(self._arrays, self._tile.structure.indices, strict=True)):
            name, inside = numbered_name("index", number), mask or array.mask(row, column) or f"{column} >= 0"
            flags = ", wraps=True" * form.wraps + ", checked=False" * (not checked) + ", scattered=True" * scattered
            given = array.pointers(row, column), inside, f"{name}_bound" if form.digits else "bound"
            loaded = f"load_index({', '.join(given)}, {dtype or self._tile.offset_type}, {ignored}{flags})"
            if not form.digits:
                return loaded
            own = f"ids_{len(body.lines)}"
            digits = [(f"{own}_{digit}", f"{name}_length{digit}") for digit in reversed(range(form.digits))]
            body.add(f"{own}, {own}_valid = {loaded}\n{_peeled(own, digits)}")
            terms += [f"{own}{f'_{n}' * (form.digits > 1)} * {name}_step{n}" for n in range(form.digits)]
            valid.append(f"{own}_valid")
        if not self.has_part:
            return " + ".join(terms), " & ".join(valid)
        within = body.assign("within", f"{' + '.join(terms)} - part_start")
        return within, f"{' & '.join(valid)} & is_below({within}, bound)"


class WindowAxis(NamedTuple):
    """A `Window`, as a kernel gets it."""

    number: int
    axis: int
    mode: str
    per_word: int
    start: Value
    length: Value


def _sum(terms: list[str]) -> str:
    return f"({' + '.join(terms)})" if len(terms) > 1 else "".join(terms) or "0"


def _peeled(counter: str, digits: list[tuple[str, str]]) -> str:
    """Lines that take (name, length) digits off a counter, fastest first. The last needs no division."""
    lines = []
    for name, length in digits[:-1]:
        rest = digits[-1][0]
        lines.append(f"{rest}, {name} = divide({counter}, {length}, {length}_magic, {length}_shift)")
        counter = rest
    return "\n".join(lines)
