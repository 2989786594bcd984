"""`segmented_reduce`: the entries are sorted by key, and each row of a tile combines one bin's segment of them.

Note [Partial totals]
A hub's segment would hold its program up. So the sorted entries are cut into chunks, and `partial_reduce` first totals
each chunk that lies within one segment. Those totals are level 1, level 2 is the same for chunks of level 1, and so on.
With chunks of 4, the segment of entries 3 to 13 takes entries 3, 12 and 13 itself, and chunks 1 and 2 from level 1. No
program takes more than two chunks' worth of any level.
"""

from dataclasses import replace
from math import prod

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Reducer, Step, Terms, Tiling, kernel
from restride.codegen.helpers import load_per_row
from restride.ir.arithmetic import ceil_div, dense_strides, power_above, power_below
from restride.ir.dtypes import accumulator
from restride.ir.nodes import ScatterReduce
from restride.ir.simplify import WIDEST_WORD, lanes
from restride.ir.views import View
from restride.schedules.plan import Plan
from restride.schedules.scatter.entries import (
    MANY_TO_ONE,
    bin_count,
    column_axes,
    entry_axes,
    feature_axes,
    in_place,
    max_collisions,
    sorted_entries,
    streams_source,
)
from restride.schedules.segment.partition import plan_chunk_keys
from restride.schedules.tiles import covering_width, fastest_axis, threads
from restride.symbolic.tracer import largest

UNALIGNED_COLUMNS = 4  # per thread, where rows cannot be read in vectors; of bytes, twice as many
SHORT_COLUMNS = 8  # per thread, where they can, and one warp then takes a whole row
LEAST_ROW_FILL = 60  # percent
LIGHT_BYTES = 1024  # of a row of a tile
MIN_BLOCK_COLUMNS = 4  # of a transposed source; each block reads the sorted order again
FIBERS_PER_TILE = 8  # where the index runs along the contiguous axis
TOTALS_PER_ENTRY = 16  # bytes of partial totals
SCRATCH_ALLOWANCE = 16 << 20  # bytes, whatever the index: with less, chunks get long enough to hold a call up


def plan_sorted_scatter(plan: Plan, node: ScatterReduce, dense: bool) -> None:
    """If `dense`, every bin has a row. Otherwise every entry has, and the first of each segment does its work."""
    backend, segments = plan.backend, sorted_entries(plan, node, dense)
    tiling = _tiling(node, backend)._replace(vector_rows="last" if dense else "none")
    node = node if dense else in_place(plan, node)
    step = Step(segmented_reduce, node, tiling, segments.arrays(), rows=bin_count(node) if dense else None)
    depth = backend.segments.depth if node.is_arithmetic else 1
    add_segmented_reduce(plan, node, step.given(DENSE=dense, DEPTH=depth, STREAMS_IN=streams_source(node, backend)))


def add_segmented_reduce(plan: Plan, node: ScatterReduce, step: Step, bins: int = 1) -> None:
    """After the levels of partial totals that its longest possible segment needs. A thread takes so many `bins`."""
    backend, chunk, features = plan.backend, chunk_length(node, plan.backend), feature_axes(node)
    heads = node.count(axis for axis in features if axis in step.tiling.rows)  # rows of the tile for each bin or chunk
    step = step.given(CHUNK=chunk, bins=bin_count(node), HAS_HEADS=any(axis in features for axis in step.tiling.rows))
    partial = replace(step, kernel=partial_reduce, tiling=step.tiling._replace(vector_rows="none"))
    partial = partial.given(DEPTH=min(backend.tiles.chunk_depth, chunk), DENSE=None)
    strides = dense_strides(node.shape, (node.axis, *features))
    levels: list[tuple[View, ...]] = []
    length, longest, covered, reach = node.count(entry_axes(node)), max_collisions(node), chunk, 0
    if "keys" not in step.arguments and longest > 2 * chunk:
        ends = plan_chunk_keys(plan, step.arguments["offsets"], bin_count(node), length // chunk, chunk)
        partial, covered = partial.given(keys=ends), 2
    while node.is_arithmetic and longest > 2 * chunk:
        length, longest = length // chunk, ceil_div(longest, chunk)
        reach = largest(reach, size := length * node.count(features))
        level = tuple(plan.scratch(accumulator(output.target.dtype), size, strides) for output in node.outputs)
        given = partial.given(level=level, covered=covered, **({"below": levels[-1]} if levels else {}))
        plan.steps.append(replace(given, rows=length * heads, reach=reach))
        levels.append(level)
        covered *= chunk
    # Few segments get to the levels, but all would pay for the registers of a deeper loop there.
    step = step.given(levels=tuple(levels), LEVEL_DEPTH=backend.segments.depth, CHAINS=backend.toolchain.chained_loops)
    tiling = step.tiling._replace(height=step.tiling.height * bins)
    plan.steps.append(replace(step, tiling=tiling, rows=step.rows and step.rows * heads, reach=reach))


def chunk_length(node: ScatterReduce, backend: Backend) -> int:
    """Very wide rows take longer chunks, which keeps their partial totals in proportion to the index."""
    source_bytes = prod(node.shape) * sum(accumulator(output.target.dtype).size for output in node.outputs)
    budget = largest(TOTALS_PER_ENTRY * node.count(entry_axes(node)), SCRATCH_ALLOWANCE)
    return largest(backend.tiles.chunk_length, power_above(ceil_div(source_bytes, budget)))


def _tiling(node: ScatterReduce, backend: Backend) -> Tiling:
    rule, count, size = backend.segments, lanes(node), node.target.dtype.size
    entries, columns = entry_axes(node), column_axes(node)
    if columns and node.rank - 1 in entries:
        # Bins lie side by side, so each thread takes one, on a few fibers. Those fibers stay in the cache.
        width = min(power_above(node.count(columns)), FIBERS_PER_TILE)
        return Tiling(entries, columns, threads(backend, rule), width, rule.warps, column_major=True)
    if columns and any(view.strides[-1] and fastest_axis(view.strides) in entries for view in node.sources):
        return _transposed_tiling(node, backend)
    if not columns:
        return Tiling(entries, columns, threads(backend, rule), 1, rule.warps)
    # One tile for a whole row does better than several, even if many of its lanes idle.
    has_vectors, is_short = (
        count > 1 and count * size >= WIDEST_WORD,
        node.count(columns) <= SHORT_COLUMNS * backend.warp_size,
    )
    per_thread = SHORT_COLUMNS if has_vectors and is_short else UNALIGNED_COLUMNS
    per_warp = backend.warp_size * max(per_thread, count, WIDEST_WORD // size)
    width = covering_width(node.count(columns), per_warp * rule.warps, 2 * per_warp * rule.warps, LEAST_ROW_FILL)
    # With few entries to a short row, starting programs is the limit.
    is_light = node.count(entries) < MANY_TO_ONE * bin_count(node) and width * size < LIGHT_BYTES
    warps = max(width // per_warp, rule.warps if is_light else 1)
    return Tiling(entries, columns, warps * per_warp // width, width, warps)


def _transposed_tiling(node: ScatterReduce, backend: Backend) -> Tiling:
    """Entries lie side by side in the source. So take as few of its columns at a time as stay in the cache."""
    rule, size, entries, columns = backend.segments, node.target.dtype.size, entry_axes(node), column_axes(node)
    fitting = power_below(backend.cache_bytes // 2 // (node.count(entries) * size))
    line, sector = backend.hardware.line_bytes // size, backend.hardware.sector_bytes // size
    # The target is written in whole sectors, unless it weighs little beside the source.
    least = MIN_BLOCK_COLUMNS if node.count(entries) >= MANY_TO_ONE * bin_count(node) else sector
    width = min(max(fitting, least), line, power_above(node.count(columns)))
    height = max(threads(backend, rule) * UNALIGNED_COLUMNS // max(width, sector), 1)
    return Tiling(entries, columns, height, width, rule.warps, column_major=True)


@kernel
def segmented_reduce(
    tile: Coordinates,
    terms: Terms,
    reducer: Reducer,
    keys: tl.tensor,
    order: tl.tensor | None,
    offsets: tl.tensor,
    neighbours: tl.tensor | None,
    levels: tuple[tuple[Array, ...], ...],
    stored_columns: tl.tensor | None,
    DENSE: tl.constexpr,
    HAS_HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPTH: tl.constexpr,
    LEVEL_DEPTH: tl.constexpr,
    CHAINS: tl.constexpr,
    STREAMS_IN: tl.constexpr,
    STREAMS_OUT: tl.constexpr,
) -> None:
    """With heads, each of a bin's has a row of its own."""
    row, column = tile.rows(), tile.columns()
    inside = tile.has_row(row)
    if DENSE:
        own, key = row, tile.coordinate(tile.axis, row) if HAS_HEADS else row
        start, end = load_per_row(offsets + key, inside), load_per_row(offsets + (key + 1), inside)
    else:
        key = tl.load(keys + row, mask=inside, other=0).to(tile.counter_type)
        own, start, end = key, row.to(tl.int32), tl.load(offsets + row, mask=inside, other=0)
    count, touched = end - start, start < end
    written = tile.within(inside if reducer.has_base else touched, column)
    if stored_columns is not None:  # the sources have more
        written &= column < stored_columns
    total = reducer.spread(reducer.start(own, column, written, touched if reducer.has_base else None))
    if reducer.reduction == "write":
        start = tl.maximum(start, end - 1)

    is_long = tl.max(end - start) >= CHUNK if levels else None  # most tiles need not look at the levels
    for level in tl.static_range(len(levels) + 1):
        if level == 0 or is_long:
            if level > 0:  # the whole chunks that the level below skipped
                start, end = tl.cdiv(start, CHUNK), end // CHUNK
                if not CHAINS:
                    total = reducer.where(inside, total)
            length = end - start
            if level < len(levels):
                gap = tl.cdiv(start, CHUNK) * CHUNK
                skipped = tl.maximum(end // CHUNK * CHUNK - gap, 0)
                length -= skipped
            step, steps = tl.cast(0, tl.int32), tl.max(length)
            while step < steps:
                for lane in tl.static_range(LEVEL_DEPTH if level else DEPTH):
                    position = start + step + lane
                    if level < len(levels):
                        position += tl.where(position >= gap, skipped, 0)
                    live = position < end
                    mask = tile.within(live, column)
                    if level > 0:
                        total = reducer.combine(
                            total, reducer.load_partial(levels[level - 1], position, row, column, mask), live
                        )
                    else:
                        entry = position if order is None else tl.load(order + position, mask=live, other=0)
                        if order is None and tile.has_wide_offsets:  # or Triton 3.6 fails to lay narrow rows out
                            entry = tl.where(live, entry, 0)
                        entry = entry.to(tile.counter_type)
                        neighbour = None if neighbours is None else tl.load(neighbours + position, mask=live, other=0)
                        values = terms.gather(row, column, live, mask, entry, position, key, neighbour, STREAMS_IN)
                        total = reducer.combine(total, values, None if terms.masks_itself else live)
                step += LEVEL_DEPTH if level else DEPTH
    reducer.store(own, column, total, count, written, streaming=STREAMS_OUT)


@kernel
def partial_reduce(
    tile: Coordinates,
    terms: Terms,
    reducer: Reducer,
    keys: tl.tensor,
    order: tl.tensor | None,
    neighbours: tl.tensor | None,
    level: tuple[Array, ...],
    below: tuple[Array, ...] | None,
    covered: tl.tensor,
    HAS_HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPTH: tl.constexpr,
    STREAMS_IN: tl.constexpr,
) -> None:
    """One level, from the one `below` or from the entries. A row is a chunk, which spans `covered` of the keys."""
    row, column = tile.rows(), tile.columns()
    inside = tile.has_row(row)
    chunk = tile.coordinate(tile.axis, row) if HAS_HEADS else row
    key = tl.load(keys + chunk * covered, mask=inside)
    live = inside & (key == tl.load(keys + ((chunk + 1) * covered - 1), mask=inside))
    if tl.max(live.to(tl.int32)) > 0:
        mask = tile.within(live, column)
        total = reducer.identity(tile.height, tile.width)
        for step in range(0, CHUNK, DEPTH):
            for lane in tl.static_range(DEPTH):
                position = chunk * CHUNK + step + lane
                if below is not None:
                    total = reducer.combine(total, reducer.load_partial(below, position, row, column, mask), live)
                else:
                    entry = (position if order is None else tl.load(order + position, mask=live, other=0)).to(
                        tile.counter_type
                    )
                    neighbour = None if neighbours is None else tl.load(neighbours + position, mask=live, other=0)
                    values = terms.gather(row, column, live, mask, entry, position, key, neighbour, STREAMS_IN)
                    total = reducer.combine(total, values, None if terms.masks_itself else live)
        reducer.store_partial(level, chunk, row, column, total, mask)
