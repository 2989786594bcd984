"""`tiled_atomic_scatter`: atomics in tiles of a few long rows, such as 4 by 4,096, for the chips that ask for it."""

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Ids, Reducer, Step, Terms, Tiling, kernel
from restride.ir.arithmetic import power_above
from restride.ir.nodes import ScatterReduce
from restride.schedules.scatter.entries import entry_axes

MIN_COLUMNS = 16  # a few shorter rows would not give one warp its work


def wants_atomic_tiles(node: ScatterReduce, backend: Backend) -> bool:
    has_rows = backend.preferences.atomic_tiles is not None and node.rank - 1 not in entry_axes(node)
    return has_rows and node.shape[-1] >= MIN_COLUMNS


def tiled_atomics_step(node: ScatterReduce, backend: Backend) -> Step | None:
    rule, last = backend.preferences.atomic_tiles, node.rank - 1
    if not rule or not wants_atomic_tiles(node, backend):
        return None
    rows = tuple(range(last))
    height = rule.rows * (2 if node.count(rows) >= rule.doubled_from else 1)
    width = min(power_above(node.shape[last]), rule.columns)
    return Step(tiled_atomic_scatter, node, Tiling(rows, (last,), height, width, rule.warps))


@kernel
def tiled_atomic_scatter(tile: Coordinates, target: Array, index: Ids, terms: Terms, reducer: Reducer) -> None:
    row, column = tile.rows(), tile.columns()
    ids, valid = index.load(row, column)
    live = tile.within(tile.has_row(row) & valid, column)
    values = terms.load(row, column, live)
    reducer.atomic(target.at(ids).pointers(row, column), values, live)
