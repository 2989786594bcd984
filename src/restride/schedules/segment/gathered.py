"""The `segmented_reduce` of a `SegmentReduce`, whose entries gather their rows, as in message passing.

`permute_ids` first checks the neighbours' ids, and puts them in sorted order: with the order [1, 3, 0, 2], the ids
[7, 8, 9, 6] become [8, 6, 7, 9]. A loop over a segment then waits for one load less.
"""

from dataclasses import replace
from typing import Any

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Coordinates, Ids, Step, Tiling, kernel
from restride.ir.arithmetic import ceil_div, dense_strides, power_below
from restride.ir.dtypes import INT32
from restride.ir.nodes import Copy, Gather, Indexed, OverSegments, SegmentReduce, numbered_name
from restride.ir.simplify import lanes, simplify
from restride.ir.views import VECTOR_BYTES, Index, View, Window
from restride.schedules.moves import plan_move
from restride.schedules.plan import Plan
from restride.schedules.scatter.entries import MANY_TO_ONE, bin_count, column_axes, feature_axes, sorted_entries
from restride.schedules.segment.reduce import UNALIGNED_COLUMNS, add_segmented_reduce, segmented_reduce
from restride.schedules.tiles import MAX_BLOCK_LINES, MIN_REUSE, covering_width, flat_scalars

MIN_PADDED_COLUMNS = 9  # fewer lie in a sector or two anyway
SPARSE_DEPTH = 2  # of a segment's loop, where a thread has several bins to keep in flight instead


def plan_segment_reduce(plan: Plan, node: SegmentReduce) -> None:
    node, backend = simplify(node), plan.backend
    # In a table's gradient most bins may have no entry. Starting programs is then the limit, so each takes more.
    is_sparse = node.segments is None and node.shape[0] < MANY_TO_ONE * node.bound
    bins, depth = (
        (4 if node.shape[0] < node.bound else 2, SPARSE_DEPTH) if is_sparse else (1, backend.tiles.gathered.depth)
    )
    if node.segments is None:
        node = replace(node, segments=sorted_entries(plan, node, dense=True))
    given, node = node, _with_rows_padded(plan, node)
    count = lanes(node) if node is given else VECTOR_BYTES // node.target.dtype.size
    arrays: dict[str, Any] = sorted_arrays(plan, node) | ({} if node is given else {"stored_columns": given.shape[1]})
    tiling = _tiling(node, backend, 0 if is_sparse else _block_bytes(node, backend), count)
    if tiling.column_major or tiling.outer(node.rank):
        node = _with_weights_permuted(plan, node)
    step = Step(segmented_reduce, node, tiling, arrays, rows=bin_count(node))
    # The result should not push gathered rows out of the cache.
    step = step.given(DENSE=True, DEPTH=depth, STREAMS_OUT=tiling.column_major or is_sparse)
    add_segmented_reduce(plan, node, step, bins)


def sorted_arrays(plan: Plan, node: OverSegments) -> dict[str, View]:
    """The segments, and any neighbours in their order."""
    assert node.segments
    arrays = node.segments.arrays()
    if not node.neighbours:
        return arrays
    permuted, ids = plan.scratch(INT32, node.shape[0]), Indexed(node.shape[:1], 0, (node.neighbours,))
    step = Step(permute_ids, ids, flat_scalars(1, plan.backend, peeled=True))
    plan.steps.append(step.given(**arrays, permuted=permuted))
    return {**arrays, "neighbours": permuted}


def _with_rows_padded(plan: Plan, node: SegmentReduce) -> SegmentReduce:
    """Rows of odd width that are read many times are first copied into whole vectors. The target keeps its width."""
    wide = [number for number, source in enumerate(node.sources) if source.strides[-1]]
    are_tables = {node.rows[number] for number in wide} <= {"key", "neighbour"}
    if node.rank != 2 or not (wide and are_tables) or lanes(node) > 1 or node.shape[1] < MIN_PADDED_COLUMNS:
        return node
    tables = [node.extents[numbered_name("source", number)] for number in wide]
    if sum(shape[0] for _, shape in tables) * plan.backend.thresholds.min_padded_reuse > node.shape[0]:
        return node
    count = VECTOR_BYTES // min(view.dtype.size for view, _ in tables)
    length, sources = ceil_div(node.shape[1], count) * count, list(node.sources)
    for number, (view, (rows, _)) in zip(wide, tables, strict=True):
        sources[number] = plan.scratch(view.dtype, rows * length, (length, 1))
        plan_move(plan, Copy((rows, length), sources[number], view, (None, Window("replicate", 0, node.shape[1]))))
    return replace(node, shape=(node.shape[0], length), sources=tuple(sources))


def _with_weights_permuted(plan: Plan, node: SegmentReduce) -> SegmentReduce:
    """Narrow sources with a row for each entry would cost a sector in every pass over the segments."""
    if not (node.segments and node.segments.order):
        return node
    shape, sources, rows = node.shape, list(node.sources), list(node.rows)
    order = Index(node.segments.order.strided(dense_strides(shape, (0,))), shape[:1])
    for number, source in enumerate(node.sources):
        axes = [axis for axis, stride in enumerate(source.strides) if stride]
        is_narrow = node.count(axes[1:]) * source.dtype.size < plan.backend.hardware.sector_bytes
        if rows[number] == "entry" and 0 in axes and is_narrow:
            permuted = plan.scratch(source.dtype, node.count(axes), dense_strides(shape, axes))
            plan_move(plan, Gather(shape, 0, (order,), permuted, source).along(axes))
            sources[number], rows[number] = permuted, "position"
    return replace(node, sources=tuple(sources), rows=tuple(rows))


def _tiling(node: SegmentReduce, backend: Backend, block_bytes: int, count: int) -> Tiling:
    rule, columns = backend.tiles.gathered, column_axes(node)
    length, size = node.count(columns), node.target.dtype.size
    per_warp = backend.warp_size * (count if count > 1 or not columns else UNALIGNED_COLUMNS)
    block = block_bytes // size
    width = covering_width(length, per_warp, per_warp * (rule.warps if count > 1 else 1))
    width = min(width, block or width)
    # A program runs as long as its longest segment, so it has more warps only where that brings few more bins.
    warps = rule.warps if count > 1 and width >= per_warp else 1
    # Heads of less than a line are rows of their own beside each other, or a warp would use only part of each line.
    heads = [axis for axis in feature_axes(node) if axis not in columns and length * size < backend.hardware.line_bytes]
    height = warps * per_warp // width
    return Tiling((0, *heads), columns, height, width, warps, column_major=0 < block < length, vector_rows="none")


def _block_bytes(node: SegmentReduce, backend: Backend) -> int:
    """How much of each neighbour's row the cache can keep while all entries pass, if that pays; else 0."""
    line = backend.hardware.line_bytes
    if node.neighbours is None or node.shape[0] < MIN_REUSE * node.neighbours.lengths[0]:
        return 0
    fitting = power_below(backend.cache_bytes // node.neighbours.lengths[0])
    # A narrow block puts many bins in a warp, all waiting for the longest segment. That costs as much as some misses.
    block = min(fitting if fitting > line else 2 * fitting, MAX_BLOCK_LINES * line)
    cached = node.count(feature_axes(node)) * node.target.dtype.size <= fitting
    return 0 if cached or block < line else block


@kernel
def permute_ids(tile: Coordinates, index: Ids, order: tl.tensor | None, permuted: tl.tensor) -> None:
    row = tile.rows()
    inside = tile.has_row(row)
    entry = row if order is None else tl.load(order + row, mask=inside, other=0)
    ids, _ = index.at(entry).load(row)
    tl.store(permuted + row, ids, mask=inside)
