"""Updates over sorted entries, in which each owner combines its own run."""

from dataclasses import replace
from math import prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import ceil_div, power_above, power_below
from restride.ir.dtypes import accumulator
from restride.ir.simplify import WIDEST_WORD, lanes
from restride.ir.symbols import largest
from restride.ir.transfer import Sorted, Transfer, View, dense_strides
from restride.planner.entries import (
    MANY_TO_ONE,
    column_axes,
    entry_axes,
    feature_axes,
    in_place,
    owner_count,
    rivals,
    streaming,
)
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.sorting import plan_sort
from restride.planner.tiles import covering_width, fastest_axis, threads

UNALIGNED_COLUMNS = 4  # per thread, where rows cannot be read in vectors; of bytes, twice as many
MIN_SLAB_COLUMNS = 4  # of a transposed source; each slab reads the sorted order again
LINES_PER_TILE = 8  # where the index runs along the contiguous axis
TOTALS_PER_ENTRY = 16  # bytes of partial totals
SCRATCH_ALLOWANCE = 16 << 20  # bytes, whatever the index: with less, chunks get long enough to hold a call up


def plan_segments(plan: Plan, transfer: Transfer, dense: bool, tiling: Tiling | None = None, depth: int = 0) -> None:
    """Sort the entries by key; then each owner combines its run, with help if that is long."""
    backend, entries = plan.backend, entry_axes(transfer)
    tiling, depth = tiling or _tiling(transfer, backend), depth or backend.segments.depth
    runs, chunk = transfer.sorted or plan_sort(plan, transfer, dense), chunk_length(transfer, backend)
    transfer = transfer if dense else in_place(plan, transfer)
    launch = Launch(
        "segments",
        "segments",
        transfer,
        tiling,
        numbers={"owner_count": owner_count(transfer)},
        options={"chunk": chunk, "depth": depth if transfer.is_arithmetic else 1},
        rows=owner_count(transfer) * _rows_each(transfer, tiling) if dense else transfer.count(entries),
    )
    launch = streaming(launch, backend)
    levels, reach = _chunks(plan, launch, runs, chunk) if transfer.is_arithmetic else ([], 0)
    views = {**runs._asdict(), **{f"level{number}": level for number, level in enumerate(levels, 1)}}
    options = {**launch.options, "dense": dense, "levels": len(levels), "chained_loops": backend.chained_loops}
    options["level_depth"] = backend.segments.depth  # few runs get there, but all would pay for the registers of more
    plan.steps.append(replace(launch, views=views, options=options, reach=reach))


def _tiling(transfer: Transfer, backend: Backend) -> Tiling:
    rule, count = backend.segments, lanes(transfer)
    entries, columns = entry_axes(transfer), column_axes(transfer)
    if columns and transfer.rank - 1 in entries:
        # Owners lie side by side, so each thread takes one, on a few lines. Those lines stay in the cache.
        width = min(power_above(transfer.count(columns)), LINES_PER_TILE)
        return Tiling(entries, columns, threads(backend, rule), width, rule.warps, slabs=True)
    if columns and any(view.strides[-1] and fastest_axis(view.strides) in entries for view in transfer.sources):
        return _transposed_tiling(transfer, backend)
    size = transfer.target.dtype.size
    ragged = columns and (count == 1 or count * size < WIDEST_WORD)
    elements = threads(backend, rule) * (max(count, UNALIGNED_COLUMNS, WIDEST_WORD // size) if ragged else count)
    if transfer.count(columns) % (2 * elements) == 0:  # with few entries to an owner, starting programs is the limit
        rule, elements = rule._replace(warps=2 * rule.warps), 2 * elements
    width = covering_width(transfer.count(columns), elements // rule.warps, elements)
    return Tiling(entries, columns, elements // width, width, rule.warps)


def _transposed_tiling(transfer: Transfer, backend: Backend) -> Tiling:
    """Entries lie side by side in the source. So take as few of its columns at a time as stay in the cache."""
    rule, size = backend.segments, transfer.target.dtype.size
    entries, columns = entry_axes(transfer), column_axes(transfer)
    fitting = power_below(backend.cache_bytes // 2 // (transfer.count(entries) * size))
    # The target is written in whole sectors, unless it weighs little beside the source.
    light = transfer.count(entries) >= MANY_TO_ONE * owner_count(transfer)
    least = MIN_SLAB_COLUMNS if light else backend.sector_bytes // size
    width = min(max(fitting, least), backend.line_bytes // size, power_above(transfer.count(columns)))
    height = max(threads(backend, rule) * UNALIGNED_COLUMNS // max(width, backend.sector_bytes // size), 1)
    return Tiling(entries, columns, height, width, rule.warps, slabs=True)


def _rows_each(transfer: Transfer, tiling: Tiling) -> int:
    """Of the tile, for each owner or chunk. Only a product has features among its rows."""
    return transfer.count(axis for axis in feature_axes(transfer) if axis in tiling.rows)


def chunk_length(transfer: Transfer, backend: Backend) -> int:
    """Very wide rows take longer chunks, which keeps their partial totals in proportion to the index."""
    source_bytes = prod(transfer.shape) * accumulator(transfer.target.dtype).size
    budget = max(TOTALS_PER_ENTRY * transfer.count(entry_axes(transfer)), SCRATCH_ALLOWANCE)
    return max(backend.chunk_length, power_above(ceil_div(source_bytes, budget)))


def _chunks(plan: Plan, segments: Launch, runs: Sorted, chunk: int) -> tuple[list[View], int]:
    """Combine long runs ahead of their owners. Returns the levels of partial totals, and the size of the largest.

    Note [Chunks]
    Cut the sorted entries into chunks. Level 1 holds the total of each chunk that lies within one run,
    level 2 the same for chunks of level 1, and so on. An owner takes whole chunks from the level above
    and only the two ragged ends from this one, so no program takes more than two chunks' worth per level.
    """
    transfer = segments.transfer
    assert transfer.axis is not None
    features = feature_axes(transfer)
    strides = dense_strides(transfer.shape, (transfer.axis, *features))
    levels: list[View] = []
    length, longest, reach = transfer.count(entry_axes(transfer)), rivals(transfer), 0
    options = {**segments.options, "depth": min(plan.backend.chunk_depth, chunk)}
    while longest > 2 * chunk:
        length, longest = length // chunk, ceil_div(longest, chunk)
        size = length * transfer.count(features)
        reach = largest(reach, size)
        level = plan.scratch(accumulator(transfer.target.dtype), size, strides)
        views = {**runs._asdict(), "totals": level, **({"below": levels[-1]} if levels else {})}
        levels.append(level)
        numbers = {**segments.numbers, "covered": chunk ** len(levels)}
        chunks = replace(segments, schedule="chunks", template="chunks", views=views, numbers=numbers)
        rows = length * _rows_each(transfer, segments.tiling)
        plan.steps.append(replace(chunks, options=options, rows=rows, reach=reach))
    return levels, reach
