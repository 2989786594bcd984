"""`index_scan_scatter`: a whole scatter in one launch, for a short index. Each entry's program scans the index for
duplicates of its id, so no sort is needed.

With the ids [5, 2, 5, 5], entry 0 finds itself the first of three, and adds rows 0, 2 and 3 in turn, while entries 2
and 3 have nothing to do. Where the duplicates are many, each of them takes some of the columns instead, for all rows.
"""

from math import isqrt

import triton
import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Ids, Reducer, Step, Terms, Tiling, kernel
from restride.ir.arithmetic import ceil_div, power_above
from restride.ir.nodes import ScatterReduce
from restride.schedules.plan import Plan
from restride.schedules.scatter.entries import column_axes, entry_axes, feature_axes, in_place
from restride.schedules.tiles import threads

MIN_SPAN = 256  # an entry for every lane
COLUMNS_PER_THREAD = 8  # one access of the 16-bit floats that this schedule mostly serves
NARROW_COLUMNS = 16  # a sector of those
ENTRIES_PER_LANE = 32  # at most: each has a bit of one word


def index_scan_tiling(node: ScatterReduce, backend: Backend) -> Tiling | None:
    entries, columns, rule = entry_axes(node), column_axes(node), backend.tiles.index_scan
    if len(entries) > 1 or node.count(entries) > backend.thresholds.max_index_scan_entries:
        return None
    # Each program pays to read the index, so tiles are as wide as they can be.
    width = min(power_above(node.count(columns)), threads(backend, rule) * COLUMNS_PER_THREAD)
    others = node.count(feature_axes(node)) // node.count(columns)
    if node.count(entries) * others * ceil_div(node.count(columns), width) > backend.thresholds.max_index_scan_programs:
        return None
    return Tiling(entries, columns, 1, width, rule.warps, vector_rows="none")


def plan_index_scan(plan: Plan, node: ScatterReduce, tiling: Tiling) -> None:
    backend, rule, narrow = plan.backend, plan.backend.tiles.index_scan, min(tiling.width, NARROW_COLUMNS)
    span = max(power_above(backend.thresholds.max_index_scan_entries), MIN_SPAN)  # so that all lengths share a kernel
    lanes = max(threads(backend, rule) * COLUMNS_PER_THREAD // NARROW_COLUMNS, span // ENTRIES_PER_LANE)
    few = isqrt(2 * tiling.width // narrow)  # where taking turns lasts as long as sharing the columns
    step = Step(index_scan_scatter, in_place(plan, node), tiling)
    plan.steps.append(step.given(SPAN=span, LANES=lanes, NARROW=narrow, DEPTH=rule.depth, FEW=few))


@kernel
def index_scan_scatter(
    tile: Coordinates,
    target: Array,
    index: Ids,
    terms: Terms,
    reducer: Reducer,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    NARROW: tl.constexpr,
    DEPTH: tl.constexpr,
    FEW: tl.constexpr,
) -> None:
    row, column = tile.rows(), tile.columns()
    mask = tile.mask(row, column)
    slot = tl.arange(0, SPAN // LANES)[None, :]
    position = tl.arange(0, LANES)[:, None] + slot * LANES
    ids, valid = index.load(position, mask=position < tile.row_count, checked=False)
    key, key_valid = index.load(row)
    same = (ids == key) & (position < tile.row_count)
    if index.has_ignored_id:
        same &= valid & key_valid

    if reducer.reduction == "write":
        if tl.max(tl.where(same, position, 0)) == tl.max(row):  # the last one wins
            target.store(key, column, terms.load(row, column, mask), mask)
    else:
        tally = tl.sum(tl.where(same, tl.where(position < row, 0x10001, 1), 0))
        count, rank = tally & 0xFFFF, tally >> 16
        if count <= FEW:
            if (rank == 0) & (count > 0):
                total = reducer.spread(reducer.start(key, column, mask))
                entry, left = row, count
                while left > 0:
                    total = reducer.combine(total, terms.load(entry, column, mask))
                    left -= 1
                    if left > 0:
                        entry = tl.min(tl.where(same & (position > entry), position, SPAN), keep_dims=True).to(
                            row.dtype
                        )
                reducer.store(key, column, total, count, mask)
        elif rank < tile.width // NARROW:
            # The index is dealt out to the lanes, and each has a bit for every one of its own entries.
            dealt = tl.sum(same.to(tl.int32) << slot, 1, keep_dims=True)
            steps = tl.max(tl.sum(same.to(tl.int32), 1))
            block = rank
            while block < tile.width // NARROW:
                part = tile.from_first_column(block * NARROW) + tl.arange(0, NARROW)[None, :]
                has_part = part < tile.column_count
                held = reducer.start(key, part, has_part)
                totals, waiting, step = reducer.identity(LANES, NARROW), dealt, tl.cast(0, tl.int32)
                while step < steps:
                    for _ in tl.static_range(DEPTH):
                        live = (waiting != 0) & has_part
                        taken = tl.arange(0, LANES)[:, None] + lowest_bit(waiting) * LANES
                        totals = reducer.combine(totals, terms.load(taken, part, live), live)
                        waiting &= waiting - 1
                    step += DEPTH
                reducer.store(key, part, reducer.combine(held, reducer.reduce(totals, 0)), count, has_part)
                block += count


@triton.jit
def lowest_bit(bits: tl.tensor) -> tl.tensor:
    """The position of an int32's lowest set bit, read from the exponent of that bit as a float."""
    return (((bits & (0 - bits)).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 0xFF) - 127
