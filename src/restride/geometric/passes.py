"""One stage as two fused graphs, its forward and its backward pass, behind one node of autograd.

Note [What a stage saves]
PyTorch saves looked-up rows, which are copies, so a program may overwrite the table before its backward pass. A fused
stage saves the table instead, and so has to copy it. The exception is a leaf with a row for each edge, whose copy would
be as large as the messages. That is saved as it is, and autograd raises if it has changed.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from restride.fused import terms
from restride.fuser import nodes, warming
from restride.fuser.facts import SCATTERS
from restride.fuser.nodes import LOOKUPS, is_tensor, name_of, value
from restride.fuser.private import arguments
from restride.geometric import graphs, private
from restride.geometric.stages import FREE, Stage
from restride.runtime.private import may_be_transforming, needs_dispatcher


def fused(stage: Stage, tracked: Container[Node], mode: Any, fuse: Callable[[Graph], bool]) -> "Passes | None":
    """None if `fuse` finds nothing to do in its two passes."""
    if not any(name_of(node) in (*LOOKUPS, *SCATTERS) for node in stage.members):
        return None
    unfused = graphs.extracted(stage.members[0].graph, stage.inputs, stage.outputs)
    differentiable: list[bool] = []

    def both(primals: list[Any], tangents: list[Tensor]) -> list[Tensor | None]:
        results = unfused.forward(*primals)
        differentiable.extend(one.requires_grad for one in results)
        return [*results, *_gradients(results, primals, tangents, create_graph=False)]

    primals = [graphs.fake(node.meta["val"], mode, node in tracked) for node in stage.inputs]
    with mode, private.without_autocast():
        tangents = [torch.empty(one.shape, dtype=one.dtype, device=one.device) for one in map(value, stage.outputs)]
        joint = Joint(graphs.traced(both, (primals, tangents), mode).graph, len(primals), len(tangents))
        needed, saved_anyway = joint.needed(), joint.read_backward()
        if not fuse(joint.graph):
            return None
    visible = {own for own, node in zip(joint.primals, stage.inputs, strict=True) if node in stage.visible}
    return Passes(unfused, joint, needed, (needed & visible) - saved_anyway, differentiable)


class Joint:
    """A graph of both passes. It takes the inputs and the results' gradients, and gives the results and the inputs'."""

    def __init__(self, graph: Graph, inputs: int, results: int) -> None:
        self.graph, self._results = graph, results
        placeholders = graph.find_nodes(op="placeholder")
        self.primals, self.tangents = placeholders[:inputs], placeholders[inputs:]
        for node in graph.nodes:
            if name_of(node) in nodes.ALIASES:  # nothing differentiates this graph
                node.replace_all_uses_with(node.all_input_nodes[0])
        graph.eliminate_dead_code()

    @property
    def results(self) -> list[Node]:
        return self._outputs[: self._results]

    @property
    def gradients(self) -> list[Node | None]:
        return [*self._outputs[self._results :]]

    def needed(self) -> set[Node]:
        """The inputs whose values the gradients depend on."""
        found = graphs.ancestors(filter(None, self.gradients), lambda node: name_of(node).startswith("sym_"))
        return set(filter(is_tensor, found.intersection(self.primals)))

    def read_backward(self) -> set[Node]:
        forward = graphs.ancestors(self.results)
        readers = {node: set(nodes.readers(node)) - {self.graph.output_node()} for node in self.primals}
        return {node for node, own in readers.items() if not forward.issuperset(own)}

    def by_entry(self) -> set[Node]:
        """What fused nodes read a whole row of for each entry."""
        given = map(arguments, self.graph.find_nodes(op="call_function", target=terms.fused))
        pairs = (pair for one in given for pair in zip(one["operands"], one["rows"].split(), strict=True))
        return {nodes.viewed(node) for node, row in pairs if row == "entry" and _is_whole(value(node))}

    def saved(self) -> list[Node]:
        """What the backward pass takes from the forward one. It makes views and constants again, but no sizes."""
        forward = {*self.primals, *graphs.ancestors(self.results)}
        for node in self.graph.nodes:
            if name_of(node).startswith("sym_") and nodes.viewed(node.all_input_nodes[0]) in forward:
                forward.add(node)
        kept = {node for node in forward if name_of(node) not in FREE}
        gradients = list(filter(None, self.gradients))
        read = {one for node in graphs.ancestors(gradients, kept.__contains__) for one in node.all_input_nodes}
        return [node for node in self.graph.nodes if node in kept and (node in read or node in gradients)]

    @property
    def _outputs(self) -> list[Node]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]


class Passes(nn.Module):
    def __init__(
        self, unfused: GraphModule, joint: Joint, needed: set[Node], copied: set[Node], differentiable: list[bool]
    ) -> None:
        super().__init__()
        graph, primals, by_entry = joint.graph, joint.primals, joint.by_entry()
        saved = list(dict.fromkeys([*joint.saved(), *filter(needed.__contains__, primals)]))
        self.unfused, self.differentiable = unfused.forward, differentiable
        self.forward_pass = graphs.extracted(graph, primals, [*joint.results, *saved]).forward
        self.backward_pass = graphs.extracted(graph, [*saved, *joint.tangents], joint.gradients).forward
        self.needed = {place: saved.index(node) for place, node in enumerate(primals) if node in needed}
        self._copied = {place: node in by_entry for place, node in enumerate(primals) if node in copied}
        self.is_compiled = warming.start_compiling(graph)

    def forward(self, *inputs: Any) -> Any:
        if not any(self.differentiable):
            return self.forward_pass(*inputs)
        given = list(inputs)
        for place, has_entries in self._copied.items():  # see Note [What a stage saves]
            if not (has_entries and given[place].is_leaf):
                given[place] = given[place].clone()
        return Fused.apply(self, *given)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *inputs: Any) -> tuple[Tensor, ...]:
        made, count = passes.forward_pass(*inputs), len(passes.differentiable)
        saved = made[count:]
        ctx.save_for_backward(*(one if isinstance(one, Tensor) else None for one in saved))
        ctx.sizes = [None if isinstance(one, Tensor) else one for one in saved]
        ctx.passes, ctx.forms = passes, [_form(one) for one in inputs]
        results = tuple(one.detach() for one in made[:count])  # autograd would forbid writing to a view
        ctx.mark_non_differentiable(
            *(one for one, is_so in zip(results, passes.differentiable, strict=True) if not is_so)
        )
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = [size if tensor is None else tensor for tensor, size in zip(ctx.saved_tensors, ctx.sizes, strict=True)]
        passes, given = ctx.passes, [one for one in tangents if one is not None]
        is_plain = not (torch.is_grad_enabled() or needs_dispatcher(given) or may_be_transforming())
        with private.without_autocast():
            if is_plain and len(given) == sum(passes.differentiable):
                dense = [one if one is None else one.contiguous() for one in tangents]
                return None, *passes.backward_pass(*saved, *dense)
            return None, *_unfused_backward(ctx, {place: saved[n] for place, n in passes.needed.items()}, tangents)


def _unfused_backward(ctx: Any, saved: dict[int, Tensor], tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    """PyTorch's own, for a second derivative or a transform. Zeros stand for the inputs that it does not depend on."""
    create_graph, inputs = torch.is_grad_enabled(), []
    with torch.enable_grad():
        for place, (form, wanted) in enumerate(zip(ctx.forms, ctx.needs_input_grad[1:], strict=True)):
            if place in saved:  # a view, so that nothing flows from one input into another that it was made from
                inputs.append(saved[place].view_as(saved[place]))
            elif isinstance(form, tuple):
                shape, dtype, device = form
                inputs.append(torch.zeros(shape, dtype=dtype, device=device, requires_grad=wanted))
            else:
                inputs.append(form)
        return _gradients(ctx.passes.unfused(*inputs), inputs, tangents, create_graph)


def _is_whole(operand: Tensor) -> bool:
    return operand.dim() > 1 and not any(nodes.same(size, 1) for size in operand.shape)


def _form(given: Any) -> Any:
    return (given.shape, given.dtype, given.device) if isinstance(given, Tensor) else given


def _gradients(
    results: Sequence[Tensor], inputs: Sequence[Any], tangents: Sequence[Tensor | None], create_graph: bool
) -> list[Tensor | None]:
    pairs = [pair for pair in zip(results, tangents, strict=True) if pair[0].requires_grad and pair[1] is not None]
    wanted = {place: one for place, one in enumerate(inputs) if getattr(one, "requires_grad", False)}
    if not pairs:
        return [None] * len(inputs)
    roots, weights = zip(*pairs, strict=True)
    found = torch.autograd.grad(roots, [*wanted.values()], weights, create_graph=create_graph, allow_unused=True)
    return list(map(dict(zip(wanted, found, strict=True)).get, range(len(inputs))))
