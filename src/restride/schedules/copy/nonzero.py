"""`nonzero`: as `compact`, but what is packed is each chosen point's own coordinates.

The mask [[0, 1], [1, 1]] gives [0, 1, 1] for the first axis, and then [1, 0, 1] for the second.
"""

import triton.language as tl

from restride.codegen import Array, Coordinates, Step, kernel
from restride.ir.nodes import Nonzero
from restride.schedules.copy.compact import chosen_before, count_chosen, rank_of_chosen, total_of
from restride.schedules.plan import Plan
from restride.schedules.tiles import flat_scalars


def plan_nonzero(plan: Plan, node: Nonzero) -> None:
    tiling = flat_scalars(node.rank, plan.backend, plan.backend.tiles.compact, peeled=True)._replace(vector_rows="all")
    counts = count_chosen(plan, node, tiling)
    plan.measure_results(total_of(counts), node.rank * node.found.dtype.size)
    step = Step(nonzero, node, tiling, reach=node.rank * node.count(tiling.rows))
    plan.steps.append(step.given(**counts, found=node.found))


@kernel
def nonzero(
    tile: Coordinates,
    mask: Array,
    found: tl.tensor,
    before_group: tl.tensor,
    before_tile: tl.tensor,
    groups: tl.tensor,
    PER_GROUP: tl.constexpr,
) -> None:
    row = tile.rows(scattered=True)
    entry = tile.number * tile.height + tl.arange(0, tile.height)
    rank = rank_of_chosen(mask.pointers(entry), tile.has_row(row))
    place = (chosen_before(before_group, before_tile, tile.number, PER_GROUP) - 1).to(tile.offset_type) + rank
    total = tl.load(before_group + groups).to(tile.offset_type)
    for axis in tl.static_range(tile.rank):
        tl.store(found + (axis * total + place), tile.coordinate(axis, row), mask=rank > 0)
