"""`unaligned_move`: narrow elements that fit no vectors, where working out each address takes longer than the move.

A thread takes several rows by several columns, and works out each of those once: 4 rows by 8 columns of bytes cost it
12 offsets, and not 32. The kernels are those of `move.py`.
"""

from restride.backends.profile import Backend
from restride.codegen import Tiling
from restride.ir.nodes import Fill, Node, Stack
from restride.ir.simplify import lanes
from restride.ir.views import VECTOR_BYTES
from restride.schedules.tiles import covering_width, fills, threads


def unaligned_tiling(node: Node, backend: Backend) -> Tiling | None:
    """The columns are as many axes as leave enough rows, since a long side wastes no lanes."""
    size = node.target.dtype.size
    if isinstance(node, (Fill, Stack)) or lanes(node) > 1 or size > backend.thresholds.max_unaligned_bytes:
        return None
    rule, per_warp = backend.tiles.unaligned, backend.warp_size * backend.tiles.unaligned_columns
    indexed = [axis for axis in range(node.rank) if node.index_varies(axis) or axis == node.axis]
    for split in range(max(indexed, default=0) + 1, node.rank):
        rows, columns = tuple(range(split)), tuple(range(split, node.rank))
        down, across = node.count(rows), node.count(columns)
        width = covering_width(across, 2 * backend.warp_size, rule.warps * per_warp)
        height = threads(backend, rule) * rule.depth // width
        if fills(down, height) and fills(across, width) and width >= backend.warp_size:
            # Moving a few elements twice is cheaper than a mask for each, unless the columns end with a vector.
            ragged = across > width and across * size % VECTOR_BYTES != 0
            flush = ("row",) * (down >= height) + ("column",) * ragged
            return Tiling(rows, columns, height, width, max(width // per_warp, 1), flush=flush, loader="crossed")
    return None
