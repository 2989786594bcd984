"""Choosing the schedule of a move: a node that writes each element of its target once."""

from restride.backends.profile import Backend
from restride.codegen import Step
from restride.ir.nodes import Copy, Fill, Gather, Move
from restride.ir.simplify import simplify
from restride.ir.views import ZEROS
from restride.schedules.copy.broadcast import broadcast_copy
from restride.schedules.copy.move import flat_move, move_step
from restride.schedules.copy.persistent import persistent_move
from restride.schedules.copy.realigned import plan_realigned_transpose
from restride.schedules.copy.transpose import transposing_tiling
from restride.schedules.copy.unaligned import unaligned_tiling
from restride.schedules.gather.blocked import blocked_gather
from restride.schedules.gather.elements import element_gather
from restride.schedules.gather.packed import plan_packed_gather
from restride.schedules.gather.row_loop import plan_row_loop_gather
from restride.schedules.gather.rows import row_gather, tiled_gather
from restride.schedules.gather.shared_memory import plan_shared_memory_gather
from restride.schedules.gather.sorted import plan_sorted_gather
from restride.schedules.own import own_kernel
from restride.schedules.plan import Plan


def plan_move(plan: Plan, node: Move) -> None:
    """The first schedule that takes it. Those that only some back ends ask for come first."""
    if isinstance(node, Copy) and node.source.slot == ZEROS:
        node = Fill(node.shape, node.target)
    node, backend = simplify(node), plan.backend
    if step := own_kernel(node, backend):
        pass
    elif isinstance(node, Gather):
        step = (
            plan_row_loop_gather(node, backend)
            or tiled_gather(node, backend)
            or _staged(plan, node)
            or plan_sorted_gather(plan, node)
            or blocked_gather(node, backend)
            or row_gather(node, backend)
            or _in_square_tiles(node, backend)
            or element_gather(node, backend)
        )
    else:
        step = (
            persistent_move(node, backend)
            or broadcast_copy(node, backend)
            or plan_realigned_transpose(plan, node)
            or _in_square_tiles(node, backend)
            or flat_move(node, backend)
        )
    plan.steps.append(step)


def _staged(plan: Plan, node: Gather) -> Step | None:
    step = plan_shared_memory_gather(node, plan.backend)
    return step and (plan_packed_gather(plan, node) or step)


def _in_square_tiles(node: Move, backend: Backend) -> Step | None:
    if tiling := transposing_tiling(node, backend):
        return move_step("tiled_transpose", node, tiling, backend)
    if tiling := unaligned_tiling(node, backend):
        return move_step("unaligned_move", node, tiling, backend)
    return None
