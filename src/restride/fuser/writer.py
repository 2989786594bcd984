"""Adding nodes to a graph, each with its fake value."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Node, map_arg

from restride.fuser import private
from restride.fuser.axes import Axis, Placed, finest
from restride.fuser.facts import Facts
from restride.fuser.nodes import Size, is_tensor, same, same_shape, value

aten = torch.ops.aten

# What describes a node's own value, and so is not inherited from the node that it replaces.
OWN_META = ("val", "tensor_meta", "example_value", "eager_input_vals", "unbacked_bindings", "original_aten")


class Writer:
    """It writes ahead of `place`, whose source line, pass and checkpointing the new nodes inherit."""

    def __init__(self, place: Node, facts: Facts, uninherited: Sequence[str] = ()) -> None:
        self._place, self._facts = place, facts
        self._meta = {key: one for key, one in place.meta.items() if key not in (*OWN_META, *uninherited)}

    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        graph, fake = self._place.graph, self._place.meta["val"]
        with graph.inserting_before(self._place):
            node = graph.call_function(target, args, kwargs)
        args, kwargs = map_arg((args, kwargs), lambda one: one.meta["val"])
        with fake.fake_mode:
            node.meta.update(self._meta, val=target(*args, **kwargs))
        return node

    def size(self, *factors: Size) -> Any:
        """Their product, as a number or a node."""
        sizes: list[Any] = [self._size(factor) for factor in factors] or [1]
        return reduce(lambda a, b: self(operator.mul, a, b) if Node in (type(a), type(b)) else a * b, sizes)

    def reshaped(self, node: Node, shape: Sequence[Size]) -> Node:
        if same_shape(value(node).shape, shape):
            return node
        return self(aten.reshape.default, node, [self.size(size) for size in shape])

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self(torch.ops.prims.convert_element_type.default, node, dtype)

    def arranged(self, placed: Placed, rows: Sequence[Axis], features: Sequence[Axis]) -> Node:
        """With one dimension for all the `rows`, and one for each feature. Those that it lacks have length 1."""
        node = self._on_device(placed.node)
        for dim, (span, size) in reversed(list(enumerate(zip(placed.spans, value(node).shape, strict=True)))):
            if not (span.axes or same(size, 1)):
                node = self(aten.select.int, node, dim, span.start)
            elif span.start or not same(span.length, size):
                length = self.size(*(axis.length for axis in span.axes))
                end = self(operator.add, length, span.start) if isinstance(length, Node) else length + span.start
                node = self(aten.slice.Tensor, node, dim, span.start, end)
        own, wanted = placed.axes, (*rows, *features)
        if (order := [own.index(axis) for axis in wanted if axis in own]) != sorted(order):
            node = self(aten.permute.default, self.reshaped(node, _lengths(own)), order)
        shape = [axis.length if axis in own else 1 for axis in wanted]
        if set(rows).isdisjoint(own):
            return self.reshaped(node, [1, *shape[len(rows) :]])
        node, whole = self.reshaped(node, shape), [*_lengths(rows), *shape[len(rows) :]]
        if not same_shape(shape, whole):
            node = self(aten.expand.default, node, [self.size(size) for size in whole])
        if len(rows) == 1:
            return node
        return self(aten.reshape.default, node, [self.size(*_lengths(rows)), *map(self.size, whole[len(rows) :])])

    def _size(self, size: Size) -> int | Node:
        if not getattr(expression := private.expression(size), "free_symbols", None):
            return int(expression)
        node, dim = self._facts.sizes[expression]
        return node if dim is None else self(aten.sym_size.int, node, dim)

    def _on_device(self, node: Node) -> Node:
        """A number may come as a symbol, or as a tensor on the CPU."""
        result = value(self._place)
        if is_tensor(node) and value(node).device == result.device:
            return node
        dtype = torch.promote_types(result.dtype, torch.float32)
        one = self(aten.full.default, [], 1, dtype=dtype, device=result.device)
        return self.cast(self(aten.mul.Tensor, one, node), dtype)


def _lengths(axes: Iterable[Axis]) -> list[Size]:
    return [axis.length for axis in finest(axes)]
