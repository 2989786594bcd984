"""Sorting entries stably into `Segments`: `make_keys`, a rank sort or a radix sort, and `segment_offsets`."""

import triton.language as tl

from restride.codegen import Array, Coordinates, Ids, Step, kernel
from restride.codegen.helpers import count_below
from restride.errors import Unsupported
from restride.ir.arithmetic import INT32_LIMIT, power_below
from restride.ir.dtypes import INT32, INT64
from restride.ir.nodes import Indexed, Sort
from restride.ir.views import Segments, View
from restride.schedules.plan import Plan
from restride.schedules.sort.bitonic import MAX_ENTRIES
from restride.schedules.sort.radix import WARPS, over_array, plan_radix_sort
from restride.schedules.sort.rank import plan_rank_sort
from restride.schedules.tiles import flat_scalars


def plan_kept_sort(plan: Plan, node: Sort) -> None:
    plan_sort(plan, node, (1,), node.bound, dense=True, kept=node)


def plan_sort(
    plan: Plan, entries: Indexed, numbering: tuple[int, ...], bins: int, dense: bool, kept: Sort | None = None
) -> Segments:
    """Checks the ids too. The strides of `numbering` turn an entry's place in the target into its key, below `bins`."""
    order, count = None, entries.count(range(entries.rank))
    if entries.indices[0].ascends:
        keys = _plan_keys(plan, entries, numbering, bins, None)
    else:
        keys, order = plan_sorted_keys(plan, entries, numbering, bins, kept)
    length = bins + 1 if dense else count
    offsets = kept.segments.offsets if kept else plan.scratch(INT32, length)
    search = over_array(segment_offsets, length, WARPS * plan.backend.warp_size)
    search = search.given(keys=keys, offsets=offsets, **_left_out(entries, bins))
    plan.steps.append(search.given(count=count, first_step=power_below(count), DENSE=dense))
    return Segments(keys, order, offsets)


def plan_sorted_keys(
    plan: Plan, entries: Indexed, numbering: tuple[int, ...], bins: int, kept: Sort | None = None
) -> tuple[View, View]:
    """The same without the offsets: the keys, and their order."""
    unsorted, count = _plan_keys(plan, entries, numbering, bins, kept), entries.count(range(entries.rank))
    into = kept.segments if kept else None
    if count <= plan.backend.thresholds.max_rank_sort_entries:
        return plan_rank_sort(plan, unsorted, count, into)
    return plan_radix_sort(plan, unsorted, count, max(_last_key(entries, bins).bit_length(), 1), into)


def _plan_keys(plan: Plan, entries: Indexed, numbering: tuple[int, ...], bins: int, kept: Sort | None) -> View:
    if (count := entries.count(range(entries.rank))) > MAX_ENTRIES:
        raise Unsupported(f"this call must sort its {count:,} indices, and the limit is {MAX_ENTRIES:,}")
    dtype = INT32 if _last_key(entries, bins) + 1 < INT32_LIMIT else INT64  # a search asks for the key after it
    keys = kept.target.strided(()) if kept else plan.scratch(dtype, count)
    step = Step(make_keys, entries, flat_scalars(entries.rank, plan.backend, peeled=True), reach=bins)
    step = step.given(keys=keys, numbering=keys.strided(numbering), **_left_out(entries, bins))
    plan.steps.append(step.given(ASCENDS=entries.indices[0].ascends))
    return keys


def _last_key(entries: Indexed, bins: int) -> int:
    return bins if entries.leaves_entries_out else bins - 1


def _left_out(entries: Indexed, bins: int) -> dict[str, int]:
    """Such entries get a key past the last bin's."""
    return {"no_bin": bins} if entries.leaves_entries_out else {}


@kernel
def make_keys(
    tile: Coordinates, index: Ids, keys: tl.tensor, numbering: Array, no_bin: tl.tensor | None, ASCENDS: tl.constexpr
) -> None:
    row = tile.rows()
    ids, valid = index.load(row)
    if ASCENDS:
        earlier, _ = index.at(tl.maximum(row - 1, 0)).load(row)
        tl.device_assert(
            (earlier <= ids) | ~tile.has_row(row), "restride: the ids of a coalesced tensor are out of order"
        )
    key = numbering.at(ids).offset(row)
    tl.store(keys + row, key if no_bin is None else tl.where(valid, key, no_bin), mask=tile.has_row(row))


@kernel
def segment_offsets(
    tile: Coordinates,
    keys: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    first_step: tl.tensor,
    no_bin: tl.tensor | None,
    DENSE: tl.constexpr,
) -> None:
    """A binary search of the sorted keys, for each bin if DENSE and otherwise for each entry."""
    row = tile.rows()
    inside = tile.has_row(row)
    if DENSE:
        offset = count_below(keys, count, first_step, row)
    else:
        key = tl.load(keys + row, mask=inside, other=0)
        starts_segment = key != tl.load(keys + (row - 1), mask=inside & (row > 0), other=-1)
        if no_bin is not None:
            starts_segment &= key != no_bin
        offset = tl.where(starts_segment, count_below(keys, count, first_step, key + 1), row)
    tl.store(offsets + row, offset, mask=inside)
