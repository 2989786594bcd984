"""How atomics and plain stores cut their work, since they may take the entries in any order."""

from dataclasses import replace
from math import prod

from restride.backends.profile import Backend
from restride.codegen import Step, Tiling
from restride.ir.arithmetic import power_above, power_below, power_dividing
from restride.ir.nodes import ScatterReduce
from restride.ir.simplify import lanes, split_lanes
from restride.schedules.scatter.entries import colliding_axes, entry_axes, max_collisions
from restride.schedules.tiles import MAX_BLOCK_LINES, covering_width, flat

MIN_BLOCK_SECTORS = 2  # a narrower block takes twice as long as none, where a row's ids happen to be equal
MAX_NARROW_COLUMNS = 64  # a thread then holds as many elements
NARROW_TILE = 1024  # elements, as far as fewer warps can keep it to that
WIDE_COLUMNS, WIDE_DEPTH, LEAST_WIDE_FILL = 8, 16, 60  # of a thread that stores longer rows; percent


def unordered_tiling(node: ScatterReduce, backend: Backend, max_lanes: int) -> tuple[ScatterReduce, Tiling]:
    """Flat, unless rows fit no vectors. Each element would then look its id up by itself, and search the hot lines."""
    last, rule, warp = node.rank - 1, backend.tiles.scatters, backend.warp_size
    has_rows = last not in entry_axes(node) and all(view.strides[last] <= 1 for view in node.views("target", "source"))
    if has_rows and min(lanes(node), max_lanes) == 1:
        rows = tuple(range(last))
        if node.shape[last] <= MAX_NARROW_COLUMNS:
            # With a row for each thread, Triton works out each row's place once, and passes it on.
            width = power_above(node.shape[last])
            warps = max(min(rule.warps, NARROW_TILE // (warp * width)), 1)
            return node, Tiling(
                rows, (last,), warps * warp * max(rule.depth // width, 1), width, warps, vector_rows="none"
            )
        if not node.is_arithmetic:
            width = covering_width(node.shape[last], WIDE_COLUMNS * warp // 2, WIDE_COLUMNS * warp, LEAST_WIDE_FILL)
            return node, Tiling(rows, (last,), WIDE_DEPTH * warp // width, width, 1, vector_rows="none")
    return flat(_in_column_blocks(node, backend), backend, rule, max_lanes)


def in_streams(node: ScatterReduce, step: Step, backend: Backend) -> Step:
    """Programs that run together would share a few points of the outer axes. Deal them out over more."""
    outer = node.count(range(min(colliding_axes(node))))
    footprint = prod(node.target_shape) // outer * node.target.dtype.size
    streams = min(outer, backend.tiles.max_streams, backend.cache_bytes // 2 // footprint, step.tile_count)
    is_short = streams < 2 or max_collisions(node) <= backend.thresholds.min_queue_length
    return step if is_short else replace(step, streams=streams)


def _in_column_blocks(node: ScatterReduce, backend: Backend) -> ScatterReduce:
    """An id per element, on an outer axis of a target that outgrows the cache: take a block of columns at a time."""
    last, size = node.rank - 1, node.target.dtype.size
    if last == node.axis or not node.index_varies(last) or node.target.strides[last] != 1:
        return node
    fitting = min(backend.cache_bytes // node.bound, MAX_BLOCK_LINES * backend.hardware.line_bytes)
    width = power_dividing(power_below(fitting // size), node.shape[last])
    cached = prod(node.target_shape[node.axis :]) * size <= backend.cache_bytes
    if cached or width * size < MIN_BLOCK_SECTORS * backend.hardware.sector_bytes:
        return node
    first = min(colliding_axes(node))
    return split_lanes(node, width).along((*range(first), last, *range(first, last), last + 1))
