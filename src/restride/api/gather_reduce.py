"""`gather_reduce` and `Segments`, with the rules for their arguments."""

import operator
from typing import Any, Literal, cast

import torch
from torch import Tensor

from restride.fused import steps
from restride.fused.contraction import Factor, Form, Graph, contract
from restride.integrations.force import require_plain
from restride.integrations.graph_operators import define_composite, is_recording
from restride.ir.arithmetic import INT32_LIMIT
from restride.ops.contract import sort_length
from restride.ops.entries import FLOATS
from restride.runtime import private

REDUCTIONS = ("sum", "mean", "amax", "amin")
SHORT_FLOATS = (torch.float16, torch.bfloat16)


class Segments:
    """An index, checked and sorted once, for `gather_reduce` and its kin to take in its place. It copies the ids.

    Args:
        target: 1-D ids, int32 or int64, from 0 to `size` - 1.
        size: the number of rows that the ids refer to: the result's, or for a `source` those of `x`.
    """

    __module__ = "restride"  # which is what a saved one names

    def __init__(self, target: Tensor, size: int) -> None:
        self._size = as_integer("size", size)
        self._sorted = torch.ops.restride.segments(as_tensor("target", target), self._size)
        # Not a slice: where the length depends on values, torch.compile would lose sight of it behind a minimum.
        self._ids: Tensor = self._sorted.as_strided(target.shape, (1,))

    @property
    def size(self) -> int:
        return self._size

    def __len__(self) -> int:
        return self._ids.shape[0]

    def __repr__(self) -> str:
        return f"Segments({len(self)} ids, size={self._size}, device='{self._ids.device}')"

    def __reduce__(self) -> tuple[Any, ...]:
        """Saved as its arguments and sorted again, so that no file depends on how a sort is laid out."""
        return Segments, (self._ids.clone(), self._size)


def gather_reduce(
    x: Tensor,
    source: Tensor | Segments | None,
    target: Tensor | Segments,
    size: int | None = None,
    weight: Tensor | None = None,
    reduce: Literal["sum", "mean", "amax", "amin"] = "sum",
) -> Tensor:
    """Row `t` reduces `weight[e] * x[source[e]]` over the edges `e` with `target[e] == t`, and is 0 without any.

    Args:
        x: floats, with any trailing shape. The result has that shape and this dtype.
        source: the row of `x` that each edge reads; None means row `e`. `Segments` spare the backward pass its sort.
        target: the row of the result that each edge goes to. `Segments` spare this call its sort.
        size: the number of rows of the result. `Segments` know theirs.
        weight: for each edge a number, or one for each point of the leading feature axes of `x`.
        reduce: a mean divides by the number of edges, whatever their weights.
    """
    x, weight = as_tensor("x", x), None if weight is None else as_tensor("weight", weight)
    if size is None and isinstance(target, Segments):
        size = target.size
    if not isinstance(reduce, str):
        raise TypeError(f"argument 'reduce' must be a str, not {type(reduce).__name__}")
    source_ids, source_sorted = (None, None) if source is None else ids_and_sorted("source", source)
    target_ids, target_sorted = ids_and_sorted("target", target)
    arguments = x, source_ids, target_ids, as_integer("size", size), weight, reduce, source_sorted, target_sorted
    return cast(Tensor, (torch.ops.restride.gather_reduce if is_recording() else _gather_reduce)(*arguments))


def as_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"argument {name!r} must be a Tensor, not {type(value).__name__}")
    return value


def as_integer(name: str, value: Any) -> int:
    if type(value) in (int, torch.SymInt):  # a traced size stays open
        return cast(int, value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"argument {name!r} must be an int, not {type(value).__name__}")
    return operator.index(value)


def ids_and_sorted(name: str, index: Tensor | Segments) -> tuple[Tensor, Tensor | None]:
    if isinstance(index, Segments):
        return index._ids, index._sorted
    if not isinstance(index, Tensor):
        raise TypeError(f"argument {name!r} must be a Tensor or restride.Segments, not {type(index).__name__}")
    return index, None


@private.hidden_from_dynamo
def _segments(target: Tensor, size: int) -> Tensor:
    require_plain_or_traced(target)
    _require_ids("target", target)
    require_size_in_range(size)
    return steps.sort(target, size)


@private.hidden_from_dynamo
def _gather_reduce(
    x: Tensor,
    source: Tensor | None,
    target: Tensor,
    size: int,
    weight: Tensor | None = None,
    reduce: str = "sum",
    source_sorted: Tensor | None = None,
    target_sorted: Tensor | None = None,
) -> Tensor:
    require_plain_or_traced(x, source, target, weight)
    if reduce not in REDUCTIONS:
        raise ValueError(f"argument 'reduce' must be one of {', '.join(map(repr, REDUCTIONS))}, not {reduce!r}")
    if x.dtype not in FLOATS:
        raise TypeError(f"argument 'x' must be float16, bfloat16, float32 or float64, not {x.dtype}")
    if not (shape := x.shape):
        raise ValueError("argument 'x' must have an axis of rows, and is 0-d")
    device = x.device
    for name, tensor in (("source", source), ("target", target), ("weight", weight)):
        if tensor is not None and tensor.device != device:
            raise ValueError(f"argument {name!r} is on {tensor.device}, and 'x' is on {device}")
    _require_ids("target", target)
    edges = target.shape[0]
    if source is None:
        _require_edges("x", x, edges, "without a 'source', ")
    else:
        _require_ids("source", source)
        _require_edges("source", source, edges)
        if not private.holds(shape[0] < INT32_LIMIT):
            raise ValueError(f"argument 'x' must have fewer than 2**31 rows, not {shape[0]}")
    require_sorted_size("source", source_sorted, edges, shape[0], "the number of rows of 'x'")
    require_sorted_size("target", target_sorted, edges, size, "'size'")

    factors = [Factor("edge" if source is None else "source", x)]
    if weight is not None:
        factors.append(Factor("edge", _fitting_weight(weight, x, edges)))
    reduce = REDUCTIONS[REDUCTIONS.index(reduce)]  # a subclass of str may print as anything
    target_sorted = _segments(target, size) if target_sorted is None else target_sorted
    graph = Graph(target_sorted, source if source_sorted is None else source_sorted, source_sorted is not None, edges)
    return contract(graph, Form("target", (size, *shape[1:]), x.dtype), factors, reduce=reduce)


def _fitting_weight(weight: Tensor, x: Tensor, edges: int) -> Tensor:
    if (rank := weight.dim()) != 1 and not (1 < rank <= x.dim() and weight.shape[1:] == x.shape[1:rank]):
        expected = " or ".join(str([edges, *x.shape[1:end]]) for end in range(1, x.dim() + 1))
        raise ValueError(f"argument 'weight' must have the shape {expected}, not {list(weight.shape)}")
    _require_edges("weight", weight, edges)
    if weight.dtype == x.dtype or (weight.dtype == torch.float32 and x.dtype in SHORT_FLOATS):
        return weight
    if weight.dtype in SHORT_FLOATS and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type):
        return weight.float()
    allowed = f"{x.dtype}, as 'x' is{', or torch.float32' * (x.dtype in SHORT_FLOATS)}"
    raise TypeError(f"argument 'weight' must be {allowed}, not {weight.dtype}")


def require_plain_or_traced(*arguments: Tensor | None) -> None:
    if not private.has_modes():
        require_plain(arguments)


def _require_ids(name: str, ids: Tensor) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"argument {name!r} must be int32 or int64, not {ids.dtype}")
    if ids.dim() != 1:
        raise ValueError(f"argument {name!r} must be 1-D, not of shape {list(ids.shape)}")


def _require_edges(name: str, tensor: Tensor, edges: int, context: str = "") -> None:
    if not private.holds(tensor.shape[0] == edges):
        raise ValueError(f"{context}argument {name!r} must be as long as 'target', {edges}, not {tensor.shape[0]}")


def require_size_in_range(size: int) -> None:
    if not (private.holds(size >= 0) and private.holds(size < INT32_LIMIT)):
        raise ValueError(f"argument 'size' must be from 0 to 2**31 - 1, not {size}")


def require_sorted_size(name: str, kept: Tensor | None, edges: int, size: int, what: str) -> None:
    if kept is not None and not private.holds(kept.shape[0] == sort_length(edges, size)):
        own = kept.shape[0] - sort_length(edges, 0)
        raise ValueError(f"argument {name!r} is Segments of size {own}, and {what} is {size}")


define_composite("segments(Tensor target, SymInt size) -> Tensor", _segments)
define_composite(
    'gather_reduce(Tensor x, Tensor? source, Tensor target, SymInt size, Tensor? weight=None, str reduce="sum", '
    "Tensor? source_sorted=None, Tensor? target_sorted=None) -> Tensor",
    _gather_reduce,
)
