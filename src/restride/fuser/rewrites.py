"""The three things that can take a reduction's place: a fused node, a sum in fp32, or one of our scatters."""

import operator
from collections.abc import Hashable, Iterable

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from restride.fused import terms
from restride.fuser import nodes, private
from restride.fuser.axes import Placed, axes_of
from restride.fuser.cones import Cone, Index
from restride.fuser.facts import Facts
from restride.fuser.nodes import name_of, value
from restride.fuser.reductions import MAX_IDS, Fusion, Scatter
from restride.fuser.writer import Writer, aten
from restride.integrations.twins import aten_overload
from restride.ir.notation import written
from restride.runtime.private import holds

IN_PLACE = {
    "scatter": "scatter_.reduce",
    "scatter_add": "scatter_add_",
    "scatter_reduce": "scatter_reduce_.two",
    "index_put": "_index_put_impl_",
    "_unsafe_index_put": "_index_put_impl_",
}
CHECKPOINTING = ("recompute", "ac_graph_id")  # a sort serves every layer, so it is kept


class Rewriter:
    """Takes the fusions in the graph's order, so that each sort is made where it is first needed.

    A sort is a node like any other: it is made again in every run of the graph, and so is never stale.
    """

    def __init__(self, facts: Facts, fusions: Iterable[Fusion]) -> None:
        self._facts = facts
        self._sorts: dict[Hashable, Node] = {}
        self.replacements: dict[Node, Node] = {}
        # If any use of the ids refuses a negative one, so did the graph.
        self._strict = {one.cone.identity(index) for one in fusions for index in one.indices if not index.wraps}

    def fuse(self, fusion: Fusion) -> None:
        write, cone, scatter, result = Writer(fusion.node, self._facts), fusion.cone, fusion.scatter, value(fusion.node)
        for count in fusion.counts:
            holds(count < MAX_IDS)  # a guard, so that a larger call is compiled anew
        kept, *further = (self._sort(fusion, identity, index) for identity, index in fusion.sorted.items())
        kinds = {identity: str(number) for number, identity in enumerate(fusion.further)}
        kinds[cone.identity(fusion.key)] = "key"
        operands, rows = [], []
        for tensor, lookup in fusion.operands.values():
            operands.append(write.arranged(tensor, [lookup.rows] if lookup else cone.entries, cone.features))
            rows.append(kinds.get(cone.identity(lookup.by), "neighbour") if lookup else "entry")
        neighbours, base, dtype, reduce = fusion.neighbours, None, result.dtype, fusion.reduce
        if fusion.exponentials:
            dtype, reduce = torch.promote_types(dtype, torch.float32), "logsumexp"
        elif fusion.quotient:
            reduce = "mean"
        elif fusion.summed:
            dtype = torch.promote_types(dtype, torch.float32)
        elif scatter and scatter.base and fusion.rows:
            base = write.arranged(Placed(scatter.base, fusion.spans), [fusion.rows], cone.features)
        made = write(
            terms.fused,
            kept,
            neighbours and _ids(write, cone, neighbours),
            bool(neighbours and neighbours.wraps),
            further,
            operands,
            " ".join(rows),
            written(fusion.term, {number: place for place, number in enumerate(fusion.operands)}),
            base,
            reduce,
            bool(scatter and scatter.include_self and not fusion.quotient),
            [write.size(*(axis.length for axis in cone.entries)), *(write.size(axis.length) for axis in cone.features)],
            len(axes_of(fusion.spans[: fusion.dim])) if fusion.rows else fusion.dim,
            dtype,
        )
        if fusion.summed:
            by_key = write.reshaped(made, [span.length for span in fusion.spans])
            made = write.cast(write(aten.sum.dim_IntList, by_key, list(fusion.summed)), result.dtype)
        if scatter and fusion.exponentials:
            self._softmax(write, made, scatter, fusion.exponentials)
        else:
            self.replacements[fusion.quotient or fusion.node] = write.reshaped(made, result.shape)

    def widen(self, scatter: Scatter) -> None:
        write, node = Writer(scatter.node, self._facts), scatter.node
        wide = {one: write.cast(one, torch.float32) for one in node.all_input_nodes if value(one).is_floating_point()}
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda one: wide.get(one, one))
        self.replacements[node] = write.cast(write(node.target, *args, **kwargs), value(node).dtype)

    def serve(self, scatter: Scatter) -> None:
        """In place, wherever the compiler finds the base free: a large one must not be copied for a few rows."""
        write, node = Writer(scatter.node, self._facts), scatter.node
        overload, given = IN_PLACE[name_of(node)], scatter.given
        if scatter.is_index_add:
            overload, base = "index_add_", given["self"]
            given = {"self": base, "dim": scatter.dim, "index": scatter.ids, "source": scatter.source, "alpha": 1}
        elif "accumulate" in given:
            given = given | {"unsafe": False}
        served = aten_overload(f"served_{overload}", "restride")
        self.replacements[node] = write(operator.getitem, write(private.on_a_copy(), served, **given), 1)

    def _sort(self, fusion: Fusion, identity: Hashable, index: Index) -> Node:
        if identity not in self._sorts:
            write = Writer(fusion.node, self._facts, CHECKPOINTING)
            ids, wraps = _ids(write, fusion.cone, index), identity not in self._strict
            self._sorts[identity] = write(terms.sort, ids, [write.size(index.bound)], wraps)
        return self._sorts[identity]

    def _softmax(self, write: Writer, totals: Node, maximum: Scatter, exponentials: Node) -> None:
        """From each group's own maximum, and its sum of exponentials below that. An empty group's sum is 0."""
        result = value(maximum.node)
        own, total = (write.reshaped(write(aten.select.int, totals, 0, n), result.shape) for n in range(2))
        is_empty = write(aten.eq.Scalar, total, 0)
        zero = write(aten.full.default, [], 0, dtype=value(own).dtype, device=result.device)
        held = write.cast(maximum.base, value(own).dtype) if maximum.base else zero
        top = write(aten.maximum.default, own, held) if maximum.include_self else own
        top = write(aten.where.self, is_empty, held, top)
        total = write(aten.mul.Tensor, total, write(aten.exp.default, write(aten.sub.Tensor, own, top)))
        self.replacements[maximum.node] = write.cast(top, result.dtype)
        self.replacements[exponentials] = write.cast(
            write(aten.where.self, is_empty, zero, total), value(exponentials).dtype
        )


def save_for_ties(scatter: Scatter, fusion: Fusion | None) -> None:
    """What its terms are made of must not be worked out again, since a compiler may round that differently."""
    if scatter.seeks_ties:
        parts = [one.tensor.node for one in fusion.operands.values()] if fusion else [scatter.source]
        for part in filter(None, (*parts, scatter.base)):
            nodes.viewed(part).meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _ids(write: Writer, cone: Cone, index: Index) -> Node:
    return write.arranged(index.ids, cone.entries, ())
