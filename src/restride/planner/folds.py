"""The transpose of padding. Each element fetches the copies that were made of it, so no atomics are needed."""

from math import prod

from restride.ir.arithmetic import power_above
from restride.ir.simplify import simplify
from restride.ir.transfer import Transfer
from restride.planner.moves import any_move
from restride.planner.plan import Launch, Plan

TERMS_PER_THREAD = 64  # each holds a register until the sum, and more would spill


def plan_fold(plan: Plan, transfer: Transfer) -> None:
    backend = plan.backend
    move = any_move(simplify(transfer), backend)
    transfer, tiling = move.transfer, move.tiling
    terms = tuple(window.copies(n) for n, window in zip(transfer.shape, transfer.windows, strict=True) if window)
    warps = power_above(prod(terms)) * tiling.height * tiling.width // (TERMS_PER_THREAD * backend.warp_size)
    height = max(tiling.height // max(warps // backend.max_warps, 1), 1)
    tiling = tiling._replace(height=height, warps=min(max(warps, tiling.warps), backend.max_warps))
    plan.steps.append(Launch("folded", "folded", transfer, tiling, options={**move.options, "terms": terms}))
