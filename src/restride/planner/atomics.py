"""Updates in any order: plain writes, and atomics in the target or in scratch."""

from dataclasses import replace
from math import prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import INT32_LIMIT, power_below
from restride.ir.dtypes import INT32, INT64, DType, accumulator, word
from restride.ir.reduction import EXTREMES, SUM, Update, identity_bits
from restride.ir.simplify import simplify, split_lanes
from restride.ir.transfer import VECTOR_BYTES, Transfer, View, power_dividing
from restride.planner import preferences
from restride.planner.entries import entry_axes, in_place, numbering, rival_axes, rivals, streaming
from restride.planner.lines import pieces
from restride.planner.lookups import MAX_SLAB_LINES
from restride.planner.moves import plan_move
from restride.planner.plan import Launch, Plan
from restride.planner.queues import in_streams, with_spares, with_winners
from restride.planner.tiles import flat, flat_scalars

MIN_SLAB_SECTORS = 2  # a narrower slab takes twice as long as none, where a row's ids happen to be equal


def plan_writes(plan: Plan, transfer: Transfer) -> None:
    transfer, backend = in_place(plan, transfer), plan.backend
    if launch := pieces(backend, transfer):
        plan.steps.append(launch)
        return
    launch = Launch("writes", "writes", *flat(_in_slabs(transfer, backend), backend, backend.scatters))
    plan.steps += with_winners(plan, in_streams(launch, backend))


def cell_type(transfer: Transfer) -> DType:
    """The type that atomics would work in. Floats are compared as integers."""
    assert transfer.update is not None
    dtype = accumulator(transfer.target.dtype)
    return word(dtype.size) if transfer.update.reduction in EXTREMES else dtype


def needs_scratch(transfer: Transfer) -> bool:
    """Whether atomics cannot work in the target itself."""
    assert transfer.update is not None
    reduction, include_self, _ = transfer.update
    return cell_type(transfer) != transfer.target.dtype or reduction == "mean" or not include_self


def plan_atomics(plan: Plan, transfer: Transfer) -> None:
    if not needs_scratch(transfer):
        _atomics(plan, in_place(plan, transfer))
        return
    assert transfer.update is not None
    reduction, include_self, _ = transfer.update
    dtype, orders = cell_type(transfer), reduction in EXTREMES
    sources = [_in_scratch(plan, transfer, dtype, Update(reduction) if orders else SUM)]
    # An extreme that no element can be shows by itself which places were named. Others need a count.
    shows = orders and dtype != transfer.target.dtype
    if reduction == "mean" or not (include_self or shows):
        axes = entry_axes(transfer)
        ones = replace(transfer.along(axes), sources=(), scalar=1)
        counts = _in_scratch(plan, ones, INT32 if rivals(transfer) < INT32_LIMIT else INT64, SUM)
        sources.append(counts.strided(numbering(transfer, axes)))
    finish = Transfer(
        transfer.target_shape, transfer.target, tuple(sources), update=transfer.update, base=transfer.base
    )
    # In place only what the ids name is stored, so a vector must be named as a whole.
    together = 1 if transfer.rank - 1 in entry_axes(transfer) else power_dividing(VECTOR_BYTES, transfer.shape[-1])
    tiled = flat(simplify(finish), plan.backend, max_lanes=VECTOR_BYTES if transfer.base else together)
    plan.steps.append(Launch("finish", "finish", *tiled, options={"untouched": identity_bits(reduction, dtype)}))


def _in_scratch(plan: Plan, transfer: Transfer, dtype: DType, update: Update) -> View:
    """Combine the entries in a new array that is shaped like the target."""
    cells = plan.scratch(dtype, prod(transfer.target_shape), numbering(transfer, range(transfer.rank)))
    plan_move(plan, Transfer(transfer.target_shape, cells, (), scalar=identity_bits(update.reduction, dtype)))
    _atomics(plan, replace(transfer, target=cells, update=update, base=None))
    return cells


def _atomics(plan: Plan, transfer: Transfer) -> None:
    backend = plan.backend
    if launch := preferences.atomic_tiles(transfer, backend) or pieces(backend, transfer):
        plan.steps.append(launch)
        return
    tiled = flat if transfer.target.dtype.name in backend.vector_atomic_types else flat_scalars
    launch = Launch("atomics", "atomics", *tiled(_in_slabs(transfer, backend), backend, backend.scatters))
    plan.steps += with_spares(plan, in_streams(streaming(launch, backend), backend))


def _in_slabs(transfer: Transfer, backend: Backend) -> Transfer:
    """An id per element, on an outer axis of a target that outgrows the cache: take a slab of columns at a time."""
    last, size = transfer.rank - 1, transfer.target.dtype.size
    if last == transfer.axis or not transfer.index_varies(last) or transfer.target.strides[last] != 1:
        return transfer
    assert transfer.axis is not None
    fitting = power_below(min(backend.cache_bytes // transfer.bound, MAX_SLAB_LINES * backend.line_bytes) // size)
    width = power_dividing(fitting, transfer.shape[last])
    cached = prod(transfer.target_shape[transfer.axis :]) * size <= backend.cache_bytes
    if cached or width * size < MIN_SLAB_SECTORS * backend.sector_bytes:
        return transfer
    first = min(rival_axes(transfer))
    return split_lanes(transfer, width).along((*range(first), last, *range(first, last), last + 1))
