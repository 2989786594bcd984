"""`tiled_transpose`: source and target are contiguous along different axes, so a tile spans both.

For `x.T.contiguous()` in fp16, a tile is 128 x 128: it is loaded down its rows and stored along its columns, and Triton
turns it in shared memory. The kernels are those of `move.py`.
"""

from collections.abc import Iterable
from itertools import takewhile
from math import isqrt

from restride.backends.profile import Backend
from restride.codegen import Tiling
from restride.ir.arithmetic import power_above, power_below
from restride.ir.nodes import Gather, Node
from restride.ir.views import VECTOR_BYTES
from restride.schedules.tiles import covering_width, fills, threads

MIN_INDEXED_COLUMNS = 8  # with an index or a stack, a shorter last axis reads well enough in the flat order
MIN_PLANE = 1024  # elements; the flat order keeps a smaller plane within one program anyway
LEAST_LINE_FILL = 70  # percent; idle lanes cost less here than short lines do
BYTES_PER_THREAD = 64  # with fewer, half the warps do better


def transposing_tiling(node: Node, backend: Backend) -> Tiling | None:
    order = _source_order(node, backend)
    if not order:
        return None
    rule, size = backend.transposing, node.target.dtype.size
    elements = threads(backend, rule) * rule.depth * VECTOR_BYTES // max(node.views("source")[0].dtype.size, 2)
    rows, columns = _sides(node, order, elements)
    down, across = node.count(rows), node.count(columns)
    if down * across < MIN_PLANE or (node.axis is not None and across < MIN_INDEXED_COLUMNS):
        return None
    tiling = _tiling(node, backend, rows, columns, elements)
    # Narrow elements leave no time for idle lanes, so rows that would leave many run on into the next plane.
    outer = tiling.outer(node.rank)
    idles = down * size % VECTOR_BYTES and down > backend.warp_size and not fills(down, tiling.height)
    if idles and outer and node.axis is None and size <= backend.thresholds.max_unaligned_bytes:
        return _tiling(node, backend, (outer[-1], *rows), columns, elements, spans_planes=True)._replace(loader="down")
    return tiling


def _tiling(
    node: Node,
    backend: Backend,
    rows: tuple[int, ...],
    columns: tuple[int, ...],
    elements: int,
    spans_planes: bool = False,
) -> Tiling:
    """A square of so many elements, where both sides are long and travel in vectors."""
    rule, size, side = backend.transposing, node.target.dtype.size, power_below(isqrt(elements))
    down, across = node.count(rows), node.count(columns)
    ragged_rows, ragged_columns = spans_planes or down * size % VECTOR_BYTES, across * size % VECTOR_BYTES
    has_windows = any(map(node.window, range(node.rank)))
    scalars = ragged_rows or ragged_columns or has_windows or node.views("source")[0].strides[-1] == 1
    if scalars or min(down, across) <= side // 4:  # each element then holds its address in registers too
        elements //= 2
    # Where lines of the target start within a sector, longer ones share fewer sectors with other programs.
    # That is worth idle lanes, except to bytes that come and go singly, which are short of instructions.
    straddles = ragged_columns and node.target.strides[rows[-1]] * size % backend.hardware.sector_bytes
    stretched = straddles and not (size == 1 and ragged_rows)
    widest = elements // min(side // (4 if stretched else 2 if straddles else 1), power_above(down))
    width = covering_width(across, widest if stretched else 2 * backend.warp_size, widest, LEAST_LINE_FILL)
    height = covering_width(down, backend.warp_size, elements // width, LEAST_LINE_FILL)
    ample = stretched or height * width * size >= threads(backend, rule) * BYTES_PER_THREAD
    return Tiling(rows, columns, height, width, rule.warps if ample else max(rule.warps // 2, 1), vector_rows="all")


def _sides(node: Node, order: list[int], elements: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes along which the source is contiguous, and the target. If one side is short, the other is longer."""
    last, side = node.rank - 1, power_below(isqrt(elements))
    columns = _enough(node, range(last, order[0], -1), side)
    free = takewhile(lambda axis: axis not in columns, order)
    rows = _enough(node, free, elements // min(node.count(columns), elements // side))
    if node.count(rows) < side:
        columns = _enough(node, range(last, max(rows), -1), elements // node.count(rows))
    return rows, columns


def _source_order(node: Node, backend: Backend) -> list[int]:
    """The source's axes, fastest first, if the target's last axis is not among the first."""
    if not (sources := [extent for name, extent in node.extents.items() if name.startswith("source")]):
        return []
    (source, shape), last = sources[0], node.rank - 1
    order = sorted((axis for axis in range(last, -1, -1) if source.strides[axis]), key=source.strides.__getitem__)
    if last not in order:
        return []
    # A last axis that both share is as good as one element if it fills no sector, as with a pixel's colours.
    if order[0] == last and shape[last] * source.dtype.size < backend.hardware.sector_bytes and node.axis is None:
        order, last = order[1:], max(order[1:], default=last)
    if not order or order[0] == last:
        return []
    if not isinstance(node, Gather):
        return order
    # Neighbours in the source that have ids of their own are not read together.
    return [] if order[0] == node.axis or (node.index_varies(order[0]) and node.index_varies(last)) else order


def _enough(node: Node, fastest_first: Iterable[int], count: int) -> tuple[int, ...]:
    """The first few of these axes that have `count` points together, slowest first. A node's `axis` stays alone."""
    axes: tuple[int, ...] = ()
    for axis in fastest_first:
        if axes and (node.count(axes) >= count or node.axis is not None):
            break
        axes = (axis, *axes)
    return axes
