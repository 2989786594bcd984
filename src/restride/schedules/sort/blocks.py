"""`block_sort_ids`: puts ids roughly in order, in one launch, so that the rows which they name share the cache.

It sorts each group of ids on chip, and deals the groups out in turn, a few ids at a time. Dealt in twos, the groups
[9, 1, 7, 3] and [2, 8, 0, 6] become [1, 3], [0, 2], [7, 9], [6, 8].
"""

import triton.language as tl

from restride.codegen import Coordinates, Ids, Step, Tiling, kernel
from restride.codegen.helpers import flat
from restride.ir.arithmetic import ceil_div
from restride.ir.dtypes import INT32
from restride.ir.nodes import Indexed
from restride.ir.views import View
from restride.schedules.plan import Plan
from restride.schedules.sort.bitonic import MAX_SORTING_WARPS, sort_rows
from restride.symbolic.tracer import largest

MAX_DEPTH = 16  # ids to a thread: longer groups keep closer step, but take longer to sort than that saves


def plan_block_sort(plan: Plan, node: Indexed, dealt: int) -> tuple[dict[str, View], int]:
    """The `keys` and the `order` of the first axis, and their length. Entries past the node's last are padding."""
    backend, rule = plan.backend, plan.backend.tiles.radix
    warps = min(rule.warps, MAX_SORTING_WARPS)
    group = max(warps * backend.warp_size * min(rule.depth, MAX_DEPTH), dealt)
    padded = ceil_div(node.shape[0], group) * group
    arrays = {"order": plan.scratch(INT32, padded), "keys": plan.scratch(INT32, padded)}
    # An id's leading bits and its place in the group share a word.
    shift = largest((node.bound * group).bit_length() - 31, 0)
    sort = Step(block_sort_ids, Indexed(node.shape, 0, node.indices).along((0,)), Tiling((0,), (), group, 1, warps))
    plan.steps.append(sort.given(**arrays, shift=shift, THREADS=warps * backend.warp_size, DEALT=dealt))
    return arrays, padded


@kernel
def block_sort_ids(
    tile: Coordinates,
    index: Ids,
    order: tl.tensor,
    keys: tl.tensor,
    shift: tl.tensor,
    THREADS: tl.constexpr,
    DEALT: tl.constexpr,
) -> None:
    BITS: tl.constexpr = tile.height.bit_length() - 1
    place = tl.max_contiguous(tl.arange(0, tile.height), 1)[None, :]
    first = tile.number * tile.height
    entry = first + place
    ids, _ = index.load(entry, mask=entry < tile.row_count, dtype=tl.int32, scattered=True)
    packed = sort_rows(((ids >> shift).to(tl.int32) << BITS) | place, BITS, THREADS)
    entry = first + (packed & (tile.height - 1))
    ids, _ = index.load(entry, mask=entry < tile.row_count, dtype=tl.int32, checked=False, scattered=True)
    position = (place // DEALT * tile.count + tile.number) * DEALT + place % DEALT
    tl.store(order + flat(position), flat(entry))
    tl.store(keys + flat(position), flat(ids))
