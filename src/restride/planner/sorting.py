"""Sorting an update's entries into one run per owner. See Note [Entries, owners and features]."""

from dataclasses import replace

from restride.errors import Unsupported
from restride.ir.arithmetic import INT32_LIMIT, ceil_div, power_below
from restride.ir.dtypes import INT32, INT64
from restride.ir.transfer import Sorted, Transfer, View
from restride.planner.entries import entry_axes, numbering, owner_count
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.tiles import MAX_ENTRIES, MAX_SORTING_WARPS, flat_scalars

COUNTED_TILE = (8, 512)  # keys ranked by one program, and keys compared with them at a time
OFFSETS_TILES = (8, 256), (4, 1024)  # digits summed by one program, and tiles at a time: for a few, and for many
SHALLOW_DEPTH = 8  # keys that a thread ranks, at most, where the index is short
UNCACHED_DIGIT_BITS = 8  # with more, runs are written a part of a sector at a time, which is dear outside the cache
WARPS, MOVING_WARPS = 4, 8  # a step that only moves a long tile has more loads to keep in flight


def plan_sort(plan: Plan, transfer: Transfer, dense: bool) -> Sorted:
    """Check the index, sort it stably and find its runs, in scratch proportional to it unless they are kept."""
    backend, owners, kept = plan.backend, owner_count(transfer), transfer.sorted
    entries = transfer.along(entry_axes(transfer))
    count = entries.count(range(entries.rank))
    if count > MAX_ENTRIES:
        raise Unsupported(f"this call must sort its {count:,} indices, and the limit is {MAX_ENTRIES:,}")
    # Entries that are left out get a key past the last owner's.
    last_key = owners if transfer.leaves_entries_out else owners - 1
    left_out = {"no_owner": owners} if transfer.leaves_entries_out else {}
    dtype = INT32 if last_key + 1 < INT32_LIMIT else INT64  # a search asks for the key after it
    unsorted = transfer.target.strided(()) if kept else plan.scratch(dtype, count)
    target = unsorted.strided(numbering(entries, range(entries.rank)))
    numbered = replace(entries, target=target, sources=(), base=None, scalar=None)
    plan.steps.append(Launch("keys", "keys", *flat_scalars(numbered, backend), numbers=left_out))

    if count <= backend.max_counted_entries:
        keys, order = kept[:2] if kept else (plan.scratch(dtype, count), plan.scratch(INT32, count))
        ranks = _over("count", keys, count, COUNTED_TILE[0], unsorted=unsorted, order=order)
        plan.steps.append(replace(ranks, options={"window": COUNTED_TILE[1]}))
    else:
        keys, order = _radix_sort(plan, unsorted, count, max(last_key.bit_length(), 1), kept)

    length = owners + 1 if dense else count
    edges = kept.edges if kept else plan.scratch(INT32, length)
    search = _over("edges", edges, length, WARPS * backend.warp_size, keys=keys)
    numbers = {"entry_count": count, "first_step": power_below(count), **left_out}
    plan.steps.append(replace(search, numbers=numbers, options={"dense": dense}))
    return Sorted(keys, order, edges)


def _radix_sort(plan: Plan, keys: View, count: int, bits: int, kept: Sorted | None) -> tuple[View, View]:
    """The sorted keys, and where each came from. Only the `bits` that a key can have are looked at.

    Note [Radix sort]
    Each pass sorts stably by one digit, the lowest first, in three launches. `rank` sorts each tile on chip
    and notes where each digit's run ends in it. `offsets` sums those over the tiles, which gives how many
    keys have a smaller digit, and how many with the same one lie in earlier tiles. `place` moves the runs
    there. No step uses an atomic, so skewed keys take no longer than others.
    """
    backend, warps = plan.backend, min(plan.backend.radix.warps, MAX_SORTING_WARPS)
    lanes = warps * backend.warp_size
    # Longer tiles make longer runs to move, as long as there are enough of them to fill the device.
    deepest = lanes * backend.radix.depth
    height = deepest if count >= deepest * backend.busy_programs // 4 else min(deepest, lanes * SHALLOW_DEPTH)
    cached = count * (keys.dtype.size + INT32.size) <= backend.cache_bytes
    passes = ceil_div(bits, backend.max_digit_bits if cached else min(backend.max_digit_bits, UNCACHED_DIGIT_BITS))
    digit_bits, tiles = ceil_div(bits, passes), ceil_div(count, height)
    radix, (digits, window) = 1 << digit_bits, OFFSETS_TILES[tiles > OFFSETS_TILES[0][1]]
    ranked, bases = plan.scratch(INT32, tiles * height), plan.scratch(INT32, radix)
    ends, shifts = plan.scratch(INT32, tiles * radix), plan.scratch(INT32, tiles * radix)
    turns = _turns(plan, keys, count, passes, kept)
    entries: dict[str, View] = {}
    for number in range(passes):
        moved, order = turns[number % 2]
        rank = _over("rank", ranked, count, height, warps, keys=keys, ends=ends)
        offsets = _over("offsets", bases, radix, digits, MOVING_WARPS, ends=ends, shifts=shifts)
        views = {"keys": keys, "ranked": ranked, "bases": bases, "shifts": shifts, "order": order, **entries}
        place = _over("place", moved, count, height, MOVING_WARPS, **views)
        numbers = {"radix": radix, "shift": number * digit_bits, "key_tiles": tiles}
        options = {"threads": lanes, "window": window}
        plan.steps += (replace(launch, numbers=numbers, options=options) for launch in (rank, offsets, place))
        keys, entries = moved, {"entries": order}
    return keys, order


def _turns(plan: Plan, unsorted: View, count: int, passes: int, kept: Sorted | None) -> list[tuple[View, View]]:
    """The keys and the order that passes write in turn. The second reuses the unsorted keys, unless they are kept."""
    turns = []
    for turn in range(min(passes, 2)):
        if kept and turn == (passes - 1) % 2:
            turns.append((kept.keys, kept.order))
        else:
            keys = unsorted if turn and not kept else plan.scratch(unsorted.dtype, count)
            turns.append((keys, plan.scratch(INT32, count)))
    return turns


def _over(name: str, target: View, length: int, height: int, warps: int = WARPS, **views: View) -> Launch:
    """A launch over a plain array. Without a stride, its length's factors are not compiled in."""
    return Launch(name, name, Transfer((length,), target.strided((0,)), ()), Tiling((0,), (), height, 1, warps), views)
