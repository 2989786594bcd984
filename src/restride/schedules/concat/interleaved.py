"""`interleaved_concat`: too many sources for one launch's arguments, and so narrow that they share the target's lines.

In a stack of 24 vectors along a new last axis, a tile is many rows by all 24 columns. Each column finds its own source
in the table, so lines are written whole.
"""

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, InputTable, Step, Tiling, kernel
from restride.ir.arithmetic import power_above
from restride.ir.nodes import Concat
from restride.ir.simplify import simplify
from restride.schedules.tiles import covering_width, threads

MIN_ROWS = 8  # which share each column's search of the table


def plan_interleaved_concat(node: Concat, backend: Backend) -> Step | None:
    count, length = len(node.sources), node.shape[node.axis]
    # Choosing among arguments costs the same for any element, so a stack of small ones affords half as many.
    stacked = length == count and node.target.dtype.size * node.target.strides[node.axis] < 4
    if count <= backend.max_pointer_inputs // (1 + stacked) or not shares_lines(node, length, count, backend):
        return None
    if len({source.dtype for source in node.sources}) > 1 or sum(span.length for span in node.spans) < length:
        return None
    node, rule = simplify(node), backend.tiles.interleaved_concat
    if not node.axis:
        return None
    rows, columns = tuple(range(node.axis)), tuple(range(node.axis, node.rank))
    across, elements = node.count(columns), threads(backend, rule) * rule.depth
    # Sources of one column are read down the rows, a line at a time. Wider ones are read as they are written.
    line, wide = backend.hardware.line_bytes // node.target.dtype.size, across > count
    most = max(line, backend.warp_size)
    width = min(power_above(across), elements // MIN_ROWS) if wide else covering_width(across, line, most)
    tiling = Tiling(rows, columns, max(elements // width, 1), width, rule.warps, loader="scattered" if wide else "tile")
    return Step(interleaved_concat, node, tiling, table="by_column")


def shares_lines(node: Concat, length: int, sources: int, backend: Backend) -> bool:
    """Whether so many sources, of this `length` together, each fill less than a line of the target at a stretch."""
    return length * node.target.strides[node.axis] * node.target.dtype.size < sources * backend.hardware.line_bytes


@kernel
def interleaved_concat(tile: Coordinates, target: Array, source: Array, inputs: InputTable) -> None:
    row, column = tile.rows(), tile.columns()
    mask = tile.mask(row, column)
    position = tile.coordinate(tile.axis, row, column)
    number = inputs.search(inputs.start, position)
    inputs.select(number)
    values = source.at(position - inputs.start).load(row, column, mask)
    target.store(row, column, values, mask, of=source.dtype)
