"""Gathers in tiles of rows by columns, with the kernel of `copy/move.py`.

`row_gather` is for an index that is constant along contiguous rows, as in an embedding: a tile of 4 rows by 128 words
loads 4 ids. `tiled_gather` is the same for any gather, on the chips that ask for it.
"""

from restride.backends.profile import Backend
from restride.codegen import Step, Tiling
from restride.ir.nodes import Gather
from restride.ir.simplify import lanes
from restride.schedules.copy.move import move_step
from restride.schedules.tiles import covering_width, fills, threads


def row_gather(node: Gather, backend: Backend) -> Step | None:
    last, count, rule = node.rank - 1, lanes(node), backend.rows
    if count == 1:
        return None
    elements = threads(backend, rule) * rule.depth * count
    width = covering_width(node.shape[last], backend.warp_size * count, elements)
    if not fills(node.shape[last], width):
        return None
    return move_step(
        "row_gather", node, Tiling(tuple(range(last)), (last,), elements // width, width, rule.warps), backend
    )


def tiled_gather(node: Gather, backend: Backend) -> Step | None:
    rule, last = backend.preferences.gather_tiles, node.rank - 1
    if not (rule and last):
        return None
    width = covering_width(node.shape[last], backend.warp_size, threads(backend, rule))
    tiling = Tiling(tuple(range(last)), (last,), threads(backend, rule) * rule.depth // width, width, rule.warps)
    return move_step(
        "tiled_gather", node, tiling._replace(loader="scattered" if node.index_varies(last) else "tile"), backend
    )
