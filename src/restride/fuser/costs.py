"""The cost rule: which reductions beat a compiler's own code, once their sorts are paid for.

That code is one kernel with the whole cone in it, which ends in an atomic for each element. Costs are in the bytes that
a large copy moves in the same time, as measured on an H200, and sizes are those of the call that is being traced.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable
from math import inf
from typing import Literal

import torch

from restride.backends.profile import MIB, Backend
from restride.fuser.cones import IDS, Operand
from restride.fuser.facts import BY_ELEMENT, PUTS, Facts
from restride.fuser.nodes import name_of, value
from restride.fuser.reductions import Fusion, Scatter
from restride.ir.terms import Read
from restride.runtime.settings import least_bytes

Route = Literal["left", "widened", "served"]

ATOMIC, CACHED_ATOMIC, LEAST_ATOMIC = 12, 8, 90  # an element; one of a result that the cache holds; a row, at least
QUEUED = 7500  # an atomic that waits for the one before it, on the same sector
CALL, ENTRY, KEY = 100 * MIB, 120, 250  # a node's launches, and its bookkeeping for each entry and each key
SORT, SORTED_ENTRY = 250 * MIB, 130
PYTHON = 4  # times the fixed costs, where there is no fast path
CACHED, REREAD = 0.4, 0.2  # what a row costs from the cache, and one that the entry before has just read
NARROW_BYTES = 64  # for each entry, that a node may add to the graph's memory; or else half of its terms
WIDENING = 8  # for each element of a 16-bit result that is summed in fp32
SERVED = 0.6  # our scatter's share of the atomics' cost, on terms that are stored

ALONG_FIBERS, UNREPAID = "its index runs along the contiguous axis", "it would not repay a sort of its ids"


class Costs:
    def __init__(self, facts: Facts, backend: Backend, min_bytes: int | None) -> None:
        self._facts, self._backend = facts, backend
        self._min_bytes = least_bytes(backend, min_bytes)
        self._host = 1 if backend.toolchain.driver else PYTHON

    def refusals(self, fusions: Collection[Fusion]) -> dict[Fusion, str]:
        """Why not each of those that are not to be fused."""
        # Where nothing stores a 16-bit term's operands, the compiler leaves them unrounded, and finds no tie at all.
        needed = [one for one in fusions if one.scatter and one.scatter.seeks_ties and value(one.node).itemsize < 4]
        found = {fusion: self._refusal(fusion) for fusion in fusions if fusion not in needed}
        gains: dict[Hashable, float] = defaultdict(float, {key: inf for one in needed for key in one.sorted})
        for fusion in [fusion for fusion, refusal in found.items() if not refusal and self._min_bytes is None]:
            key, *further = fusion.sorted
            if (gain := self._rival(fusion) - self._own(fusion) - len(further) * self._sort(fusion)) > 0:
                gains[key] += gain
            else:
                found[fusion] = "it would be no faster"
        for fusion in [fusion for fusion, refusal in found.items() if not refusal and self._min_bytes is None]:
            if gains[next(iter(fusion.sorted))] < self._sort(fusion):
                found[fusion] = UNREPAID
        return {fusion: refusal for fusion, refusal in found.items() if refusal}

    def route(self, scatter: Scatter) -> Route:
        """For one that is not fused. A 16-bit sum must not be left to atomics, which would round at every step."""
        if _reaches_pytorch(scatter):
            return "left"
        result = value(scatter.node)
        entries, bins = self._facts.estimate(value(scatter.source).shape), self._facts.estimate(result.shape)
        if self._min_bytes is None:
            is_ahead = self._served(scatter) < self._atomics(scatter)
        else:
            is_ahead = self._served(scatter) < inf and entries * result.itemsize >= self._min_bytes
        if is_ahead or result.itemsize >= 4:
            return "served" if is_ahead else "left"
        return "widened" if WIDENING * bins <= SORT * self._host + ATOMIC * entries else "served"

    def _atomics(self, scatter: Scatter, queue: bool = True) -> float:
        """They `queue` where the result has few sectors, even if the ids are spread evenly."""
        result, estimate = value(scatter.node), self._facts.estimate
        entries, row = estimate(value(scatter.source).shape), max(estimate(result.shape[scatter.dim + 1 :]), 1)
        if name_of(scatter.node) in BY_ELEMENT and scatter.ids and estimate(value(scatter.ids).stride()[-1:]):
            row = 1
        per_sector = max(self._backend.hardware.sector_bytes // (row * result.itemsize), 1)
        bins = max(estimate(result.shape), 1)
        each = CACHED_ATOMIC if bins * result.itemsize <= self._backend.cache_bytes else ATOMIC
        spread = entries * max(each, LEAST_ATOMIC / row) + 2 * min(entries, bins) * result.itemsize
        return max(spread, queue * QUEUED * per_sector * entries / bins)

    def _served(self, scatter: Scatter) -> float:
        """Our `index_put` has to repeat, and so always sorts. It is no gain."""
        if not (name_of(scatter.node) in BY_ELEMENT or scatter.is_index_add):
            return inf
        source, facts = value(scatter.source), self._facts
        stored = 0 if facts.is_stored(scatter.source) else 2 * facts.estimate(source.shape) * source.itemsize
        is_too_much = stored > 2 * NARROW_BYTES * facts.estimate(source.shape[: scatter.dim + 1])
        own = 2 * CALL * self._host + SERVED * self._atomics(scatter, queue=False) + 2 * stored
        return inf if is_too_much and self._min_bytes is None else own

    def _refusal(self, fusion: Fusion) -> str:
        cone, scatter, count = fusion.cone, fusion.scatter, self._count(fusion)
        if self._min_bytes is not None:
            return "below min_bytes" * (count * self._width(fusion) * value(fusion.node).itemsize < self._min_bytes)
        if scatter and scatter.base and self._facts.is_guessed(axis.length for axis in cone.entries):
            return "it may update only a few rows, since their number depends on values"
        if scatter and self._is_along_fibers(scatter):
            return ALONG_FIBERS
        if scatter and _reaches_pytorch(scatter):  # on stored terms
            return ""
        unstored = sum(self._unstored(fusion, operand) for operand in fusion.operands.values())
        allowed = count * max(self._width(fusion) * value(fusion.node).itemsize // 2, NARROW_BYTES)
        return "a tensor would have to be stored for it" * (unstored > allowed)

    def _is_along_fibers(self, scatter: Scatter) -> bool:
        result = value(scatter.node)
        fibers, row = (
            self._facts.estimate(own) for own in (result.shape[: scatter.dim], result.shape[scatter.dim + 1 :])
        )
        return fibers > 1 and row * result.itemsize < self._backend.hardware.sector_bytes

    def _rival(self, fusion: Fusion) -> float:
        count, width, scatter = self._count(fusion), self._width(fusion), fusion.scatter
        rows = sorted(self._row(fusion, operand, in_order=False) for operand in fusion.operands.values())
        if not scatter:
            return count * sum(rows)
        result, atomics = value(fusion.node), self._atomics(scatter, queue=not _reaches_pytorch(scatter))
        bins = self._facts.estimate(result.shape)
        if _reaches_pytorch(scatter):  # which is ours too, but on stored terms, and with a sort of its own
            stored = 0 if self._facts.is_stored(scatter.source) else count * width * result.itemsize
            sorted_alone = self._sort(fusion) + self._own(fusion) + stored
            on_atomics = CALL * self._host + atomics + 3 * bins * result.itemsize
            alone = sorted_alone if torch.are_deterministic_algorithms_enabled() else min(sorted_alone, on_atomics)
            reading = count * sum(rows) * bool(stored)
            return reading + stored + alone + (reading + atomics) * bool(fusion.exponentials)
        widening = min(WIDENING * bins, self._sort(fusion) + CALL * self._host) if result.itemsize < 4 else 0
        reading, filling = count * sum(rows[:-1]), 0 if scatter.base else bins * result.itemsize  # atomics hide one row
        return min(atomics + widening, self._served(scatter)) + reading + filling

    def _own(self, fusion: Fusion) -> float:
        operands, result = fusion.operands.values(), value(fusion.node)
        rows = sum(self._row(fusion, operand, in_order=True) for operand in operands)
        passes = 0 if not fusion.scatter else 2 if fusion.scatter.base else 1
        stored = sum(self._unstored(fusion, operand) for operand in operands)
        written = passes * self._facts.estimate(result.shape) * result.itemsize
        written += KEY * self._facts.estimate([fusion.key.bound]) * bool(passes)
        return CALL * self._host + self._count(fusion) * (ENTRY + rows) + stored + written

    def _sort(self, fusion: Fusion) -> int:
        each = SORTED_ENTRY * (1 if self._backend.toolchain.inline_ptx else 2)
        return SORT * self._host + each * self._count(fusion)

    def _row(self, fusion: Fusion, operand: Operand, in_order: bool) -> float:
        """What reading it costs each entry."""
        (tensor, lookup), cone = operand, fusion.cone
        nbytes = max(cone.row_bytes(tensor), self._backend.hardware.sector_bytes)
        if not lookup:
            return nbytes * cone.has_entries(tensor)
        rows = self._facts.estimate([lookup.rows.length])
        share = max(1 - self._backend.cache_bytes / (rows * nbytes), CACHED)
        if in_order and cone.identity(lookup.by) == cone.identity(fusion.key):
            share = min(share, max(rows / self._count(fusion), REREAD))
        return nbytes * share

    def _unstored(self, fusion: Fusion, operand: Operand) -> int:
        """The bytes of it that the compiler would have worked out as it went."""
        (tensor, lookup), cone = operand, fusion.cone
        if not tensor.axes or self._facts.is_stored(tensor.node):
            return 0
        rows = self._facts.estimate([lookup.rows.length]) if lookup else self._count(fusion) * cone.has_entries(tensor)
        return rows * cone.row_bytes(tensor)

    def _count(self, fusion: Fusion) -> int:
        return self._facts.estimate(axis.length for axis in fusion.cone.entries)

    def _width(self, fusion: Fusion) -> int:
        return self._facts.estimate(axis.length for axis in fusion.cone.features)


class EagerCosts(Costs):
    """Against an operator at a time, which stores every term, and whose scatters the drop-in serves.

    The caller has found the call large enough. A node that spares wide rows repays its sort, and others only share one.
    """

    def refusals(self, fusions: Collection[Fusion]) -> dict[Fusion, str]:
        if self._min_bytes is not None:
            return {}
        found = {one: ALONG_FIBERS for one in fusions if one.scatter and self._is_along_fibers(one.scatter)}
        fit = [fusion for fusion in fusions if fusion not in found]
        made = {identity for fusion in fit if self._spares_rows(fusion) for identity in fusion.sorted}
        return found | {one: UNREPAID for one in fit if not made.issuperset(one.sorted)}

    def route(self, scatter: Scatter) -> Route:
        return "left"

    def _spares_rows(self, fusion: Fusion) -> bool:
        is_stored = isinstance(fusion.term, Read) and not any(one.lookup for one in fusion.operands.values())
        return not is_stored and self._width(fusion) * value(fusion.node).itemsize >= NARROW_BYTES


def _reaches_pytorch(scatter: Scatter) -> bool:
    """Whether the compiled graph would call the operator itself, which the drop-in then serves."""
    if name_of(scatter.node) in PUTS:
        is_lowered = all(value(one).dtype in IDS for one in scatter.given["indices"] if one)
    else:
        is_lowered = name_of(scatter.node) in BY_ELEMENT and scatter.reduce == "sum"
    return not is_lowered or torch.are_deterministic_algorithms_enabled()
