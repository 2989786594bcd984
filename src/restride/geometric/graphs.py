"""Tracing down to ATen's operators, in the form that the fuser needs: a node reads only what its values come from."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from restride.errors import Unsupported
from restride.fused import terms
from restride.fuser import nodes
from restride.fuser.facts import SCATTERS
from restride.fuser.nodes import is_tensor, name_of, value
from restride.fuser.pointwise import HELD
from restride.fuser.private import arguments, expression, written
from restride.geometric import private

aten = torch.ops.aten


def of_dynamo(module: GraphModule, mode: Any) -> GraphModule:
    given = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    whole = traced(module.forward, [fake(one, mode, getattr(one, "requires_grad", False)) for one in given], mode)
    for node in whole.graph.nodes:
        for target in written(node) or _statistics(node):
            _out_of_place(node, target)
    return whole


def traced(function: Callable[..., Any], args: Sequence[Any], mode: Any) -> GraphModule:
    with mode, torch.autograd.set_multithreading_enabled(False):
        module: GraphModule = make_fx(function, FILLS)(*args)
    _share_sizes(module.graph)
    module.graph.eliminate_dead_code(lambda node: node.is_impure() or nodes.is_random(node))
    return module


def fake(like: Any, mode: Any, requires_grad: bool) -> Any:
    if not isinstance(like, Tensor):
        return like
    with mode:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device).requires_grad_(
            requires_grad
        )


def tracked(graph: Graph, inputs: Sequence[Any]) -> set[Node]:
    """The nodes that autograd follows."""
    pairs = zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
    found = {node for node, one in pairs if torch.is_grad_enabled() and getattr(one, "requires_grad", False)}
    for node in graph.nodes:
        own = node.meta.get("val")
        is_inexact = own.is_floating_point() or own.is_complex() if is_tensor(node) else isinstance(own, (tuple, list))
        if is_inexact and name_of(node) != "detach" and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def ancestors(roots: Iterable[Node], is_beyond: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """With the roots themselves, and without what lies only behind a node that `is_beyond`, or that node."""
    found, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found and not is_beyond(node):
            found.add(node)
            waiting += node.all_input_nodes
    return found


def extracted(graph: Graph, inputs: Sequence[Node], outputs: Sequence[Node | None]) -> GraphModule:
    part, needed = Graph(), ancestors(filter(None, outputs), set(inputs).__contains__)
    copies = {node: part.placeholder(node.name) for node in inputs}
    for node in filter(needed.__contains__, graph.nodes):
        copies[node] = copied(node, part, copies)
    part.output([node and copies[node] for node in outputs])
    return GraphModule({}, part)


def copied(node: Node, graph: Graph, copies: dict[Node, Node]) -> Node:
    """To be run. A real tensor's strides are not always its fake's, so a view has to be able to copy."""
    copy = graph.node_copy(node, copies.__getitem__)
    if node.target is aten.view.default or name_of(node) == "_unsafe_view":
        copy.target = aten.reshape.default
    copy.target = terms.DIRECT.get(copy.target, copy.target)
    return copy


def _out_of_place(node: Node, target: Node) -> None:
    """Stages may run in another order than their nodes did. That is safe if nothing else can see the write."""
    is_count = not (value(target).dim() or value(target).is_floating_point())  # of a batch norm's batches
    is_own = not nodes.is_view(target) and (target.op == "call_function" or is_count or target in _statistics(node))
    if not is_own or nodes.readers(target) != [node]:
        raise Unsupported(f"it writes in place, with {name_of(node)}, to a tensor that is seen elsewhere")
    name, twin = name_of(node).removesuffix("_"), private.out_of_place(node.target)
    dtypes = {value(one).dtype for one in node.all_input_nodes if is_tensor(one) and value(one).is_floating_point()}
    is_fusable = twin and name in (*SCATTERS, *HELD) and target.op == "call_function"
    if is_fusable and dtypes <= {value(node).dtype} and value(node).is_contiguous():
        node.target, node.meta["original_aten"] = twin, twin


def _statistics(node: Node) -> list[Node]:
    """What a batch norm updates, which its schema may not say."""
    given = arguments(node) if "batch_norm" in name_of(node) else {}
    return [one for name in ("running_mean", "running_var") if given.get("training") and (one := given.get(name))]


def _share_sizes(graph: Graph) -> None:
    """Asking a message for its size would keep it alive."""
    sizes: dict[Any, Node] = {}
    placeholders = graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in filter(is_tensor, placeholders):
            for dim, size in enumerate(value(node).shape):
                if isinstance(size, SymInt):
                    graph.call_function(aten.sym_size.int, (node, dim)).meta["val"] = size
    for node in graph.nodes:
        if isinstance(size := node.meta.get("val"), SymInt) and sizes.setdefault(expression(size), node) is not node:
            node.replace_all_uses_with(sizes[expression(size)])


def _filled(number: float | None, has_size: bool) -> Callable[..., Any]:
    """For an operator that takes only a tensor's type, and perhaps its shape."""

    def fill(like: Tensor, *args: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
        if not (has_size or like.is_contiguous()):
            return NotImplemented
        shape, own = args[0] if has_size else like.shape, args[-1] if number is None else number
        return torch.full(shape, own, dtype=dtype or like.dtype, device=device or like.device)

    return fill


FILLS = {
    getattr(aten, spelling.format(kind)).default: _filled(number, spelling.startswith("new"))
    for kind, number in (("zeros", 0), ("ones", 1), ("full", None))
    for spelling in ("new_{}", "{}_like")
}
