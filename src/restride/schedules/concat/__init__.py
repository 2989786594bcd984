"""Choosing a concat's schedule: pointer arguments for a few pieces, and a table for more. See Note [Pieces].

Lengths and the number of inputs are all passed at run time, and alignment has few classes. So however ragged the
inputs are, a dtype and a rank take at most eight kernels: three flat, two interleaved, two batched and one strided.
"""

from dataclasses import replace

from restride.ir.nodes import Concat, Stack
from restride.schedules.concat.batched import batched_step, strided_step
from restride.schedules.concat.flat import flat_steps, most_arguments
from restride.schedules.concat.interleaved import interleaved_step
from restride.schedules.moves import plan_move
from restride.schedules.plan import Plan


def plan_concat(plan: Plan, node: Concat) -> None:
    backend = plan.backend
    if not node.are_matrices:
        plan.steps.append(strided_step(plan, node))
    elif backend.pointer_tables and (step := interleaved_step(plan, node)):
        plan.steps.append(step)
    elif backend.pointer_tables and node.inputs > most_arguments(backend):
        plan.steps.append(batched_step(plan, node))
    else:
        plan.steps += flat_steps(node, backend)


def plan_stack(plan: Plan, node: Stack) -> None:
    most = plan.backend.max_pointer_inputs
    for first in range(0, len(node.sources), most):
        sources, target = node.sources[first : first + most], node.target.advanced(first * node.target.strides[0])
        plan_move(plan, replace(node, shape=node.shape_with(len(sources)), target=target, sources=sources))
