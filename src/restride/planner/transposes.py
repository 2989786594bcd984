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
    side = power_below(isqrt(elements))
    rows, columns = _sides(transfer, order, elements, side)
    down, across = transfer.count(rows), transfer.count(columns)
    if down * across < MIN_PLANE or (transfer.axis is not None and across < MIN_LOOKUP_COLUMNS):
        return None
    # Without vectors, each element holds its address in registers too.
    ragged_rows, ragged_columns = (count * size % VECTOR_BYTES for count in (down, across))
    scalars = ragged_rows or ragged_columns or transfer.windows or transfer.source.strides[-1] == 1
    if scalars or min(down, across) <= side // 4:
        elements //= 2
    # Where lines of the target start within a sector, longer ones share fewer sectors with other programs.
    straddles = transfer.target.strides[rows[-1]] * size % backend.sector_bytes and ragged_columns
    height = side // (min(2 * size, 4) if straddles else 1)
    width = covering_width(across, 2 * backend.warp_size, elements // min(height, power_above(down)), LEAST_LINE_FILL)
    height = covering_width(down, backend.warp_size, elements // width, LEAST_LINE_FILL)

    # Narrow elements leave no time for idle lanes, so rows that would leave many run on into the next plane.
    outer = [axis for axis in range(transfer.rank) if axis not in (*rows, *columns)]
    idles = ragged_rows and down > backend.warp_size and fill(down, height) < LEAST_FILL
    pieced = bool(idles and outer and transfer.axis is None and size <= backend.max_unaligned_bytes)
    if pieced:
        rows = (outer[-1], *rows)
        height = min(power_above(transfer.count(rows)), elements // width)
    warps = (
        rule.warps if height * width * size >= threads(backend, rule) * BYTES_PER_THREAD else max(rule.warps // 2, 1)
    )
    return Launch(
        "transposing", "move", transfer, Tiling(rows, columns, height, width, warps), options={"pieced": pieced}
    )


def _sides(transfer: Transfer, order: list[int], elements: int, side: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes along which the source is contiguous, and the target. If one side is short, the other is longer."""
    last = transfer.rank - 1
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
