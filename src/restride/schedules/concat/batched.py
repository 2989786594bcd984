"""`batched_concat`: any number of sources in one launch. Each is cut into tiles of its own, so work is shared by bytes.

Sources of 3, 1 and 2 tiles start at tiles [0, 3, 4]. Program 5 searches those, finds the third, and takes its tile 1.
"""

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, InputTable, Step, kernel
from restride.ir.nodes import Concat
from restride.ir.simplify import simplify
from restride.schedules.copy.move import concat_alignment
from restride.schedules.tiles import flat


def plan_batched_concat(node: Concat, backend: Backend) -> Step:
    node, tiling = flat(simplify(node), backend, backend.tiles.batched_concat)
    return Step(batched_concat, node, tiling, table="by_input").given(ALIGNMENT=concat_alignment(node))


@kernel
def batched_concat(
    tile: Coordinates, target: Array, source: Array, inputs: InputTable, ALIGNMENT: tl.constexpr
) -> None:
    number = inputs.search(inputs.first_tile, tile.number)
    inputs.select(number, ALIGNMENT)
    row, column = tile.rows(row_tile=tile.number - inputs.first_tile), tile.columns()
    inside = tile.has_row(row)
    values = tl.load(source.pointers(row, column), mask=inside)
    position = inputs.start + tile.coordinate(tile.axis, row, column)
    target.at(position).store(row, column, values, inside, of=source.dtype)
