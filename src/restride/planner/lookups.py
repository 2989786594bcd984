"""Moves through an index. Each schedule is a way to read the table no more often than need be."""

from dataclasses import replace

from restride.backends.profile import Backend, Tile
from restride.ir.arithmetic import ceil_div, power_above, power_below
from restride.ir.dtypes import INT32
from restride.ir.simplify import lanes
from restride.ir.symbols import largest
from restride.ir.transfer import Transfer
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.tiles import (
    LEAST_FILL,
    MAX_ENTRIES,
    MAX_SORTING_WARPS,
    covering_width,
    fastest_axis,
    fill,
    staging_capacity,
    staging_warps,
    threads,
)

MIN_STAGED_LENGTH = 32  # a shorter axis lies in a few cache lines anyway
MAX_STAGED_EXCESS = 4  # staging reads the whole axis, so the index must want a fair part of it
SHORT_AXIS_LINES = 32  # a warp's ids then share lines, whatever they are
SHORT_AXIS_THREADS = 256  # larger programs share nothing more there, and wait longer for their slowest warp
MIN_UNSTAGED_BYTES = 4  # narrower elements leave no time to fetch each by itself
SHARING_ROWS = 4  # staged together, where they have one index
MAX_SLAB_LINES = 4  # wider slabs write no faster, and crowd the cache
MIN_REUSE = 2  # keeping the table in the cache pays only if a row is read again
MIN_ORDERED_LINES = 4  # to a row; shorter ones lose too much where the ids were in order already
MIN_ORDERED_TABLE = 3  # caches; of a smaller table, many rows are found there anyway
MIN_ORDERED_REREADS = 10  # caches' worth of rows that are wanted again, which repay one more launch
MAX_ORDER_DEPTH = 16  # ids to a thread: longer groups keep closer step, but take longer to sort than that saves


def staged(transfer: Transfer, backend: Backend) -> Launch | None:
    """The index varies from element to element: load the indexed axis whole, and pick from it on chip."""
    axis, last = transfer.axis, transfer.rank - 1
    if not transfer.indices or axis is None or (axis != last and not transfer.index_varies(last)):
        return None
    length, size, rule = transfer.shape[axis], transfer.target.dtype.size, backend.staged
    if transfer.source.strides[last] != 1 or transfer.bound < MIN_STAGED_LENGTH or is_sparse(transfer):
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
        if size >= MIN_UNSTAGED_BYTES and 2 * length < transfer.bound and is_short(transfer, backend):
            return None  # the cache serves these as quickly, and lines that no id wants are not read
        # An int64 index outweighs the data. Rows that share theirs load it once, into the same registers.
        others, across = shared, max(across, min(SHARING_ROWS, backend.gather_bytes // 2 // (span * size)))
    return Launch("staged", "staged", transfer, Tiling(others, (last,), across, along, warps), options={"span": span})


def is_sparse(transfer: Transfer) -> bool:
    """Whether the index wants too little of its axis to repay reading all of it."""
    assert transfer.axis is not None
    return transfer.bound > MAX_STAGED_EXCESS * transfer.shape[transfer.axis]


def is_short(transfer: Transfer, backend: Backend) -> bool:
    """Whether the indexed axis lies in a few lines, which stay in a multiprocessor's own cache."""
    assert transfer.axis is not None
    spread = transfer.bound * transfer.source.strides[transfer.axis] * transfer.source.dtype.size
    return spread <= SHORT_AXIS_LINES * backend.line_bytes


def gather_tile(transfer: Transfer, backend: Backend) -> Tile | None:
    """For a flat walk with an id for each element. Only a long axis repays the largest programs."""
    if not transfer.index_varies(-1):
        return None
    rule = backend.gathers
    fewer = min(rule.warps, ceil_div(SHORT_AXIS_THREADS, backend.warp_size))
    return rule._replace(warps=fewer) if is_short(transfer, backend) else rule


def ordered(plan: Plan, transfer: Transfer, backend: Backend) -> Launch | None:
    """Rows are wanted again and again from a table that outgrows the cache: take them roughly by ascending id.

    Note [Ordered lookups]
    A full sort would cost much of what it saves. `order` sorts each group of ids on chip, and deals the groups out in
    turn, a tile at a time. The n-th tiles of all groups then run together, and want about the same part of the table.
    """
    if transfer.rank != 2 or transfer.axis != 0 or not transfer.indices:
        return None
    count, bound, row_bytes = transfer.shape[0], transfer.bound, transfer.shape[1] * transfer.target.dtype.size
    if row_bytes < MIN_ORDERED_LINES * backend.line_bytes or not MIN_REUSE * bound <= count < MAX_ENTRIES:
        return None
    caches = row_bytes / backend.cache_bytes  # for each row
    if bound * caches < MIN_ORDERED_TABLE or (count - bound) * caches < MIN_ORDERED_REREADS:
        return None
    if not (by_row := rows(transfer, backend)):
        return None
    warps, height = min(backend.radix.warps, MAX_SORTING_WARPS), by_row.tiling.height
    sorters = warps * backend.warp_size
    group = max(sorters * min(backend.radix.depth, MAX_ORDER_DEPTH), height)
    padded = ceil_div(count, group) * group
    order, keys = plan.scratch(INT32, padded), plan.scratch(INT32, padded)
    ids = replace(transfer.along((0,)), target=order.strided((0,)), sources=())
    # An id's leading bits and its place in the group share a word.
    numbers = {"shift": largest((bound * group).bit_length() - 31, 0)}
    options = {"threads": sorters, "dealt": height}
    plan.steps.append(
        Launch("order", "order", ids, Tiling((0,), (), group, 1, warps), {"keys": keys}, numbers, options)
    )
    return Launch("ordered", "ordered", transfer, by_row.tiling, {"order": order, "keys": keys}, rows=padded)


def slabs(transfer: Transfer, backend: Backend) -> Launch | None:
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
    if not per_element and transfer.shape[axis] < MIN_REUSE * transfer.bound:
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


def rows(transfer: Transfer, backend: Backend) -> Launch | None:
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
