"""`broadcast_copy`: a source that outgrows the cache is written several times. Load it once, and store each copy.

For `x.repeat(4, 1)`, a tile is 4 copies by a stretch of x. Its load is one row, which the store broadcasts down.
"""

from restride.backends.profile import Backend
from restride.codegen import Step, Tiling
from restride.ir.arithmetic import power_above
from restride.ir.nodes import Copy, Move
from restride.ir.views import VECTOR_BYTES
from restride.schedules.copy.move import move_step
from restride.schedules.tiles import fills, threads

COPIES_PER_LOAD = 4  # programs for further copies run next, and find the source in the cache


def broadcast_copy(node: Move, backend: Backend) -> Step | None:
    if not isinstance(node, Copy) or node.windows:
        return None
    strides, last, rule = node.source.strides, node.rank - 1, backend.rows
    if 0 not in strides[:last] or strides[last] != 1:
        return None
    copies = strides.index(0)
    between = node.count(axis for axis in range(copies, node.rank) if strides[axis])
    width = threads(backend, rule) * (VECTOR_BYTES // node.target.dtype.size)
    if between * node.source.dtype.size <= backend.cache_bytes // 2 or not fills(node.shape[last], width):
        return None
    height = min(power_above(node.shape[copies]), COPIES_PER_LOAD)
    tiling = Tiling((copies,), (last,), height, width, rule.warps, column_major=True)
    return move_step("broadcast_copy", node, tiling, backend)
