"""Pulling a reduction's *cone*, the lookups and pointwise operations that feed it, into one term.

Note [Where a cone stops]
Its leaves are the term's operands, and have to be stored. So it goes on as far as it can, and stops only at a value

- that no term can hold, as a product of matrices or a random number, or that would make the term too large;
- that the graph returns, or that is made from a tensor which the graph overwrites;
- that is narrower than the term, as attention scores are: working it out again for every feature costs more;
- that takes less memory than its own leaves would, as a mask that is saved for the backward pass does;
- that is tested for equality, as in a maximum's gradient, and whose last bit may depend on who works it out.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from restride.fuser import nodes, pointwise, private
from restride.fuser.axes import Axis, Placed, Span, Spans, axes_of, behind_view, broadcast, finest
from restride.fuser.facts import SCATTERS, Facts
from restride.fuser.nodes import Size, is_tensor, name_of, value
from restride.ir.dtypes import FLOAT32, accumulator
from restride.ir.terms import Apply, Read, Real, Term

MAX_OPERANDS, MAX_TERM, MAX_DEPTH = 8, 96, 64
IDS = (torch.int32, torch.int64)  # and not a mask
EXACT = ("abs", "maximum", "minimum", "equal", "less", "at_most", "where")
ROUNDED_ONCE = ("add", "sub", "mul", "cast")


class Index(NamedTuple):
    ids: Placed
    bound: Size
    wraps: bool  # a negative id counts from the end


class Lookup(NamedTuple):
    by: Index
    rows: Axis  # of the table
    result: Placed


class Operand(NamedTuple):
    tensor: Placed
    lookup: Lookup | None = None  # without one it has a row for each entry, or one for all


class Cone:
    """Of one reduction, over these axes. Its terms read `operands` by number, and may leave some of them unread."""

    def __init__(self, facts: Facts, entries: tuple[Axis, ...], features: tuple[Axis, ...], root: Node) -> None:
        self._facts, self._entries, self._features, self._root = facts, entries, features, root
        self.operands: list[Operand] = []
        self._terms: dict[Placed, Term] = {}
        self._numbers: dict[Hashable, int] = {}
        self._depth = 0

    @property
    def entries(self) -> tuple[Axis, ...]:
        return finest(self._entries)

    @property
    def features(self) -> tuple[Axis, ...]:
        return finest(self._features)

    def term(self, placed: Placed) -> Term:
        if placed not in self._terms:
            self._depth += 1
            pulled = self._pulled(placed) if self._depth <= MAX_DEPTH else None
            self._depth -= 1
            self._terms[placed] = pulled or self._read(Operand(placed))
        return self._terms[placed]

    def applied(self, placed: Placed) -> Term | None:
        """A pointwise operation, on its operands' terms."""
        return pointwise.term_for(placed.node, lambda one: self.term(_operand(one, placed.spans)))

    def lookup(self, placed: Placed) -> Operand | None:
        """If it reads a row of a table for each entry."""
        (node, spans), name = placed, name_of(placed.node)
        if name not in nodes.LOOKUPS or not self._facts.is_wanted(node):
            return None
        table, *_ = (given := private.arguments(node)).values()
        if not value(table).dim():
            return None
        if name in ("index", "_unsafe_index"):
            if (single := single_index(given["indices"])) is None:
                return None
            dim, ids = single
        else:
            dim, ids = given.get("dim", 0) % value(table).dim(), given.get("index") or given["indices"]
        rank = 1 if name in ("gather", "index_select") else value(ids).dim()
        before, own, after = spans[:dim], spans[dim : dim + rank], spans[dim + rank :]
        if value(ids).dim() != len(own := spans if name == "gather" else own):
            return None
        if not (found := self.ids(Placed(ids, own))) or set(axes_of((*before, *after))) & set(self.entries):
            return None
        rows = Axis(value(table).shape[dim])
        index = Index(found, rows.length, nodes.wraps(node))
        return Operand(Placed(table, (*before, Span((rows,)), *after)), Lookup(index, rows, placed))

    def ids(self, placed: Placed) -> Placed | None:
        """The same ids behind any views and widening casts, if they vary with the entries alone."""
        if value(placed.node).dtype not in IDS or value(placed.node).device != value(self._root).device:
            return None
        while not self._facts.reads_written(node := placed.node):
            if nodes.is_widening(node) and value(source := node.all_input_nodes[0]).dtype in IDS:
                placed = Placed(source, placed.spans)
            elif behind := behind_view(placed):
                placed = behind
            else:
                break
        strides = zip(placed.spans, value(node).stride(), strict=True)
        placed = Placed(node, tuple(Span() if nodes.same(stride, 0) else span for span, stride in strides))
        return placed if placed.axes and set(placed.axes) <= set(self.entries) else None

    def identity(self, index: Index) -> Hashable:
        """The same for the indices that one sort can serve, in any cone of the graph."""
        spans = tuple((span.start, *map(self.entries.index, finest(span.axes))) for span in index.ids.spans)
        sizes = map(private.expression, (index.bound, *(axis.length for axis in self.entries)))
        return self._facts.numbers[index.ids.node], spans, *sizes

    def row_bytes(self, tensor: Placed) -> int:
        """A symbolic number has none."""
        lengths = (axis.length for axis in tensor.axes if axis in self.features)
        return self._facts.estimate(lengths) * value(tensor.node).itemsize if is_tensor(tensor.node) else 0

    def is_narrow(self, tensor: Placed) -> bool:
        return not set(self.features) <= set(tensor.axes)

    def has_entries(self, tensor: Placed) -> bool:
        return not set(self.entries).isdisjoint(tensor.axes)

    def _pulled(self, placed: Placed) -> Term | None:
        """See Note [Where a cone stops]."""
        node = placed.node
        if not is_tensor(node):
            return None
        if (number := nodes.constant(node)) is not None:
            return _constant(number, node)
        if not self.has_entries(placed) or self._facts.reads_written(node) or _is_returned(node):
            return None
        if behind := behind_view(placed):
            return self.term(behind)
        if operand := self.lookup(placed):
            return self._read(operand) if pointwise.float_type(value(node).dtype) else None
        term = self.applied(placed)
        return term if term and self._is_better_pulled(placed, term) else None

    def _is_better_pulled(self, placed: Placed, term: Term) -> bool:
        facts, node, parts = self._facts, placed.node, list(parts_of(term))
        operands = [self.operands[number] for number in numbers_read(term)]
        roundings = sum(map(_roundings, parts))
        if len(parts) > MAX_TERM or len(operands) > MAX_OPERANDS:
            return False
        if self.is_narrow(placed):
            return len(operands) < 2 and all(not isinstance(one, Apply) or one.operation == "cast" for one in parts)
        if roundings > (facts.is_eager or value(node).itemsize >= 4) and _must_agree(node):
            return False
        stored = [one.tensor for one in operands if not one.lookup and self.has_entries(one.tensor)]
        stored = [one for one in stored if not self.is_narrow(one)]
        if self._root in facts.backward and node not in facts.backward:
            stored = [one for one in stored if not facts.is_saved(one.node)]
        elif not facts.is_stored(node):
            stored = [one for one in stored if not facts.is_stored(one.node)]
        return sum(map(self.row_bytes, stored)) <= self.row_bytes(placed)

    def _read(self, operand: Operand) -> Term:
        (node, spans), lookup = operand
        key: Hashable = self._facts.numbers[node], tuple(s for s in spans if not lookup or lookup.rows not in s.axes)
        if lookup:
            ids, _, wraps = lookup.by
            key = key, spans.index(Span((lookup.rows,))), self._facts.numbers[ids.node], ids.spans, wraps
        if key not in self._numbers:
            self._numbers[key] = len(self.operands)
            self.operands.append(operand)
        return Read(self._numbers[key])


def single_index(indices: list[Node | None]) -> tuple[int, Node] | None:
    """The dimension that it indexes, and the index, if there is no other."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 else None


def parts_of(term: Term) -> Iterator[Term]:
    yield term
    for operand in term.operands if isinstance(term, Apply) else ():
        yield from parts_of(operand)


def numbers_read(term: Term) -> list[int]:
    return list(dict.fromkeys(part.source for part in parts_of(term) if isinstance(part, Read)))


def _operand(node: Node, spans: Spans) -> Placed:
    """It may be a symbolic number."""
    return broadcast(node, spans) if is_tensor(node) else Placed(node, ())


def _constant(number: float, node: Node) -> Term | None:
    dtype = value(node).dtype
    if dtype != value(nodes.viewed(node)).dtype:
        return None
    if own := pointwise.float_type(dtype):
        real = Real(repr(float(number)), accumulator(own))
        return pointwise.rounded(real, own) if own.size < 4 and number else real
    return Real(repr(float(bool(number))), FLOAT32) if dtype.itemsize == 1 and number in (0, 1) else None


def _roundings(part: Term) -> int:
    """One rounding is the same everywhere. Two may be contracted into one, and other functions are approximate."""
    if not isinstance(part, Apply) or part.operation in EXACT:
        return 0
    return 1 if part.operation in ROUNDED_ONCE else 2


def _is_returned(node: Node) -> bool:
    return not nodes.is_view(node) and any(user.op == "output" for user in nodes.readers(node))


def _must_agree(node: Node) -> bool:
    """A compiler keeps 16-bit values in fp32 where it can. So an extreme of those must not be of other ones."""
    if nodes.is_compared(node):
        return True
    readers = nodes.readers(node)
    reductions = [private.arguments(one).get("reduce") for one in readers if name_of(one) in SCATTERS]
    return value(node).itemsize < 4 and len(readers) > 1 and not {"amax", "amin"}.isdisjoint(reductions)
