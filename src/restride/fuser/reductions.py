"""Recognizing a reduction in any of its spellings, and what it would be as one node."""

from collections import Counter
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch.fx import Node

from restride.fuser import nodes, pointwise, private
from restride.fuser.axes import Axis, Placed, Span, Spans, axes_of, behind_view, broadcast, fresh
from restride.fuser.cones import Cone, Index, Operand, numbers_read, parts_of, single_index
from restride.fuser.facts import BY_ELEMENT, PUTS, SCATTERS, SUMS, Facts
from restride.fuser.nodes import Size, is_tensor, name_of, same_shape, value
from restride.ir.arithmetic import INT32_LIMIT, dense_strides
from restride.ir.dtypes import FLOAT32, FLOAT64
from restride.ir.reduction import EXTREMES
from restride.ir.terms import Maths, Term

MAX_IDS = INT32_LIMIT - 2**16  # as in a sort
REDUCTIONS = {"add": "sum", "multiply": "prod"}


class Unfit(Exception):
    """Why a reduction cannot be one node."""


@dataclass
class Scatter:
    """`result = base`, and then `result[..., ids, ...]` combines the source's rows."""

    node: Node
    base: Node | None  # None for zeros
    dim: int  # the last that is indexed
    ids: Node | None  # None for several
    source: Node
    reduce: str
    include_self: bool
    given: dict[str, Any]  # the operator's arguments

    @property
    def seeks_ties(self) -> bool:
        """An extreme's gradient looks for the terms that equal it, and divides by their number."""
        return self.reduce in EXTREMES and nodes.is_compared(nodes.viewed(self.source))

    @property
    def is_index_add(self) -> bool:
        """Whether it was decomposed from one that these arguments spell again."""
        if nodes.origin_of(self.node) != "index_add" or self.ids is None:
            return False
        shape = value(self.node).shape
        return same_shape(
            value(self.source).shape, (*shape[: self.dim], *value(self.ids).shape, *shape[self.dim + 1 :])
        )


@dataclass(eq=False)
class Fusion:
    """The arguments of `ops/fused.py`, as parts of the graph."""

    node: Node
    cone: Cone
    term: Term
    key: Index
    reduce: str
    dim: int  # how many of the result's dimensions come before its keys; for a "dot", how many features it keeps
    spans: Spans  # of the result
    rows: Axis | None = None  # which is among those, unless it is a "dot"
    scatter: Scatter | None = None
    exponentials: Node | None = None  # the sum that makes a softmax of this maximum
    quotient: Node | None = None  # the division that makes a mean of this sum
    summed: tuple[int, ...] = ()  # the dimensions to add up afterwards, the keys' among them
    operands: dict[int, Operand] = field(init=False)
    neighbours: Index | None = field(init=False)
    further: dict[Hashable, Index] = field(init=False)

    def __post_init__(self) -> None:
        """The index with the widest rows is the neighbours'. Any other needs a sort, which narrow rows do not repay."""
        cone, self.operands = self.cone, {n: self.cone.operands[n] for n in numbers_read(self.term)}
        widths, indices = _lookups(cone, self.operands)
        others = [identity for identity, _ in widths.most_common() if identity != cone.identity(self.key)]
        self.neighbours, self.further = indices[others[0]] if others else None, {}
        for number, (tensor, lookup) in self.operands.items():
            if lookup and (identity := cone.identity(lookup.by)) in others[1:]:
                if cone.is_narrow(tensor):
                    self.operands[number] = Operand(lookup.result)
                else:
                    self.further[identity] = indices[identity]

    @property
    def sorted(self) -> dict[Hashable, Index]:
        """The indices that it needs sorts of, the key first."""
        return {self.cone.identity(self.key): self.key, **self.further}

    @property
    def needs_float64(self) -> bool:
        read = [self.node, *(one.tensor.node for one in self.operands.values())]
        is_computed = any(getattr(part, "dtype", None) == FLOAT64 for part in parts_of(self.term))
        return is_computed or any(is_tensor(one) and value(one).dtype == torch.float64 for one in read)

    @property
    def counts(self) -> list[Size]:
        """Those that must stay below `MAX_IDS`."""
        return [prod(axis.length for axis in self.cone.entries), *(index.bound for index in self.indices)]

    @property
    def inputs(self) -> list[Node]:
        """The nodes that it reads."""
        base = [self.scatter.base] if self.scatter and self.scatter.base else []
        return [*(one.tensor.node for one in self.operands.values()), *(one.ids.node for one in self.indices), *base]

    @property
    def indices(self) -> list[Index]:
        return [self.key, *(one.lookup.by for one in self.operands.values() if one.lookup)]


def scatter_of(node: Node) -> Scatter | None:
    """If it combines floats through an index."""
    if name_of(node) not in SCATTERS or not is_tensor(node) or not pointwise.float_type(value(node).dtype):
        return None
    given, name = private.arguments(node), name_of(node)
    source = next(given[key] for key in ("source", "src", "values", "grad_output", "value") if key in given)
    if not (is_tensor(source) and given.get("accumulate", True)) or (name == "scatter" and "reduce" not in given):
        return None
    if (base := given.get("self")) and repr(nodes.constant(base)) in ("0", "0.0", "False"):  # and not -0.0
        base = None
    if name in PUTS:
        dim, ids = single_index(given["indices"]) or (len(given["indices"]) - 1, None)
    else:
        dim, ids = given.get("dim", 0) % max(value(node).dim(), 1), given.get("index") or given["indices"]
    reduce = given.get("reduce", "sum")
    return Scatter(node, base, dim, ids, source, REDUCTIONS.get(reduce, reduce), given.get("include_self", True), given)


def by_index(scatter: Scatter, facts: Facts) -> Fusion:
    node, given = scatter.node, scatter.given
    result = value(node)
    if scatter.reduce == "prod":
        raise Unfit("it is a product")
    if any(map(facts.is_written, set(node.all_input_nodes) - {scatter.base})):
        raise Unfit("the graph overwrites its ids or its source")
    if given.get("padding_idx", -1) != -1 or given.get("scale_grad_by_freq") or isinstance(given.get("alpha"), Node):
        raise Unfit("it has an option that no term holds")
    _require_plain(node, facts)

    if (ids := scatter.ids) is None:
        raise Unfit("it has several indices")
    dim, by_element = scatter.dim, name_of(node) in BY_ELEMENT
    shape, outer = value(ids).shape, fresh(result.shape)
    if by_element and not same_shape(*((*own[:dim], *own[dim + 1 :]) for own in (shape, result.shape))):
        raise Unfit("its index covers only some of the features")
    own = fresh(shape[dim : dim + 1] if by_element else shape)
    spans = (*outer[:dim], *own, *outer[dim + 1 :])
    cone = Cone(facts, axes_of(own), axes_of((*outer[:dim], *outer[dim + 1 :])), node)
    if not (found := cone.ids(Placed(ids, spans if by_element else own))):
        raise Unfit("it does not have one id for each row")

    source = Placed(scatter.source, spans) if by_element else broadcast(scatter.source, spans)
    term, rows = cone.term(source), Axis(result.shape[dim])
    maths = _maths(node)
    if (alpha := given.get("alpha", 1)) != 1:
        term = maths.mul(alpha, term)
    if mask := given.get("mask"):
        term = maths.where(cone.term(broadcast(mask, spans)), term, 0)
    key = Index(found, rows.length, nodes.wraps(node))
    spans = (*outer[:dim], Span((rows,)), *outer[dim + 1 :])
    return _within_limits(Fusion(node, cone, term, key, scatter.reduce, dim, spans, rows, scatter), facts)


def by_features(node: Node, facts: Facts, sorted_anyway: Container[Hashable]) -> Fusion | None:
    """A sum over the last features of looked-up rows. Any leading dimensions may be the entries'."""
    if not (dims := _summed(node, facts)):
        return None
    shape = value(source := node.all_input_nodes[0]).shape
    if dims != tuple(range(kept := len(shape) - len(dims), len(shape))):
        return None
    for leading in range(1, kept + 1):
        spans = fresh(shape)
        cone = Cone(facts, axes_of(spans[:leading]), axes_of(spans[leading:]), node)
        term = cone.term(Placed(source, spans))
        if (key := _best_key(cone, term, sorted_anyway)) and axes_of(spans[kept:]):
            _require_plain(node, facts)
            dim = len(axes_of(spans[leading:kept]))
            return _within_limits(Fusion(node, cone, _share(term, node, dims), key, "dot", dim, spans[:kept]), facts)
    return None


def by_entries(node: Node, facts: Facts, sorted_anyway: Container[Hashable]) -> Fusion | None:
    """A sum over all the entries, as a parameter's gradient is. It adds up by any key first, and then over the keys."""
    dims = _summed(node, facts)
    for dim in dims:
        spans = fresh(value(source := node.all_input_nodes[0]).shape)
        cone = Cone(facts, spans[dim].axes, axes_of((*spans[:dim], *spans[dim + 1 :])), node)
        term = cone.term(Placed(source, spans))
        if key := _best_key(cone, term, sorted_anyway):
            _require_plain(node, facts)
            spans = (*spans[:dim], Span((rows := Axis(key.bound),)), *spans[dim + 1 :])
            return _within_limits(
                Fusion(node, cone, _share(term, node, dims), key, "sum", dim, spans, rows, summed=dims), facts
            )
    return None


def as_map(node: Node, facts: Facts, sorted_anyway: Container[Hashable]) -> Fusion | None:
    """A pointwise value of looked-up rows that has to be stored. It is a "dot" that keeps all of its features."""
    if node not in facts.looking_up or not pointwise.float_type(value(node).dtype):
        return None
    spans = fresh(value(node).shape)
    cone = Cone(facts, axes_of(spans[:1]), axes_of(spans[1:]), node)
    if not ((term := cone.applied(Placed(node, spans))) and (key := _best_key(cone, term, sorted_anyway))):
        return None
    _require_plain(node, facts)
    return _within_limits(Fusion(node, cone, term, key, "dot", len(axes_of(spans[1:])), spans), facts)


def maximum_behind(total: Fusion, fusions: Mapping[Node, Fusion]) -> Fusion | None:
    """If it is a softmax's sum of `exp(x - top[ids])`, the maximum of `x` over the same ids that `top` is."""
    if not (total.scatter and _is_plain_sum(total)) or name_of(power := _unwidened(total.scatter.source)) != "exp":
        return None
    if name_of(shifted := _unwidened(power.all_input_nodes[0])) != "sub" or len(shifted.all_input_nodes) != 2:
        return None
    (x, tops), spans = map(_unwidened, shifted.all_input_nodes), list(total.spans)
    spans[total.dim] = Span(total.cone.entries)
    if private.arguments(shifted)["alpha"] != 1 or not same_shape(value(tops).shape, (span.length for span in spans)):
        return None
    looked_up = total.cone.lookup(Placed(tops, tuple(spans)))
    top = fusions.get(_unwidened(looked_up.tensor.node)) if looked_up else None
    if not (top and top.scatter and looked_up and looked_up.lookup) or top.reduce != "amax" or top.exponentials:
        return None
    identities = {top.cone.identity(top.key), *map(total.cone.identity, (total.key, looked_up.lookup.by))}
    is_same = _unwidened(top.scatter.source) is x and same_shape(value(x).shape, value(tops).shape)
    is_same &= top.dim == total.dim and same_shape(value(top.node).shape, value(total.node).shape)
    is_same &= value(total.node).itemsize <= max(value(top.node).itemsize, 4)
    return top if is_same and len(identities) == 1 else None


def mean_of(total: Fusion, fusions: Mapping[Node, Fusion]) -> Node | None:
    """The node that divides this sum by `count.clamp(min=1)`, where `count` adds up ones by the same ids."""
    if not (_is_plain_sum(total) and total.rows and len(users := list(total.node.users)) == 1):
        return None
    if (quotient := users[0]).target is not torch.ops.aten.div.Tensor or quotient.args[0] is not total.node:
        return None
    if len(quotient.all_input_nodes) != 2 or not is_tensor(by := quotient.all_input_nodes[1]):
        return None
    divisor = broadcast(by, total.spans)
    while behind := behind_view(divisor):
        divisor = behind
    if name_of(divisor.node) != "clamp" or list(private.arguments(divisor.node).values())[1:] != [1, None]:
        return None
    if not ((count := fusions.get(divisor.node.all_input_nodes[0])) and count.scatter and _is_plain_sum(count)):
        return None
    is_count = nodes.constant(count.scatter.source) == 1 and divisor.spans == (Span((total.rows,)),)
    is_count &= count.cone.identity(count.key) == total.cone.identity(total.key)
    is_alike = same_shape(value(quotient).shape, value(total.node).shape) and value(quotient).is_contiguous()
    return quotient if is_count and is_alike and value(quotient).dtype == value(total.node).dtype else None


def _is_plain_sum(fusion: Fusion) -> bool:
    if not (scatter := fusion.scatter) or scatter.base or fusion.reduce != "sum":
        return False
    return scatter.given.get("alpha", 1) == 1 and "mask" not in scatter.given


def _summed(node: Node, facts: Facts) -> tuple[int, ...]:
    """The dimensions that it adds up, if it is a sum of floats that may come from a lookup, or a mean of so many."""
    is_sum = name_of(node) in SUMS if facts.is_eager else name_of(node) == "sum"
    if not is_sum or (source := node.all_input_nodes[0]) not in facts.looking_up:
        return ()
    shape = value(source).shape
    if not (shape and all(pointwise.float_type(value(one).dtype) for one in (node, source))):
        return ()
    dims = tuple(sorted(dim % len(shape) for dim in private.arguments(node).get("dim") or range(len(shape))))
    return dims if name_of(node) == "sum" or all(isinstance(shape[dim], int) for dim in dims) else ()


def _share(term: Term, node: Node, dims: tuple[int, ...]) -> Term:
    """What it adds to a sum or to a mean."""
    if name_of(node) == "sum":
        return term
    shape = value(node.all_input_nodes[0]).shape
    return _maths(node).div(term, prod(shape[dim] for dim in dims))


def _maths(node: Node) -> Maths:
    return Maths(FLOAT64 if value(node).dtype == torch.float64 else FLOAT32)


def _best_key(cone: Cone, term: Term, sorted_anyway: Container[Hashable]) -> Index | None:
    """The order in which to visit entries that no index reduces."""
    widths, indices = _lookups(cone, {n: cone.operands[n] for n in numbers_read(term)})
    best = max(widths, key=lambda identity: (widths[identity], identity in sorted_anyway), default=None)
    return indices.get(best)


def _lookups(cone: Cone, operands: Mapping[int, Operand]) -> tuple[Counter[Hashable], dict[Hashable, Index]]:
    """For each index, the bytes that an entry reads through it. It wraps only if every use of it does."""
    widths: Counter[Hashable] = Counter()
    indices: dict[Hashable, Index] = {}
    for tensor, lookup in operands.values():
        if lookup:
            identity = cone.identity(lookup.by)
            widths[identity] += cone.row_bytes(tensor)
            if identity not in indices or not lookup.by.wraps:
                indices[identity] = lookup.by
    return widths, indices


def _require_plain(node: Node, facts: Facts) -> None:
    result = value(node)
    if not result.dim() or not facts.estimate(result.shape):
        raise Unfit("its result has no rows")
    lengths, strides = ([facts.estimate([size]) for size in sizes] for sizes in (result.shape, result.stride()))
    dense = dense_strides(lengths, range(len(lengths)))
    if any(length > 1 and own != other for length, own, other in zip(lengths, strides, dense, strict=True)):
        raise Unfit("its result is not contiguous")


def _within_limits(fusion: Fusion, facts: Facts) -> Fusion:
    if not all(0 < facts.estimate([size]) < MAX_IDS for size in fusion.counts):
        raise Unfit("it has no entries, or too many for 32-bit ids")
    return fusion


def _unwidened(node: Node) -> Node:
    while nodes.is_widening(node):
        node = node.all_input_nodes[0]
    return node
