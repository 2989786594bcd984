"""A result with a row for each entry. Where rows are wide, entries are taken in sorted order: a tile reads few by key.

The gradient of edge weights is `edge_dot`: for edge e, the sum over the features of `grad[target[e]] * x[source[e]]`.
`edge_map` is the same without the sum.
"""

from dataclasses import replace

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Coordinates, Reducer, Step, Terms, Tiling, kernel
from restride.codegen.helpers import multiple_of
from restride.ir.arithmetic import power_above
from restride.ir.nodes import EdgeMap
from restride.ir.simplify import simplify
from restride.ir.views import VECTOR_BYTES
from restride.schedules.plan import Plan
from restride.schedules.segment.gathered import sorted_arrays
from restride.schedules.tiles import threads

MAX_LIGHT_LINES = 2  # cache lines that an entry may read by key, and still be taken as it lies


def plan_edge_map(plan: Plan, node: EdgeMap) -> None:
    """A warp takes a row at a time, so that adding one up needs no shared memory."""
    node, backend = simplify(node), plan.backend
    if node.segments and node.segments.order and _has_light_keys(node, backend):
        node = replace(node, segments=node.segments.unsorted(node.indices[0].view))
    rule, features = backend.rows, tuple(range(1, node.rank))
    summed = tuple(axis for axis in features if not node.target.strides[axis])
    columns = summed or features[-1:]
    per_thread = VECTOR_BYTES // min((source.dtype.size for source in node.sources if source.dtype.is_float), default=4)
    width = min(power_above(node.count(columns)), backend.warp_size * per_thread)
    rows, height = tuple(range(node.rank - len(columns))), threads(backend, rule) * rule.depth * per_thread // width
    tiling = Tiling(rows, columns, height, width, rule.warps, loops_over_columns=bool(summed), vector_rows="none")
    plan.steps.append(Step(edge_dot if summed else edge_map, node, tiling, sorted_arrays(plan, node)))


def _has_light_keys(node: EdgeMap, backend: Backend) -> bool:
    """Whether the rows that are read by key are short and cached, so that sorted order would only scatter the rest."""
    by_key = (view for view, row in zip(node.sources, node.rows, strict=True) if row == "key")
    size = sum(node.count(a for a in range(1, node.rank) if view.strides[a]) * view.dtype.size for view in by_key)
    is_cached = size * node.bound <= backend.hardware.cache_partitions * backend.cache_bytes
    return size <= MAX_LIGHT_LINES * backend.hardware.line_bytes and is_cached


@kernel
def edge_map(
    tile: Coordinates,
    terms: Terms,
    reducer: Reducer,
    keys: tl.tensor,
    order: tl.tensor | None,
    neighbours: tl.tensor | None,
) -> None:
    row, column = tile.rows(), tile.columns()
    position, live = tile.coordinate(tile.axis, row), tile.has_row(row)
    key = tl.load(keys + position, mask=live, other=0)
    entry = (position if order is None else tl.load(order + position, mask=live, other=0)).to(tile.counter_type)
    neighbour = None if neighbours is None else tl.load(neighbours + position, mask=live, other=0)
    mask = tile.within(live, column)
    values = terms.gather(row, column, live, mask, entry, position, key, neighbour)
    reducer.store(row, column, values, None, mask, at=entry)


@kernel
def edge_dot(
    tile: Coordinates,
    terms: Terms,
    reducer: Reducer,
    keys: tl.tensor,
    order: tl.tensor | None,
    neighbours: tl.tensor | None,
) -> None:
    row = tile.rows()
    position, live = tile.coordinate(tile.axis, row), tile.has_row(row)
    key = tl.load(keys + position, mask=live, other=0)
    entry = (position if order is None else tl.load(order + position, mask=live, other=0)).to(tile.counter_type)
    neighbour = None if neighbours is None else tl.load(neighbours + position, mask=live, other=0)
    total, done = reducer.fresh(tile.height, tile.width), tl.cast(0, tile.counter_type)
    while done < tile.column_count:
        column = multiple_of(done, tile.width) + tile.columns()
        mask = live & (column < tile.column_count)
        values = terms.gather(row, column, live, mask, entry, position, key, neighbour)
        total = reducer.combine(total, reducer.where(mask, values))
        done += tile.width
    reducer.store(row, None, reducer.reduce(total, 1), None, live, at=entry)
