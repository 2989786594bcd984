"""A pure function from transfers and a back end to a plan: schedules, tiles and grids."""

from collections.abc import Iterable

from restride.backends.profile import Backend
from restride.ir.transfer import Transfer
from restride.planner.folds import plan_fold
from restride.planner.joins import plan_join
from restride.planner.moves import plan_move
from restride.planner.packing import plan_mask, plan_runs
from restride.planner.plan import Plan
from restride.planner.updates import plan_update


def make_plan(transfers: Iterable[Transfer], backend: Backend, deterministic: bool) -> Plan:
    plan = Plan(backend)
    for transfer in transfers:
        if 0 in transfer.shape:
            continue
        if transfer.update:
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
    return plan
