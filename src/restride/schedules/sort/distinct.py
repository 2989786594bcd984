"""`number_ids`: the different ids, in ascending order. A mask marks them, and a prefix sum of it numbers them.

Where the range is short, the mask is a table over it, and nothing is sorted: the ids [4, 1, 4] mark [0, 1, 0, 0, 1],
whose rows are numbered 0 and 1. Otherwise `mark_runs` marks the first of each run in the sorted ids.
"""

import triton.language as tl

from restride.codegen import Array, Coordinates, Step, kernel
from restride.codegen.helpers import flat
from restride.ir.dtypes import INT32, word
from restride.ir.nodes import Distinct, Fill, Gather, Node, Nonzero, Output, ScatterReduce
from restride.ir.reduction import SUM, WRITE
from restride.ir.terms import Scalar
from restride.ir.views import View
from restride.schedules.copy.compact import chosen_before, count_chosen, total_of
from restride.schedules.moves import plan_move
from restride.schedules.plan import Plan
from restride.schedules.scatter.choice import plan_scatter
from restride.schedules.sort import plan_sort, plan_sorted_keys
from restride.schedules.sort.bitonic import MAX_ENTRIES
from restride.schedules.sort.keys import keys_of
from restride.schedules.tiles import flat_scalars
from restride.symbolic.tracer import largest, smallest

MAX_RANGE_PER_ENTRY = 4  # a table's 5 to 8 bytes for each then take no more memory than a sort does
SHORT_RANGE = 2**21  # passing over such a table takes less time than a sort's launches


def plan_distinct(plan: Plan, node: Distinct) -> None:
    (count,), bound = node.shape, node.bound
    if bound > smallest(largest(MAX_RANGE_PER_ENTRY * count, SHORT_RANGE), MAX_ENTRIES) or count > MAX_ENTRIES:
        unsorted = keys_of(plan, node, (1,), bound)
        keys, order, *ends = plan_sort(plan, unsorted, False) if node.counts else plan_sorted_keys(plan, unsorted)
        marks, marking = plan.scratch(word(1), count), flat_scalars(1, plan.backend, peeled=True)
        plan.steps.append(Step(mark_runs, Node(node.shape), marking).given(keys=keys, marks=marks))
        _number(
            plan,
            node,
            marks.strided((1,)),
            count,
            numbers=node.inverse,
            keys=keys,
            order=order,
            offsets=ends[0] if ends else None,
        )
        return
    marks = plan.scratch(INT32 if node.counts else word(1), bound, (1,))
    plan_move(plan, Fill((bound,), marks))
    ones = Output(marks, Scalar(0), SUM if node.counts else WRITE)
    plan_scatter(plan, ScatterReduce(node.shape, 0, node.indices, (ones,), (), (1,)), deterministic=False)
    numbers = node.inverse and plan.scratch(INT32, bound)
    _number(plan, node, marks, bound, numbers=numbers)
    if node.inverse and numbers:
        plan_move(plan, Gather(node.shape, 0, node.indices, node.inverse.strided((1,)), numbers.strided((1,))))


def _number(plan: Plan, node: Distinct, marks: View, length: int, **arrays: View | None) -> None:
    marked = Nonzero((length,), node.target, marks)
    tiling = flat_scalars(1, plan.backend, plan.backend.tiles.compact, peeled=True)
    counts = count_chosen(plan, marked, tiling)
    plan.measure_results(total_of(counts), node.row_bytes)
    given = {name: view for name, view in {**arrays, "tallies": node.counts}.items() if view}
    plan.steps.append(Step(number_ids, marked, tiling).given(**counts, **given, found=node.target))


@kernel
def mark_runs(tile: Coordinates, keys: tl.tensor, marks: tl.tensor) -> None:
    row = tile.rows()
    inside = tile.has_row(row)
    before = tl.load(keys + (row - 1), mask=inside & (row > 0), other=-1)
    tl.store(marks + row, tl.load(keys + row, mask=inside) != before, mask=inside)


@kernel
def number_ids(
    tile: Coordinates,
    mask: Array,
    found: tl.tensor,
    numbers: tl.tensor | None,
    tallies: tl.tensor | None,
    keys: tl.tensor | None,
    order: tl.tensor,
    offsets: tl.tensor,
    before_group: tl.tensor,
    before_tile: tl.tensor,
    PER_GROUP: tl.constexpr,
) -> None:
    """A row is a sorted entry if there are `keys`. Otherwise it is an id, whose mark may be its count."""
    row = tile.rows()
    inside = tile.has_row(row)
    mark = tl.load(mask.pointers(row), mask=inside, other=0)
    is_marked = mark != 0
    number = tl.cumsum(flat(is_marked.to(tl.int32)), 0)[:, None]
    number += (chosen_before(before_group, before_tile, tile.number, PER_GROUP) - 1).to(tl.int32)
    tl.store(found + number, row if keys is None else tl.load(keys + row, mask=inside), mask=is_marked)
    if tallies is not None:
        tl.store(tallies + number, mark if keys is None else tl.load(offsets + row, mask=inside) - row, mask=is_marked)
    if numbers is not None:
        tl.store(numbers + (row if keys is None else tl.load(order + row, mask=inside)), number, mask=inside)
