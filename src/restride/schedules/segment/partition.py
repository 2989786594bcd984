"""Segments that are given by their starts, as bags are. Their entries are in order already, so nothing is sorted.

`check_offsets` turns the starts [0, 2, 2] of five entries into the offsets [0, 2, 2, 5], and `segment_keys` those into
the keys [0, 0, 2, 2, 2]. No other kernel reads the caller's starts.
"""

import triton.language as tl

from restride.codegen import Array, Coordinates, Step, kernel
from restride.codegen.helpers import count_below, run_of
from restride.errors import Unsupported
from restride.ir.arithmetic import power_below
from restride.ir.dtypes import INT32
from restride.ir.nodes import Node, Partition
from restride.ir.views import View
from restride.schedules.plan import Plan
from restride.schedules.sort.bitonic import MAX_ENTRIES
from restride.schedules.tiles import flat_scalars
from restride.symbolic.tracer import largest


def plan_partition(plan: Plan, node: Partition) -> None:
    (entries,), count, arrays = node.shape, node.segment_count, node.segments.arrays()
    if largest(entries, count) > MAX_ENTRIES:
        raise Unsupported(f"the call has {max(entries, count):,} entries or segments, and the limit is {MAX_ENTRIES:,}")
    check = Step(
        check_offsets, Node((count + 1,)), flat_scalars(1, plan.backend), reach=(count + 1) * node.starts.strides[0]
    )
    check = check.given(**arrays, starts=node.starts, entries=entries, COVERS=node.covers)
    plan.steps.append(check.given(lengths=node.lengths) if node.lengths else check)
    if "keys" in arrays:
        plan.steps.append(_numbering(plan, node.segments.keys, node.segments.offsets, entries, count))


def plan_chunk_keys(plan: Plan, offsets: View, count: int, chunks: int, chunk: int) -> View:
    """The keys of each chunk's first and last entries, which are all that Note [Partial totals] needs."""
    keys = plan.scratch(INT32, 2 * chunks)
    plan.steps.append(_numbering(plan, keys, offsets, 2 * chunks, count).given(CHUNK=chunk))
    return keys


def _numbering(plan: Plan, keys: View, offsets: View, length: int, count: int) -> Step:
    step = Step(segment_keys, Node((length,)), flat_scalars(1, plan.backend, peeled=True))
    return step.given(keys=keys, offsets=offsets, last=count - 1, first_step=power_below(count))


@kernel
def check_offsets(
    tile: Coordinates,
    starts: Array,
    offsets: tl.tensor,
    lengths: tl.tensor | None,
    entries: tl.tensor,
    COVERS: tl.constexpr,
) -> None:
    """A row is a segment, and the one after the last is empty."""
    row, last = tile.rows(), tile.row_count - 1
    following = tl.minimum(row + 1, last)
    start = starts.load(row, None, row < last if COVERS else row <= last, entries).to(tl.int64)
    end = starts.load(following, None, following < last if COVERS else row <= last, entries).to(tl.int64)
    is_valid = (start >= 0) & (start <= end) & (end <= entries)
    tl.device_assert(is_valid, "restride: an offset is out of range or out of order")
    start = tl.minimum(tl.maximum(start, 0), entries)
    if COVERS:
        start = tl.where(row == 0, 0, start)
    tl.store(offsets + row, start, mask=row <= last)
    if lengths is not None:
        tl.store(lengths + row, end - start, mask=row < last)


@kernel
def segment_keys(
    tile: Coordinates, keys: tl.tensor, offsets: tl.tensor, last: tl.tensor, first_step: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """A row is an entry, or with a CHUNK, one of the two ends of a chunk."""
    row = tile.rows()
    if CHUNK is None:
        key = run_of(offsets + 1, last, first_step, tile.number * tile.height, row)
    else:
        key = count_below(offsets + 1, last, first_step, row // 2 * CHUNK + row % 2 * (CHUNK - 1) + 1)
    tl.store(keys + row, key, mask=tile.has_row(row))
