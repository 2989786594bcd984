"""Schedules that add into the target. None of them may look at the index's values.

Note [Entries, owners and features]
A sum's entry axes are the special axis and those along which the index varies. The others are
features: an index expanded over them is never read more than once. An owner is a point of the
target on the entry axes, and an entry's key is the number of its owner. Except for atomics, each
owner is summed by one program in a fixed order, so results repeat bit for bit.
"""

from dataclasses import replace
from math import prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import ceil_div, power_above
from restride.ir.simplify import lanes, simplify
from restride.ir.transfer import FLOAT32, Transfer, View, accumulator, dense_strides
from restride.planner.moves import plan_move
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.sorting import Runs, entry_axes, owner_count, plan_runs
from restride.planner.tiles import covering_width, flat, staging_capacity, staging_warps, threads

# Visiting every owner saves a copy of the base, but past this many owners per entry most have nothing to add.
MAX_OWNERS_PER_ENTRY = 4
MIN_SCANNED_LINES = 16  # lines that must share one sort before it pays
MIN_OWNER_SCAN = 256  # shorter indices share the kernel of this length
OWNER_VECTOR = 8  # columns per thread: one access of the 16-bit floats that this schedule mostly serves
MAX_OWNER_LANES = 64  # more would cost more to fold than they save
MIN_OWN_COLUMNS = 16  # a shorter last axis is flattened with the other features, or most lanes would idle
COUNTED_SORT_GAIN = 4  # how much cheaper a sort by counting is than the library's


def plan_sum(plan: Plan, transfer: Transfer, deterministic: bool) -> None:
    transfer, backend = simplify(transfer), plan.backend
    dtype, summed = transfer.target.dtype, accumulator(transfer.target.dtype)
    entries, owners = transfer.count(entry_axes(transfer)), owner_count(transfer)
    crowded = owners <= MAX_OWNERS_PER_ENTRY * entries
    dense = crowded if transfer.base else owners <= entries
    scan = _scan_tiling(plan, transfer) if crowded else None
    any_order = not (deterministic and "float" in dtype.name)
    no_sort_pays = _is_small(transfer, backend) or (_is_narrow(transfer, backend) and not scan)
    atomics_win = any_order and summed.name in backend.atomic_types and no_sort_pays

    if atomics_win and dtype == summed:
        _atomics(plan, transfer)
    elif tiling := _owner_tiling(plan, transfer, dense):
        _owners(plan, transfer, tiling, dense)
    elif atomics_win and summed == FLOAT32 and crowded:
        _atomics_in_copy(plan, transfer)
    elif scan:
        _scanned(plan, transfer, scan)
    else:
        _segments(plan, transfer, dense)


def _is_narrow(transfer: Transfer, backend: Backend) -> bool:
    """Whether an entry brings too few contiguous bytes to repay sorting it."""
    contiguous = transfer.rank - 1 not in entry_axes(transfer) and transfer.source.strides[-1] <= 1
    return not contiguous or transfer.shape[-1] * accumulator(transfer.target.dtype).size < backend.min_sorted_row_bytes


def _is_small(transfer: Transfer, backend: Backend) -> bool:
    """Whether atomics would be done before a sort's launches are."""
    dtype, summed = transfer.target.dtype, accumulator(transfer.target.dtype)
    converted = 0 if dtype == summed else 2 * prod(transfer.shape_with(transfer.bound))
    counted = transfer.count(entry_axes(transfer)) <= backend.max_counted_entries
    limit = backend.min_sorted_bytes // (COUNTED_SORT_GAIN if counted else 1)
    return (prod(transfer.shape) + converted) * summed.size < limit


def _copy(plan: Plan, transfer: Transfer, target: View, source: View) -> None:
    """Copy between two views shaped like the sum's target."""
    plan_move(plan, Transfer(transfer.shape_with(transfer.bound), target, (source,)))


def _in_place(plan: Plan, transfer: Transfer) -> Transfer:
    """Copy the base first, for a schedule that visits only the owners that the index names."""
    if transfer.base:
        _copy(plan, transfer, transfer.target, transfer.base)
    return replace(transfer, base=None)


def _atomics(plan: Plan, transfer: Transfer) -> None:
    transfer = _in_place(plan, transfer)
    plan.steps.append(Launch("atomics", "atomics", *flat(transfer, plan.backend)))


def _atomics_in_copy(plan: Plan, transfer: Transfer) -> None:
    """16-bit floats are added in an fp32 copy of the target, which is then rounded once."""
    shape = transfer.shape_with(transfer.bound)
    copy = plan.scratch(FLOAT32, prod(shape), dense_strides(shape, range(transfer.rank)))
    _atomics(plan, replace(transfer, target=copy, base=transfer.base or transfer.target))
    _copy(plan, transfer, transfer.target, copy)


def _features(transfer: Transfer) -> tuple[int, ...]:
    entries = entry_axes(transfer)
    return tuple(axis for axis in range(transfer.rank) if axis not in entries)


def _columns(transfer: Transfer) -> tuple[int, ...]:
    """The last axis where it is a feature worth a tile of its own, which keeps it contiguous; else all features."""
    features = _features(transfer)
    worthwhile = lanes(transfer) > 1 or (transfer.rank - 1 in features and transfer.shape[-1] >= MIN_OWN_COLUMNS)
    return features[-1:] if worthwhile else features


def _owner_tiling(plan: Plan, transfer: Transfer, dense: bool) -> Tiling | None:
    backend, entries = plan.backend, entry_axes(transfer)
    if len(entries) > 1 or transfer.count(entries) > backend.max_owner_entries:
        return None
    features, rule = _features(transfer), backend.owners
    columns = _columns(transfer)
    owners = transfer.bound if dense else transfer.count(entries)

    def programs(width: int) -> int:
        others = transfer.count(features) // transfer.count(columns)
        return owners * others * ceil_div(transfer.count(columns), width)

    # Each program pays to read the index, so many owners want wide tiles. Few owners have long runs,
    # and want narrow tiles with more lanes.
    width = min(power_above(transfer.count(columns)), threads(backend, rule) * OWNER_VECTOR)
    while width > backend.warp_size and programs(width // 2) <= backend.max_owner_programs // 8:
        width //= 2
    return Tiling(entries, columns, 1, width, rule.warps) if programs(width) <= backend.max_owner_programs else None


def _owners(plan: Plan, transfer: Transfer, tiling: Tiling, dense: bool) -> None:
    """A short index needs no sort: each owner reads all of it to find its own entries."""
    rule, entries = plan.backend.owners, transfer.count(tiling.rows)
    lane_count = min(threads(plan.backend, rule) * OWNER_VECTOR * rule.depth // tiling.width, MAX_OWNER_LANES)
    span = max(power_above(entries), MIN_OWNER_SCAN)
    launch = Launch(
        "owners",
        "owners",
        transfer if dense else _in_place(plan, transfer),
        tiling,
        numbers={"entry_count": entries},
        options={"dense": dense, "span": span, "lanes": lane_count},
        rows=transfer.bound if dense else entries,
    )
    plan.steps.append(launch)


def _scan_tiling(plan: Plan, transfer: Transfer) -> Tiling | None:
    backend, last, features = plan.backend, transfer.rank - 1, _features(transfer)
    if transfer.axis != last or transfer.count(features) < MIN_SCANNED_LINES:
        return None
    rule, longest = backend.scanned, power_above(max(transfer.shape[last], transfer.bound))
    if longest > staging_capacity(backend, rule, accumulator(transfer.target.dtype).size):
        return None
    height = max(threads(backend, rule) * rule.depth // longest, 1)
    return Tiling(
        features, (last,), height, power_above(transfer.bound), staging_warps(backend, rule, height * longest)
    )


def _scanned(plan: Plan, transfer: Transfer, tiling: Tiling) -> None:
    """The index runs along the contiguous axis: put each line in key order on chip, and scan its runs."""
    runs, entries = plan_runs(plan, transfer, dense=True), entry_axes(transfer)
    line = runs.order.strided(dense_strides(transfer.shape, entries[:-1]))
    launch = Launch(
        "scanned",
        "scanned",
        transfer,
        tiling,
        views={**runs._asdict(), "line": line},
        options={"span": power_above(transfer.shape[-1])},
        columns=transfer.bound,
    )
    plan.steps.append(launch)


def _segments(plan: Plan, transfer: Transfer, dense: bool) -> None:
    """Sort the entries by key; then each owner sums its run, with help if that is long."""
    backend, entries = plan.backend, entry_axes(transfer)
    rule, count = backend.segments, lanes(transfer)
    columns = _columns(transfer)
    elements = threads(backend, rule) * (count if count > 1 or not columns else 4)
    width = covering_width(transfer.count(columns), elements // rule.warps, elements)
    tiling = Tiling(entries, columns, elements // width, width, rule.warps)

    runs = plan_runs(plan, transfer, dense)
    transfer = transfer if dense else _in_place(plan, transfer)
    launch = Launch(
        "segments",
        "segments",
        transfer,
        tiling,
        numbers={"owner_count": owner_count(transfer)},
        options={"chunk": backend.chunk_length, "depth": rule.depth},
        rows=owner_count(transfer) if dense else transfer.count(entries),
    )
    levels, reach = _chunks(plan, launch, runs)
    views = {**runs._asdict(), **{f"level{number}": level for number, level in enumerate(levels, 1)}}
    options = {**launch.options, "dense": dense, "levels": len(levels)}
    plan.steps.append(replace(launch, views=views, options=options, reach=reach))


def _chunks(plan: Plan, segments: Launch, runs: Runs) -> tuple[list[View], int]:
    """Sum long runs ahead of their owners. Returns the levels of partial sums, and the size of the largest.

    Note [Chunks]
    Cut the sorted entries into chunks. Level 1 holds the sum of each chunk that lies within one run,
    level 2 the same for chunks of level 1, and so on. An owner takes whole chunks from the level above
    and only the two ragged ends from this one, so no program adds more than two chunks' worth per level.
    """
    transfer, chunk = segments.transfer, plan.backend.chunk_length
    assert transfer.axis is not None
    features = _features(transfer)
    strides = dense_strides(transfer.shape, (transfer.axis, *features))
    levels: list[View] = []
    length, reach = transfer.count(segments.tiling.rows), 0
    while length > 2 * chunk:
        length //= chunk
        size = length * transfer.count(features)
        reach = max(reach, size)
        level = plan.scratch(accumulator(transfer.target.dtype), size, strides)
        views = {**runs._asdict(), "sums": level, **({"below": levels[-1]} if levels else {})}
        levels.append(level)
        numbers = {**segments.numbers, "covered": chunk ** len(levels)}
        chunks = replace(segments, schedule="chunks", template="chunks", views=views, numbers=numbers)
        plan.steps.append(replace(chunks, rows=length, reach=reach))
    return levels, reach
