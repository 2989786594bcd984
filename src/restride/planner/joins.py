"""Many sources, one target: pointer arguments for a few, a table for the rest."""

from collections import defaultdict
from dataclasses import replace

from restride.backends.profile import Backend
from restride.ir.arithmetic import power_above
from restride.ir.dtypes import DType
from restride.ir.simplify import simplify
from restride.ir.transfer import Span, Transfer
from restride.planner.moves import plan_move
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.tiles import covering_width, fastest_axis, flat, threads

MIN_INTERLEAVED_ROWS = 8  # which share each column's search of the table


def plan_join(plan: Plan, transfer: Transfer) -> None:
    backend = plan.backend
    if backend.pointer_tables and (launch := _interleaved(transfer, backend)):
        plan.steps.append(launch)
        return
    if not backend.pointer_tables or _runs_suit(transfer, backend):
        for run in _runs(transfer, backend):
            plan_move(plan, _cut(transfer, run))
        return
    by_type: dict[DType, list[int]] = defaultdict(list)
    for member, source in enumerate(transfer.sources):
        by_type[source.dtype].append(member)
    for members in by_type.values():
        plan.steps.append(
            Launch("table", "table", *flat(simplify(_only(transfer, members)), backend, backend.table_scalars))
        )


def _interleaved(transfer: Transfer, backend: Backend) -> Launch | None:
    """Too many sources for one launch's arguments, and so narrow that they share the target's lines."""
    assert transfer.axis is not None
    count, length = len(transfer.sources), transfer.shape[transfer.axis]
    # Choosing among arguments costs the same for any element, so a stack of small ones affords half as many.
    stacked = length == count and transfer.target.dtype.size * transfer.target.strides[transfer.axis] < 4
    if count <= backend.max_pointer_inputs // (1 + stacked) or not _share_lines(transfer, length / count, backend):
        return None
    if len({source.dtype for source in transfer.sources}) > 1 or sum(span.length for span in transfer.spans) < length:
        return None
    transfer, rule = simplify(transfer), backend.interleaved
    if not transfer.axis:
        return None
    rows, columns = tuple(range(transfer.axis)), tuple(range(transfer.axis, transfer.rank))
    across, elements = transfer.count(columns), threads(backend, rule) * rule.depth
    # Sources of one column are read down the rows, a line at a time. Wider ones are read as they are written.
    line, wide = backend.line_bytes // transfer.target.dtype.size, across > count
    most = max(line, backend.warp_size)
    width = min(power_above(across), elements // MIN_INTERLEAVED_ROWS) if wide else covering_width(across, line, most)
    tiling = Tiling(rows, columns, max(elements // width, 1), width, rule.warps)
    return Launch("interleaved", "interleaved", transfer, tiling, options={"scattered": wide})


def _share_lines(transfer: Transfer, length: float, backend: Backend) -> bool:
    """Whether a span of `length` fills less than a line of the target at a stretch."""
    assert transfer.axis is not None
    return length * transfer.target.strides[transfer.axis] * transfer.target.dtype.size < backend.line_bytes


def _runs_suit(transfer: Transfer, backend: Backend) -> bool:
    """A table takes one launch, but the host builds it anew for each call, which takes longer than a few more."""
    launches = backend.max_join_launches
    return len(transfer.sources) <= launches * backend.max_pointer_inputs and len(_runs(transfer, backend)) <= launches


def _runs(transfer: Transfer, backend: Backend) -> list[list[int]]:
    """Neighbouring sources of one type and memory order. A launch writes a run in the target's order.

    A source that shares its lines with its neighbours joins them whatever its order.
    """
    runs: list[list[int]] = []
    expected, run_order = None, None
    for member, (source, span) in enumerate(zip(transfer.sources, transfer.spans, strict=True)):
        shape = transfer.shape_with(span.length)
        order = fastest_axis(tuple(stride * (n > 1) for stride, n in zip(source.strides, shape, strict=True)))
        own = None if _share_lines(transfer, span.length, backend) else order
        agrees = None in (own, run_order) or own == run_order
        if (source.dtype, span.start) != expected or not agrees or len(runs[-1]) == backend.max_pointer_inputs:
            runs.append([])
            run_order = None
        runs[-1].append(member)
        expected, run_order = (source.dtype, span.start + span.length), run_order if own is None else own
    return runs


def _only(transfer: Transfer, members: list[int]) -> Transfer:
    sources = tuple(transfer.sources[member] for member in members)
    return replace(transfer, sources=sources, spans=tuple(transfer.spans[member] for member in members))


def _cut(transfer: Transfer, run: list[int]) -> Transfer:
    """The part of the join that one run fills, as a transfer of its own."""
    assert transfer.axis is not None
    part = _only(transfer, run)
    first = part.spans[0].start
    part = replace(
        part,
        shape=part.shape_with(sum(span.length for span in part.spans)),
        target=part.target.advanced(first * part.target.strides[transfer.axis]),
        spans=tuple(Span(start - first, length) for start, length in part.spans),
    )
    return part if len(run) > 1 else replace(part, axis=None, spans=())
