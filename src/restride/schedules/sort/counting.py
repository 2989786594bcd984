"""The radix sort of `radix.py` for chips with inline PTX, where a tile is ranked by counting, and not sorted.

- `radix_count` counts each tile's digits in shared memory. The first pass makes the keys, and sees whether they ascend.
- `radix_scan` is the same.
- `radix_place` gives each warp a stretch of the tile, and counters of its own. A key's rank is its counter, plus the
  earlier lanes with its digit: with the digits [1, 0, 1] and the counters [4, 2], the ranks are [2, 4, 3]. The tile
  is put in order in shared memory, and then moved a run at a time.

If all keys ascend, the first pass writes the result, and the others do nothing. The host never learns of it.
"""

import triton.language as tl

from restride.codegen import Array, Coordinates, Ids, Tiling, kernel
from restride.codegen.helpers import flat
from restride.codegen.ptx import count_bits, count_shared, equal_lanes, load_shared, reserve, store_shared, sync_warp
from restride.ir.arithmetic import ceil_div
from restride.ir.dtypes import INT32
from restride.ir.views import Segments, View
from restride.schedules.plan import Plan
from restride.schedules.sort.keys import Keys
from restride.schedules.sort.radix import buffers_of, digits_of, over_array, scan_step, tile_length

FEW_BITS, MOST_BITS = 7, 9  # that kernels are compiled for, the first only for long tiles; a digit may have fewer
SHALLOW_DEPTH = 4  # keys that a thread ranks where the index is short, and that it moves at a time
WORD = INT32.size


def plan_counting_sort(plan: Plan, unsorted: Keys, into: Segments | None) -> tuple[View, View]:
    backend, count, keys = plan.backend, unsorted.length, unsorted.array
    warps, size = min(backend.tiles.counting.warps, backend.max_warps), keys.dtype.size
    threads = warps * backend.warp_size
    height = tile_length(backend, count, threads * backend.tiles.counting.depth * WORD // size, threads * SHALLOW_DEPTH)
    passes, digit_bits = digits_of(backend, unsorted, min(backend.tiles.max_digit_bits, MOST_BITS))
    tiles, is_long = ceil_div(count, height), height > threads * SHALLOW_DEPTH
    bits = FEW_BITS if is_long and digit_bits <= FEW_BITS else MOST_BITS
    scan = scan_step(plan, tiles, 1 << digit_bits)
    scan = scan.given(descents=plan.scratch(INT32, tiles), is_unsorted=plan.scratch(INT32, 1))
    buffers = buffers_of(plan, unsorted, passes, into)

    counting = {**scan.arguments, **plan.shared_memory(WORD << bits), "BITS": bits}
    staging = max(warps * WORD << bits, height * (size + WORD))  # the counters are done with by then
    place = over_array(radix_place, count, height, warps).given(**counting, THREADS=threads, KEY_BYTES=size)
    place = place.given(**plan.shared_memory((WORD << bits) + staging), MOVED=min(height, threads * SHALLOW_DEPTH))
    tiling = Tiling(tuple(range(unsorted.entries.rank)), (), height, 1, warps, peeled=True)
    plan.steps += (
        unsorted.made_by(radix_count, tiling).given(**counting, shift=0),
        scan,
        place.given(keys=keys, moved=buffers[0], result=buffers[-1], shift=0),
    )
    for number in range(1, passes):
        (keys, entries), shift = buffers[number - 1], number * digit_bits
        recount = over_array(radix_count, count, height, warps, peeled=True).given(**counting, keys=keys, shift=shift)
        plan.steps += recount, scan, place.given(keys=keys, entries=entries, moved=buffers[number], shift=shift)
    return buffers[-1]


@kernel
def radix_count(
    tile: Coordinates,
    index: Ids,
    numbering: Array | None,
    no_bin: tl.tensor | None,
    keys: tl.tensor,
    ends: tl.tensor,
    descents: tl.tensor,
    is_unsorted: tl.tensor,
    radix: tl.tensor,
    shift: tl.tensor,
    stand_in: tl.tensor | None,
    BYTES: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """With a `numbering` it is the first pass. Rows past the end have the highest digit, as in `radix_place`."""
    if numbering is not None or tl.load(is_unsorted) != 0:
        row, digit, counters = tile.rows(numbering is not None), tl.arange(0, 1 << BITS), reserve(stand_in, BYTES)
        inside = tile.has_row(row)
        store_shared(counters, digit, 0 * digit)
        if numbering is None:
            key = tl.load(keys + row, mask=inside)
        else:
            previous = tl.maximum(tile.number * tile.height - 1, 0) + tl.arange(0, 1)[:, None]
            previous_id, was_valid = index.load(previous, mask=previous >= 0, checked=False)
            ids, valid = index.load(row)
            key, before = numbering.at(ids).offset(row), numbering.at(previous_id).offset(previous)
            if no_bin is not None:
                key, before = tl.where(valid, key, no_bin), tl.where(was_valid, before, no_bin)
            tl.store(keys + row, key, mask=inside)
        tl.debug_barrier()
        if numbering is not None:
            follows = inside & (row > tile.number * tile.height)
            before = tl.where(follows, tl.load(keys + (row - 1), mask=follows), before)
            tl.store(descents + tile.number, tl.max((inside & (before > key)).to(tl.int32)))
        count_shared(counters, flat(((tl.where(inside, key, -1) >> shift) & (radix - 1)).to(tl.int32)))
        tl.debug_barrier()
        end = tl.cumsum(load_shared(counters, digit, tl.int32), 0)
        tl.store(ends + (tile.number * radix + digit), end, mask=digit < radix)
        tl.debug_barrier()  # a program may go on to another tile


@kernel
def radix_place(
    tile: Coordinates,
    keys: tl.tensor,
    entries: tl.tensor | None,
    moved: tuple[tl.tensor, tl.tensor],
    result: tuple[tl.tensor, tl.tensor] | None,
    ends: tl.tensor,
    bases: tl.tensor,
    shifts: tl.tensor,
    is_unsorted: tl.tensor,
    radix: tl.tensor,
    shift: tl.tensor,
    stand_in: tl.tensor | None,
    BYTES: tl.constexpr,
    BITS: tl.constexpr,
    THREADS: tl.constexpr,
    KEY_BYTES: tl.constexpr,
    MOVED: tl.constexpr,
) -> None:
    """`moved` and `result` are keys and an order. Without `entries` it is the first pass."""
    DEPTH: tl.constexpr = tile.height // THREADS
    first, thread = tile.number * tile.height, tl.arange(0, THREADS)
    if tl.load(is_unsorted) != 0:
        destinations = reserve(stand_in, BYTES)  # of each digit's run, less its start in the tile
        counters = destinations + (WORD << BITS)
        staged_keys, staged_entries = counters, counters + tile.height * KEY_BYTES
        lane, own_counters = (thread % 32).to(tl.uint32), thread // 32 << BITS
        own_keys, own_entries = [], []
        for turn in tl.static_range(DEPTH):
            row = first + thread // 32 * (32 * DEPTH) + thread % 32 + turn * 32
            own_keys += [tl.load(keys + row, mask=row < tile.row_count, other=-1)]
            own_entries += [row.to(tl.int32) if entries is None else tl.load(entries + row, mask=row < tile.row_count)]
        digit = tl.arange(0, 1 << BITS if 1 << BITS > THREADS else THREADS)  # so that no two threads have the same
        at, is_digit = tile.number * radix + digit, digit < radix
        start = tl.load(ends + (at - 1), mask=is_digit & (digit > 0), other=0)
        destination = tl.load(bases + digit, mask=is_digit) + tl.load(shifts + at, mask=is_digit)
        every = tl.arange(0, THREADS // 32 << BITS)
        store_shared(counters, every, 0 * every)
        tl.debug_barrier()

        ranks = []
        for turn in tl.static_range(DEPTH):
            own_digit = ((own_keys[turn] >> shift) & (radix - 1)).to(tl.int32)
            peers = equal_lanes(own_digit, thread >= 0, BITS)
            rank = load_shared(counters, own_counters + own_digit, tl.int32) + count_bits(peers & ((1 << lane) - 1))
            sync_warp()
            store_shared(counters, own_counters + own_digit, rank + 1, peers >> lane == 1)
            sync_warp()
            ranks += [rank]
        tl.debug_barrier()

        store_shared(destinations, digit, destination, is_digit)
        for warp in tl.static_range(THREADS // 32):  # each counter becomes the start of that warp's part of the run
            counter = (warp << BITS) + digit % (1 << BITS)
            length = load_shared(counters, counter, tl.int32)
            store_shared(counters, counter, start, is_digit)
            start += length
        tl.debug_barrier()
        places = []
        for turn in tl.static_range(DEPTH):
            own_digit = ((own_keys[turn] >> shift) & (radix - 1)).to(tl.int32)
            places += [load_shared(counters, own_counters + own_digit, tl.int32) + ranks[turn]]
        tl.debug_barrier()
        for turn in tl.static_range(DEPTH):
            store_shared(staged_keys, places[turn], own_keys[turn])
            store_shared(staged_entries, places[turn], own_entries[turn])
        tl.debug_barrier()

        for done in range(0, tile.height, MOVED):
            place = done + tl.arange(0, MOVED)
            key = load_shared(staged_keys, place, keys.dtype.element_ty)
            entry = load_shared(staged_entries, place, tl.int32)
            position = load_shared(destinations, ((key >> shift) & (radix - 1)).to(tl.int32), tl.int32) + place
            tl.store(moved[0] + position, key, mask=first + place < tile.row_count)
            tl.store(moved[1] + position, entry, mask=first + place < tile.row_count)
        tl.debug_barrier()
    elif result is not None:
        kept = first + tl.max_contiguous(tl.arange(0, tile.height), 1)
        tl.store(result[0] + kept, tl.load(keys + kept, mask=kept < tile.row_count), mask=kept < tile.row_count)
        tl.store(result[1] + kept, kept, mask=kept < tile.row_count)
