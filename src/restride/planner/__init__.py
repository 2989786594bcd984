"""A pure function from transfers and a back end to a plan: schedules, tiles and grids."""

from collections.abc import Iterable
from dataclasses import replace

from restride.backends.profile import Backend
from restride.errors import Unsupported
from restride.ir.transfer import Transfer
from restride.planner.folds import plan_fold
from restride.planner.joins import plan_join
from restride.planner.lean import lean_profile, plan_lean_update
from restride.planner.moves import plan_move
from restride.planner.packing import plan_mask, plan_runs
from restride.planner.plan import Launch, Plan
from restride.planner.products import plan_product
from restride.planner.sorting import plan_sort
from restride.planner.updates import plan_update


def make_plan(transfers: Iterable[Transfer], backend: Backend, deterministic: bool, parts: int = 0) -> Plan:
    """For `parts`, see Note [Lean plans]."""
    plan = Plan(lean_profile(backend) if parts else backend)
    for transfer in transfers:
        if 0 in transfer.shape:
            continue
        if transfer.product:
            plan_product(plan, transfer)
        elif transfer.sorted:
            plan_sort(plan, transfer, dense=True)
        elif transfer.update and parts:
            plan_lean_update(plan, transfer, backend, deterministic, parts)
        elif transfer.update:
            plan_update(plan, transfer, deterministic)
        elif transfer.spans:
            plan_join(plan, transfer)
        elif transfer.mask:
            plan_mask(plan, transfer)
        elif transfer.runs:
            plan_runs(plan, transfer)
        elif transfer.folds:
            plan_fold(plan, transfer)
        else:
            plan_move(plan, transfer)
    plan.steps = [_within_limits(step, backend) for step in plan.steps]
    return plan


def _within_limits(launch: Launch, backend: Backend) -> Launch:
    transfer, tiling = launch.transfer, launch.tiling
    # A move has become one of integers by now, so what is left is arithmetic or a conversion.
    if not backend.float64 and any(view.dtype.name == "float64" for view in (transfer.target, *transfer.sources)):
        raise Unsupported(f"the {backend.name} back end has no float64 arithmetic")
    if tiling.height * tiling.width > backend.max_tile:
        raise Unsupported(f"the {launch.schedule} schedule needs a larger tile than the {backend.name} back end has")
    # Warps only share a tile out, so fewer give the same result.
    fewer = tiling._replace(warps=backend.max_warps)
    return replace(launch, tiling=fewer) if tiling.warps > backend.max_warps else launch
