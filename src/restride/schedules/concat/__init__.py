"""Choosing a concat's schedule: pointer arguments for a few pieces, and a table for more. See Note [Pieces].

Lengths and the number of inputs are all passed at run time, and alignment has few classes. So however ragged the
inputs are, a dtype and a rank take at most eight kernels: three flat, two interleaved, two batched and one strided.
Only what is large, and either a stack or no pieces, has kernels of its own.
"""

from dataclasses import replace

from restride.backends.profile import Backend
from restride.ir.nodes import Concat, Stack
from restride.schedules.concat.batched import batched_step, strided_step
from restride.schedules.concat.flat import (
    SHORT_WORD,
    flat_steps,
    in_words,
    is_large_stack,
    most_arguments,
    unit_of,
    wants_table,
)
from restride.schedules.concat.interleaved import interleaved_step
from restride.schedules.moves import plan_move
from restride.schedules.plan import Plan


def plan_concat(plan: Plan, node: Concat) -> None:
    backend = plan.backend
    if not node.are_matrices:
        plan.steps.append(strided_step(plan, node))
    elif wants_table(node, backend):
        plan.steps.append(interleaved_step(plan, node) or batched_step(plan, node))
    elif stack := _as_stack(node, backend):
        plan_stack(plan, stack)
    else:
        plan.steps += flat_steps(node, backend)


def _as_stack(node: Concat, backend: Backend) -> Stack | None:
    """Single narrow elements leave no time to look at starts and pitches."""
    unit = unit_of(node)
    if unit >= SHORT_WORD or not is_large_stack(node, unit, backend) or node.inputs > most_arguments(backend):
        return None
    if any(pitch != node.max_pitch for pitch in node.pitches[: node.inputs]):
        return None
    target, source = in_words(node.target, unit), in_words(node.target, unit).strided((0, node.max_pitch // unit))
    sources = tuple(source._replace(slot=1 + number, offset=0) for number in range(node.inputs))
    return Stack((len(sources), node.rows), 0, target.strided((1, len(sources))), sources)


def plan_stack(plan: Plan, node: Stack) -> None:
    most = plan.backend.max_pointer_inputs
    for first in range(0, len(node.sources), most):
        sources, target = node.sources[first : first + most], node.target.advanced(first * node.target.strides[0])
        plan_move(plan, replace(node, shape=node.shape_with(len(sources)), target=target, sources=sources))
