"""The `flat_move` of a gather that no other schedule takes, such as `x.gather(1, ids)` of one id from each row."""

from restride.backends.profile import Backend
from restride.codegen import Step
from restride.ir.arithmetic import ceil_div
from restride.ir.nodes import Gather
from restride.schedules.copy.move import lie_apart, move_step
from restride.schedules.tiles import flat

MAX_EXCESS = 4  # of the axis's length over the ids, up to which reading all of it pays
SHORT_AXIS_LINES = 32  # a warp's ids then share lines, whatever they are
SHORT_AXIS_THREADS = 256  # larger programs share nothing more there, and wait longer for their slowest warp


def element_gather(node: Gather, backend: Backend) -> Step:
    rule = backend.gathers if node.index_varies(-1) else None
    if rule and has_short_axis(node, backend):  # only a long axis repays the largest programs
        rule = rule._replace(warps=min(rule.warps, ceil_div(SHORT_AXIS_THREADS, backend.warp_size)))
    apart = (
        has_short_axis(node, backend) and is_sparse(node) if node.axis == node.rank - 1 else lie_apart(node, backend)
    )
    return move_step("flat_move", *flat(node, backend, rule, peeled=True), backend).given(SCATTERED=apart)


def is_sparse(node: Gather) -> bool:
    """Whether the index wants too little of its axis to repay reading all of it."""
    return node.bound > MAX_EXCESS * node.shape[node.axis]


def has_short_axis(node: Gather, backend: Backend) -> bool:
    """Whether the indexed axis lies in a few lines, which stay in a multiprocessor's own cache."""
    spread = node.bound * node.source.strides[node.axis] * node.source.dtype.size
    return spread <= SHORT_AXIS_LINES * backend.hardware.line_bytes
