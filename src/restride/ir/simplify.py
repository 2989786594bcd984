"""Rewrites that keep a node's meaning and leave it with fewer axes and wider elements.

A contiguous fp16 copy of shape (3, 8, 5) becomes a copy of 30 int64 words along one axis.
"""

from collections.abc import Sequence

from restride.ir.arithmetic import power_dividing
from restride.ir.dtypes import word
from restride.ir.nodes import (
    DATA_FIELDS,
    AnyNode,
    Banded,
    Compact,
    Computed,
    Gather,
    Node,
    OverSegments,
    ScatterReduce,
)
from restride.ir.views import VECTOR_BYTES, View, Window
from restride.symbolic.formula import INT64_MAX

WIDEST_WORD = 8  # Triton's largest integer


def simplify(node: AnyNode) -> AnyNode:
    """Drop, sort and merge axes. What only moves bits also loses its type, and travels in the widest words."""
    node = _merge(_sort(node))
    if node.is_arithmetic or any(view.dtype != node.target.dtype for view in node.views("source")):
        return node
    widest = WIDEST_WORD // node.target.dtype.size
    factor = (
        1
        if any(node.constants) or isinstance(node, Banded)
        else min(_lanes(node, node.views("source", "base")), widest)
    )
    node = _as_words(node, factor)
    return _merge(_sort(node)) if factor > 1 else node


def lanes(node: Node) -> int:
    """How many neighbours on the last axis always travel together, in one aligned access."""
    if (window := node.window(-1)) and not window.is_shift:
        return 1
    # A scatter loads a broadcast source once, and is bound by its accesses to the target.
    return _lanes(node, [view for view in node.views("source") if view.strides[-1] or not isinstance(node, Computed)])


def split_lanes(node: AnyNode, count: int) -> AnyNode:
    """Split a new last axis, of `count` elements, off the last axis."""
    *outer, last = node.shape

    def split(view: View) -> View:
        return view.strided((*view.strides[:-1], view.strides[-1] * count, view.strides[-1]))

    windows = (*_shortened_windows(node, count), None)
    return node.reshaped((*outer, last // count, count), node.axis, split).with_windows(windows)


def _lanes(node: Node, read: Sequence[View]) -> int:
    last, data = node.rank - 1, (*node.views("target"), *read)
    if node.axis == last or node.index_varies(last):
        return 1
    if any(view.strides[last] != 1 for view in data) or (isinstance(node, Compact) and node.mask.strides[last]):
        return 1
    ends = []
    if window := node.window(last):
        ends = [window.start, window.length] if window.is_shift or window.mode == "reversed" else [1]
    strides = (stride for view in data for stride in view.strides[:last])
    most = min(max(view.alignment // view.dtype.size, 1) for view in data)
    return power_dividing(min(most, VECTOR_BYTES), node.shape[last], *ends, *strides)


def _shortened_windows(node: Node, factor: int) -> list[Window | None]:
    *others, last = map(node.window, range(node.rank))
    per_word = factor if last and last.mode == "reversed" else 1
    return [*others, last and Window(last.mode, last.start // factor, last.length // factor, per_word)]


def _as_words(node: AnyNode, factor: int) -> AnyNode:
    dtype = word(node.target.dtype.size * factor)

    def widen(view: View) -> View:
        strides = (*(stride // factor for stride in view.strides[:-1]), view.strides[-1])
        return View(view.slot, dtype, strides, view.alignment, view.offset)

    words = node.mapped(widen, DATA_FIELDS, shape=(*node.shape[:-1], node.shape[-1] // factor))
    return words.with_windows(_shortened_windows(node, factor))


def _sort(node: AnyNode) -> AnyNode:
    """Drop axes of length one, and put the rest in the target's memory order. Masks and segments keep theirs."""
    node = _forget_idle_strides(node)
    kept = [axis for axis, n in enumerate(node.shape) if n > 1 or axis == node.axis or node.window(axis)]
    if not kept:
        return node.reshaped((1,), None, lambda view: view.strided((1,)))
    # Pooled axes stay with the indexed axis, so that their entries keep their order.
    strides, indexed = node.target.strides, node.axis or 0
    if not isinstance(node, (Compact, OverSegments)):
        # A scatter into one position has no place in the target's order, and goes last if its source has it so.
        is_last = isinstance(node, ScatterReduce) and not strides[indexed] and _is_read_along(node, indexed)
        unplaced = 0 if is_last else INT64_MAX
        kept.sort(key=lambda axis: strides[indexed if node.is_pooled(axis) else axis] or unplaced, reverse=True)
    return node if kept == list(range(node.rank)) else node.along(kept)


def _is_read_along(node: Node, axis: int) -> bool:
    return node.shape[axis] > 1 and any(view.strides[axis] == 1 for view in node.views("source"))


def _forget_idle_strides(node: AnyNode) -> AnyNode:
    """Zero the stride of a view that has one position on the node's `axis`: it may be any number."""
    if (axis := node.axis) is None:
        return node
    idle = {id(view) for view, shape in node.extents.values() if shape[axis] == 1 and view.strides[axis]}

    def forget(view: View) -> View:
        return view.strided((*view.strides[:axis], 0, *view.strides[axis + 1 :])) if id(view) in idle else view

    return node.mapped(forget) if idle else node


def _merge(node: AnyNode) -> AnyNode:
    for outer in reversed(range(node.rank - 1)):
        if _is_mergeable(node, outer):
            node = _merge_pair(node, outer)
    return node


def _is_mergeable(node: Node, outer: int) -> bool:
    """Whether `outer` and the next axis step through every view as one axis would."""
    inner, extents = outer + 1, node.extents
    first, second = node.window(outer), node.window(inner)
    if node.is_pooled(outer):
        allowed = node.is_pooled(inner) or node.axis == inner
    elif isinstance(node, Gather) and node.axis == inner:  # an axis that the source ignores only brings more ids
        allowed = not node.source.strides[outer]
        extents = {name: extent for name, extent in extents.items() if name != "source"}
    elif first and second:
        allowed = first.mode == second.mode == "reversed"
    elif first or second:
        allowed = first is not None and first.is_shift
    else:
        allowed = node.axis not in (outer, inner)
    return allowed and all(
        shape[outer] == 1 or view.strides[outer] == view.strides[inner] * shape[inner]
        for view, shape in extents.values()
    )


def _merge_pair(node: AnyNode, outer: int) -> AnyNode:
    shape, axis, inner_length = node.shape, node.axis, node.shape[outer + 1]
    windows = list(map(node.window, range(node.rank)))
    if window := windows[outer]:
        inner = windows[outer + 1] or window
        window = inner._replace(start=window.start * inner_length, length=window.length * inner_length)
    windows[outer : outer + 2] = [window]
    return node.reshaped(
        (*shape[:outer], shape[outer] * inner_length, *shape[outer + 2 :]),
        axis - 1 if axis is not None and axis > outer else axis,
        lambda view: view.strided(view.strides[:outer] + view.strides[outer + 1 :]),
    ).with_windows(windows)
