"""The text that depends on rank and strides: coordinates, offsets and masks. Templates call these."""

from collections.abc import Sequence

from restride.kernels.structure import Structure


def triton_type(name: str) -> str:
    """Triton's name for a torch type. A bool is a byte in memory."""
    return "uint8" if name == "bool" else name


def converted(values: str, dtype: str, to: str) -> str:
    """`values`, of torch's type `dtype`, in Triton's type `to`."""
    return f"convert(truth({values}), {to})" if dtype == "bool" else f"convert({values}, {to})"


class Addressing:
    """See Note [Rows, columns and outer axes]. Counter `row` over axes 0 and 1 splits into `row0` and `row1`."""

    def __init__(self, structure: Structure, full_tile: bool = False) -> None:
        self._full_tile = full_tile
        options = dict(structure.options)
        self._crossed = options.get("crossed", False)
        # Where Triton cannot see which side of a tile is contiguous, a helper lays the threads along it.
        across = self._crossed or options.get("scattered")
        self.loader = "load_scattered" if across else "load_down" if options.get("pieced") else "load_tile"
        self.streamed = ', eviction_policy="evict_first"' if options.get("streamed") else ""
        self._structure = structure
        self._tiling = structure.tiling
        self._views = dict(structure.views)
        self._outer = structure.tiling.outer(structure.rank)

    def walk(self, tile: str = "tile", split_rows: bool = True, scattered: bool = False) -> str:
        """Lines that turn a tile's number into its rows, its columns and their masks.

        `scattered` stores take a row to a thread. Loads in vectors would then have to be shuffled to match.
        """
        structure, tiling = self._structure, self._tiling
        parts = ["row_tile"] if structure.one_column_tile else ["column_tile", "row_tile"]
        parts = [*(reversed(parts) if tiling.slabs else parts), *(["outer"] if self._outer else [])]
        lines = []
        if "streams" in dict(structure.numbers):
            lines += _peel(tile, [("stream", "streams"), ("turn", "turns")])
            lines.append(f"dealt = tl.where(turn < turns, stream * turns + turn, {tile})")
            tile = "dealt"
        lines += _peel(tile, [(part, f"{part}s") for part in parts])
        lines += self._split("outer", self._outer)
        row_tile = tile if len(parts) == 1 else "row_tile"
        lines.append(f"row = {self._start('row', row_tile, tiling.height)} + tl.arange(0, {tiling.height})[:, None]")
        if scattered:
            lines.append("row = tl.max_contiguous(row, [1, 1])")
        if split_rows:
            lines += self._split("row", tiling.rows)
        if tiling.columns:
            first = "" if structure.one_column_tile else f"{self._start('column', 'column_tile', tiling.width)} + "
            lines.append(f"column = {first}tl.arange(0, {tiling.width})[None, :]")
            lines += self._split("column", tiling.columns)
        every = f"tl.full(({tiling.height}, 1), 1, tl.int1)"
        lines.append(f"row_inside = {every if self._full_tile or 'row' in tiling.flush else 'row < row_count'}")
        if not structure.whole_columns:
            lines.append("column_inside = column < column_count")
        return "\n".join(lines)

    def split(self, counter: str, owners: bool = False, columns: bool = False) -> str:
        """Lines that split another counter over the row axes, or the columns'.

        Owners count the special axis to its bound, and pooled axes not at all.
        """
        axes, special = self._tiling.columns if columns else self._tiling.rows, self._structure.axis
        if not owners:
            return "\n".join(self._split(counter, axes))
        counted = [axis for axis in reversed(axes) if axis == special or self._views["target"].strides[axis] != 0]
        if len(counted) == 1 < len(axes):
            return f"{counter}{special} = {counter}"
        digits = [(f"{counter}{axis}", "bound" if axis == special else f"length{axis}") for axis in counted]
        return "\n".join(_peel(counter, digits))

    def coordinate(self, axis: int, row: str = "row", column: str = "column") -> str:
        groups = ((row, self._tiling.rows), (column, self._tiling.columns), ("outer", self._outer))
        counter, axes = next(group for group in groups if axis in group[1])
        return counter if len(axes) == 1 else f"{counter}{axis}"

    def offset(
        self,
        view: str,
        at: str | None = None,
        row: str = "row",
        column: str | None = "column",
        scalar: bool = False,
        moved: Sequence[str] = (),
    ) -> str:
        """A view's offset at each point of the tile, or with no `column` at the start of each row.

        `row` and `column` name other counters, and `at` replaces the coordinate on the special axis.
        `moved` replaces those on the axes with windows.
        """
        access, rows, columns = self._views[view], self._tiling.rows, self._tiling.columns
        axes = [axis for axis in range(self._structure.rank) if column or axis not in self._tiling.columns]
        coordinates = {axis: self.coordinate(axis, row, column or "") for axis in axes}
        replaced = {axis: name for (axis, *_), name in zip(self._structure.windows, moved, strict=False)}
        if at is not None and self._structure.axis is not None:
            replaced = {self._structure.axis: at}
        # Owners are numbered by the bound, not by the walk's lengths.
        elif access.linear and row != "owner" and replaced.keys().isdisjoint(rows):
            coordinates = {axis: name for axis, name in coordinates.items() if axis not in rows} | {rows[-1]: row}
        if column and access.linear_columns and replaced.keys().isdisjoint(columns):
            coordinates = {axis: name for axis, name in coordinates.items() if axis not in columns}
            coordinates[columns[-1]] = column
        coordinates |= replaced
        moving = sorted(axis for axis in coordinates if access.strides[axis] != 0)
        terms = [coordinates[axis] + ("" if access.strides[axis] else f" * {view}_stride{axis}") for axis in moving]
        # Triton does not broadcast a store's pointers to its mask, and never a scalar.
        spanned = rows if view == "target" else (*rows, *self._tiling.columns)
        if view == "target" and at and self._structure.axis in columns and self._structure.axis not in moving:
            terms.append(f"0 * {at}")  # a target of one position
        if not scalar and not any(axis in spanned for axis in moving):
            terms.append(f"0 * {row}")
        elif self._crossed:
            # Added to the pointer after the row's, the constant steps between columns become immediate offsets.
            pairs = list(zip(terms, moving, strict=True))
            sides = ([term for term, axis in pairs if axis in side] for side in (rows, columns))
            return " + ".join(_sum(side) for side in sides if side)
        return _sum(terms)

    def load(self, view: str, offset: str, mask: str, other: str | None = None, streamed: bool = False) -> str:
        """For any view whose strides are the caller's."""
        return f"{self.loader}({view} + {offset}, mask={mask}, other={other}{', streamed=True' * streamed})"

    def inside(self, rows: str = "row_inside") -> str:
        """The mask of a whole tile, given the mask of its rows."""
        return rows if self._structure.whole_columns else f"{rows} & column_inside"

    def spans_columns(self, view: str) -> bool:
        return any(self._views[view].strides[axis] != 0 for axis in self._tiling.columns)

    def mask(self, view: str) -> str:
        """The mask of a view that is loaded only once along the axes that it is broadcast over."""
        if not self.spans_columns(view):
            return "row_inside"
        rows = any(self._views[view].strides[axis] != 0 for axis in self._tiling.rows)
        return self.inside() if rows else "None" if self._structure.whole_columns else "column_inside"

    def load_ids(
        self,
        name: str = "ids",
        dtype: str | None = None,
        mask: str | None = None,
        checked: bool = True,
        at: str | None = None,
        row: str = "row",
        scattered: bool = False,
    ) -> str:
        """Lines that set `name` to the coordinate that the indices lead to, and `name_valid` to whether they do."""
        dtype = dtype or ("tl.int64" if self._structure.wide_offsets else "tl.int32")
        lines, terms, valid = [], [], []
        for view, digits, wraps, ignores in self._structure.indices:
            own, bound = (f"{name}_{view}", f"{view}_bound") if digits else (name, "bound")
            inside = mask or self.mask(view).replace("None", "column >= 0")
            flags = ", wraps=True" * wraps + ", checked=False" * (not checked) + ", scattered=True" * scattered
            flags = f", ignored={'ignored_id' if ignores else None}{flags}"
            pointers = f"{view} + {self.offset(view, at, row)}"
            lines.append(f"{own}, {own}_valid = load_index({pointers}, {inside}, {bound}, {dtype}{flags})")
            lines += _peel(own, [(f"{own}_{digit}", f"{view}_length{digit}") for digit in reversed(range(digits))])
            terms += [f"{own}{f'_{digit}' * (digits > 1)} * {view}_step{digit}" for digit in range(digits)]
            valid.append(f"{own}_valid")
        if terms:
            lines.append(f"{name}, {name}_valid = {' + '.join(terms)}, {' & '.join(valid)}")
        if "part_start" in dict(self._structure.numbers):
            lines += [f"{name} -= part_start", f"{name}_valid &= is_below({name}, bound)"]
        return "\n".join(lines)

    def as_target(self, values: str, dtype: str) -> str:
        """`values`, of type `dtype`, as the target stores them."""
        target = self._views["target"].dtype
        if dtype.removeprefix("tl.") == target:
            return values
        return f"truth({values})" if target == "bool" else converted(values, dtype, f"tl.{target}")

    def _start(self, side: str, tile: str, size: int) -> str:
        return (
            f"tl.minimum({tile} * {size}, {side}_count - {size})" if side in self._tiling.flush else f"{tile} * {size}"
        )

    def _split(self, counter: str, axes: tuple[int, ...]) -> list[str]:
        return _peel(counter, [(f"{counter}{axis}", f"length{axis}") for axis in reversed(axes)])


def _sum(terms: list[str]) -> str:
    return f"({' + '.join(terms)})" if len(terms) > 1 else "".join(terms) or "0"


def _peel(counter: str, parts: list[tuple[str, str]]) -> list[str]:
    """Lines that take (name, length) digits off a counter, fastest first. The last needs no division."""
    lines = []
    for name, length in parts[:-1]:
        rest = parts[-1][0]
        lines.append(f"{rest}, {name} = divide({counter}, {length}, {length}_magic, {length}_shift)")
        counter = rest
    return lines
