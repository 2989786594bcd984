"""`sorted_gather`: rows are wanted again and again from a table that outgrows the cache, so take them by ascending id.

A full sort would cost much of what it saves. After `block_sort_ids`, tiles that run together want about the same part
of the table.
"""

from dataclasses import replace

import triton.language as tl

from restride.codegen import Array, Coordinates, Step, kernel
from restride.codegen.helpers import load_per_row
from restride.ir.nodes import Gather
from restride.schedules.gather.rows import row_gather
from restride.schedules.plan import Plan
from restride.schedules.sort.bitonic import MAX_ENTRIES
from restride.schedules.sort.blocks import plan_block_sort
from restride.schedules.tiles import MIN_REUSE

MIN_LINES = 4  # to a row; shorter ones lose too much where the ids were in order already
MIN_TABLE = 3  # caches; of a smaller table, many rows are found there anyway
MIN_REREADS = 10  # caches' worth of rows that are wanted again, which repay one more launch


def plan_sorted_gather(plan: Plan, node: Gather) -> Step | None:
    backend = plan.backend
    if node.rank != 2 or node.axis != 0:
        return None
    count, bound, row_bytes = node.shape[0], node.bound, node.shape[1] * node.target.dtype.size
    if row_bytes < MIN_LINES * backend.hardware.line_bytes or not MIN_REUSE * bound <= count < MAX_ENTRIES:
        return None
    if (
        bound * row_bytes < MIN_TABLE * backend.cache_bytes
        or (count - bound) * row_bytes < MIN_REREADS * backend.cache_bytes
    ):
        return None
    if not (by_row := row_gather(node, backend)):
        return None
    dealt, padded = plan_block_sort(plan, node, by_row.tiling.height)
    return replace(by_row, kernel=sorted_gather, alias="", rows=padded).given(**dealt)


@kernel
def sorted_gather(
    tile: Coordinates, target: Array, source: Array, order: tl.tensor, keys: tl.tensor, STREAMING: tl.constexpr
) -> None:
    row, column = tile.rows(), tile.columns()
    entry = load_per_row(order + row, tile.has_row(row)).to(tile.offset_type)
    ids = load_per_row(keys + row, tile.has_row(row)).to(tile.offset_type)
    live = tile.within(entry < tile.length(0), column)
    values = source.at(ids).load(row, column, live)
    target.at(entry).store(row, column, values, live, streaming=STREAMING)
