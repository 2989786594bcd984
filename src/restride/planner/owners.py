"""The one-launch update for a short index. See Note [Entries, owners and features]."""

from math import isqrt

from restride.backends.profile import Backend
from restride.ir.arithmetic import ceil_div, power_above
from restride.ir.transfer import Transfer
from restride.planner.entries import column_axes, entry_axes, feature_axes, in_place
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.tiles import threads

MIN_OWNER_SCAN = 256  # an entry for every lane
OWNER_VECTOR = 8  # columns per thread: one access of the 16-bit floats that this schedule mostly serves
NARROW_COLUMNS = 16  # a sector of those
ENTRIES_PER_LANE = 32  # at most: each has a bit of one word


def owner_tiling(backend: Backend, transfer: Transfer) -> Tiling | None:
    entries = entry_axes(transfer)
    if len(entries) > 1 or transfer.count(entries) > backend.max_owner_entries:
        return None
    columns, rule = column_axes(transfer), backend.owners
    # Each program pays to read the index, so tiles are as wide as they can be.
    width = min(power_above(transfer.count(columns)), threads(backend, rule) * OWNER_VECTOR)
    others = transfer.count(feature_axes(transfer)) // transfer.count(columns)
    programs = transfer.count(entries) * others * ceil_div(transfer.count(columns), width)
    return Tiling(entries, columns, 1, width, rule.warps) if programs <= backend.max_owner_programs else None


def plan_owners(plan: Plan, transfer: Transfer, tiling: Tiling) -> None:
    """A short index needs no sort: each entry reads all of it to find the others with its id."""
    rule = plan.backend.owners
    span = max(power_above(plan.backend.max_owner_entries), MIN_OWNER_SCAN)  # indices of every length share a kernel
    narrow = min(tiling.width, NARROW_COLUMNS)
    options = {
        "span": span,
        "narrow": narrow,
        "lanes": max(threads(plan.backend, rule) * OWNER_VECTOR // NARROW_COLUMNS, span // ENTRIES_PER_LANE),
        "depth": rule.depth,
        "few": isqrt(2 * tiling.width // narrow),  # where taking turns lasts as long as sharing the columns
    }
    plan.steps.append(Launch("owners", "owners", in_place(plan, transfer), tiling, options=options))
