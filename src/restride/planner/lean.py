"""Updates for a device that is short of memory.

Note [Lean plans]
If a call's scratch cannot be had, it is planned again without what only saves time, and then with its target cut into
ever more parts, which use the same scratch in turn. Every guarantee but speed still holds. A sum that must repeat bit
for bit therefore keeps its order: it is cut only between features.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import power_below
from restride.ir.simplify import simplify
from restride.ir.transfer import Transfer
from restride.planner.atomics import plan_atomics, plan_writes
from restride.planner.entries import feature_axes, rival_axes, rivals
from restride.planner.plan import Plan
from restride.planner.segments import chunk_length, plan_segments
from restride.planner.updates import may_be_unordered, plan_pairwise, plan_update

PARTS = (1, 4, 16, 64, 256)  # each may have to read all the ids
MAX_LEAN_PAIRS = 2**36  # about a second's comparing
NEVER = 2**62


def lean_profile(backend: Backend) -> Backend:
    """Without ordered lookups, samples and pieces."""
    return replace(backend, cache_bytes=NEVER, max_queued_lines=0, min_line_entries=NEVER)


def plan_lean_update(plan: Plan, transfer: Transfer, usual: Backend, deterministic: bool, parts: int) -> None:
    transfer, backend = simplify(transfer), plan.backend
    assert transfer.axis is not None and transfer.update is not None
    axes: Sequence[int] = [axis for axis in range(transfer.rank) if axis not in rival_axes(transfer)]
    schedule: Callable[[Plan, Transfer], None] = partial(plan_segments, dense=False)
    length = transfer.shape[transfer.axis]
    if transfer.rounds and (deterministic or transfer.update.repeatable):
        plan_update(whole := Plan(usual), transfer, deterministic)
        if whole.steps[-1].schedule != "segments":
            plan.follow_with(whole)
            return
        backend, axes = replace(backend, chunk_length=chunk_length(transfer, usual)), feature_axes(transfer)
    elif parts == PARTS[-1] and rivals(transfer) == length and prod(transfer.shape) * length <= MAX_LEAN_PAIRS:
        schedule, axes = plan_pairwise, ()
    elif may_be_unordered(transfer, backend, deterministic):
        schedule, axes = plan_atomics if transfer.is_arithmetic else plan_writes, (*axes, transfer.axis)
    for part in _cut(transfer, axes, parts):
        schedule(own := Plan(backend), part)
        plan.follow_with(own)


def _cut(transfer: Transfer, axes: Sequence[int], parts: int) -> list[Transfer]:
    """At powers of two, which keep vectors aligned, and the halves of a complex number together."""
    length, axis = max(((transfer.target_shape[axis], axis) for axis in axes), default=(1, 0))
    if parts == 1 or length <= 2:
        return [transfer]
    middle = power_below(length - 1)
    halves = transfer.cut(axis, 0, middle), transfer.cut(axis, middle, length - middle)
    return [part for half in halves for part in _cut(half, axes, parts // 2)]
