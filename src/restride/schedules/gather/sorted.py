"""`sorted_gather`: rows are wanted again and again from a table that outgrows the cache, so take them by ascending id.

A full sort would cost much of what it saves. `block_sort_ids` sorts each group of ids on chip, and deals the groups
out in turn, a tile at a time. With tiles of two, the groups [9, 1, 7, 3] and [2, 8, 0, 6] become [1, 3], [0, 2],
[7, 9], [6, 8]. Tiles that run together then want about the same part of the table.
"""

from dataclasses import replace

import triton.language as tl

from restride.codegen import Array, Coordinates, Ids, Step, Tiling, kernel
from restride.codegen.helpers import flat, load_per_row
from restride.ir.arithmetic import ceil_div
from restride.ir.dtypes import INT32
from restride.ir.nodes import Gather, Indexed
from restride.schedules.gather.rows import row_gather
from restride.schedules.plan import Plan
from restride.schedules.sort.bitonic import MAX_ENTRIES, MAX_SORTING_WARPS, sort_rows
from restride.schedules.tiles import MIN_REUSE
from restride.symbolic.tracer import largest

MIN_LINES = 4  # to a row; shorter ones lose too much where the ids were in order already
MIN_TABLE = 3  # caches; of a smaller table, many rows are found there anyway
MIN_REREADS = 10  # caches' worth of rows that are wanted again, which repay one more launch
MAX_DEPTH = 16  # ids to a thread: longer groups keep closer step, but take longer to sort than that saves


def plan_sorted_gather(plan: Plan, node: Gather) -> Step | None:
    backend, rule = plan.backend, plan.backend.tiles.radix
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
    warps, height = min(rule.warps, MAX_SORTING_WARPS), by_row.tiling.height
    group = max(warps * backend.warp_size * min(rule.depth, MAX_DEPTH), height)
    padded = ceil_div(count, group) * group
    dealt = {"order": plan.scratch(INT32, padded), "keys": plan.scratch(INT32, padded)}
    shift = largest(
        (bound * group).bit_length() - 31, 0
    )  # an id's leading bits and its place in the group share a word
    sort = Step(block_sort_ids, Indexed(node.shape, 0, node.indices).along((0,)), Tiling((0,), (), group, 1, warps))
    plan.steps.append(sort.given(**dealt, shift=shift, THREADS=warps * backend.warp_size, DEALT=height))
    return replace(by_row, kernel=sorted_gather, alias="", rows=padded).given(**dealt)


@kernel
def block_sort_ids(
    tile: Coordinates,
    index: Ids,
    order: tl.tensor,
    keys: tl.tensor,
    shift: tl.tensor,
    THREADS: tl.constexpr,
    DEALT: tl.constexpr,
) -> None:
    BITS: tl.constexpr = tile.height.bit_length() - 1
    place = tl.max_contiguous(tl.arange(0, tile.height), 1)[None, :]
    first = tile.number * tile.height
    entry = first + place
    ids, _ = index.load(entry, mask=entry < tile.row_count, dtype=tl.int32, scattered=True)
    packed = sort_rows(((ids >> shift).to(tl.int32) << BITS) | place, BITS, THREADS)
    entry = first + (packed & (tile.height - 1))
    ids, _ = index.load(entry, mask=entry < tile.row_count, dtype=tl.int32, checked=False, scattered=True)
    position = (place // DEALT * tile.count + tile.number) * DEALT + place % DEALT
    tl.store(order + flat(position), flat(entry))
    tl.store(keys + flat(position), flat(ids))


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
