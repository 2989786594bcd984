"""`table_scatter`: few bins, of which each warp keeps a table in shared memory. No atomic, so the bits repeat.

A program is one warp. It takes a block of columns, and a fiber or a span of one, a tile of entries at a time.

- If there is room, each row of the tile has its own copy of the bins, so that no two lanes ever meet.
- With fewer copies, the rows that share one take turns, in *phases*.
- With one, lanes that have the same id merge first. For the ids [2, 0, 2, 2] and the terms [a, b, c, d], each takes
  in the last such lane before it: [a, b, a + c, c + d]. It then takes in that one's, and the last has a + c + d.

A whole fiber's table goes straight into the target. Those of spans go to scratch, and `merge_tables` combines them.
"""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from restride.backends.profile import KIB, Backend
from restride.codegen import Array, Coordinates, Ids, Reducer, Step, Terms, Tiling, kernel
from restride.codegen.helpers import as_bits, load_down, pick
from restride.codegen.ptx import count_bits, equal_lanes, highest_bit, load_shared, reserve, store_shared, sync_warp
from restride.ir.arithmetic import ceil_div, power_above, power_below
from restride.ir.dtypes import INT32, accumulator
from restride.ir.nodes import ScatterReduce
from restride.ir.simplify import lanes
from restride.schedules.plan import Plan
from restride.schedules.scatter.atomics import needs_scratch
from restride.schedules.scatter.entries import MANY_TO_ONE, from_totals, max_collisions, numbering
from restride.schedules.sort.bitonic import MAX_ENTRIES
from restride.schedules.tiles import covering_width
from restride.symbolic.tracer import largest, smallest

MIN_BINS = 8  # fewer share a kernel
COPIES_BYTES = 8 * KIB  # a table of several copies is no larger, or twice that where it has the fewest
MAX_LANES = 4  # columns to a thread
MAX_PHASES = 4  # more take longer than merging lanes
MIN_SPAN_PER_BIN = 4  # entries; with fewer, merging the tables would take longer than filling them
FLUSHED_SLOTS = 1024, 256  # that are cleared or added up at a time: without columns, and with
MAX_WARPS = 16  # of a processor; more only make more tables
ORDERED_GAIN = 8  # so many times fewer programs are still quicker than a sort
MERGED_AT_ONCE, MERGING_WARPS, MERGING_TILE = (4, 64, 512), 8, 4096


class Tables(NamedTuple):
    tiling: Tiling
    bins: int
    copies: int
    spans: int  # of each fiber
    any_wins: bool


def tables_for(node: ScatterReduce, backend: Backend, unordered: bool) -> Tables | None:
    length, thresholds = node.shape[node.axis], backend.thresholds
    if not backend.toolchain.inline_ptx or node.bound * _slot_bytes(node) > thresholds.max_table_bytes:
        return None
    if max_collisions(node) != length or not thresholds.min_table_fiber <= length <= MAX_ENTRIES:
        return None
    bins = power_above(largest(node.bound, MIN_BINS))
    if any(view.strides[-1] > 1 for view in node.views("source")) or not (found := _tile(node, backend, bins)):
        return None
    tiling, copies = found
    size = bins * copies * tiling.width * _slot_bytes(node)
    if unordered and not _beats_atomics(node, size, tiling.height // copies):
        return None
    running = backend.hardware.processors * min(backend.hardware.shared_bytes // (size + KIB), MAX_WARPS)
    fibers = node.count(tiling.outer(node.rank)) * ceil_div(node.count(tiling.columns), tiling.width)
    shortest = max(tiling.height * backend.tiles.table_depth, bins * max(MIN_SPAN_PER_BIN, copies // 2))
    spans = largest(smallest(running // fibers, length // shortest), 1) if node.is_arithmetic else 1
    if fibers * spans * (1 if unordered else ORDERED_GAIN) < backend.hardware.busy_programs:
        return None
    return Tables(tiling, bins, copies, spans, unordered and not node.is_arithmetic)


def _tile(node: ScatterReduce, backend: Backend, bins: int) -> tuple[Tiling, int] | None:
    """With the number of copies. No alignment has a say in them, since they decide the order of a sum."""
    warp, columns = backend.warp_size, () if node.axis == node.rank - 1 else (node.rank - 1,)
    room = min(COPIES_BYTES, backend.thresholds.max_table_bytes // 2) // (bins * _slot_bytes(node))  # for each bin
    if columns:
        elements = min(max(room, min(2 * room, 2 * warp), warp), MAX_LANES * warp)
        width = covering_width(node.shape[-1], max(elements // 2, warp), elements)
        if node.index_varies(-1):  # whose ids fill sectors even so
            width = min(width, max(2 * room, warp // MAX_PHASES))
        height = elements // width
    else:
        width, height = 1, warp
    fewest, repaid = ceil_div(height, MAX_PHASES), power_below(2 * node.shape[node.axis] // bins)  # clearing and adding
    copies = min(2 * room // width, height, max(repaid, fewest) if columns else min(repaid, max(room, fewest)))
    tiling = Tiling((node.axis,), columns, height, width, 1, vector_rows="none")
    if node.is_arithmetic and copies >= fewest:
        return tiling, copies
    return None if columns else (tiling, 1)


def _beats_atomics(node: ScatterReduce, size: int, lanes_to_a_copy: int) -> bool:
    """Or plain stores. A large table leaves room for few warps, so it has to merge many entries, or to save a pass."""
    crowd = MANY_TO_ONE**2 if lanes_to_a_copy > MAX_PHASES else MANY_TO_ONE
    if node.is_arithmetic and node.shape[node.axis] >= crowd * node.bound:
        return size <= COPIES_BYTES or lanes_to_a_copy == 1 or node.index_varies(-1)  # rows have atomics on vectors
    return size <= 2 * COPIES_BYTES and (node.base is not None or (node.is_arithmetic and needs_scratch(node)))


def plan_tables(plan: Plan, node: ScatterReduce, tables: Tables) -> None:
    tiling, bins, copies, spans, any_wins = tables
    length, height, dtype = node.shape[node.axis], tiling.height, accumulator(node.target.dtype)
    slots, per_thread = bins * copies * tiling.width, height * tiling.width // plan.backend.warp_size
    # A deeper loop has more loads in flight, which the few ids of wide rows leave registers for.
    depth = plan.backend.tiles.table_depth * (2 if height <= 2 else 1)
    depth //= 2 if length < 2 * depth * height else 1
    flushed = FLUSHED_SLOTS[bool(tiling.columns)]
    span = ceil_div(length, spans * height * depth) * height * depth
    spans = ceil_div(length, span)
    step = Step(table_scatter, node, tiling, rows=spans * height).given(
        span=span,
        **plan.shared_memory(slots * _slot_bytes(node)),
        COUNTS_FROM=slots * dtype.size if _needs_counts(node) else None,
        BINS=bins,
        COPIES=copies,
        PHASES=height // copies if height <= copies * MAX_PHASES else 1,
        MERGES=height > copies * MAX_PHASES and not any_wins,
        LANES=min(lanes(node), tiling.width, per_thread),
        DEPTH=depth,
        AT_ONCE=min(bins, max(flushed // copies, plan.backend.warp_size) // tiling.width or 1),
    )
    if spans == 1:
        plan.steps.append(step)
        return
    stride, strides = prod(node.target_shape), numbering(node, range(node.rank))
    partials = tuple(plan.scratch(one, spans * stride, strides) for one in (dtype, INT32)[: 1 + _needs_counts(node)])
    merged = from_totals(node, *partials)
    at_once = next((one for one in MERGED_AT_ONCE if spans <= 4 * one), MERGED_AT_ONCE[-1])
    merging = Tiling(tuple(range(merged.rank)), (), MERGING_TILE // at_once, 1, MERGING_WARPS, vector_rows="none")
    merge = Step(merge_tables, merged, merging).given(spans=spans, stride=stride, AT_ONCE=at_once)
    plan.steps += step.given(partials=partials, stride=stride), merge


def _needs_counts(node: ScatterReduce) -> bool:
    """Otherwise a total that is still the identity is as good as none. Writes go over a copy of any base."""
    reduction, include_self, _ = node.update
    return not node.base if reduction == "write" else reduction == "mean" or not include_self


def _slot_bytes(node: ScatterReduce) -> int:
    return accumulator(node.target.dtype).size * (1 + _needs_counts(node))


@kernel
def table_scatter(
    tile: Coordinates,
    base: Array,
    index: Ids,
    terms: Terms,
    reducer: Reducer,
    span: tl.tensor,
    partials: tuple[Array, ...] | None,
    stride: tl.tensor,
    stand_in: tl.tensor | None,
    BYTES: tl.constexpr,
    COUNTS_FROM: tl.constexpr,
    BINS: tl.constexpr,
    COPIES: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PHASES: tl.constexpr,
    MERGES: tl.constexpr,
) -> None:
    """A row of tiles is a span. The table is cleared and read `AT_ONCE` bins at a time."""
    BITS: tl.constexpr = BINS.bit_length() - 1
    OVERWRITES: tl.constexpr = reducer.reduction == "write" and reducer.has_base
    column, lane, totals = tile.columns(), tl.arange(0, tile.height)[:, None], reserve(stand_in, BYTES)
    counts = None if COUNTS_FROM is None else totals + COUNTS_FROM
    for cleared in range(0, BINS * COPIES, AT_ONCE * COPIES):
        every = (cleared + tl.arange(0, AT_ONCE * COPIES)[:, None]) * tile.width + tl.arange(0, tile.width)[None, :]
        if OVERWRITES and not base.is_zeros:
            held = base.at(every.to(tile.offset_type)).load(every, None, every < index.bound)
            store_shared(totals, every, reducer.widen(held))
        else:
            store_shared(totals, every, reducer.identity(AT_ONCE * COPIES, tile.width))
        if counts is not None:
            store_shared(counts, every, 0 * every)
    sync_warp()

    first = tile.row_tile() * span
    end = first + tl.minimum(span, tile.length(tile.axis) - first)
    while first < end:
        own_ids, own_live, own_terms = [], [], []
        for turn in tl.static_range(DEPTH):
            row = first + turn * tile.height + lane
            inside = tile.within(row < end, column)
            ids, valid = index.load(row, column, inside if index.spans_columns() else row < end, tl.int32, False)
            own_ids += [ids]
            own_live += [valid & (row < end)]
            own_terms += [reducer.spread(terms.load(row, column, inside))]
        rows = first + tl.arange(0, DEPTH * tile.height)[:, None]  # one assert, which no load waits behind
        index.load(rows, column, tile.within(rows < end, column) if index.spans_columns() else rows < end)
        for turn in tl.static_range(DEPTH):
            slot = slot_of(own_ids[turn], lane, COPIES, tile.width, LANES)
            live, term, count = own_live[turn], own_terms[turn], tl.full((tile.height, tile.width), 1, tl.int32)
            if MERGES:
                peers = equal_lanes(own_ids[turn], live, BITS)
                live, count = peers >> lane.to(tl.uint32) == 1, count_bits(peers)  # the last of them has all
                if reducer.reduction != "write":
                    earlier = highest_bit(peers & ((1 << lane.to(tl.uint32)) - 1))
                    while tl.max(earlier) >= 0:
                        term = reducer.combine(term, pick(term, earlier & 31), earlier >= 0)
                        earlier = tl.where(earlier >= 0, pick(earlier, earlier & 31), -1)
            for phase in tl.static_range(PHASES):
                acts = live if PHASES == 1 else live & (lane // COPIES == phase)
                seen = None if PHASES == 1 else acts  # other lanes would only take up banks
                store_shared(totals, slot, reducer.combine(load_shared(totals, slot, reducer.type, seen), term), acts)
                if counts is not None:
                    earlier_count = load_shared(counts, slot, tl.int32, seen) if reducer.reduction == "mean" else 0
                    store_shared(counts, slot, earlier_count + count, acts)
                sync_warp()
        first += tl.minimum(DEPTH * tile.height, end - first)

    done = tl.cast(0, tl.int32)
    while done < index.bound:
        bins = done + tl.arange(0, AT_ONCE)[:, None]
        mask = tile.within(bins < index.bound, column)
        total, tally = reducer.identity(AT_ONCE, tile.width), tl.zeros((AT_ONCE, tile.width), tl.int32)
        for copy in range(COPIES):
            source_slot = slot_of(bins, bins + copy, COPIES, tile.width, LANES)  # each bin starts in another bank
            total = reducer.combine(total, load_shared(totals, source_slot, reducer.type))
            if counts is not None:
                tally += load_shared(counts, source_slot, tl.int32)
        at = bins.to(tile.offset_type)
        if OVERWRITES:
            reducer.store(at, column, total, None, mask, at=at)
        elif partials is None:
            touched = as_bits(total) != as_bits(reducer.identity(1, 1)) if counts is None else tally > 0
            start = reducer.start(at, column, mask, touched, at=at, skips_touched=False)
            mask = mask if reducer.has_base else mask & touched
            reducer.store(at, column, reducer.combine(start, total, touched), tally, mask, at=at)
        else:
            offset = tile.row_tile() * stride + partials[0].at(at).offset(at, column)
            tl.store(partials[0] + offset, total, mask=mask)
            if counts is not None:
                tl.store(partials[1] + offset, tally, mask=mask)
        done += AT_ONCE
    sync_warp()


@kernel
def merge_tables(
    tile: Coordinates,
    sources: tuple[Array, ...],
    reducer: Reducer,
    spans: tl.tensor,
    stride: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    """A row is an element of the target. The sources are the spans' totals, and any counts."""
    row = tile.rows()
    inside = tile.has_row(row)
    totals, counts = reducer.identity(tile.height, AT_ONCE), tl.zeros((tile.height, AT_ONCE), tl.int32)
    done = tl.cast(0, tl.int32)
    while done < spans:
        span = done + tl.arange(0, AT_ONCE)[None, :]
        live, offset = inside & (span < spans), sources[0].offset(row) + span * stride
        totals = reducer.combine(totals, load_down(sources[0] + offset, live, None), live)
        if len(sources) > 1:
            counts += load_down(sources[1] + offset, live, 0)
        done += AT_ONCE
    if len(sources) == 1:
        counts = (as_bits(totals) != as_bits(reducer.identity(1, 1))).to(tl.int32)
    count = tl.sum(counts, 1, keep_dims=True)
    held = reducer.start(row, None, inside, count > 0, skips_touched=False)
    total = reducer.combine(held, reducer.reduce(totals, 1), count > 0)
    reducer.store(row, None, total, count, inside if reducer.has_base else inside & (count > 0))


@triton.jit
def slot_of(
    bins: tl.tensor, copy: tl.tensor, COPIES: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The `LANES` columns of a thread lie apart, so that a warp's accesses fall in different banks."""
    place = copy % COPIES * WIDTH + tl.arange(0, WIDTH)[None, :]
    return bins * (COPIES * WIDTH) + place % LANES * (COPIES * WIDTH // LANES) + place // LANES
