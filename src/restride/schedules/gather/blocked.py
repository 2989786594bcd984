"""`blocked_gather`: the source outgrows the cache, so gather one block of its columns at a time, which does not.

A table of 16,384 rows of 8 KiB is 128 MiB. In blocks of 512 bytes it is 8 MiB at a time, and a row that is wanted again
is found in L2. The kernel is that of `copy/move.py`.
"""

from restride.backends.profile import Backend
from restride.codegen import Step, Tiling
from restride.ir.arithmetic import power_below
from restride.ir.nodes import Gather
from restride.ir.simplify import lanes
from restride.schedules.copy.move import move_step
from restride.schedules.tiles import MAX_BLOCK_LINES, MIN_REUSE, fastest_axis, threads


def blocked_gather(node: Gather, backend: Backend) -> Step | None:
    axis, last, size, line = node.axis, node.rank - 1, node.target.dtype.size, backend.hardware.line_bytes
    if axis == last or fastest_axis(node.source.strides) not in (axis, last):
        return None
    if node.bound * node.count(range(axis + 1, node.rank)) * size <= backend.cache_bytes:
        return None
    # An id for each element uses one element of each sector that it fetches: the rest is reuse.
    per_element = node.index_varies(last) or node.source.strides[last] != 1
    if not per_element and node.shape[axis] < MIN_REUSE * node.bound:
        return None
    block = min(power_below(backend.cache_bytes // node.bound), MAX_BLOCK_LINES * line)
    if block < line or node.shape[last] * size <= block:
        return None
    # A sector that two blocks share would be written half at a time, and fetched from memory in between.
    if not per_element and node.target.strides[axis] * size % backend.hardware.sector_bytes:
        return None
    rule, width = backend.scalars if per_element else backend.rows, block // size
    height = max(threads(backend, rule) * rule.depth * lanes(node) // width, 1)
    tiling = Tiling((axis,), (last,), height, width, rule.warps, column_major=True)
    return move_step(
        "blocked_gather", node, tiling._replace(loader="scattered" if node.index_varies(last) else "tile"), backend
    )
