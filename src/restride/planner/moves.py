"""Schedules that write each target element once: copies, lookups and short joins."""

from collections.abc import Iterable
from dataclasses import replace
from math import isqrt, prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import power_above, power_below
from restride.ir.simplify import lanes, simplify
from restride.ir.transfer import VECTOR_BYTES, ZEROS, Transfer
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.tiles import (
    LEAST_FILL,
    covering_width,
    fastest_axis,
    fill,
    flat,
    staging_capacity,
    staging_warps,
    threads,
)

MIN_TRANSPOSED_LENGTH = 8  # a shorter last axis reads well enough in the flat order
MIN_SHARED_SECTORS = 2  # memory is read in pairs of sectors, so a shorter run wastes a part of each
MIN_STAGED_LENGTH = 32  # a shorter axis lies in a few cache lines anyway
MAX_STAGED_EXCESS = 4  # staging reads the whole axis, so the index must want a fair part of it
SHARING_ROWS = 4  # staged together, where they have one index
COPIES_PER_LOAD = 4  # programs for further copies run next, and find the source in the cache
MAX_SLAB_LINES = 4  # wider slabs write no faster, and crowd the cache
MIN_SLAB_REUSE = 2  # slabs pay only if a source row is read again


def plan_move(plan: Plan, transfer: Transfer) -> None:
    if transfer.sources and transfer.source.slot == ZEROS:
        transfer = replace(transfer, sources=(), scalar=0)
    transfer = simplify(transfer)
    for schedule in (_staged, _slabs, _rows, _repeated, _transposing):
        if launch := schedule(transfer, plan.backend):
            break
    else:
        launch = Launch("strided", "move", *flat(transfer, plan.backend))
    # An output that the cache cannot hold anyway should not push out the table that is still being read.
    streamed = transfer.indices and prod(transfer.shape) * transfer.target.dtype.size > 2 * plan.backend.cache_bytes
    if streamed and launch.template == "move":
        launch = replace(launch, options={"store_policy": "evict_first"})
    plan.steps.append(launch)


def _staged(transfer: Transfer, backend: Backend) -> Launch | None:
    """The index varies from element to element: load the indexed axis whole, and pick from it on chip."""
    axis, last = transfer.axis, transfer.rank - 1
    if not transfer.indices or axis is None or (axis != last and not transfer.index_varies(last)):
        return None
    length, size, rule = transfer.shape[axis], transfer.target.dtype.size, backend.staged
    if transfer.source.strides[last] != 1 or not MIN_STAGED_LENGTH <= transfer.bound <= MAX_STAGED_EXCESS * length:
        return None
    span = power_above(transfer.bound)
    others = tuple(range(last)) if axis == last else (last,)
    across = max(threads(backend, rule) * rule.depth // span, 1 if axis == last else backend.sector_bytes // size)
    across = min(across, power_above(transfer.count(others)))
    if not others or span * across > staging_capacity(backend, rule, size):
        return None
    along, warps = min(power_above(length), span), staging_warps(backend, rule, span * across)
    if axis != last:
        return Launch(
            "staged", "staged", transfer, Tiling((axis,), others, along, across, warps), options={"span": span}
        )
    shared = tuple(other for other in others if not transfer.index_varies(other))
    if transfer.count(shared) >= max(across, SHARING_ROWS):
        # An int64 index outweighs the data. Rows that share theirs load it once, into the same registers.
        others, across = shared, max(across, min(SHARING_ROWS, backend.stage_bytes // 2 // (span * size)))
    return Launch("staged", "staged", transfer, Tiling(others, (last,), across, along, warps), options={"span": span})


def _slabs(transfer: Transfer, backend: Backend) -> Launch | None:
    """The source outgrows the cache: look up one slab of its columns at a time, which does not."""
    axis, last = transfer.axis, transfer.rank - 1
    if not transfer.indices or axis is None or axis == last:
        return None
    if fastest_axis(transfer.source.strides) not in (axis, last):
        return None
    size, line = transfer.target.dtype.size, backend.line_bytes
    if transfer.bound * transfer.count(range(axis + 1, transfer.rank)) * size <= backend.cache_bytes:
        return None
    # A lookup per element uses one element of each sector that it fetches: the rest is reuse.
    per_element = transfer.index_varies(last) or transfer.source.strides[last] != 1
    if not per_element and transfer.shape[axis] < MIN_SLAB_REUSE * transfer.bound:
        return None
    slab = min(power_below(backend.cache_bytes // transfer.bound), MAX_SLAB_LINES * line)
    if slab < line or transfer.shape[last] * size <= slab:
        return None
    # A sector that two slabs share would be written half at a time, and fetched from memory in between.
    if not per_element and transfer.target.strides[axis] * size % backend.sector_bytes:
        return None
    rule = backend.scalars if per_element else backend.rows
    elements = threads(backend, rule) * rule.depth * lanes(transfer)
    width = slab // size
    tiling = Tiling((axis,), (last,), max(elements // width, 1), width, rule.warps, slabs=True)
    return Launch("slabs", "move", transfer, tiling)


def _rows(transfer: Transfer, backend: Backend) -> Launch | None:
    """The index is constant along contiguous rows: load it once per row."""
    last, count = transfer.rank - 1, lanes(transfer)
    if not transfer.indices or count == 1:
        return None
    rule, length = backend.rows, transfer.shape[last]
    elements = threads(backend, rule) * rule.depth * count
    width = covering_width(length, backend.warp_size * count, elements)
    if fill(length, width) < LEAST_FILL:
        return None
    return Launch("rows", "move", transfer, Tiling(tuple(range(last)), (last,), elements // width, width, rule.warps))


def _repeated(transfer: Transfer, backend: Backend) -> Launch | None:
    """A source that outgrows the cache is written several times: load it once, and store it to each copy."""
    if transfer.axis is not None or transfer.windows or not transfer.sources:
        return None
    strides, last, rule = transfer.source.strides, transfer.rank - 1, backend.rows
    if 0 not in strides[:last] or strides[last] != 1:
        return None
    copies = strides.index(0)
    between = transfer.count(axis for axis in range(copies, transfer.rank) if strides[axis])
    width = threads(backend, rule) * (VECTOR_BYTES // transfer.target.dtype.size)
    cached = between * transfer.source.dtype.size <= backend.cache_bytes // 2
    if cached or fill(transfer.shape[last], width) < LEAST_FILL:
        return None
    height = min(power_above(transfer.shape[copies]), COPIES_PER_LOAD)
    return Launch("repeated", "move", transfer, Tiling((copies,), (last,), height, width, rule.warps, slabs=True))


def _transposing(transfer: Transfer, backend: Backend) -> Launch | None:
    """Source and target are contiguous along different axes: a tile spans both, so each moves whole lines."""
    if not transfer.sources:
        return None
    # A join's longest source speaks for it.
    source, shape = max(transfer.extents[1 : 1 + len(transfer.sources)], key=lambda extent: prod(extent[1]))
    last, rule, size = transfer.rank - 1, backend.transposing, source.dtype.size
    order = sorted((axis for axis in range(last, -1, -1) if source.strides[axis]), key=source.strides.__getitem__)
    if last not in order:
        return None
    # A short last axis that both share, such as a pixel's colours, is as good as one wide element.
    if order[0] == last and shape[last] * size < MIN_SHARED_SECTORS * backend.sector_bytes and transfer.axis is None:
        order = order[1:]
    if not order or order[0] == last or (transfer.indices and order[0] == transfer.axis):
        return None
    if order[0] == last - 1 and last not in order:
        return None
    elements = threads(backend, rule) * rule.depth * VECTOR_BYTES // max(size, 2)
    side = power_below(isqrt(elements))  # square, unless one side is too short
    columns = _enough(transfer, range(last, order[0], -1), side)
    rows = _enough(transfer, (axis for axis in order if axis not in columns), side)
    if transfer.count(columns) < MIN_TRANSPOSED_LENGTH:
        return None
    width = min(power_above(transfer.count(columns)), elements // min(side, power_above(transfer.count(rows))))
    height = min(power_above(transfer.count(rows)), elements // width)
    return Launch("transposing", "move", transfer, Tiling(rows, columns, height, width, rule.warps))


def _enough(transfer: Transfer, fastest_first: Iterable[int], count: int) -> tuple[int, ...]:
    """The first few of these axes that have `count` points together, slowest first. A special axis stays alone."""
    axes: tuple[int, ...] = ()
    for axis in fastest_first:
        if axes and (transfer.count(axes) >= count or transfer.axis is not None):
            break
        axes = (axis, *axes)
    return axes
