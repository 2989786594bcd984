"""Cutting a traced method into *stages*, which the fuser gets, and the operators between them, which it does not.

A stage holds only what a term or a reduction can: lookups, views, pointwise operations, sums and scatters. All else
runs once, in its order, under PyTorch's own autograd. An attention layer with dropout becomes

    alpha = stage(edge_index, query, key)       scores and softmax
    kept  = native_dropout(alpha)
    out   = stage(edge_index, value, kept)      the weighted sum

A stage also ends at each value that the method returns or stores, so that autograd can be asked for its gradient.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn
from torch.fx import Graph, GraphModule, Node

from restride.fuser import nodes
from restride.fuser.facts import SCATTERS, SUMS
from restride.fuser.nodes import LOOKUPS, name_of
from restride.fuser.pointwise import HELD
from restride.geometric import graphs

FREE = (*nodes.VIEWS, *nodes.FILLS, *nodes.CONSTANTS)


@dataclass(eq=False)
class Stage:
    outputs: list[Node]
    members: list[Node]
    inputs: list[Node]
    visible: set[Node]  # the inputs whose memory the program can reach


def staged(whole: GraphModule, fused: Callable[[Stage], nn.Module | None]) -> GraphModule:
    """The same function, which calls what `fused` makes of each stage."""
    graph, copies = Graph(), dict[Node, Node]()
    for number, step in enumerate(_Cutter(whole.graph).steps):
        if isinstance(step, Node):
            copies[step] = graphs.copied(step, graph, copies)
        elif module := fused(step):
            whole.add_module(name := f"stage_{number}", module)
            results = graph.call_module(name, tuple(copies[node] for node in step.inputs))
            copies |= {one: graph.call_function(operator.getitem, (results, n)) for n, one in enumerate(step.outputs)}
        else:
            for node in [one for one in step.members if one not in copies]:
                copies[node] = graphs.copied(node, graph, copies)
    return GraphModule(whole, graph)


class _Cutter:
    def __init__(self, graph: Graph) -> None:
        self.steps: list[Node | Stage] = []
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._made: set[Node] = set()
        self._owners: dict[Node, Stage] = {}  # of the members that no later stage is to work out again
        self._looking_up: set[Node] = set()
        returned = graph.output_node().all_input_nodes
        self._visible = {*graph.find_nodes(op="placeholder"), *map(nodes.viewed, returned)}
        for node in graph.nodes:
            name = name_of(node)
            is_pulled = name in (*HELD, *FREE) and not self._looking_up.isdisjoint(node.all_input_nodes)
            if name in LOOKUPS or is_pulled:
                self._looking_up.add(node)
            if name not in (*LOOKUPS, *SCATTERS, *SUMS, *HELD, *FREE):
                self._make(node.all_input_nodes)
                self._add(node)
            elif node in returned:
                self._make([node])

    def _add(self, node: Node) -> None:
        self.steps.append(node)
        self._made.add(node)

    def _make(self, wanted: Iterable[Node]) -> None:
        """A view is taken outside the stage, since autograd has to know that it is one."""
        views = graphs.ancestors(wanted, lambda node: node in self._made or not nodes.is_view(node))
        bases = {*wanted, *(one for view in views for one in view.all_input_nodes)} - views
        if members := self._in_order(graphs.ancestors(bases, self._is_at_hand)):
            inputs = self._in_order({one for node in members for one in node.all_input_nodes}.difference(members))
            visible = {node for node in inputs if nodes.viewed(node) in self._visible}
            self.steps.append(stage := Stage(self._in_order(bases - self._made), members, inputs, visible))
            self._made.update(stage.outputs)
            costly = [node for node in members if name_of(node) not in FREE and node not in self._looking_up]
            self._owners |= dict.fromkeys(costly, stage)
        for view in self._in_order(views):
            self._add(view)

    def _is_at_hand(self, node: Node) -> bool:
        """If an earlier stage has worked it out, that gains an output."""
        if node not in self._made and node in self._owners:
            self._owners[node].outputs.append(node)
            self._made.add(node)
        return node in self._made

    def _in_order(self, found: Iterable[Node]) -> list[Node]:
        return sorted(found, key=self._places.__getitem__)
