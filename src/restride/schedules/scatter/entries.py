"""How every schedule of a scatter sees its axes and its target.

Note [Entries, bins and features]
A scatter's entry axes are the indexed axis, the pooled ones, and those along which an index varies. The others are
features: an index that is expanded over them is never materialised. A bin is a point of the target on the entry axes,
and an entry's key is the number of its bin. A fiber is all the entries along the indexed axis, at one point of the
others. In `x.index_add(0, ids, rows)` each id is an entry, each row of x is a bin, and the columns are features.

Except for atomics and plain stores, each bin's entries are combined in one place and in a fixed order, so results
repeat bit for bit. Of writes, the last then wins.
"""

from collections.abc import Iterable
from math import prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import dense_strides
from restride.ir.nodes import Computed, Copy, Indexed, OverSegments, ScatterReduce
from restride.ir.simplify import lanes, simplify
from restride.ir.terms import Read
from restride.ir.views import VECTOR_BYTES, Segments, View
from restride.schedules.moves import plan_move
from restride.schedules.plan import Plan
from restride.schedules.sort import plan_sort
from restride.schedules.sort.keys import keys_of
from restride.schedules.tiles import is_streaming

MIN_OWN_COLUMNS = 16  # a shorter last axis is flattened with the other features, or most lanes would idle
MANY_TO_ONE = 4  # entries to a bin, from which the target weighs little beside the source


def entry_axes(node: ScatterReduce) -> tuple[int, ...]:
    return tuple(
        axis for axis in range(node.rank) if axis == node.axis or node.is_pooled(axis) or node.index_varies(axis)
    )


def colliding_axes(node: ScatterReduce) -> tuple[int, ...]:
    """Those along which entries can go to one bin."""
    return tuple(axis for axis in range(node.rank) if axis == node.axis or node.is_pooled(axis))


def max_collisions(node: ScatterReduce) -> int:
    return node.count(colliding_axes(node))


def feature_axes(node: ScatterReduce) -> tuple[int, ...]:
    entries = entry_axes(node)
    return tuple(axis for axis in range(node.rank) if axis not in entries)


def column_axes(node: ScatterReduce) -> tuple[int, ...]:
    """The last axis where it is a feature worth a tile of its own, which keeps it contiguous; else all features."""
    features = feature_axes(node)
    worthwhile = lanes(node) > 1 or (node.rank - 1 in features and node.shape[-1] >= MIN_OWN_COLUMNS)
    return features[-1:] if worthwhile else features


def has_contiguous_fibers(node: ScatterReduce) -> bool:
    """Whether the last axis is the indexed one, and a fiber's entries meet only each other."""
    return node.axis == node.rank - 1 and max_collisions(node) == node.shape[-1] and not node.leaves_entries_out


def bin_count(node: ScatterReduce) -> int:
    return prod(node.target_shape[axis] for axis in entry_axes(node))


def numbering(node: ScatterReduce, axes: Iterable[int]) -> tuple[int, ...]:
    """Strides that number the target's points on `axes`."""
    return dense_strides(node.target_shape, (axis for axis in axes if not node.is_pooled(axis)))


def sorted_entries(plan: Plan, node: ScatterReduce, dense: bool) -> Segments:
    axes = entry_axes(node)
    entries, strides = Indexed(node.shape, node.axis, node.indices, part=node.part), numbering(node, axes)
    keys = keys_of(plan, entries.along(axes), tuple(strides[axis] for axis in axes), bin_count(node))
    return plan_sort(plan, keys, dense)


def in_place(plan: Plan, node: ScatterReduce) -> ScatterReduce:
    """Copy the base first, for a schedule that visits only the bins that the index names."""
    for output in node.outputs:
        if output.base:
            plan_move(plan, Copy(node.target_shape, output.target, output.base))
    return node.with_outputs(base=None)


def from_totals(node: ScatterReduce, *totals: View) -> Computed:
    """The pass over the target that ends a schedule whose totals, and then any counts, are in scratch."""
    return simplify(Computed(node.target_shape, node.with_outputs(term=Read(0)).outputs, totals))


def streams_source(node: ScatterReduce, backend: Backend) -> bool:
    """Whether each of a large source's rows is read once, in vectors."""
    if isinstance(node, OverSegments) or not node.sources or not all(node.sources[0].strides):
        return False
    size = node.sources[0].dtype.size
    return lanes(node) * size >= VECTOR_BYTES and is_streaming(prod(node.shape) * size, backend)
