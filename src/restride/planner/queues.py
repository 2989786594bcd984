"""Keeping atomics and plain writes from queueing up on a few lines of memory, each of which serves them in turn.

Note [Samples]
A first launch draws some points of the walk, and sorts the places in the target that they go to. If none is drawn
often, the main launch does not look at them. Otherwise it searches them for each of its entries:

- Of the plain writes to a place that was drawn, all but the one that drew it are left out.
- For atomics, a place is a line of memory, and each sample brings a spare line in scratch. Those for a line that
  was drawn often go to its spares, of which a busier line has more, so that every line gets about the same small
  share. A last launch folds the spares into the target.

All of this happens on the device, and afresh in each call.
"""

from dataclasses import replace
from math import prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import ceil_div
from restride.ir.dtypes import INT32, INT64, word
from restride.ir.transfer import Transfer, View, dense_strides
from restride.planner.entries import entry_axes, rival_axes, rivals
from restride.planner.plan import Launch, Plan, Tiling

SAMPLES_PER_PROGRAM = 8  # each is compared with all the others, so a few are work enough
CROWDED_HITS = 4  # per place: on so small a target, even uniform ids queue up
RISKED_QUEUES = 16  # times `min_queue_length`: a queue that only skew can make is risked up to here, to save launches
FALSE_ALARMS = 0.05  # the share of calls with uniform ids that may search the samples for nothing


def in_streams(launch: Launch, backend: Backend) -> Launch:
    """Programs that run together would share a few points of the outer axes. Deal them out over more."""
    transfer = launch.transfer
    outer = transfer.count(range(min(rival_axes(transfer))))
    footprint = prod(transfer.target_shape) // outer * transfer.target.dtype.size
    streams = min(outer, backend.max_streams, backend.cache_bytes // 2 // footprint, launch.tile_count)
    if streams < 2 or rivals(transfer) <= backend.min_queue_length:
        return launch
    return replace(launch, streams=streams)


def with_winners(plan: Plan, writes: Launch) -> list[Launch]:
    transfer = writes.transfer
    if not _may_queue(transfer, plan.backend):
        return [writes]
    axes = entry_axes(transfer)
    winners = plan.scratch(INT64 if writes.wide_counts else INT32, plan.backend.samples)
    # Whole entries are drawn, so that all of a row has the same winner.
    entries = replace(
        writes,
        transfer=transfer.along(axes),
        tiling=writes.tiling._replace(rows=tuple(range(len(axes))), columns=(), width=1),
    )
    sample, writes = _sampled(plan, entries, writes, 1, winners=winners)
    keyed = transfer.target.strided(stride * (axis in axes) for axis, stride in enumerate(transfer.target.strides))
    numbered = winners.strided(dense_strides(transfer.shape, axes))
    return [sample, replace(writes, views={**writes.views, "keyed": keyed, "numbered": numbered})]


def with_spares(plan: Plan, atomics: Launch) -> list[Launch]:
    transfer, backend = atomics.transfer, plan.backend
    if not _may_queue(transfer, backend):
        return [atomics]
    line = backend.line_bytes // transfer.target.dtype.size
    spares = plan.scratch(transfer.target.dtype, backend.samples * line, (line, 1))
    copies = plan.scratch(INT32, backend.samples)  # how many spares the line at each place has; 0 if it is not busy
    sample, atomics = _sampled(plan, atomics, atomics, line, spares=spares.strided(()), copies=copies)
    back = Transfer((backend.samples, line), transfer.target.strided((line, 1)), (spares,), update=transfer.update)
    tiling = Tiling((0,), (1,), SAMPLES_PER_PROGRAM, line, backend.vectors.warps)
    return [sample, atomics, Launch("fold", "fold", back, tiling, {"drawn": sample.views["drawn"]})]


def _may_queue(transfer: Transfer, backend: Backend) -> bool:
    """Whether uniform ids would send many accesses to a few lines, or other ids very many."""
    run = 1  # elements that lie side by side in the target, whatever the ids are
    for axis in reversed(range(max(rival_axes(transfer)) + 1, transfer.rank)):
        run *= transfer.shape[axis] if transfer.target.strides[axis] == run else 1
    size = run * transfer.target.dtype.size
    lines = prod(transfer.shape) // rivals(transfer) // run * ceil_div(size, backend.line_bytes)
    queue = rivals(transfer) * ceil_div(min(size, backend.line_bytes), backend.sector_bytes)
    places = ceil_div(transfer.bound * min(size, backend.line_bytes), backend.line_bytes)
    return queue >= backend.min_queue_length * min(places, RISKED_QUEUES) and lines <= backend.max_queued_lines


def _least_hits(samples: int, places: int) -> int:
    """How often a place must be drawn to count as busy: more often than uniform ids would have it."""
    if samples >= CROWDED_HITS * places:
        return 1
    hits, expected = 1, float(samples)  # places that are drawn so often, by Poisson's law
    while expected > FALSE_ALARMS:
        hits += 1
        expected *= samples / places / hits
    return hits


def _sampled(plan: Plan, drawn_from: Launch, main: Launch, line: int, **views: View) -> tuple[Launch, Launch]:
    """A launch that draws rows of another, and `main` with what it needs to use them."""
    samples = plan.backend.samples
    programs, options = samples // SAMPLES_PER_PROGRAM, {"samples": samples, "line": line}
    views["drawn"] = plan.scratch(INT64 if main.wide_offsets else INT32, samples)
    flags = plan.scratch(word(1), programs)  # whether each program drew a busy place; read back as words
    places = ceil_div(prod(drawn_from.transfer.target_shape), line)
    sample = replace(
        drawn_from,
        schedule="sample",
        template="sample",
        tiling=drawn_from.tiling._replace(height=SAMPLES_PER_PROGRAM),
        views={**views, "flags": flags},
        numbers={"point_count": drawn_from.row_count, "least_hits": _least_hits(samples, places)},
        options=options,
        rows=samples,
        streams=1,
    )
    views["flags"] = flags._replace(dtype=INT32)
    return sample, replace(main, views=views, options={**main.options, **options, "flag_words": programs // INT32.size})
