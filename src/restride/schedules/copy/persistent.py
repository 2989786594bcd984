"""`persistent_move`: a flat move in one block for each of a few processors, for the chips that ask for it.

With 12 processors, 6,000 words go in blocks of 512. Past the largest block, the programs loop.
"""

from dataclasses import replace

from restride.backends.profile import Backend
from restride.codegen import Step
from restride.ir.arithmetic import ceil_div, power_above
from restride.ir.nodes import Move
from restride.schedules.copy.move import move_step
from restride.schedules.copy.transpose import transposing_tiling
from restride.schedules.tiles import flat


def persistent_move(node: Move, backend: Backend) -> Step | None:
    if not backend.preferences.persistent_block or transposing_tiling(node, backend):
        return None
    return persistent_tiling(move_step("", *flat(node, backend, peeled=True), backend), backend)


def persistent_tiling(step: Step, backend: Backend) -> Step | None:
    """Of a flat step."""
    if not (most := backend.preferences.persistent_block):
        return None
    tiling = step.tiling
    share = power_above(ceil_div(step.row_count * tiling.width, backend.hardware.busy_programs))
    block = min(max(share, backend.warp_size, tiling.width), most)
    warps = min(max(block // (backend.warp_size * tiling.width), 1), backend.max_warps)
    tiling = tiling._replace(height=max(block // tiling.width, 1), warps=warps)
    return replace(step, tiling=tiling, alias="persistent_move")
