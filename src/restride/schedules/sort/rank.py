"""`rank_sort`: a stable sort of a few keys in one launch. A key's place is the number of keys that belong before it.

In [2, 0, 2, 0], the second 2 has both zeros and the first 2 before it, and so goes to place 3.
"""

import triton.language as tl

from restride.codegen import Coordinates, kernel
from restride.ir.dtypes import INT32
from restride.ir.views import Segments, View
from restride.schedules.plan import Plan
from restride.schedules.sort.radix import over_array

KEYS_PER_PROGRAM = 8
COMPARED = 512  # with those, at a time


def plan_rank_sort(plan: Plan, unsorted: View, count: int, into: Segments | None) -> tuple[View, View]:
    keys = into.keys if into else plan.scratch(unsorted.dtype, count)
    order = (into and into.order) or plan.scratch(INT32, count)
    plan.steps.append(over_array(rank_sort, count, KEYS_PER_PROGRAM).given(unsorted=unsorted, keys=keys, order=order))
    return keys, order


@kernel
def rank_sort(tile: Coordinates, unsorted: tl.tensor, keys: tl.tensor, order: tl.tensor) -> None:
    row = tile.rows()
    inside = tile.has_row(row)
    key = tl.load(unsorted + row, mask=inside)
    ahead = tl.zeros((tile.height, COMPARED), tl.int32)
    first = 0
    while first < tile.row_count:
        other = first + tl.arange(0, COMPARED)[None, :]
        other_key = tl.load(unsorted + other, mask=other < tile.row_count)
        ahead += ((other_key < key + (other < row).to(tl.int32)) & (other < tile.row_count)).to(tl.int32)
        first += COMPARED
    place = tl.sum(ahead, 1, keep_dims=True)
    tl.store(keys + place, key, mask=inside)
    tl.store(order + place, row, mask=inside)
