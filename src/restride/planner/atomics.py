"""Updates in any order: plain writes, and atomics in the target or in scratch."""

from dataclasses import replace
from math import prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import INT32_LIMIT, ceil_div
from restride.ir.dtypes import INT32, INT64, DType, accumulator, word
from restride.ir.reduction import SUM, Update, identity
from restride.ir.simplify import simplify
from restride.ir.transfer import Transfer, View
from restride.planner.entries import entry_axes, in_place, numbering, rivals
from restride.planner.moves import plan_move
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.tiles import flat, flat_scalars

SAMPLES_PER_PROGRAM = 8
LEAST_HITS = 4  # a line that is drawn less often takes too small a share of the entries to hold the others up


def plan_writes(plan: Plan, transfer: Transfer) -> None:
    window = plan.backend.write_window if _may_queue(transfer, plan.backend) else 0
    walk = flat(in_place(plan, transfer), plan.backend, plan.backend.vectors if window else None)
    plan.steps.append(Launch("writes", "writes", *walk, options={"window": window}))


def cell_type(transfer: Transfer) -> DType:
    """The type that atomics would work in. Floats are compared as integers."""
    assert transfer.update is not None
    dtype = accumulator(transfer.target.dtype)
    return word(dtype.size) if transfer.update.reduction in ("amax", "amin") else dtype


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
    dtype, orders = cell_type(transfer), reduction in ("amax", "amin")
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
    options = {"untouched": identity(reduction, dtype)}
    plan.steps.append(Launch("finish", "finish", *flat(simplify(finish), plan.backend), options=options))


def _in_scratch(plan: Plan, transfer: Transfer, dtype: DType, update: Update) -> View:
    """Combine the entries in a new array that is shaped like the target."""
    cells = plan.scratch(dtype, prod(transfer.target_shape), numbering(transfer, range(transfer.rank)))
    plan_move(plan, Transfer(transfer.target_shape, cells, (), scalar=identity(update.reduction, dtype)))
    _atomics(plan, replace(transfer, target=cells, update=update, base=None))
    return cells


def _atomics(plan: Plan, transfer: Transfer) -> None:
    backend = plan.backend
    vectors = transfer.target.dtype.name in backend.vector_atomic_types
    launch = Launch("atomics", "atomics", *(flat if vectors else flat_scalars)(transfer, backend))
    plan.steps += _with_spares(plan, launch) if _may_queue(transfer, backend) else [launch]


def _may_queue(transfer: Transfer, backend: Backend) -> bool:
    """Whether some ids would send many accesses to a few lines of memory, each of which serves them in turn."""
    lines, last = prod(transfer.shape) // rivals(transfer), transfer.rank - 1
    if last != transfer.axis and transfer.target.strides[last] == 1:
        length = transfer.shape[last]
        lines = lines // length * ceil_div(length * transfer.target.dtype.size, backend.line_bytes)
    return rivals(transfer) >= backend.min_queued_entries and lines <= backend.max_queued_lines


def _with_spares(plan: Plan, atomics: Launch) -> list[Launch]:
    """Atomics whose time does not depend on the ids.

    Note [Spares]
    A first launch draws some points of the walk, and sorts the lines of the target that they update. Each
    sample brings a spare line in scratch. Atomics for a line that was drawn often go to its spares instead,
    of which a busier line has more, so that every line gets about the same small share. A last launch folds
    the spares into the target. The samples decide only how long this takes, never what it computes.
    """
    transfer, backend, samples = atomics.transfer, plan.backend, plan.backend.samples
    dtype, samplers = transfer.target.dtype, samples // SAMPLES_PER_PROGRAM
    line = backend.line_bytes // dtype.size
    lines, spares = plan.scratch(INT64 if atomics.wide_offsets else INT32, samples), plan.scratch(dtype, samples * line)
    copies = plan.scratch(INT32, samples)  # of the line at this place; 0 if it is not busy
    flags = plan.scratch(word(1), samplers)  # whether each program drew a busy line; read back as words
    views = {"lines": lines, "copies": copies, "flags": flags, "spares": spares}
    options = {"samples": samples, "line": line}
    sample = replace(
        atomics,
        schedule="sample",
        template="sample",
        tiling=atomics.tiling._replace(height=SAMPLES_PER_PROGRAM),
        views=views,
        numbers={"point_count": atomics.row_count},
        options={**options, "least_hits": LEAST_HITS},
        rows=samples,
    )
    views, options = {**views, "flags": flags._replace(dtype=INT32)}, {**options, "flag_words": samplers // INT32.size}
    back = Transfer(
        (samples, line), transfer.target.strided((line, 1)), (spares.strided((line, 1)),), update=transfer.update
    )
    tiling = Tiling((0,), (1,), SAMPLES_PER_PROGRAM, line, backend.vectors.warps)
    return [
        sample,
        replace(atomics, views=views, options=options),
        Launch("fold", "fold", back, tiling, {"lines": lines}),
    ]
