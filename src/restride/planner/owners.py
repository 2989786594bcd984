"""The one-launch sum for a short index. See Note [Entries, owners and features]."""

from restride.ir.arithmetic import ceil_div, power_above
from restride.ir.transfer import Transfer
from restride.planner.entries import column_axes, entry_axes, feature_axes, in_place
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.tiles import threads

MIN_OWNER_SCAN = 256  # shorter indices share the kernel of this length
OWNER_VECTOR = 8  # columns per thread: one access of the 16-bit floats that this schedule mostly serves
MAX_OWNER_LANES = 64  # more would cost more to fold than they save


def owner_tiling(plan: Plan, transfer: Transfer, dense: bool) -> Tiling | None:
    backend, entries = plan.backend, entry_axes(transfer)
    if len(entries) > 1 or transfer.count(entries) > backend.max_owner_entries:
        return None
    features, rule = feature_axes(transfer), backend.owners
    columns = column_axes(transfer)
    owners = transfer.bound if dense else transfer.count(entries)

    def programs(width: int) -> int:
        others = transfer.count(features) // transfer.count(columns)
        return owners * others * ceil_div(transfer.count(columns), width)

    # Each program pays to read the index, so many owners want wide tiles. Few owners have long runs,
    # and want narrow tiles with more lanes.
    width = min(power_above(transfer.count(columns)), threads(backend, rule) * OWNER_VECTOR)
    while width > backend.warp_size and programs(width // 2) <= backend.busy_programs:
        width //= 2
    return Tiling(entries, columns, 1, width, rule.warps) if programs(width) <= backend.max_owner_programs else None


def plan_owners(plan: Plan, transfer: Transfer, tiling: Tiling, dense: bool) -> None:
    """A short index needs no sort: each owner reads all of it to find its own entries."""
    rule, entries = plan.backend.owners, transfer.count(tiling.rows)
    lane_count = min(threads(plan.backend, rule) * OWNER_VECTOR * rule.depth // tiling.width, MAX_OWNER_LANES)
    span = max(power_above(entries), MIN_OWNER_SCAN)
    launch = Launch(
        "owners",
        "owners",
        transfer if dense else in_place(plan, transfer),
        tiling,
        numbers={"entry_count": entries},
        options={"dense": dense, "span": span, "lanes": lane_count},
        rows=transfer.bound if dense else entries,
    )
    plan.steps.append(launch)
