"""`segmented_scan`: a scatter along the contiguous axis, whose fibers share their index. Sort that once; then put each
fiber in key order on chip, and scan it. The time does not depend on how long the segments are.

The ids [2, 0, 2, 0] turn the fiber [a, b, c, d] into [b, b + d, a, a + c]. Bins 0 and 2 pick their segments' last.
"""

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Ids, Reducer, Step, Terms, Tiling, kernel
from restride.codegen.helpers import pick
from restride.ir.arithmetic import dense_strides, power_above
from restride.ir.dtypes import accumulator
from restride.ir.nodes import ScatterReduce
from restride.schedules.plan import Plan
from restride.schedules.scatter.entries import entry_axes, feature_axes, has_contiguous_fibers, sorted_entries
from restride.schedules.tiles import staging_capacity, staging_warps, threads

MIN_FIBERS = 16  # that must share one sort before it pays


def scan_tiling(node: ScatterReduce, backend: Backend) -> Tiling | None:
    last, features, rule = node.rank - 1, feature_axes(node), backend.tiles.segmented_scan
    if not has_contiguous_fibers(node) or node.count(features) < MIN_FIBERS:
        return None
    longest = power_above(max(node.shape[last], node.bound))
    if longest > staging_capacity(backend, rule, accumulator(node.target.dtype).size):
        return None
    height = max(threads(backend, rule) * rule.depth // longest, 1)
    warps = staging_warps(backend, rule, height * longest)
    return Tiling(features, (last,), height, power_above(node.bound), warps, loads_whole_axis=True)


def plan_segmented_scan(plan: Plan, node: ScatterReduce, tiling: Tiling) -> None:
    segments = sorted_entries(plan, node, dense=True)
    sorts = segments.keys.strided(dense_strides(node.shape, entry_axes(node)[:-1]))
    step = Step(segmented_scan, node, tiling, segments.arrays(), columns=node.bound)
    plan.steps.append(step.given(sorts=sorts, SPAN=power_above(node.shape[-1])))


@kernel
def segmented_scan(
    tile: Coordinates,
    source: Array | None,
    index: Ids,
    terms: Terms,
    reducer: Reducer,
    keys: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    sorts: Array,
    SPAN: tl.constexpr,
) -> None:
    """A row is a fiber, and a column is a bin. The offsets of `sorts` number the fibers of the index."""
    row, column = tile.rows(), tile.columns()
    if not reducer.has_base:
        column = tl.max_contiguous(column, [1, 1])  # only named bins are stored, which allows no vectors
    mask = tile.mask(row, column)
    number = sorts.offset(row, column, scalar=True)
    first = number * tile.length(tile.axis)
    entry = tl.arange(0, SPAN)[None, :]
    live = entry < tile.length(tile.axis)
    if source is not None:
        values = source.at(entry).load(row, column, tile.has_row(row) & live)
    start = tl.load(offsets + (number * index.bound + column), mask=column < index.bound, other=0)
    end = tl.load(offsets + (number * index.bound + column + 1), mask=column < index.bound, other=0)
    touched = start < end
    total = reducer.start(row, column, mask, touched, at=column, skips_touched=False)
    fiber = tl.arange(0, tile.height)[:, None] * SPAN
    if reducer.reduction == "write":
        last = tl.where(touched, tl.load(order + (end - 1), mask=touched) - first, 0).to(tl.int32)
        totals = terms.of() if source is None else terms.of(pick(values, fiber + last))
    else:
        places = (tl.load(order + (first + entry), mask=live, other=0) - first).to(tl.int32)
        key = tl.load(keys + (first + entry), mask=live, other=-1)
        if source is None:
            ordered = tl.full((tile.height, SPAN), 1, reducer.type) * terms.of()
        else:
            ordered = terms.of(pick(values, fiber + tl.where(live, places, 0)))
        scans = reducer.scan(ordered, tl.broadcast_to(key, ordered.shape))
        totals = pick(scans, fiber + tl.where(touched, end - 1 - first, 0).to(tl.int32))
    total = reducer.combine(total, totals, touched)
    reducer.store(row, column, total, end - start, mask if reducer.has_base else mask & touched, at=column)
