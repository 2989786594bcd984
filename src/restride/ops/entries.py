"""Building nodes over entries that lie in segments. What bags, groups and sparse matrices share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from restride.errors import Unsupported
from restride.ir.arithmetic import INT32_LIMIT, dense_strides
from restride.ir.dtypes import INT32, DType
from restride.ir.nodes import EdgeMap, Output, OverSegments, Partition, SegmentReduce
from restride.ir.reduction import Reduction, Update
from restride.ir.terms import Read, Row, Term
from restride.ir.views import ZEROS, Index, Segments, View
from restride.ops.operand import Lowering, Operand, require, require_index
from restride.symbolic.tracer import largest

Over = TypeVar("Over", bound=OverSegments)

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
HIDING_LAUNCHES = 256
SERIAL_STEP_BYTES = 4096  # what one more dependent load costs PyTorch


@dataclass
class Entries:
    """The first axis of `shape` runs over them. Each node takes the sources that were `read` since the last."""

    shape: tuple[int, ...]
    keys: Index
    segments: Segments | None = None
    neighbours: Index | None = None
    padding: int | None = None
    _read: list[tuple[View, Row | int]] = field(default_factory=list, init=False)

    def without_features(self) -> "Entries":
        return replace(self, shape=self.shape[:1])

    def read(self, source: Operand | View, row: Row | int) -> Term:
        """It has the leading axes, and is the same along the others."""
        self._read.append((self.spread(source), row))
        return Read(len(self._read) - 1)

    def spread(self, tensor: Operand | View) -> View:
        view = tensor if isinstance(tensor, View) else tensor.array()
        return view.strided((*view.strides, *(0,) * (len(self.shape) - len(view.strides))))

    def output(self, target: Operand | View, term: Term, reduction: Reduction) -> Output:
        """A key without entries gets 0, or a joint reduction's total of nothing."""
        view = self.spread(target)
        return Output(view, term, Update(reduction, include_self=False), view._replace(slot=ZEROS))

    def by_key(self, lowering: Lowering | None, dtype: DType) -> View:
        """Scratch with a row for each key. Without a lowering, a target that is not stored."""
        shape = (self.keys.lengths[0], *self.shape[1:])
        strides = dense_strides(shape, range(len(shape)))
        return lowering.scratch(dtype, shape[0] * strides[0], strides) if lowering else View(ZEROS, dtype, strides)

    def reduced(self, *outputs: Output) -> SegmentReduce:
        return self._node(SegmentReduce, outputs)

    def mapped(self, target: Operand, term: Term) -> EdgeMap:
        return self._node(EdgeMap, [Output(self.spread(target), term, Update("sum", include_self=False))])

    def _node(self, kind: type[Over], outputs: Sequence[Output]) -> Over:
        read, self._read = self._read, []
        keys = self.keys._replace(view=self.spread(self.keys.view))
        fields: dict[str, Any] = {"segments": self.segments, "neighbours": self.neighbours, "padding": self.padding}
        sources, rows = tuple(view for view, _ in read), tuple(row for _, row in read)
        return kind(self.shape, 0, (keys,), tuple(outputs), sources, rows=rows, **fields)


def ids_below(ids: Operand, bound: int, ignored: int | None = None) -> Index:
    require_index(ids)
    require(ids.rank == 1 and bound > 0, "the ids have several axes, or there is nothing for them to name")
    if bound >= INT32_LIMIT:
        raise Unsupported("the ids count over 2**31 rows or more")
    return Index(ids.array(), (bound,), ignored=ignored)


def partitioned(
    lowering: Lowering,
    shape: tuple[int, ...],
    starts: Operand,
    count: int,
    covers: bool,
    keys: Operand | bool = True,
    lengths: Operand | None = None,
) -> Entries:
    """Entries in so many consecutive segments; see `Partition`.

    `keys` and `lengths` may be results that want those. A reduction alone needs no `keys`, which take a pass to write.
    """
    require_index(starts)
    require(
        starts.rank == 1 and starts.shape[0] >= count + (not covers), "the offsets are too few, or have several axes"
    )
    require_some(count, *shape)
    if isinstance(keys, Operand):
        numbers = keys.array().strided(())
    else:
        numbers = lowering.scratch(INT32, shape[0]) if keys else View(ZEROS, INT32, ())
    segments = Segments(numbers, None, lowering.scratch(INT32, count + 1))
    lowering.nodes.append(
        Partition(shape[:1], starts.array(), count, covers, segments, lengths and lengths.array().strided(()))
    )
    return Entries(shape, Index(numbers.strided((1,)), (count,), trusted=True), segments)


def worth(nbytes: int, entries: int, segments: int) -> int:
    """What a call on consecutive segments counts as against `min_bytes`.

    PyTorch walks each segment in turn, in one launch. On short ones of equal length that is near the floor, so only a
    call that hides our further launches is sure to gain, or one whose segments are long on average.
    """
    return largest(nbytes // HIDING_LAUNCHES, entries // largest(segments, 1) * SERIAL_STEP_BYTES)


def require_some(*lengths: int) -> None:
    if 0 in lengths:
        raise Unsupported("an empty tensor")


def require_floats(first: Operand, *others: Operand | None) -> None:
    require(first.dtype in FLOATS, "the dtype is not a real float")
    require(all(other is None or other.dtype == first.dtype for other in others), "the dtypes differ")
