"""A stable radix sort, lowest digit first, of only the bits that a key can have. No step uses an atomic, so skewed keys
take no longer than others.

A pass is three launches. Take two tiles with the digits [1, 0, 1] and [0, 0, 1]:

- `radix_histogram` sorts each tile on chip, and notes where each digit's run ends in it: [1, 3] and [2, 3].
- `radix_scan` sums those over the tiles. Three keys have a digit below 1, and the first tile has two 1s.
- `radix_scatter` moves the runs. The second tile's 1 goes to place 3 + 2.
"""

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Coordinates, Step, Tiling, kernel
from restride.codegen.helpers import find, flat
from restride.codegen.specializer import KernelSource
from restride.ir.arithmetic import ceil_div
from restride.ir.dtypes import INT32
from restride.ir.nodes import Node
from restride.ir.views import Segments, View
from restride.schedules.plan import Plan
from restride.schedules.sort.bitonic import MAX_SORTING_WARPS, sort_rows
from restride.schedules.sort.keys import Keys, plan_keys

SCAN_TILES = (8, 256), (4, 1024)  # digits summed by one program, and tiles at a time: for a few, and for many
SHALLOW_DEPTH = 8  # keys that a thread ranks, at most, where the index is short
UNCACHED_DIGIT_BITS = 8  # with more, runs are written a part of a sector at a time, which is dear outside the cache
WARPS, MOVING_WARPS = 4, 8  # a step that only moves a long tile has more loads to keep in flight


def plan_radix_sort(plan: Plan, unsorted: Keys, into: Segments | None) -> tuple[View, View]:
    """The sorted keys, and where each came from."""
    backend, rules, count = plan.backend, plan.backend.tiles, unsorted.length
    warps = min(rules.radix.warps, MAX_SORTING_WARPS)
    threads = warps * backend.warp_size
    height = tile_length(backend, count, threads * rules.radix.depth, threads * SHALLOW_DEPTH)
    keys, tiles = plan_keys(plan, unsorted), ceil_div(count, height)
    passes, digit_bits = digits_of(backend, unsorted, rules.max_digit_bits)
    scan, ranked = scan_step(plan, tiles, 1 << digit_bits), plan.scratch(INT32, tiles * height)
    entries: dict[str, View] = {}
    for number, (moved, order) in enumerate(buffers_of(plan, unsorted, passes, into)):
        histogram = over_array(radix_histogram, count, height, warps).given(shift=number * digit_bits, THREADS=threads)
        scatter = over_array(radix_scatter, count, height, MOVING_WARPS).given(moved=moved, order=order, **entries)
        plan.steps += (step.given(keys=keys, ranked=ranked, **scan.arguments) for step in (histogram, scan, scatter))
        keys, entries = moved, {"entries": order}
    return keys, order


def tile_length(backend: Backend, count: int, longest: int, short: int) -> int:
    """Longer tiles make longer runs to move, as long as there are enough of them to fill the device."""
    return longest if count >= longest * backend.hardware.busy_programs // 4 else min(longest, short)


def digits_of(backend: Backend, keys: Keys, most_bits: int) -> tuple[int, int]:
    """How many, and the bits of each."""
    cached = keys.length * (keys.array.dtype.size + INT32.size) <= backend.cache_bytes
    passes = ceil_div(keys.bits, most_bits if cached else min(most_bits, UNCACHED_DIGIT_BITS))
    return passes, ceil_div(keys.bits, passes)


def scan_step(plan: Plan, tiles: int, radix: int) -> Step:
    """A pass's other steps take its arguments too."""
    digits, window = SCAN_TILES[tiles > SCAN_TILES[0][1]]
    lengths = {"bases": radix, "ends": tiles * radix, "shifts": tiles * radix}
    arrays = {name: plan.scratch(INT32, length) for name, length in lengths.items()}
    step = over_array(radix_scan, radix, digits, MOVING_WARPS).given(WINDOW=window)
    return step.given(**arrays, radix=radix, key_tiles=tiles)


def over_array(source: KernelSource, length: int, height: int, warps: int = WARPS, peeled: bool = False) -> Step:
    return Step(source, Node((length,)), Tiling((0,), (), height, 1, warps, peeled=peeled))


def buffers_of(plan: Plan, unsorted: Keys, passes: int, into: Segments | None) -> list[tuple[View, View]]:
    """The keys and the order that each pass writes. The second reuses the unsorted keys, unless they are kept."""
    buffers, count = [], unsorted.length
    for turn in range(min(passes, 2)):
        if into and into.order and turn == (passes - 1) % 2:
            buffers.append((into.keys, into.order))
        else:
            keys = unsorted.array if turn and not into else plan.scratch(unsorted.array.dtype, count)
            buffers.append((keys, plan.scratch(INT32, count)))
    return [buffers[number % 2] for number in range(passes)]


@kernel
def radix_histogram(
    tile: Coordinates,
    keys: tl.tensor,
    ranked: tl.tensor,
    ends: tl.tensor,
    radix: tl.tensor,
    shift: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    BITS: tl.constexpr = tile.height.bit_length() - 1
    place = tl.max_contiguous(tl.arange(0, tile.height), 1)[None, :]
    first = tile.number * tile.height
    inside = first + place < tile.row_count
    digit = ((tl.load(keys + (first + place), mask=inside) >> shift) & (radix - 1)).to(tl.int32)
    packed = (tl.where(inside, digit, radix) << BITS) | place
    tl.store(ranked + (first + place), sort_rows(packed, BITS, THREADS))
    tl.debug_barrier()
    done = tl.cast(0, tl.int32)
    while done < radix:
        value = done + tl.arange(0, tile.height // 4)
        limit = (value + 1) << BITS
        end = find(ranked + first, limit, tile.height)
        end += tl.load(ranked + (first + end)) < limit
        tl.store(ends + (tile.number * radix + value), end, mask=value < radix)
        done += tile.height // 4


@kernel
def radix_scan(
    tile: Coordinates,
    ends: tl.tensor,
    bases: tl.tensor,
    shifts: tl.tensor,
    radix: tl.tensor,
    key_tiles: tl.tensor,
    descents: tl.tensor | None,
    is_unsorted: tl.tensor,
    WINDOW: tl.constexpr,
) -> None:
    """A program takes a few digits, down all the tiles of keys. It also finds whether any has `descents`."""
    digit = tile.number * tile.height + tl.arange(0, tile.height)[None, :]
    below, earlier = tl.zeros((1, tile.height), tl.int32), tl.zeros((1, tile.height), tl.int32)
    done, descends = tl.cast(0, tl.int32), tl.zeros((WINDOW,), tl.int32)
    while done < key_tiles:
        number = done + tl.arange(0, WINDOW)[:, None]
        at, inside = number * radix + digit, (number < key_tiles) & (digit < radix)
        start = tl.load(ends + (at - 1), mask=inside & (digit > 0), other=0)
        length = tl.load(ends + at, mask=inside, other=0) - start
        if descents is not None:
            descends |= tl.load(descents + flat(number), mask=flat(number) < key_tiles, other=0)
        tl.store(shifts + at, earlier + tl.cumsum(length, 0) - length - start, mask=inside)
        below += tl.sum(start, 0, keep_dims=True)
        earlier += tl.sum(length, 0, keep_dims=True)
        done += WINDOW
    tl.store(bases + digit, below, mask=digit < radix)
    if descents is not None:
        tl.store(is_unsorted, tl.max(descends))


@kernel
def radix_scatter(
    tile: Coordinates,
    keys: tl.tensor,
    entries: tl.tensor | None,
    ranked: tl.tensor,
    bases: tl.tensor,
    shifts: tl.tensor,
    moved: tl.tensor,
    order: tl.tensor,
    radix: tl.tensor,
) -> None:
    BITS: tl.constexpr = tile.height.bit_length() - 1
    row = tile.rows(scattered=True)
    inside = tile.has_row(row)
    packed = tl.load(ranked + row, mask=inside, other=0)
    digit, origin = packed >> BITS, tile.number * tile.height + (packed & (tile.height - 1))
    place = tl.load(bases + digit) + tl.load(shifts + (tile.number * radix + digit)) + (row & (tile.height - 1))
    key = tl.load(keys + origin)
    entry = origin if entries is None else tl.load(entries + origin)
    tl.store(moved + place, key, mask=inside)
    tl.store(order + place, entry, mask=inside)
