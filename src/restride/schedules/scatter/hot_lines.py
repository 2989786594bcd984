"""Keeping atomics and plain stores from queueing up on a few cache lines, each of which serves them in turn.

Note [Hot lines]
`sample_hot_lines` draws some entries, and sorts the places in the target that they go to. If none is drawn often, the
main kernel does not look at them. Otherwise it searches them for each of its entries:

- Of the plain stores to a bin that was drawn, all but the one that drew it are left out.
- For atomics, a place is a cache line, and each sample brings a private copy of its line in scratch. A line that gets
  half of the entries is drawn about 512 times in 1,024, and its atomics are spread over its 512 copies. So every line
  gets about the same small share. `merge_private_bins` then adds the copies to the target. A row of a tile
  belongs to the line where it starts.

All of this happens on the device, and afresh in each call.
"""

from dataclasses import replace
from itertools import count, takewhile
from math import ceil, factorial, prod
from typing import Any

import triton
import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Ids, Reducer, Step, Tiling, kernel
from restride.codegen.helpers import as_bits, find
from restride.ir.arithmetic import ceil_div, dense_strides, power_above, power_dividing
from restride.ir.dtypes import INT32, INT64, word
from restride.ir.nodes import Computed, Output, ScatterReduce
from restride.ir.terms import Read
from restride.ir.views import View
from restride.schedules.plan import Plan
from restride.schedules.scatter.entries import colliding_axes, entry_axes, max_collisions
from restride.symbolic.tracer import smallest

SAMPLES_PER_PROGRAM = 8  # each is compared with all the others, so a few are work enough
CROWDED_HITS = 4  # per place: on so small a target, even uniform ids queue up
RISKED_QUEUES = 16  # times `min_queue_length`: a queue that only skew can make is risked up to here, to save launches
FALSE_ALARMS = 0.05  # the share of calls with uniform ids that may search the samples for nothing


def with_winners(plan: Plan, node: ScatterReduce, stores: Step) -> list[Step]:
    if not _may_queue(node, plan.backend):
        return [stores]
    axes = entry_axes(node)  # whole entries are drawn, so that all of a row has the same winner
    winners = plan.scratch(INT64 if stores.wide_counts else INT32, plan.backend.tiles.samples)
    tiling = stores.tiling._replace(rows=tuple(range(len(axes))), columns=(), width=1)
    sample, stores = _sampled(plan, node.along(axes), tiling, stores, 1, winners=winners)
    bins = node.target.strided(stride * (axis in axes) for axis, stride in enumerate(node.target.strides))
    return [sample, stores.given(bins=bins, entries=winners.strided(dense_strides(node.shape, axes)))]


def with_private_bins(plan: Plan, node: ScatterReduce, atomics: Step) -> list[Step]:
    if not (length := private_length(node, atomics.tiling, plan.backend)):
        return [atomics]
    private = plan.scratch(node.target.dtype, length)
    sample, atomics, merge = around_private_bins(plan, node, atomics, private)
    return [sample.given(private=private), atomics.given(private=private), merge]


def private_length(node: ScatterReduce, tiling: Tiling, backend: Backend) -> int:
    """Of all the private copies together, or 0 if none is needed."""
    return backend.tiles.samples * _line_and_copy(node, tiling, backend)[1] if _may_queue(node, backend) else 0


def around_private_bins(
    plan: Plan, node: ScatterReduce, atomics: Step, private: View, planes: int = 1, plane: int = 0
) -> tuple[Step, Step, Step]:
    """The sample, the atomics and the merge. The target and the copies may have several `planes`, so far apart."""
    backend, samples = plan.backend, plan.backend.tiles.samples
    line, copy = _line_and_copy(node, atomics.tiling, backend)
    copies = plan.scratch(INT32, samples)  # how many the line at each place has; 0 if it is not hot
    sample, atomics = _sampled(plan, node, atomics.tiling, atomics, line, copies=copies, COPY=copy)
    output = Output(node.target.strided((plane, line, 1)), Read(0), node.update)
    back = Computed((planes, samples, copy), (output,), (private.strided((plane, copy, 1)),))
    merge = Step(merge_private_bins, back, Tiling((1,), (2,), SAMPLES_PER_PROGRAM, copy, backend.vectors.warps))
    return (
        sample,
        atomics,
        replace(merge, reach=node.reach() + planes * plane).given(drawn=sample.arguments["drawn"], copies=copies),
    )


def _line_and_copy(node: ScatterReduce, tiling: Tiling, backend: Backend) -> tuple[int, int]:
    """In elements. A copy has room for a row of the tile to run on past its line."""
    line = backend.hardware.line_bytes // node.target.dtype.size
    stays = not tiling.columns or (
        tiling.width <= line and power_dividing(tiling.width, *node.target.strides[:-1]) == tiling.width
    )
    return line, line if stays else power_above(line + tiling.width - 1)


def _may_queue(node: ScatterReduce, backend: Backend) -> bool:
    """Whether uniform ids would send many accesses to a few lines, or other ids very many."""
    run, line, thresholds = 1, backend.hardware.line_bytes, backend.thresholds
    for axis in reversed(range(max(colliding_axes(node)) + 1, node.rank)):  # what lies side by side, whatever the ids
        run *= node.shape[axis] if node.target.strides[axis] == run else 1
    size = run * node.target.dtype.size
    lines = prod(node.shape) // max_collisions(node) // run * ceil_div(size, line)
    queue = max_collisions(node) * ceil_div(min(size, line), backend.hardware.sector_bytes)
    places = ceil_div(node.bound * min(size, line), line)
    return queue >= thresholds.min_queue_length * min(places, RISKED_QUEUES) and lines <= thresholds.max_queued_lines


def _least_hits(samples: int, places: int) -> int:
    """How often a place must be drawn to count as hot: more often than uniform ids would have it."""
    if samples >= CROWDED_HITS * places:
        return 1
    # By Poisson's law, samples**hits / hits! / places**(hits - 1) places are drawn so often.
    fewest = (ceil((samples**hits / factorial(hits) / FALSE_ALARMS) ** (1 / (hits - 1))) for hits in count(2))
    too_few = (smallest(limit // (places + 1), 1) for limit in takewhile(lambda n: CROWDED_HITS * n > samples, fewest))
    return 2 + sum(too_few)  # with no branch, which would make a formula for each


def _sampled(plan: Plan, node: ScatterReduce, tiling: Tiling, main: Step, line: int, **views: Any) -> tuple[Step, Step]:
    """A step that draws rows of this tiling, and `main` with what it needs to use them."""
    samples = plan.backend.tiles.samples
    programs, drawn = samples // SAMPLES_PER_PROGRAM, plan.scratch(INT64 if main.wide_offsets else INT32, samples)
    shared = {**views, "drawn": drawn, "SAMPLES": samples, "LINE": line}
    flags = plan.scratch(word(1), programs)  # whether each program drew a hot place; read back as words
    least_hits = _least_hits(samples, ceil_div(prod(node.target_shape), line))
    sample = Step(
        sample_hot_lines,
        node,
        tiling._replace(height=SAMPLES_PER_PROGRAM, warps=plan.backend.tiles.scatters.warps),
        rows=samples,
    )
    return (
        sample.given(**shared, flags=flags, points=node.count(tiling.rows), least_hits=least_hits),
        main.given(**shared, flags=flags._replace(dtype=INT32), FLAG_WORDS=programs // INT32.size),
    )


@kernel
def sample_hot_lines(
    tile: Coordinates,
    target: Array,
    index: Ids,
    reducer: Reducer,
    drawn: tl.tensor,
    flags: tl.tensor,
    winners: tl.tensor | None,
    copies: tl.tensor,
    private: tl.tensor | None,
    points: tl.tensor,
    least_hits: tl.tensor,
    SAMPLES: tl.constexpr,
    LINE: tl.constexpr,
    COPY: tl.constexpr,
) -> None:
    """Every program draws all the samples, and finds the ranks of its own among them."""
    own, other = tile.number * tile.height + tl.arange(0, tile.height)[:, None], tl.arange(0, SAMPLES)[None, :]
    point = spread_point(own, points)
    ids, _ = index.load(point, mask=own >= 0, checked=False)
    line = target.at(ids).offset(point) // LINE
    other_point = spread_point(other, points)
    other_ids, _ = index.load(other_point, mask=other >= 0, checked=False)
    other_line = target.at(other_ids).offset(other_point) // LINE
    ahead = other_line < line + (other < own).to(tl.int32)
    tally = tl.sum(ahead.to(tl.int32) + tl.where(other_line == line, 0x10000, 0), 1, keep_dims=True)
    rank, hits = tally & 0xFFFF, tally >> 16
    hits = tl.where(hits >= least_hits, hits, 0)
    tl.store(drawn + rank, line)
    tl.store(flags + tile.number, tl.max(hits) > 0)
    if winners is not None:
        tl.store(winners + rank, point)
    else:
        tl.store(copies + rank, hits)
    if private is not None:
        tl.store(private + (own * COPY + tl.arange(0, COPY)[None, :]), reducer.identity(tile.height, COPY))


@kernel
def merge_private_bins(
    tile: Coordinates, target: Array, source: Array, reducer: Reducer, drawn: tl.tensor, copies: tl.tensor
) -> None:
    """Whatever of a copy lies outside the target is still the identity."""
    row, column = tile.rows(), tile.columns(singly=True)  # the mask allows no vectors
    is_hot = tl.load(copies + row, mask=tile.has_row(row), other=0) > 0
    totals = tl.load(source.pointers(row, column), mask=is_hot)
    line = tl.load(drawn + row, mask=is_hot).to(tile.offset_type)
    touched = as_bits(totals) != as_bits(reducer.identity(1, 1))
    reducer.atomic(target.at(line, 1).pointers(row, column), totals, is_hot & touched)


@triton.jit
def private_place(
    place: tl.tensor,
    live: tl.tensor,
    row: tl.tensor,
    entry: tl.tensor,
    drawn: tl.tensor,
    copies: tl.tensor,
    SAMPLES: tl.constexpr,
    LINE: tl.constexpr,
    COPY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where among the copies a `place` of the target is, and whether its line is hot."""
    line = place // LINE
    first = find(drawn, line, SAMPLES)
    choices = tl.load(copies + first)
    # Warps take turns, and so do the entries within one, which would otherwise be replayed lane by lane.
    choice = row // 32 * 633
    if entry is not None:
        choice += entry * 151
    own = first + (choice & (SAMPLES - 1)).to(tl.int32) * choices // SAMPLES
    return own * COPY + (place - line * LINE), live & (tl.load(drawn + first) == line) & (choices > 0)


@triton.jit
def spread_point(number: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Points below `count` that follow no stride of a tensor's: multiples of the golden ratio, around a circle."""
    turn = (number.to(tl.uint64) * 0x9E3779B9) & 0xFFFFFFFF
    return ((turn * count.to(tl.uint64)) >> 32).to(count.dtype)
