"""Rewrites that keep a transfer's meaning and leave it with fewer axes and wider elements."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from restride.ir.dtypes import word
from restride.ir.transfer import VECTOR_BYTES, Span, Transfer, View, Window, power_dividing

WIDEST_WORD = 8  # Triton's largest integer


def simplify(transfer: Transfer) -> Transfer:
    """Drop, sort and merge axes. A pure move also loses its type, and travels in the widest words."""
    transfer = _merge(_sort(transfer))
    if transfer.is_arithmetic or any(view.dtype != transfer.target.dtype for view in transfer.sources):
        return transfer
    read = (*transfer.sources, transfer.base) if transfer.base else transfer.sources
    factor = 1 if transfer.scalar else min(_lanes(transfer, read), WIDEST_WORD // transfer.target.dtype.size)
    transfer = _as_words(transfer, factor)
    return _merge(_sort(transfer)) if factor > 1 else transfer


def lanes(transfer: Transfer) -> int:
    """How many neighbours on the last axis always travel together, in one aligned access."""
    if (window := transfer.window(-1)) and not window.is_shift:
        return 1
    # An update loads a broadcast source once, and is bound by its accesses to the target.
    return _lanes(transfer, [view for view in transfer.sources if view.strides[-1] or not transfer.update])


def _lanes(transfer: Transfer, read: Sequence[View]) -> int:
    last, data = transfer.rank - 1, (transfer.target, *read)
    if transfer.indices and (transfer.axis == last or transfer.index_varies(last)):
        return 1
    if any(view.strides[last] != 1 for view in data) or (transfer.mask and transfer.mask.view.strides[last]):
        return 1
    edges = [edge for span in transfer.spans for edge in span] if transfer.axis == last else []
    if window := transfer.window(last):
        edges = [window.start, window.length] if window.is_shift or window.edge == "reversed" else [1]
    strides = (stride for view in data for stride in view.strides[:last])
    most = min(max(view.alignment // view.dtype.size, 1) for view in data)
    return power_dividing(min(most, VECTOR_BYTES), transfer.shape[last], *edges, *strides)


def split_lanes(transfer: Transfer, count: int) -> Transfer:
    """Split a new last axis, of `count` elements, off the last axis."""
    *outer, last = transfer.shape

    def split(view: View) -> View:
        return view.strided((*view.strides[:-1], view.strides[-1] * count, view.strides[-1]))

    windows = (*_shortened_windows(transfer, count), None)
    split_transfer = transfer.reshaped((*outer, last // count, count), transfer.axis, split, windows)
    return replace(split_transfer, spans=_shortened_spans(transfer, count))


def _shortened_spans(transfer: Transfer, factor: int) -> tuple[Span, ...]:
    if transfer.axis != transfer.rank - 1:
        return transfer.spans
    return tuple(Span(start // factor, length // factor) for start, length in transfer.spans)


def _shortened_windows(transfer: Transfer, factor: int) -> tuple[Window | None, ...]:
    if not (window := transfer.window(-1)):
        return transfer.windows
    per_word = factor if window.edge == "reversed" else 1
    return (*transfer.windows[:-1], Window(window.edge, window.start // factor, window.length // factor, per_word))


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
        base=transfer.base and widen(transfer.base),
        spans=_shortened_spans(transfer, factor),
        windows=_shortened_windows(transfer, factor),
    )


def _sort(transfer: Transfer) -> Transfer:
    """Drop axes of length one, and put the rest in the target's memory order. Masks and products keep theirs."""
    transfer = _forget_idle_strides(transfer)
    kept = [axis for axis, n in enumerate(transfer.shape) if n > 1 or axis == transfer.axis or transfer.window(axis)]
    if not kept:
        return transfer.reshaped((1,), None, lambda view: view.strided((1,)))
    # Pooled axes stay with the special axis, so that their entries keep their order.
    strides, special = transfer.target.strides, transfer.axis or 0
    if not (transfer.mask or transfer.product):
        # An update of a single position has no place in the target's order, and goes last if its source has it so.
        unplaced = 0 if transfer.update and not strides[special] and _is_read_along(transfer, special) else inf
        kept.sort(key=lambda axis: -(strides[special if transfer.is_pooled(axis) else axis] or unplaced))
    return transfer if kept == list(range(transfer.rank)) else transfer.along(kept)


def _is_read_along(transfer: Transfer, axis: int) -> bool:
    return transfer.shape[axis] > 1 and any(view.strides[axis] == 1 for view in transfer.sources)


def _forget_idle_strides(transfer: Transfer) -> Transfer:
    """Zero the stride of a view that has one position on the special axis: it may be any number."""
    axis = transfer.axis
    if axis is None or not any(shape[axis] == 1 and view.strides[axis] for view, shape in transfer.extents):
        return transfer
    target, *others = (
        view.strided((*view.strides[:axis], 0, *view.strides[axis + 1 :])) if shape[axis] == 1 else view
        for view, shape in transfer.extents
    )
    indices = [index._replace(view=others.pop()) for index in reversed(transfer.indices)]
    base = others.pop() if transfer.base else None
    return replace(transfer, target=target, sources=tuple(others), base=base, indices=tuple(reversed(indices)))


def _merge(transfer: Transfer) -> Transfer:
    for outer in reversed(range(transfer.rank - 1)):
        if _mergeable(transfer, outer):
            transfer = _merge_pair(transfer, outer)
    return transfer


def _mergeable(transfer: Transfer, outer: int) -> bool:
    """Whether `outer` and the next axis walk every view as one axis would."""
    inner, extents = outer + 1, transfer.extents
    if transfer.is_pooled(outer):
        allowed = transfer.is_pooled(inner) or transfer.axis == inner
    elif transfer.axis == inner and transfer.indices and not transfer.update:
        # An axis that the source ignores only brings more ids.
        allowed, extents = not transfer.source.strides[outer], [extents[0], *extents[2:]]
    elif transfer.windows:
        first, second = transfer.windows[outer : inner + 1]
        both_reversed = bool(first and second and first.edge == second.edge == "reversed")
        allowed = both_reversed or (not second and (not first or first.is_shift))
    else:  # a joined axis can absorb the axes inside it: its spans only grow
        allowed = transfer.axis != inner and not (transfer.axis == outer and transfer.indices)
    return allowed and all(
        shape[outer] == 1 or view.strides[outer] == view.strides[inner] * shape[inner] for view, shape in extents
    )


def _merge_pair(transfer: Transfer, outer: int) -> Transfer:
    shape, axis, spans = transfer.shape, transfer.axis, transfer.spans
    inner_length = shape[outer + 1]
    if axis == outer:
        spans = tuple(Span(start * inner_length, length * inner_length) for start, length in spans)
    if window := transfer.window(outer):
        inner = transfer.window(outer + 1) or window
        window = inner._replace(start=window.start * inner_length, length=window.length * inner_length)
    merged = transfer.reshaped(
        (*shape[:outer], shape[outer] * inner_length, *shape[outer + 2 :]),
        axis - 1 if axis is not None and axis > outer else axis,
        lambda view: view.strided(view.strides[:outer] + view.strides[outer + 1 :]),
        (*transfer.windows[:outer], window, *transfer.windows[outer + 2 :]),
    )
    return replace(merged, spans=spans)
