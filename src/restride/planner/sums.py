"""Choosing how to add into the target, without a look at the index's values: that would wait for the device."""

from dataclasses import replace
from math import prod

from restride.backends.profile import Backend
from restride.ir.simplify import simplify
from restride.ir.transfer import FLOAT32, Transfer, accumulator, dense_strides
from restride.planner.entries import (
    SCRATCH_PER_ENTRY,
    copy_target,
    entry_axes,
    in_place,
    owner_count,
)
from restride.planner.owners import owner_tiling, plan_owners
from restride.planner.plan import Launch, Plan
from restride.planner.segments import plan_scan, plan_segments, scan_tiling
from restride.planner.tiles import flat

# Visiting every owner saves a copy of the base, but past this many owners per entry most have nothing to add.
MAX_OWNERS_PER_ENTRY = 4
SMALL_CALL_LENIENCE = 4  # past this, one thread's walk along the line takes longer than further launches
COUNTED_SORT_GAIN = 4  # how much cheaper a sort by counting is than the library's


def plan_sum(plan: Plan, transfer: Transfer, deterministic: bool) -> None:
    transfer, backend = simplify(transfer), plan.backend
    dtype, summed = transfer.target.dtype, accumulator(transfer.target.dtype)
    entries, owners = transfer.count(entry_axes(transfer)), owner_count(transfer)
    crowded = owners <= MAX_OWNERS_PER_ENTRY * entries
    dense = crowded if transfer.base else owners <= entries
    scan = scan_tiling(plan, transfer) if crowded else None
    small = _is_small(transfer, backend)
    may_be_atomic = summed.name in backend.atomic_types and not (deterministic and "float" in dtype.name)
    atomics_win = may_be_atomic and (small or (_is_narrow(transfer, backend) and not scan))
    copy_bytes = prod(transfer.shape_with(transfer.bound)) * summed.size
    affords_copy = (small or crowded) if summed == FLOAT32 else copy_bytes <= SCRATCH_PER_ENTRY * entries

    if atomics_win and dtype == summed:
        _atomics(plan, transfer)
    elif tiling := owner_tiling(plan, transfer, dense):
        plan_owners(plan, transfer, tiling, dense)
    elif _has_few_pairs(transfer, backend):
        plan.steps.append(Launch("pairwise", "pairwise", *flat(in_place(plan, transfer), backend, backend.vectors)))
    elif atomics_win and affords_copy:
        _atomics_in_copy(plan, transfer)
    elif scan:
        plan_scan(plan, transfer, scan)
    else:
        plan_segments(plan, transfer, dense)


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


def _has_few_pairs(transfer: Transfer, backend: Backend) -> bool:
    """Whether comparing each entry with its whole line keeps up with the memory, or else is soon over."""
    assert transfer.axis is not None
    length = transfer.shape[transfer.axis]
    soon_over = prod(transfer.shape) * length <= backend.max_pairs
    return length <= backend.max_pairwise_length * (SMALL_CALL_LENIENCE if soon_over else 1)


def _atomics(plan: Plan, transfer: Transfer) -> None:
    transfer = in_place(plan, transfer)
    plan.steps.append(Launch("atomics", "atomics", *flat(transfer, plan.backend)))


def _atomics_in_copy(plan: Plan, transfer: Transfer) -> None:
    """Short types are added in a 32-bit copy of the target, which is then rounded once."""
    shape = transfer.shape_with(transfer.bound)
    copy = plan.scratch(accumulator(transfer.target.dtype), prod(shape), dense_strides(shape, range(transfer.rank)))
    _atomics(plan, replace(transfer, target=copy, base=transfer.base or transfer.target))
    copy_target(plan, transfer, transfer.target, copy)
