"""How every schedule of a sum sees its axes and its target.

Note [Entries, owners and features]
A sum's entry axes are the special axis and those along which the index varies. The others are
features: an index expanded over them is never materialised. An owner is a point of the target on
the entry axes, and an entry's key is the number of its owner. Except for atomics, each owner is
summed in one place and in a fixed order, so results repeat bit for bit.
"""

from dataclasses import replace
from math import prod

from restride.ir.simplify import lanes
from restride.ir.transfer import Transfer, View
from restride.planner.moves import plan_move
from restride.planner.plan import Plan

MIN_OWN_COLUMNS = 16  # a shorter last axis is flattened with the other features, or most lanes would idle
SCRATCH_PER_ENTRY = 32  # bytes; about what a sort takes


def entry_axes(transfer: Transfer) -> tuple[int, ...]:
    assert transfer.index is not None
    return tuple(axis for axis, stride in enumerate(transfer.index.strides) if stride or axis == transfer.axis)


def feature_axes(transfer: Transfer) -> tuple[int, ...]:
    entries = entry_axes(transfer)
    return tuple(axis for axis in range(transfer.rank) if axis not in entries)


def column_axes(transfer: Transfer) -> tuple[int, ...]:
    """The last axis where it is a feature worth a tile of its own, which keeps it contiguous; else all features."""
    features = feature_axes(transfer)
    worthwhile = lanes(transfer) > 1 or (transfer.rank - 1 in features and transfer.shape[-1] >= MIN_OWN_COLUMNS)
    return features[-1:] if worthwhile else features


def owner_count(transfer: Transfer) -> int:
    shape = transfer.shape_with(transfer.bound)
    return prod(shape[axis] for axis in entry_axes(transfer))


def copy_target(plan: Plan, transfer: Transfer, target: View, source: View) -> None:
    """Copy between two views shaped like the sum's target."""
    plan_move(plan, Transfer(transfer.shape_with(transfer.bound), target, (source,)))


def in_place(plan: Plan, transfer: Transfer) -> Transfer:
    """Copy the base first, for a schedule that visits only the owners that the index names."""
    if transfer.base:
        copy_target(plan, transfer, transfer.target, transfer.base)
    return replace(transfer, base=None)
