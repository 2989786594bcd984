"""What is known of a graph as a whole, before any of it is rewritten."""

from collections.abc import Collection, Hashable, Iterable
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from restride.fuser import nodes, pointwise, private
from restride.fuser.nodes import Size, is_tensor, name_of, value, viewed
from restride.ops import BY_OVERLOAD

MASKED_PUT = "_unsafe_masked_index_put_accumulate"  # an embedding's gradient, in newer decompositions
PUTS = ("index_put", "_unsafe_index_put", MASKED_PUT)
BY_ELEMENT = ("scatter", "scatter_add", "scatter_reduce")
SCATTERS = (*PUTS, *BY_ELEMENT, "index_add", "index_reduce", "embedding_dense_backward")
SUMS = ("sum", "mean")
# Beside pointwise operators, a compiler works these out where they are read, and stores nothing.
INLINED = (*nodes.LOOKUPS, *nodes.CASTS, *nodes.FILLS, *nodes.CONSTANTS, "clone", "copy", "cat", "repeat", "iota")
INLINED += ("flip", "constant_pad_nd", "slice_scatter", "select_scatter", "inductor_random", "fma")

OPERATORS = {overload.partition(".")[0]: operator.name for overload, operator in BY_OVERLOAD.items()}
OPERATORS |= {"index_put": "index_put", "_unsafe_index_put": "index_put", "_unsafe_index": "index"}
OPERATORS |= {"_index_put_impl": "index_put", "embedding": "index_select"}


class Facts:
    """An `is_eager` graph will run as it stands, an operator at a time, and not through a compiler."""

    def __init__(self, graph: Graph, operators: Collection[str], is_eager: bool) -> None:
        self._operators, self.is_eager = operators, is_eager
        self._written = {viewed(one) for node in graph.nodes for one in private.written(node)}
        self.backward: set[Node] = set()  # the nodes that depend on a gradient that comes in
        self.looking_up: set[Node] = set()  # those whose cone may hold a lookup
        self.numbers: dict[Node, int] = {}  # equal for nodes that compute the same
        self.sizes: dict[Any, tuple[Node, int | None]] = {}  # where each symbolic size first is: a node, or its axis
        self._guesses: dict[Any, int] = {}
        spelt: dict[Hashable, int] = {}
        for node in graph.nodes:
            inputs, is_tangent = node.all_input_nodes, node.op == "placeholder" and "tangents" in node.name
            if is_tangent or not self.backward.isdisjoint(inputs):
                self.backward.add(node)
            if name_of(node) in nodes.LOOKUPS or (is_inlined(node) and not self.looking_up.isdisjoint(inputs)):
                self.looking_up.add(node)
            self.numbers[node] = spelt.setdefault(self._spelling(node), len(spelt))
            if not is_tangent:  # which the forward pass could not ask
                self._add_sizes(node)

    def is_wanted(self, node: Node) -> bool:
        """Whether it comes from an operator that we are to serve."""
        origin = nodes.origin_of(node)
        if name_of(node) == MASKED_PUT and origin != "embedding_dense_backward":  # its masked ids may be anything
            return False
        return OPERATORS.get(origin) in self._operators

    def is_written(self, node: Node) -> bool:
        return bool(self._written) and viewed(node) in self._written

    def reads_written(self, node: Node) -> bool:
        """Then it cannot be worked out at another time."""
        return any(map(self.is_written, node.all_input_nodes))

    def is_stored(self, node: Node) -> bool:
        """Whether it lies in memory, whatever is fused."""
        node = viewed(node)
        return not is_inlined(node) or not all(
            is_inlined(user) or name_of(user) in (*SCATTERS, "sum") for user in nodes.readers(node)
        )

    def is_saved(self, node: Node) -> bool:
        """Whether the backward pass can read it at no cost in memory."""
        node = viewed(node)
        return node.op != "call_function" or node in self.backward or not self.backward.isdisjoint(nodes.readers(node))

    def estimate(self, sizes: Iterable[Size]) -> int:
        """Of their product."""
        return prod(private.estimate(size, self._guesses) for size in sizes)

    def is_guessed(self, sizes: Iterable[Size]) -> bool:
        symbols = (getattr(private.expression(size), "free_symbols", ()) for size in sizes)
        return any(symbol in self._guesses for own in symbols for symbol in own)

    def _spelling(self, node: Node) -> Hashable:
        if not (name := name_of(node)) or nodes.is_random(node) or "empty" in name or self.reads_written(node):
            return node
        return node.target, repr(map_arg((node.args, node.kwargs), lambda one: f"%{self.numbers[one]}"))

    def _add_sizes(self, node: Node) -> None:
        if isinstance(own := node.meta.get("val"), torch.SymInt):
            self.sizes.setdefault(private.expression(own), (node, None))
        for axis, size in enumerate(value(node).shape if is_tensor(node) else ()):
            self.sizes.setdefault(private.expression(size), (node, axis))
        for symbol in node.meta.get("unbacked_bindings") or ():  # say that a mask chooses half
            given = [self.estimate(value(one).shape) for one in node.all_input_nodes[-1:] if is_tensor(one)]
            self._guesses[symbol] = max(sum(given) // 2, 2)


def is_inlined(node: Node) -> bool:
    is_pointwise = name_of(node) in pointwise.HELD or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return nodes.is_view(node) or name_of(node) in INLINED or is_pointwise
