"""Schedules that write each target element once: copies, lookups and short joins."""

from dataclasses import replace
from math import prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import power_above, power_below
from restride.ir.simplify import lanes, simplify
from restride.ir.transfer import VECTOR_BYTES, ZEROS, Transfer
from restride.planner import preferences
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.tiles import (
    LEAST_FILL,
    covering_width,
    crossed,
    fastest_axis,
    fill,
    flat,
    staging_capacity,
    staging_warps,
    threads,
)
from restride.planner.transposes import transposing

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
    preferred = (preferences.own_kernel, preferences.whole_rows, preferences.lookup_tiles, preferences.fat)
    schedules = (*preferred, _staged, _slabs, _rows, _repeated)
    launch = next(filter(None, (schedule(transfer, plan.backend) for schedule in schedules)), None)
    launch = launch or any_move(transfer, plan.backend)
    # An output that the cache cannot hold anyway should not push out the table that is still being read.
    streamed = transfer.indices and prod(transfer.shape) * transfer.target.dtype.size > 2 * plan.backend.cache_bytes
    if streamed and launch.template == "move":
        launch = replace(launch, options={**launch.options, "store_policy": "evict_first"})
    plan.steps.append(launch)


def any_move(transfer: Transfer, backend: Backend) -> Launch:
    """The schedules that only choose a tile, of which one suits every move."""
    if launch := transposing(transfer, backend):
        return launch
    if transfer.sources and (tiling := crossed(transfer, backend)):
        return Launch("unaligned", "move", transfer, tiling, options={"crossed": True})
    return Launch("strided", "move", *flat(transfer, backend, backend.gathers if transfer.index_varies(-1) else None))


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
        others, across = shared, max(across, min(SHARING_ROWS, backend.gather_bytes // 2 // (span * size)))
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
    return Launch("slabs", "move", transfer, tiling, options={"scattered": transfer.index_varies(last)})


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
