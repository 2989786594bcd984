"""`compact` and `expand`: moving the rows that a mask chooses to or from their packed places, by a prefix sum.

The rows are the points at which the mask may change, and a chosen row's place is the number of chosen rows before it:
the mask [0, 1, 1, 0, 1] sends rows 1, 2 and 4 to places 0, 1 and 2. `mask_count` counts those before each tile within
its group of tiles, `mask_scan` those before each group, and the last kernel those within the tile as it moves them.
No id is ever stored, and the mask is read twice.
"""

from typing import Any, cast

import triton
import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Step, Tiling, kernel
from restride.codegen.helpers import flat
from restride.ir.arithmetic import ceil_div
from restride.ir.dtypes import INT64, word
from restride.ir.nodes import Compact, Expand, Node
from restride.ir.simplify import lanes, simplify
from restride.ir.views import View
from restride.schedules.plan import Plan
from restride.schedules.tiles import covering_width, threads

MAX_GROUP_TILES = 256  # whose counts one program sums; with short tiles, more would leave too few programs


def plan_compact(plan: Plan, node: Compact) -> None:
    node = _with_rows(simplify(node))
    tiling = _tiling(node, plan.backend)
    counts, row_bytes = count_chosen(plan, node, tiling), node.count(tiling.columns) * node.source.dtype.size
    if isinstance(node, Expand):
        plan.steps.append(Step(expand, node, tiling).given(**counts, capacity=node.capacity // row_bytes))
    else:
        plan.measure_results(total_of(counts), row_bytes)
        plan.steps.append(Step(compact, node, tiling).given(**counts))


def count_chosen(plan: Plan, node: Node, tiling: Tiling) -> dict[str, Any]:
    """Of the node's mask. Gives what a step in these tiles needs for `chosen_before`."""
    backend, counting, scanning = plan.backend, plan.backend.tiles.mask_count, plan.backend.tiles.mask_scan
    per_group = min(max(threads(backend, counting) * counting.depth // tiling.height, 1), MAX_GROUP_TILES)
    groups = ceil_div(ceil_div(node.count(tiling.rows), tiling.height), per_group)
    # One more than the groups: the last is the number of all chosen rows.
    before_group, before_tile = plan.scratch(INT64, groups + 1), plan.scratch(word(2), groups * per_group)
    counts = {"before_group": before_group, "before_tile": before_tile, "groups": groups, "PER_GROUP": per_group}

    group = Tiling(tiling.rows, (), per_group * tiling.height, 1, counting.warps, peeled=True)
    whole = Tiling((0,), (), threads(backend, scanning) * scanning.depth, 1, scanning.warps)
    plan.steps.append(Step(mask_count, node.along(tiling.rows), group).given(**counts))
    plan.steps.append(Step(mask_scan, Node((1,)), whole).given(before_group=before_group, groups=groups))
    return counts


def total_of(counts: dict[str, Any]) -> View:
    return cast(View, counts["before_group"].advanced(counts["groups"]))


def _with_rows(node: Compact) -> Compact:
    """A mask that is the same everywhere chooses one row, of everything."""
    if any(node.mask.strides):
        return node
    length = node.shape[0]
    return node.reshaped((1, *node.shape), None, lambda view: view.strided((view.strides[0] * length, *view.strides)))


def _tiling(node: Compact, backend: Backend) -> Tiling:
    split = 1 + max((axis for axis, stride in enumerate(node.mask.strides) if stride), default=0)
    rows, columns, rule = tuple(range(split)), tuple(range(split, node.rank)), backend.tiles.compact
    elements = threads(backend, rule) * rule.depth
    width = covering_width(node.count(columns), backend.warp_size * lanes(node), elements)
    return Tiling(rows, columns, elements // width, width, rule.warps, peeled=not columns)


@kernel
def mask_count(
    tile: Coordinates, mask: Array, before_group: tl.tensor, before_tile: tl.tensor, PER_GROUP: tl.constexpr
) -> None:
    row = tile.rows()
    chosen = tl.load(mask.pointers(row), mask=tile.has_row(row), other=0) != 0
    counts = tl.sum(tl.reshape(chosen.to(tl.int32), (PER_GROUP, tile.height // PER_GROUP)), 1)
    tiles = tile.number * PER_GROUP + tl.arange(0, PER_GROUP)
    tl.store(before_tile + tiles, (tl.cumsum(counts, 0) - counts).to(tl.int16))
    tl.store(before_group + tile.number, tl.sum(counts).to(tl.int64))


@kernel
def mask_scan(tile: Coordinates, before_group: tl.tensor, groups: tl.tensor) -> None:
    """One program turns each group's count into the count before it."""
    earlier, done = tl.cast(0, tl.int64), tl.cast(0, tile.counter_type)
    while done <= groups:
        group = done + tl.arange(0, tile.height)
        counts = tl.load(before_group + group, mask=group < groups, other=0).to(tl.int32)
        tl.store(before_group + group, earlier + (tl.cumsum(counts, 0) - counts), mask=group <= groups)
        earlier += tl.sum(counts)
        done += tile.height


@kernel
def compact(
    tile: Coordinates,
    target: Array,
    source: Array,
    mask: Array,
    before_group: tl.tensor,
    before_tile: tl.tensor,
    PER_GROUP: tl.constexpr,
) -> None:
    row, column = tile.rows(scattered=not tile.has_columns), tile.columns()
    # The mask has a counter of its own: it is scanned in vectors, and the data moves an element to a thread.
    entry = tile.row_tile() * tile.height + tl.arange(0, tile.height)
    rank = rank_of_chosen(mask.pointers(entry), tile.has_row(row))
    place = (chosen_before(before_group, before_tile, tile.row_tile(), PER_GROUP) - 1).to(tile.offset_type) + rank
    chosen = tile.within(rank > 0, column)
    target.store(place, column, source.load(row, column, chosen), chosen)


@kernel
def expand(
    tile: Coordinates,
    target: Array,
    source: Array,
    base: Array | None,
    mask: Array,
    before_group: tl.tensor,
    before_tile: tl.tensor,
    groups: tl.tensor,
    capacity: tl.tensor,
    PER_GROUP: tl.constexpr,
) -> None:
    row, column = tile.rows(scattered=not tile.has_columns), tile.columns()
    entry = tile.row_tile() * tile.height + tl.arange(0, tile.height)
    rank = rank_of_chosen(mask.pointers(entry), tile.has_row(row))
    place = (chosen_before(before_group, before_tile, tile.row_tile(), PER_GROUP) - 1).to(tile.offset_type) + rank
    suffices = tl.load(before_group + groups) <= capacity
    tl.device_assert(suffices, "restride: the mask chooses more elements than the source has")
    chosen = rank > tl.where(suffices, 0, tile.height)
    values = source.load(place, column, tile.within(chosen, column))
    if base is None:
        target.store(row, column, values, tile.within(chosen, column))
    else:
        kept = base.load(row, column, tile.within(tile.has_row(row) & ~chosen, column))
        target.store(row, column, tl.where(chosen, values, kept), tile.mask(row, column))


@triton.jit
def rank_of_chosen(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A column in which the tile's chosen rows count from 1, and the others have 0."""
    ones = tl.load(pointers, mask=flat(inside), other=0) != 0
    return tl.where(ones, tl.cumsum(ones.to(tl.int32), 0), 0)[:, None]


@triton.jit
def chosen_before(
    before_group: tl.tensor, before_tile: tl.tensor, tile: tl.tensor, PER_GROUP: tl.constexpr
) -> tl.tensor:
    return tl.load(before_group + tile // PER_GROUP) + tl.load(before_tile + tile)
