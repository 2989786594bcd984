"""The transpose of padding. Each element fetches the copies that were made of it, so no atomics are needed."""

from math import prod

from restride.ir.arithmetic import power_above
from restride.ir.simplify import simplify
from restride.ir.transfer import Transfer
from restride.planner.plan import Launch, Plan
from restride.planner.tiles import flat

UNCROWDED_TERMS = 8  # each term of each element holds a register, so more terms mean fewer elements


def plan_fold(plan: Plan, transfer: Transfer) -> None:
    transfer, tiling = flat(simplify(transfer), plan.backend)
    terms = tuple(window.copies(n) for n, window in zip(transfer.shape, transfer.windows, strict=True) if window)
    crowding = power_above(prod(terms)) // UNCROWDED_TERMS
    tiling = tiling._replace(height=max(tiling.height // max(crowding, 1), tiling.warps * plan.backend.warp_size))
    plan.steps.append(Launch("folded", "folded", transfer, tiling, options={"terms": terms}))
