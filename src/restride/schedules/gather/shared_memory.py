"""`shared_memory_gather`: the index varies from element to element, so load the indexed axis whole and pick on chip.

For `x.gather(1, ids)` with rows of 4,096, a program loads a row of x in vectors, and each id picks from shared memory.
Fetched one by one, each element would cost a sector of 32 bytes.
"""

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Ids, Step, Tiling, kernel
from restride.codegen.helpers import pick
from restride.ir.arithmetic import power_above
from restride.ir.nodes import Gather
from restride.schedules.gather.elements import has_short_axis, is_sparse
from restride.schedules.tiles import staging_capacity, staging_warps, threads

MIN_LENGTH = 32  # a shorter axis lies in a few cache lines anyway
MIN_UNSTAGED_BYTES = 4  # narrower elements leave no time to fetch each by itself
SHARING_ROWS = 4  # staged together, where they have one index


def plan_shared_memory_gather(node: Gather, backend: Backend) -> Step | None:
    axis, last, rule = node.axis, node.rank - 1, backend.staged
    if axis != last and not node.index_varies(last):
        return None
    if node.source.strides[last] != 1 or node.bound < MIN_LENGTH or is_sparse(node):
        return None
    length, size, span = node.shape[axis], node.target.dtype.size, power_above(node.bound)
    others = tuple(range(last)) if axis == last else (last,)
    across = max(
        threads(backend, rule) * rule.depth // span, 1 if axis == last else backend.hardware.sector_bytes // size
    )
    across = min(across, power_above(node.count(others)))
    if not others or span * across > staging_capacity(backend, rule, size):
        return None
    along, warps = min(power_above(length), span), staging_warps(backend, rule, span * across)
    shared = tuple(other for other in others if not node.index_varies(other))
    if axis == last and node.count(shared) >= max(across, SHARING_ROWS):
        if size >= MIN_UNSTAGED_BYTES and 2 * length < node.bound and has_short_axis(node, backend):
            return None  # the cache serves these as quickly, and lines that no id wants are not read
        # An int64 index outweighs the data. Rows that share theirs load it once, into the same registers.
        others, across = shared, max(across, min(SHARING_ROWS, backend.gather_bytes // 2 // (span * size)))
    tiling = (
        Tiling(others, (last,), across, along, warps) if axis == last else Tiling((axis,), others, along, across, warps)
    )
    return Step(shared_memory_gather, node, tiling._replace(loads_whole_axis=True)).given(SPAN=span)


@kernel
def shared_memory_gather(tile: Coordinates, target: Array, source: Array, index: Ids, SPAN: tl.constexpr) -> None:
    row, column = tile.rows(), tile.columns()
    if tile.axis == tile.rank - 1:  # it lies along the tile's columns
        position = tl.arange(0, SPAN)[None, :]
        staged = source.at(position).load(row, column, tile.has_row(row) & (position < index.bound))
        ids, _ = index.load(row, column, dtype=tl.int32)
        places = tl.arange(0, tile.height)[:, None] * SPAN + ids
    else:
        position = tl.arange(0, SPAN)[:, None]
        staged = source.at(position).load(row, column, tile.within(position < index.bound, column))
        ids, _ = index.load(row, column, dtype=tl.int32)
        places = ids * tile.width + tl.arange(0, tile.width)[None, :]
    values = pick(staged, tl.broadcast_to(places, (tile.height, tile.width)))
    target.store(row, column, values, tile.mask(row, column))
