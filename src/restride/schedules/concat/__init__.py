"""Choosing a concat's schedule: pointer arguments for a few sources, and a table for more."""

from dataclasses import replace

from restride.backends.profile import Backend
from restride.ir.nodes import Concat, Copy
from restride.ir.views import Span
from restride.schedules.concat.batched import plan_batched_concat
from restride.schedules.concat.interleaved import plan_interleaved_concat, shares_lines
from restride.schedules.moves import plan_move
from restride.schedules.plan import Plan
from restride.schedules.tiles import fastest_axis


def plan_concat(plan: Plan, node: Concat) -> None:
    backend, launches = plan.backend, plan.backend.thresholds.max_concat_launches
    if backend.pointer_tables and (step := plan_interleaved_concat(node, backend)):
        plan.steps.append(step)
        return
    # A table takes one launch, but the host builds it anew for each call, which takes longer than a few more.
    may_suit = len(node.sources) <= launches * backend.max_pointer_inputs
    if not backend.pointer_tables or (may_suit and len(_groups(node, backend)) <= launches):
        for group in _groups(node, backend):
            plan_move(plan, _cut(node, group))
        return
    for dtype in dict.fromkeys(source.dtype for source in node.sources):
        members = [member for member, source in enumerate(node.sources) if source.dtype == dtype]
        plan.steps.append(plan_batched_concat(_only(node, members), backend))


def _groups(node: Concat, backend: Backend) -> list[list[int]]:
    """Neighbouring sources of one type and memory order, as many as one launch takes.

    A source that shares its cache lines with its neighbours joins them whatever its order.
    """
    groups: list[list[int]] = []
    expected, group_order = None, None
    for member, (source, span) in enumerate(zip(node.sources, node.spans, strict=True)):
        shape = node.shape_with(span.length)
        order = fastest_axis(tuple(stride * (n > 1) for stride, n in zip(source.strides, shape, strict=True)))
        own = None if shares_lines(node, span.length, 1, backend) else order
        agrees = None in (own, group_order) or own == group_order
        if (source.dtype, span.start) != expected or not agrees or len(groups[-1]) == backend.max_pointer_inputs:
            groups.append([])
            group_order = None
        groups[-1].append(member)
        expected, group_order = (source.dtype, span.start + span.length), group_order if own is None else own
    return groups


def _only(node: Concat, members: list[int]) -> Concat:
    sources = tuple(node.sources[member] for member in members)
    return replace(node, sources=sources, spans=tuple(node.spans[member] for member in members))


def _cut(node: Concat, group: list[int]) -> Concat | Copy:
    """The part of the target that one group fills, as a node of its own."""
    part = _only(node, group)
    first, shape = part.spans[0].start, part.shape_with(sum(span.length for span in part.spans))
    target = part.target.advanced(first * part.target.strides[node.axis])
    if len(group) == 1:
        return Copy(shape, target, part.sources[0])
    return replace(part, shape=shape, target=target, spans=tuple(Span(at - first, n) for at, n in part.spans))
