"""Scatters for a device that is short of memory.

Note [Lean plans]
If a call's scratch cannot be had, it is planned again without what only saves time, and then with its target cut into
ever more parts, which use the same scratch in turn. Every guarantee but speed still holds. A sum that must repeat bit
for bit therefore keeps its order: it is cut only between features, unless its totals are integers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import power_below
from restride.ir.nodes import ScatterReduce
from restride.ir.simplify import simplify
from restride.schedules.plan import Plan
from restride.schedules.scatter.atomics import plan_atomics
from restride.schedules.scatter.choice import may_be_unordered, plan_scatter
from restride.schedules.scatter.entries import colliding_axes, feature_axes, max_collisions
from restride.schedules.scatter.integers import encoding_for, plan_integer_scatter
from restride.schedules.scatter.pairwise import plan_pairwise
from restride.schedules.scatter.store import plan_stores
from restride.schedules.segment.reduce import chunk_length, plan_sorted_scatter, segmented_reduce

MAX_PARTS = 256  # each may have to read all the ids
MAX_PAIRS = 2**36  # about a second's comparing
NEVER = 2**62


def lean_profile(backend: Backend) -> Backend:
    """Without sorted gathers, samples, block sorts, padded rows and tables."""
    return backend.updated(
        cache_bytes=NEVER,
        max_queued_lines=0,
        min_block_sort_entries=NEVER,
        min_merged_fiber=NEVER,
        min_padded_reuse=NEVER,
        max_table_bytes=0,
    )


def plan_lean_scatter(plan: Plan, node: ScatterReduce, usual: Backend, deterministic: bool, parts: int) -> None:
    node, backend = simplify(node), plan.backend
    axes: Sequence[int] = [axis for axis in range(node.rank) if axis not in colliding_axes(node)]
    schedule: Callable[[Plan, ScatterReduce], None] = partial(plan_sorted_scatter, dense=False)
    length, is_simple = node.shape[node.axis], len(node.outputs) == 1
    if node.rounds and (deterministic or node.update.repeatable):
        plan_scatter(whole := plan.sibling(usual), node, deterministic)
        last, encoding = whole.steps[-1].kernel, encoding_for(node, usual)
        if encoding and last is encoding.rounding:
            schedule, axes = partial(plan_integer_scatter, encoding=encoding), (*axes, node.axis)
        elif last is segmented_reduce:
            backend, axes = backend.updated(chunk_length=chunk_length(node, usual)), feature_axes(node)
        else:
            plan.follow_with(whole)
            return
    elif parts >= MAX_PARTS and max_collisions(node) == length and prod(node.shape) * length <= MAX_PAIRS:
        schedule, axes = plan_pairwise, ()
    elif is_simple and may_be_unordered(node, backend, deterministic):
        schedule, axes = plan_atomics if node.is_arithmetic else plan_stores, (*axes, node.axis)
    for part in _cut(node, axes, parts):
        schedule(own := plan.sibling(backend), part)
        plan.follow_with(own)


def _cut(node: ScatterReduce, axes: Sequence[int], parts: int) -> list[ScatterReduce]:
    """At powers of two, which keep vectors aligned, and the halves of a complex number together."""
    length, axis = max(((node.target_shape[axis], axis) for axis in axes), default=(1, 0))
    if parts == 1 or length <= 2:
        return [node]
    middle = power_below(length - 1)
    halves = node.cut(axis, 0, middle), node.cut(axis, middle, length - middle)
    return [part for half in halves for part in _cut(half, axes, parts // 2)]
