"""`row_loop_gather`: a program for each row that is gathered, for the chips that ask for it.

With blocks of 4,096, a row of 10,000 words takes its program three turns.
"""

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Ids, Step, Tiling, kernel
from restride.codegen.helpers import multiple_of
from restride.ir.arithmetic import power_above
from restride.ir.nodes import Gather
from restride.ir.views import VECTOR_BYTES


def plan_row_loop_gather(node: Gather, backend: Backend) -> Step | None:
    last, block = node.rank - 1, backend.preferences.row_block
    if not block or last == node.axis or node.index_varies(last) or node.source.strides[last] != 1:
        return None
    width = min(power_above(node.shape[last]), block)
    warps = max(width * node.target.dtype.size // (VECTOR_BYTES * backend.warp_size), 1)
    return Step(row_loop_gather, node, Tiling(tuple(range(last)), (last,), 1, width, warps, loops_over_columns=True))


@kernel
def row_loop_gather(tile: Coordinates, target: Array, source: Array, index: Ids) -> None:
    row = tile.rows()
    ids, _ = index.load(row)
    done = tl.cast(0, tile.counter_type)
    while done < tile.column_count:
        column = multiple_of(done, tile.width) + tile.columns()
        mask = tile.has_row(row) & (column < tile.column_count)
        target.store(row, column, source.at(ids).load(row, column, mask), mask)
        done += tile.width
