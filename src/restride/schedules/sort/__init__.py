"""Sorting entries stably into `Segments`: a rank sort or a radix sort of their keys, and `segment_offsets`."""

import triton.language as tl

from restride.codegen import Coordinates, kernel
from restride.codegen.helpers import count_below
from restride.ir.arithmetic import power_below
from restride.ir.dtypes import INT32
from restride.ir.nodes import Sort
from restride.ir.views import Segments, View
from restride.schedules.plan import Plan
from restride.schedules.sort.counting import plan_counting_sort
from restride.schedules.sort.keys import Keys, keys_of, plan_keys
from restride.schedules.sort.radix import WARPS, over_array, plan_radix_sort
from restride.schedules.sort.rank import plan_rank_sort

SEARCHES = 4  # that a thread has in flight


def plan_kept_sort(plan: Plan, node: Sort) -> None:
    plan_sort(plan, keys_of(plan, node, (1,), node.bound, node), dense=True, into=node.segments)


def plan_sort(plan: Plan, keys: Keys, dense: bool, into: Segments | None = None) -> Segments:
    ascends = keys.entries.indices[0].ascends
    ascending, order = (plan_keys(plan, keys), None) if ascends else plan_sorted_keys(plan, keys, into)
    length = keys.bins + 1 if dense else keys.length
    offsets = into.offsets if into else plan.scratch(INT32, length)
    search = over_array(segment_offsets, length, WARPS * plan.backend.warp_size * SEARCHES)
    search = search.given(keys=ascending, offsets=offsets, **keys.left_out)
    plan.steps.append(search.given(count=keys.length, first_step=power_below(keys.length), DENSE=dense))
    return Segments(ascending, order, offsets)


def plan_sorted_keys(plan: Plan, keys: Keys, into: Segments | None = None) -> tuple[View, View]:
    """The same without the offsets: the keys, and their order."""
    if keys.length <= plan.backend.thresholds.max_rank_sort_entries:
        return plan_rank_sort(plan, plan_keys(plan, keys), keys.length, into)
    return (plan_counting_sort if plan.backend.toolchain.inline_ptx else plan_radix_sort)(plan, keys, into)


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
    row = tile.rows(scattered=True)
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
