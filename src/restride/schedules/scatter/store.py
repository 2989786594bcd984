"""`scatter_store`: one plain store for each entry. Of entries that collide, any may win.

The ids [2, 0, 2] with the values [a, b, c] leave b at 0, and a or c at 2.
"""

import triton.language as tl

from restride.codegen import Array, Coordinates, Ids, Step, Terms, kernel
from restride.codegen.helpers import find
from restride.ir.nodes import ScatterReduce
from restride.ir.views import VECTOR_BYTES
from restride.schedules.plan import Plan
from restride.schedules.scatter.block_sort import block_sort_step
from restride.schedules.scatter.entries import in_place
from restride.schedules.scatter.hot_lines import with_winners
from restride.schedules.scatter.unordered import in_streams, unordered_tiling


def plan_stores(plan: Plan, node: ScatterReduce) -> None:
    node, backend = in_place(plan, node), plan.backend
    if step := block_sort_step(node, backend):
        plan.steps.append(step)
        return
    node, tiling = unordered_tiling(node, backend, VECTOR_BYTES)
    plan.steps += with_winners(plan, node, in_streams(node, Step(scatter_store, node, tiling), backend))


@kernel
def scatter_store(
    tile: Coordinates,
    target: Array,
    index: Ids,
    terms: Terms,
    flags: tl.tensor | None,
    drawn: tl.tensor,
    winners: tl.tensor,
    bins: Array,
    entries: Array,
    SAMPLES: tl.constexpr,
    FLAG_WORDS: tl.constexpr,
) -> None:
    """The arguments from `flags` on come with samples; see Note [Hot lines]."""
    row, column = tile.rows(scattered=True), tile.columns()
    inside = tile.has_row(row)
    if flags is not None:
        alarms = tl.load(flags + tl.arange(0, FLAG_WORDS))
    ids, valid = index.load(row, column)
    values = terms.load(row, column, tile.within(inside, column))
    live = inside & valid
    if flags is not None and tl.max(alarms) > 0:
        # A bin that was drawn is left to the entry that drew it first.
        key = bins.at(ids).offset(row, column)
        first = find(drawn, key, SAMPLES)
        live &= (tl.load(drawn + first) != key) | (tl.load(winners + first) == entries.offset(row, column))
    target.at(ids).store(row, column, values, tile.within(live, column))
