"""Schedules that write each target element once: copies, lookups and short joins."""

from dataclasses import replace
from functools import partial
from math import prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import power_above
from restride.ir.simplify import simplify
from restride.ir.transfer import VECTOR_BYTES, ZEROS, Transfer
from restride.planner import lookups, preferences
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.tiles import LEAST_FILL, crossed, fill, flat, threads
from restride.planner.transposes import transposing

COPIES_PER_LOAD = 4  # programs for further copies run next, and find the source in the cache


def plan_move(plan: Plan, transfer: Transfer) -> None:
    if transfer.sources and transfer.source.slot == ZEROS:
        transfer = replace(transfer, sources=(), scalar=0)
    transfer = simplify(transfer)
    preferred = (preferences.own_kernel, preferences.whole_rows, preferences.lookup_tiles, preferences.fat)
    schedules = (*preferred, lookups.staged, partial(lookups.ordered, plan), lookups.slabs, lookups.rows, _repeated)
    launch = next(filter(None, (schedule(transfer, plan.backend) for schedule in schedules)), None)
    launch = launch or any_move(transfer, plan.backend)
    if transfer.indices and launch.template in ("move", "ordered"):
        launch = launch.streamed(prod(transfer.shape) * transfer.target.dtype.size, plan.backend)
    plan.steps.append(launch)


def any_move(transfer: Transfer, backend: Backend) -> Launch:
    """The schedules that only choose a tile, of which one suits every move."""
    if launch := transposing(transfer, backend):
        return launch
    if transfer.sources and (tiling := crossed(transfer, backend)):
        return Launch("unaligned", "move", transfer, tiling, options={"crossed": True})
    options = {"apart": True} if _lie_apart(transfer, backend) else {}
    return Launch("strided", "move", *flat(transfer, backend, lookups.gather_tile(transfer, backend)), options=options)


def _lie_apart(transfer: Transfer, backend: Backend) -> bool:
    """Whether neighbours share no sector of the source. Each thread then does better with one than with a vector."""
    if transfer.indices and transfer.axis == transfer.rank - 1:
        return lookups.is_short(transfer, backend) and lookups.is_sparse(transfer)
    return any(source.strides[-1] * source.dtype.size >= backend.sector_bytes for source in transfer.sources)


def _repeated(transfer: Transfer, backend: Backend) -> Launch | None:
    """A source that outgrows the cache is written several times: load it once, and store it to each copy."""
    if transfer.axis is not None or transfer.windows or not transfer.sources:
        return None
    strides, last, rule = transfer.source.strides, transfer.rank - 1, backend.rows
    if 0 not in strides[:last] or strides[last] != 1:
        return None
    copies = strides.index(0)
    between = transfer.count(axis for axis in range(copies, transfer.rank) if strides[axis])
    width = threads(backend, rule) * (VECTOR_BYTES // transfer.target.dtype.size)
    cached = between * transfer.source.dtype.size <= backend.cache_bytes // 2
    if cached or fill(transfer.shape[last], width) < LEAST_FILL:
        return None
    height = min(power_above(transfer.shape[copies]), COPIES_PER_LOAD)
    return Launch("repeated", "move", transfer, Tiling((copies,), (last,), height, width, rule.warps, slabs=True))
