"""Moves whose source and target are contiguous along different axes. A tile spans both, so each moves whole lines."""

from collections.abc import Iterable
from itertools import takewhile
from math import isqrt, prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import power_above, power_below
from restride.ir.transfer import VECTOR_BYTES, Transfer
from restride.planner.plan import Launch, Tiling
from restride.planner.tiles import covering_width, flush, threads

MIN_LOOKUP_COLUMNS = 8  # with an index or a join, a shorter last axis reads well enough in the flat order
MIN_PLANE = 1024  # elements; the flat order keeps a smaller plane within one program anyway
LEAST_FILL = 0.7  # idle lanes cost less here than short lines do


def transposing(transfer: Transfer, backend: Backend) -> Launch | None:
    order = _source_order(transfer, backend)
    if not order:
        return None
    rule = backend.transposing
    elements = threads(backend, rule) * rule.depth * VECTOR_BYTES // max(transfer.source.dtype.size, 2)
    side = power_below(isqrt(elements))
    rows, columns = _sides(transfer, order, elements, side)
    down, across = transfer.count(rows), transfer.count(columns)
    if down * across < MIN_PLANE or (transfer.axis is not None and across < MIN_LOOKUP_COLUMNS):
        return None
    if min(down, across) <= side // 4:  # a sliver of a tile takes more registers for each element
        elements //= 2
    # Where lines of the target start within a sector, longer ones share fewer sectors with other programs.
    if transfer.target.strides[rows[-1]] * transfer.target.dtype.size % backend.sector_bytes:
        side //= 2
    least = backend.warp_size * 2
    width = covering_width(across, least, elements // min(side, power_above(down)), LEAST_FILL)
    height = covering_width(down, least, elements // width, LEAST_FILL)
    warps = rule.warps if 2 * height * width >= elements else max(rule.warps // 2, 1)
    tiling = Tiling(rows, columns, height, width, warps)
    narrow = transfer.target.dtype.size <= backend.max_unaligned_bytes and not transfer.spans  # which promise alignment
    return Launch("transposing", "move", transfer, flush(transfer, tiling) if narrow else tiling)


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
