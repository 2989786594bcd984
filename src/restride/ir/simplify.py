"""Rewrites that keep a transfer's meaning and leave it with fewer axes and wider elements."""

from dataclasses import replace
from math import inf

from restride.ir.transfer import VECTOR_BYTES, Span, Transfer, View, power_dividing, word

WIDEST_WORD = 8  # Triton's largest integer


def simplify(transfer: Transfer) -> Transfer:
    """Drop, sort and merge axes. A pure move also loses its type, and travels in the widest words."""
    transfer = _merge(_sort(transfer))
    if transfer.is_sum or any(view.dtype != transfer.target.dtype for view in transfer.sources):
        return transfer
    factor = min(lanes(transfer), WIDEST_WORD // transfer.target.dtype.size)
    transfer = _as_words(transfer, factor)
    return _merge(_sort(transfer)) if factor > 1 else transfer


def lanes(transfer: Transfer) -> int:
    """How many neighbours on the last axis always travel together, in one aligned access."""
    last, data = transfer.rank - 1, (transfer.target, *transfer.sources)
    if transfer.index and (transfer.axis == last or transfer.index.strides[last]):
        return 1
    if any(view.strides[last] != 1 for view in data):
        return 1
    edges = [edge for span in transfer.spans for edge in span] if transfer.axis == last else []
    strides = (stride for view in data for stride in view.strides[:last])
    most = min(max(view.alignment // view.dtype.size, 1) for view in data)
    return power_dividing(min(most, VECTOR_BYTES), transfer.shape[last], *edges, *strides)


def split_lanes(transfer: Transfer, count: int) -> Transfer:
    """Split a new last axis, of `count` elements, off the last axis."""
    *outer, last = transfer.shape

    def split(view: View) -> View:
        return view.strided((*view.strides[:-1], view.strides[-1] * count, view.strides[-1]))

    split_transfer = transfer.reshaped((*outer, last // count, count), transfer.axis, split)
    return replace(split_transfer, spans=_shortened_spans(transfer, count))


def _shortened_spans(transfer: Transfer, factor: int) -> tuple[Span, ...]:
    if transfer.axis != transfer.rank - 1:
        return transfer.spans
    return tuple(Span(start // factor, length // factor) for start, length in transfer.spans)


def _as_words(transfer: Transfer, factor: int) -> Transfer:
    dtype = word(transfer.target.dtype.size * factor)

    def widen(view: View) -> View:
        strides = (*(stride // factor for stride in view.strides[:-1]), view.strides[-1])
        return View(view.slot, dtype, strides, view.alignment, view.offset)

    return replace(
        transfer,
        shape=(*transfer.shape[:-1], transfer.shape[-1] // factor),
        target=widen(transfer.target),
        sources=tuple(map(widen, transfer.sources)),
        spans=_shortened_spans(transfer, factor),
    )


def _sort(transfer: Transfer) -> Transfer:
    """Drop axes of length one, and put the rest in the target's memory order."""
    transfer = _forget_idle_strides(transfer)
    kept = [axis for axis, length in enumerate(transfer.shape) if length > 1 or axis == transfer.axis]
    if not kept:
        return transfer.reshaped((1,), None, lambda view: view.strided((1,)))
    kept.sort(key=lambda axis: -(transfer.target.strides[axis] or inf))
    return transfer if kept == list(range(transfer.rank)) else transfer.along(kept)


def _forget_idle_strides(transfer: Transfer) -> Transfer:
    """Zero the stride of a view that has one position on the special axis: it may be any number."""
    axis = transfer.axis
    if axis is None or not any(shape[axis] == 1 and view.strides[axis] for view, shape in transfer.extents):
        return transfer
    target, *others = (
        view.strided((*view.strides[:axis], 0, *view.strides[axis + 1 :])) if shape[axis] == 1 else view
        for view, shape in transfer.extents
    )
    index = others.pop() if transfer.index else None
    base = others.pop() if transfer.base else None
    return replace(transfer, target=target, sources=tuple(others), base=base, index=index)


def _merge(transfer: Transfer) -> Transfer:
    for outer in reversed(range(transfer.rank - 1)):
        if _mergeable(transfer, outer):
            transfer = _merge_pair(transfer, outer)
    return transfer


def _mergeable(transfer: Transfer, outer: int) -> bool:
    """Whether `outer` and the next axis walk every view as one axis would."""
    inner = outer + 1
    # A joined axis can absorb the axes inside it: its spans only grow.
    if transfer.axis == inner or (transfer.axis == outer and transfer.index):
        return False
    return all(
        shape[outer] == 1 or view.strides[outer] == view.strides[inner] * shape[inner]
        for view, shape in transfer.extents
    )


def _merge_pair(transfer: Transfer, outer: int) -> Transfer:
    shape, axis, spans = transfer.shape, transfer.axis, transfer.spans
    inner_length = shape[outer + 1]
    if axis == outer:
        spans = tuple(Span(start * inner_length, length * inner_length) for start, length in spans)
    merged = transfer.reshaped(
        (*shape[:outer], shape[outer] * inner_length, *shape[outer + 2 :]),
        axis - 1 if axis is not None and axis > outer else axis,
        lambda view: view.strided(view.strides[:outer] + view.strides[outer + 1 :]),
    )
    return replace(merged, spans=spans)
