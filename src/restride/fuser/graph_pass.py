"""The pass over a functional graph of ATen operators: recognize, weigh, rewrite.

In a graph of both passes, message passing and its gradient are the same rewrite:

    out  = zeros.scatter_add(0, dst.expand(...), weight * x[src])     by_dst = sort(dst)
                                                                      out  = fused(by_dst, src, [weight, x])
    grad = zeros.index_put([src], weight * grad_out.gather(...))      by_src = sort(src)
                                                                      grad = fused(by_src, dst, [weight, grad_out])

So nothing is differentiated here, and the tensors with a row for each edge are left with no readers.
"""

import contextlib
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from restride.backends.profile import Backend
from restride.fuser import reductions
from restride.fuser.costs import Costs, EagerCosts
from restride.fuser.facts import SCATTERS, Facts
from restride.fuser.nodes import LOOKUPS, is_tensor, name_of, value
from restride.fuser.reductions import Fusion, Scatter, Unfit
from restride.fuser.rewrites import Rewriter, save_for_ties

NO_FLOAT64 = "the {} back end has no float64 arithmetic"


class Verdict(NamedTuple):
    node: Node
    outcome: str  # "fused", or a `Route`
    detail: str  # what it became, or why it was not fused


def fuse(
    graph: Graph, backend: Backend, operators: Collection[str], min_bytes: int | None, is_eager: bool = False
) -> list[Verdict]:
    """Of the reductions on the back end's device, in the graph's order.

    No compiler will inline what is left of an `is_eager` graph. So there, sums over all entries and stored values of
    looked-up rows become nodes too.
    """
    candidates = [node for node in graph.nodes if is_tensor(node) and value(node).device.type == backend.device_type]
    if not any(name_of(node) in (*SCATTERS, *LOOKUPS) for node in candidates):
        return []
    facts = Facts(graph, operators, is_eager)
    scatters = {node: scatter for node in candidates if (scatter := reductions.scatter_of(node))}
    excused = {node: reason for node in scatters if (reason := _excuse(node, facts, backend))}
    scatters = {node: scatter for node, scatter in scatters.items() if node not in excused}
    fusions, reasons = _recognized(candidates, scatters, facts)
    for node, scatter in scatters.items():
        save_for_ties(scatter, fusions.get(node))
    if is_eager:
        fusions |= _maps(graph, fusions, facts)
        for fusion in fusions.values():
            fusion.quotient = reductions.mean_of(fusion, fusions)
    costs = (EagerCosts if is_eager else Costs)(facts, backend, min_bytes)
    for fusion in [one for one in fusions.values() if not backend.float64 and one.needs_float64]:
        reasons[fusion.node] = NO_FLOAT64.format(backend.name)
        del fusions[fusion.node]
    for fusion in list(fusions.values()):
        if top := reductions.maximum_behind(fusion, fusions):
            top.exponentials = fusions.pop(fusion.node).node
    for fusion, reason in costs.refusals(fusions.values()).items():
        reasons |= dict.fromkeys(filter(None, (fusions.pop(fusion.node).node, fusion.exponentials)), reason)

    rewriter, verdicts = Rewriter(facts, fusions.values()), []
    sums = {fusion.exponentials: fusion for fusion in fusions.values()}
    for node in candidates:
        if node in fusions:
            rewriter.fuse(fusions[node])
            verdicts.append(Verdict(node, "fused", _described(fusions[node])))
        elif node in sums:
            verdicts.append(Verdict(node, "fused", f"with {sums[node].node.name}"))
        elif node in excused:
            verdicts.append(Verdict(node, "left", excused[node]))
        elif node in reasons:
            route = costs.route(scatters[node]) if node in scatters else "left"
            if route != "left":
                (rewriter.widen if route == "widened" else rewriter.serve)(scatters[node])
            verdicts.append(Verdict(node, route, reasons[node]))
    for old, new in rewriter.replacements.items():
        old.replace_all_uses_with(new)
    _erase_unread(rewriter.replacements)
    return verdicts


def _excuse(node: Node, facts: Facts, backend: Backend) -> str:
    """Why it is not ours in any form."""
    if not facts.is_wanted(node):
        return "restride is not to serve its operator"
    is_beyond = value(node).dtype == torch.float64 and not backend.float64
    return NO_FLOAT64.format(backend.name) if is_beyond else ""


def _recognized(
    candidates: Iterable[Node], scatters: dict[Node, Scatter], facts: Facts
) -> tuple[dict[Node, Fusion], dict[Node, str]]:
    """Those that could be fused, and why the others cannot. Sums over features come last, to share a sort."""
    fusions, reasons = {}, {}
    sorted_anyway: set[Hashable] = set()
    for node in sorted(candidates, key=lambda node: node not in scatters):
        try:
            if node in scatters:
                fusions[node] = reductions.by_index(scatters[node], facts)
                sorted_anyway.update(fusions[node].sorted)
            elif fusion := reductions.by_features(node, facts, sorted_anyway) or (
                reductions.by_entries(node, facts, sorted_anyway) if facts.is_eager else None
            ):
                fusions[node] = fusion
        except Unfit as reason:
            reasons[node] = str(reason)
    return fusions, reasons


def _maps(graph: Graph, fusions: dict[Node, Fusion], facts: Facts) -> dict[Node, Fusion]:
    """For the values that something still reads once those are fused."""
    sorted_anyway = {identity for fusion in fusions.values() for identity in fusion.sorted}
    maps, read = {}, {graph.output_node()}
    for node in filter(read.__contains__, reversed(graph.nodes)):
        with contextlib.suppress(Unfit):
            if is_tensor(node) and node not in fusions and (found := reductions.as_map(node, facts, sorted_anyway)):
                maps[node] = found
        fusion = fusions.get(node) or maps.get(node)
        read.update(fusion.inputs if fusion else node.all_input_nodes)
    return maps


def _described(fusion: Fusion) -> str:
    kind = "softmax" if fusion.exponentials else "mean" if fusion.quotient else fusion.reduce
    entries, features = ([str(axis.length) for axis in axes] for axes in (fusion.cone.entries, fusion.cone.features))
    operands = (f"{tensor.node.name}{'[ids]' * bool(lookup)}" for tensor, lookup in fusion.operands.values())
    return f"{kind} over {' x '.join(entries + features)}, of {', '.join(operands) or 'a constant'}"


def _erase_unread(replaced: Iterable[Node]) -> None:
    waiting, erased = list(replaced), set()
    while waiting:
        if (node := waiting.pop()) not in erased and not node.users and not node.is_impure():
            waiting += node.all_input_nodes
            node.graph.erase_node(node)
            erased.add(node)
