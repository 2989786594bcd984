"""`pairwise_scatter`: one launch for a short indexed axis, as in the gradient of a top-k.

Only the entries of one fiber can collide, so each compares itself with all of its fiber. With the ids [4, 1, 4], entry
0 is the first to name bin 4, and takes terms 0 and 2. Entry 2 finds that it is not, and stores nothing.
"""

import triton.language as tl

from restride.codegen import Coordinates, Ids, Reducer, Step, Terms, kernel
from restride.ir.nodes import ScatterReduce
from restride.schedules.plan import Plan
from restride.schedules.scatter.entries import in_place
from restride.schedules.tiles import flat


def plan_pairwise(plan: Plan, node: ScatterReduce) -> None:
    plan.steps.append(Step(pairwise_scatter, *flat(in_place(plan, node), plan.backend, plan.backend.vectors)))


@kernel
def pairwise_scatter(tile: Coordinates, index: Ids, terms: Terms, reducer: Reducer) -> None:
    row, column = tile.rows(), tile.columns()
    ids, valid = index.load(row, column)
    is_first = tile.has_row(row) & valid
    total = reducer.spread(reducer.start(row, column, is_first, at=ids))
    count = tl.zeros((tile.height, 1), tl.int32)
    own, other = tile.coordinate(tile.axis, row), tl.cast(0, tile.counter_type)
    while other < tile.length(tile.axis):
        position = other + 0 * row
        other_ids, other_valid = index.at(position).load(row, column, is_first, checked=False)
        same = is_first & other_valid & (other_ids == ids)
        is_first &= ~same | (other >= own)
        total = reducer.combine(total, terms.load(row, column, same, at=position), same)
        count += same.to(tl.int32)
        other += 1
    reducer.store(row, column, total, count, is_first, at=ids)
