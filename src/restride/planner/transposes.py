"""Moves whose source and target are contiguous along different axes. A tile spans both, so each moves whole lines."""

from collections.abc import Iterable
from itertools import takewhile
from math import isqrt, prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import power_above, power_below
from restride.ir.transfer import VECTOR_BYTES, Transfer
from restride.planner.plan import Launch, Tiling
from restride.planner.tiles import LEAST_FILL, covering_width, fill, threads

MIN_LOOKUP_COLUMNS = 8  # with an index or a join, a shorter last axis reads well enough in the flat order
MIN_PLANE = 1024  # elements; the flat order keeps a smaller plane within one program anyway
LEAST_LINE_FILL = 0.7  # idle lanes cost less here than short lines do
BYTES_PER_THREAD = 64  # with fewer, half the warps do better


def transposing(transfer: Transfer, backend: Backend) -> Launch | None:
    order = _source_order(transfer, backend)
    if not order:
        return None
    rule, size = backend.transposing, transfer.target.dtype.size
    elements = threads(backend, rule) * rule.depth * VECTOR_BYTES // max(transfer.source.dtype.size, 2)
    rows, columns = _sides(transfer, order, elements)
    down, across = transfer.count(rows), transfer.count(columns)
    if down * across < MIN_PLANE or (transfer.axis is not None and across < MIN_LOOKUP_COLUMNS):
        return None
    tiling = _tiling(transfer, backend, rows, columns, elements)
    # Narrow elements leave no time for idle lanes, so rows that would leave many run on into the next plane.
    outer = tiling.outer(transfer.rank)
    idles = down * size % VECTOR_BYTES and down > backend.warp_size and fill(down, tiling.height) < LEAST_FILL
    pieced = bool(idles and outer and transfer.axis is None and size <= backend.max_unaligned_bytes)
    if pieced:
        tiling = _tiling(transfer, backend, (outer[-1], *rows), columns, elements, pieced=True)
    return Launch("transposing", "move", transfer, tiling, options={"pieced": pieced})


def _tiling(
    transfer: Transfer,
    backend: Backend,
    rows: tuple[int, ...],
    columns: tuple[int, ...],
    elements: int,
    pieced: bool = False,
) -> Tiling:
    """A square of so many elements, where both sides are long and travel in vectors."""
    rule, size, side = backend.transposing, transfer.target.dtype.size, power_below(isqrt(elements))
    down, across = transfer.count(rows), transfer.count(columns)
    ragged_rows, ragged_columns = pieced or down * size % VECTOR_BYTES, across * size % VECTOR_BYTES
    scalars = ragged_rows or ragged_columns or transfer.windows or transfer.source.strides[-1] == 1
    if scalars or min(down, across) <= side // 4:  # each element then holds its address in registers too
        elements //= 2
    # Where lines of the target start within a sector, longer ones share fewer sectors with other programs.
    # That is worth idle lanes, except to bytes that come and go singly, which are short of instructions.
    straddles = ragged_columns and transfer.target.strides[rows[-1]] * size % backend.sector_bytes
    stretched = straddles and not (size == 1 and ragged_rows)
    widest = elements // min(side // (4 if stretched else 2 if straddles else 1), power_above(down))
    width = covering_width(across, widest if stretched else 2 * backend.warp_size, widest, LEAST_LINE_FILL)
    height = covering_width(down, backend.warp_size, elements // width, LEAST_LINE_FILL)
    ample = stretched or height * width * size >= threads(backend, rule) * BYTES_PER_THREAD
    return Tiling(rows, columns, height, width, rule.warps if ample else max(rule.warps // 2, 1))


def _sides(transfer: Transfer, order: list[int], elements: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes along which the source is contiguous, and the target. If one side is short, the other is longer."""
    last, side = transfer.rank - 1, power_below(isqrt(elements))
    columns = _enough(transfer, range(last, order[0], -1), side)
    free = takewhile(lambda axis: axis not in columns, order)
    rows = _enough(transfer, free, elements // min(transfer.count(columns), elements // side))
    if transfer.count(rows) < side:
        columns = _enough(transfer, range(last, max(rows), -1), elements // transfer.count(rows))
    return rows, columns


def _source_order(transfer: Transfer, backend: Backend) -> list[int]:
    """The source's axes, fastest first, if the target's last axis is not among the first."""
    if not transfer.sources:
        return []
    # A join's largest source speaks for it.
    source, shape = max(transfer.extents[1 : 1 + len(transfer.sources)], key=lambda extent: prod(extent[1]))
    last = transfer.rank - 1
    order = sorted((axis for axis in range(last, -1, -1) if source.strides[axis]), key=source.strides.__getitem__)
    if last not in order:
        return []
    # A last axis that both share is as good as one element if it fills no sector, as with a pixel's colours.
    if order[0] == last and shape[last] * source.dtype.size < backend.sector_bytes and transfer.axis is None:
        order, last = order[1:], max(order[1:], default=last)
    return [] if not order or order[0] == last or (transfer.indices and order[0] == transfer.axis) else order


def _enough(transfer: Transfer, fastest_first: Iterable[int], count: int) -> tuple[int, ...]:
    """The first few of these axes that have `count` points together, slowest first. A special axis stays alone."""
    axes: tuple[int, ...] = ()
    for axis in fastest_first:
        if axes and (transfer.count(axes) >= count or transfer.axis is not None):
            break
        axes = (axis, *axes)
    return axes
