"""How every schedule of an update sees its axes and its target.

Note [Entries, owners and features]
An update's entry axes are the special axis, the pooled ones, and those along which an index varies.
The others are features: an index expanded over them is never materialised. An owner is a point of
the target on the entry axes, and an entry's key is the number of its owner. Except for atomics and
plain writes, each owner's entries are combined in one place and in a fixed order, so results repeat
bit for bit. Of plain writes, the last then wins.
"""

from collections.abc import Iterable
from dataclasses import replace
from math import prod

from restride.backends.profile import Backend
from restride.ir.simplify import lanes
from restride.ir.transfer import VECTOR_BYTES, Transfer, dense_strides
from restride.planner.moves import plan_move
from restride.planner.plan import Launch, Plan

MIN_OWN_COLUMNS = 16  # a shorter last axis is flattened with the other features, or most lanes would idle
MANY_TO_ONE = 4  # entries to an owner, from which the target weighs little beside the source
SCRATCH_PER_ENTRY = 32  # bytes; about what a sort takes


def entry_axes(transfer: Transfer) -> tuple[int, ...]:
    return tuple(axis for axis in range(transfer.rank) if axis in rival_axes(transfer) or transfer.index_varies(axis))


def rival_axes(transfer: Transfer) -> tuple[int, ...]:
    """The axes along which entries can have one owner."""
    return tuple(axis for axis in range(transfer.rank) if axis == transfer.axis or transfer.is_pooled(axis))


def rivals(transfer: Transfer) -> int:
    return transfer.count(rival_axes(transfer))


def feature_axes(transfer: Transfer) -> tuple[int, ...]:
    entries = entry_axes(transfer)
    return tuple(axis for axis in range(transfer.rank) if axis not in entries)


def column_axes(transfer: Transfer) -> tuple[int, ...]:
    """The last axis where it is a feature worth a tile of its own, which keeps it contiguous; else all features."""
    features = feature_axes(transfer)
    worthwhile = lanes(transfer) > 1 or (transfer.rank - 1 in features and transfer.shape[-1] >= MIN_OWN_COLUMNS)
    return features[-1:] if worthwhile else features


def owner_count(transfer: Transfer) -> int:
    return prod(transfer.target_shape[axis] for axis in entry_axes(transfer))


def numbering(transfer: Transfer, axes: Iterable[int]) -> tuple[int, ...]:
    """Strides that number the target's points on `axes`."""
    return dense_strides(transfer.target_shape, (axis for axis in axes if not transfer.is_pooled(axis)))


def in_place(plan: Plan, transfer: Transfer) -> Transfer:
    """Copy the base first, for a schedule that visits only the owners that the index names."""
    if transfer.base:
        plan_move(plan, Transfer(transfer.target_shape, transfer.target, (transfer.base,)))
    return replace(transfer, base=None)


def streaming(launch: Launch, backend: Backend) -> Launch:
    """Streams an update's source, if each of its rows is read once, in vectors."""
    transfer = launch.transfer
    if transfer.product or not transfer.sources or not all(transfer.source.strides):
        return launch
    size = transfer.source.dtype.size
    return launch if lanes(transfer) * size < VECTOR_BYTES else launch.streamed(prod(transfer.shape) * size, backend)
