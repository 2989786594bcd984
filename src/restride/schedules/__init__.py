"""A pure function from nodes and a back end to a plan: which kernels, in which tiles.

Each schedule is a file with its rule, its kernel and an example. No rule times anything, or sees an index's values.
"""

from collections.abc import Iterable
from dataclasses import replace

from restride.backends.profile import Backend
from restride.codegen import Step
from restride.errors import Unsupported
from restride.ir import nodes
from restride.schedules.concat import plan_concat, plan_stack
from restride.schedules.copy.banded import plan_banded
from restride.schedules.copy.compact import plan_compact
from restride.schedules.copy.nonzero import plan_nonzero
from restride.schedules.copy.overlap_sum import plan_overlap_sum
from restride.schedules.copy.run_length import plan_run_length_decode
from restride.schedules.copy.window_sum import plan_window_sum
from restride.schedules.moves import plan_move
from restride.schedules.plan import Plan
from restride.schedules.scatter.choice import plan_scatter
from restride.schedules.scatter.lean import lean_profile, plan_lean_scatter
from restride.schedules.segment.edge_map import plan_edge_map
from restride.schedules.segment.gathered import plan_segment_reduce
from restride.schedules.segment.partition import plan_partition
from restride.schedules.sort import plan_kept_sort
from restride.schedules.sort.distinct import plan_distinct


def make_plan(
    graph: Iterable[nodes.Node], backend: Backend, deterministic: bool, parts: int = 0, reserved: int = 0
) -> Plan:
    """For `parts`, see Note [Lean plans]."""
    plan = Plan(lean_profile(backend) if parts else backend, reserved=reserved, scratch_bytes=reserved)
    for node in graph:
        match node:
            case _ if 0 in node.shape:
                pass
            case nodes.Fill() | nodes.Copy() | nodes.Gather():
                plan_move(plan, node)
            case nodes.Concat():
                plan_concat(plan, node)
            case nodes.Stack():
                plan_stack(plan, node)
            case nodes.Compact():
                plan_compact(plan, node)
            case nodes.WindowSum():
                plan_window_sum(plan, node)
            case nodes.RunLengthDecode():
                plan_run_length_decode(plan, node)
            case nodes.Banded():
                plan_banded(plan, node)
            case nodes.OverlapSum():
                plan_overlap_sum(plan, node)
            case nodes.Nonzero():
                plan_nonzero(plan, node)
            case nodes.Distinct():
                plan_distinct(plan, node)
            case nodes.Partition():
                plan_partition(plan, node)
            case nodes.Sort():
                plan_kept_sort(plan, node)
            case nodes.SegmentReduce():
                plan_segment_reduce(plan, node)
            case nodes.EdgeMap():
                plan_edge_map(plan, node)
            case nodes.ScatterReduce() if parts:
                plan_lean_scatter(plan, node, backend, deterministic, parts)
            case nodes.ScatterReduce():
                plan_scatter(plan, node, deterministic)
            case _:
                raise TypeError(f"no schedule takes a {type(node).__name__}")
    plan.steps = [_within_limits(step, backend) for step in plan.steps]
    return plan


def _within_limits(step: Step, backend: Backend) -> Step:
    tiling = step.tiling
    # A move has become one of integers by now, so what is left is arithmetic or a conversion.
    if not backend.float64 and any(view.dtype.name == "float64" for view in step.node.views("target", "source")):
        raise Unsupported(f"the {backend.name} back end has no float64 arithmetic")
    if tiling.height * tiling.width > backend.max_tile:
        raise Unsupported(f"the {step.name} schedule needs a larger tile than the {backend.name} back end has")
    # Warps only share a tile out, so fewer give the same result.
    return replace(step, tiling=tiling._replace(warps=backend.max_warps)) if tiling.warps > backend.max_warps else step
