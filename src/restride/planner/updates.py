"""Choosing an update's schedule, without a look at the index's values: that would wait for the device."""

from dataclasses import replace
from math import prod

from restride.backends.profile import Backend
from restride.ir.dtypes import accumulator
from restride.ir.simplify import simplify
from restride.ir.transfer import Transfer
from restride.planner import preferences
from restride.planner.atomics import cell_type, needs_scratch, plan_atomics, plan_writes
from restride.planner.entries import SCRATCH_PER_ENTRY, entry_axes, in_place, owner_count, rival_axes, rivals
from restride.planner.lines import line_tiling, plan_lines, plan_scan, scan_tiling
from restride.planner.owners import owner_tiling, plan_owners
from restride.planner.plan import Launch, Plan
from restride.planner.segments import plan_segments
from restride.planner.tiles import flat

# Visiting every owner saves a copy of the base, but past this many owners per entry most have nothing to do.
MAX_OWNERS_PER_ENTRY = 4
SMALL_CALL_LENIENCE = 4  # past this, one thread's walk along the line takes longer than further launches
COUNTED_SORT_GAIN = 4  # how much cheaper a sort by counting is than one by radix


def plan_update(plan: Plan, transfer: Transfer, deterministic: bool) -> None:
    transfer, backend = simplify(transfer), plan.backend
    if not deterministic and (own := preferences.own_kernel(replace(transfer, base=None), backend)):
        in_place(plan, transfer)
        plan.steps.append(own)
        return
    entries, owners = transfer.count(entry_axes(transfer)), owner_count(transfer)
    crowded = owners <= MAX_OWNERS_PER_ENTRY * entries and not transfer.has_gaps
    scan = scan_tiling(backend, transfer) if crowded else None
    small = _is_small(transfer, backend)
    in_scratch = transfer.is_arithmetic and needs_scratch(transfer)
    short_writes = not transfer.is_arithmetic and transfer.shape[-1] <= backend.max_pairwise_length  # share sectors
    unordered = may_be_unordered(transfer, backend, deterministic) and (small or short_writes or not scan)
    preferred = preferences.wants_atomic_tiles(transfer, backend)
    atomics_win = unordered and (small or preferred or _is_narrow(transfer, backend))
    lines = None if scan else line_tiling(backend, transfer, unordered, in_scratch)

    if lines:
        plan_lines(plan, transfer, lines, crowded)
    elif unordered and not transfer.is_arithmetic:
        plan_writes(plan, transfer)
    elif atomics_win and not in_scratch:
        plan_atomics(plan, transfer)
    elif tiling := owner_tiling(backend, transfer):
        plan_owners(plan, transfer, tiling)
    elif _has_few_pairs(transfer, backend) and (small or not scan):
        plan_pairwise(plan, transfer)
    elif atomics_win and _affords_scratch(transfer, small or crowded):
        plan_atomics(plan, transfer)
    elif scan:
        plan_scan(plan, transfer, scan)
    else:
        plan_segments(plan, transfer, dense=crowded and (transfer.base is not None or owners <= entries))


def plan_pairwise(plan: Plan, transfer: Transfer) -> None:
    backend = plan.backend
    plan.steps.append(Launch("pairwise", "pairwise", *flat(in_place(plan, transfer), backend, backend.vectors)))


def may_be_unordered(transfer: Transfer, backend: Backend, deterministic: bool) -> bool:
    """Whether entries may land in any order: the caller allows it, or it cannot show."""
    assert transfer.update is not None
    reduction, _, repeatable = transfer.update
    allowed = not (deterministic or repeatable)
    if reduction == "write":
        return allowed or not any(source.strides[axis] for source in transfer.sources for axis in rival_axes(transfer))
    dtype = cell_type(transfer)
    return reduction != "prod" and dtype.name in backend.atomic_types and (allowed or not dtype.is_float)


def _affords_scratch(transfer: Transfer, soon_rewritten: bool) -> bool:
    """Atomics in scratch take a copy of the whole target, and then read all of it."""
    scratch, entries = prod(transfer.target_shape) * cell_type(transfer).size, transfer.count(entry_axes(transfer))
    affords = soon_rewritten if transfer.target.dtype.is_float else scratch <= SCRATCH_PER_ENTRY * entries
    return affords and not transfer.has_gaps


def _is_narrow(transfer: Transfer, backend: Backend) -> bool:
    """Whether an entry brings too few contiguous bytes to repay sorting it."""
    contiguous = transfer.rank - 1 not in entry_axes(transfer) and all(s.strides[-1] <= 1 for s in transfer.sources)
    size = accumulator(transfer.target.dtype).size
    # Atomics take about twice as long on a target that outgrows the cache.
    cached = prod(transfer.target_shape) * size <= backend.cache_partitions * backend.cache_bytes
    return not contiguous or transfer.shape[-1] * size < backend.min_sorted_row_bytes // (1 if cached else 2)


def _is_small(transfer: Transfer, backend: Backend) -> bool:
    """Whether atomics would be done before a sort's launches are."""
    rewritten = 2 * prod(transfer.target_shape) if transfer.is_arithmetic and needs_scratch(transfer) else 0
    counted = transfer.count(entry_axes(transfer)) <= backend.max_counted_entries
    limit = backend.min_sorted_bytes // (COUNTED_SORT_GAIN if counted else 1)
    return (prod(transfer.shape) + rewritten) * accumulator(transfer.target.dtype).size < limit


def _has_few_pairs(transfer: Transfer, backend: Backend) -> bool:
    """Whether comparing each entry with its whole line keeps up with the memory, or else is soon over."""
    assert transfer.axis is not None
    length = transfer.shape[transfer.axis]
    soon_over = prod(transfer.shape) * length <= backend.max_pairs
    return rivals(transfer) == length <= backend.max_pairwise_length * (SMALL_CALL_LENIENCE if soon_over else 1)
