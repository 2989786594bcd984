"""Following a reduction's axes back through views.

Note [Placed tensors]
A reduction runs over some `Axis` objects: its entries', and its features'. Each tensor that feeds it is *placed* on
those: each of its dimensions has a `Span` of the axes that step along it. For a sum over the axes (e, f) of

    (weight.unsqueeze(2) * x).view(E, 32)       with weight of shape (E, 4), and x of (E, 4, 8)

the view splits f into h and c, so `x` is placed as (e, h, c), and `weight` as (e, h). A split is a view of any tensor.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from torch.fx import Node

from restride.fuser import nodes, private
from restride.fuser.nodes import Size, name_of, same, value


@dataclass(eq=False)
class Axis:
    length: Size
    parts: tuple["Axis", ...] = ()  # once it has been split, in row-major order


class Span(NamedTuple):
    """A dimension's coordinate is `start` plus what these axes count. With none, it is fixed."""

    axes: tuple[Axis, ...] = ()
    start: int = 0

    @property
    def length(self) -> Size:
        return prod(axis.length for axis in self.axes)


Spans = tuple[Span, ...]


class Placed(NamedTuple):
    node: Node
    spans: Spans

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.spans)


def fresh(shape: Iterable[Size]) -> Spans:
    return tuple(Span() if same(size, 1) else Span((Axis(size),)) for size in shape)


def finest(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(part for axis in axes for part in (finest(axis.parts) if axis.parts else (axis,)))


def axes_of(spans: Iterable[Span]) -> tuple[Axis, ...]:
    return finest(axis for span in spans for axis in span.axes)


def broadcast(node: Node, spans: Spans) -> Placed:
    """An operand of a pointwise result that has these spans."""
    shape = value(node).shape
    aligned = (*[Span()] * len(shape), *spans)[len(spans) :]
    return Placed(node, tuple(Span() if same(size, 1) else span for size, span in zip(shape, aligned, strict=True)))


def behind_view(placed: Placed) -> Placed | None:
    """The tensor that this one only rearranges or repeats, if there is one and its elements can be told apart."""
    (node, spans), name = placed, name_of(placed.node)
    if name not in (*nodes.VIEWS, "repeat"):
        return None
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    given, source = private.arguments(call), call.all_input_nodes[0]
    shape, own, moved = value(source).shape, value(node).shape, list(spans)
    dim = given.get("dim")
    if value(source).dtype != value(node).dtype:
        return None
    if name in nodes.RESHAPES:
        is_whole = all(not span.start and same(span.length, size) for span, size in zip(spans, own, strict=True))
        regrouped = _regrouped(placed.axes, shape) if is_whole else None
        return None if regrouped is None else Placed(source, regrouped)
    if name in ("permute", "transpose", "t"):
        for place, axis in enumerate(_order(name, given, len(shape))):
            moved[axis] = spans[place]
        return Placed(source, tuple(moved))
    if name in (*nodes.ALIASES, "expand", "repeat"):
        sizes = zip(reversed(shape), reversed(own), strict=False)
        return broadcast(source, spans) if all(same(old, 1) or same(old, new) for old, new in sizes) else None
    if not (isinstance(dim, int) and isinstance(start := _start(name, given, node, shape[dim]), int)):
        return None
    if name == "select":
        moved.insert(dim % len(shape), Span())
    moved[dim] = Span(moved[dim].axes, moved[dim].start + start)
    return Placed(source, tuple(moved))


def _order(name: str, given: dict[str, Any], rank: int) -> Sequence[int]:
    if name == "permute":
        return list(given["dims"])
    order = list(range(rank))
    if rank > 1:
        first, second = given.get("dim0", 0), given.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return order


def _start(name: str, given: dict[str, Any], node: Node, size: Size) -> Size | None:
    """Of a slice, a selection, or one part of a split."""
    if name in nodes.SPLITS:
        parts: Any = node.all_input_nodes[0].meta["val"]
        return sum(part.shape[given["dim"]] for part in parts[: node.args[1]])
    start = given["index"] if name == "select" else given["start"] or 0
    if not isinstance(start, int) or given.get("step", 1) != 1:
        return None
    return start if start >= 0 else max(start + size, 0) if isinstance(size, int) else None


def _regrouped(axes: Sequence[Axis], shape: Iterable[Size]) -> Spans | None:
    """The same axes in row-major order over another shape. It splits those that have to be."""
    left, spans = list(axes), []
    for size in shape:
        span = Span()
        while not same(span.length, size):
            if not left:
                return None
            axis = left.pop(0)
            if all(isinstance(n, int) for n in (size, span.length, axis.length)) and span.length * axis.length > size:
                if not size or size % span.length or axis.length % (outer := size // span.length):
                    return None
                axis.parts = Axis(outer), Axis(axis.length // outer)
                axis, left = axis.parts[0], [axis.parts[1], *left]
            span = Span((*span.axes, axis))
        spans.append(span)
    return None if left else tuple(spans)
