"""The transpose of padding. Each element fetches the copies that were made of it, so no atomics are needed."""

from math import prod

from restride.ir.arithmetic import power_above
from restride.ir.simplify import simplify
from restride.ir.transfer import Transfer
from restride.planner.plan import Launch, Plan
from restride.planner.tiles import crossed, flat

UNCROWDED_TERMS = 8  # each term of each element holds a register, so more terms mean fewer elements


def plan_fold(plan: Plan, transfer: Transfer) -> None:
    backend, transfer = plan.backend, simplify(transfer)
    terms = tuple(window.copies(n) for n, window in zip(transfer.shape, transfer.windows, strict=True) if window)
    shared = crossed(transfer, backend)
    transfer, tiling = (transfer, shared) if shared else flat(transfer, backend)
    crowding = max(power_above(prod(terms)) // UNCROWDED_TERMS, 1)
    tiling = tiling._replace(height=max(tiling.height // crowding, 1))
    plan.steps.append(Launch("folded", "folded", transfer, tiling, options={"terms": terms, "crossed": bool(shared)}))
