"""Softmax and its kin over the groups that an index makes, with the rules for their arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from restride.api.gather_reduce import (
    Segments,
    as_integer,
    as_tensor,
    ids_and_sorted,
    require_plain_or_traced,
    require_size_in_range,
    require_sorted_size,
)
from restride.fused import groups
from restride.fused.grouping import Grouping
from restride.fused.groups import Groups
from restride.integrations.graph_operators import define_composite, is_recording
from restride.ops.entries import FLOATS
from restride.ops.scalars import INTEGERS
from restride.runtime import private


def scatter_softmax(x: Tensor, index: Tensor | Segments, dim: int = 0, size: int | None = None) -> Tensor:
    """The softmax of each group of entries along `dim` that have one id.

    Args:
        x: floats. The result has their shape and dtype.
        index: 1-D ids that lie along `dim`, or ids with the rank of `x` that broadcast to it. `Segments` need no sort.
        size: the number of groups. By default that of `Segments`, or the largest id plus one, which waits for it.
    """
    return cast(Tensor, _call("scatter_softmax", x, index, dim, size))


def scatter_log_softmax(x: Tensor, index: Tensor | Segments, dim: int = 0, size: int | None = None) -> Tensor:
    """The logarithm of `scatter_softmax`, which stays finite where that rounds to 0."""
    return cast(Tensor, _call("scatter_log_softmax", x, index, dim, size))


def scatter_logsumexp(x: Tensor, index: Tensor | Segments, dim: int = 0, size: int | None = None) -> Tensor:
    """Each group's logsumexp, and -inf for an empty one. The arguments are those of `scatter_softmax`."""
    return cast(Tensor, _call("scatter_logsumexp", x, index, dim, size))


def scatter_std(
    x: Tensor, index: Tensor | Segments, dim: int = 0, size: int | None = None, *, correction: int = 1
) -> Tensor:
    """Each group's standard deviation, which divides by its count less `correction`. It is 0 where that leaves none."""
    return cast(Tensor, _call("scatter_std", x, index, dim, size, as_integer("correction", correction)))


def scatter_max(x: Tensor, index: Tensor | Segments, dim: int = 0, size: int | None = None) -> tuple[Tensor, Tensor]:
    """Each group's maximum, and its position along `dim`: the first of equals, which gets the whole gradient.

    `x` may also be integers. NaN beats any number. An empty group has 0, and the length of `dim` as its position.
    """
    return cast(tuple[Tensor, Tensor], _call("scatter_max", x, index, dim, size))


def scatter_min(x: Tensor, index: Tensor | Segments, dim: int = 0, size: int | None = None) -> tuple[Tensor, Tensor]:
    """As `scatter_max`."""
    return cast(tuple[Tensor, Tensor], _call("scatter_min", x, index, dim, size))


def _call(name: str, x: Tensor, index: Tensor | Segments, dim: int, size: int | None, *options: int) -> Any:
    if size is None and isinstance(index, Segments):
        size = index.size
    elif size is None and torch.compiler.is_compiling():  # a size that no result has must be a step of its own
        size = torch.ops.restride.size_for(as_tensor("index", index))
    given = as_integer("dim", dim), None if size is None else as_integer("size", size)
    arguments: tuple[Any, ...] = as_tensor("x", x), *ids_and_sorted("index", index), *given, *options
    return getattr(torch.ops.restride, name)(*arguments) if is_recording() else _over_groups(name, *arguments)


@private.hidden_from_dynamo
def _over_groups(
    name: str, x: Tensor, index: Tensor, kept: Tensor | None, dim: int, size: int | None, *options: int
) -> Any:
    require_plain_or_traced(x, index)
    is_extreme = name in ("scatter_max", "scatter_min")
    if x.dtype not in FLOATS and not (is_extreme and x.dtype in INTEGERS):
        raise TypeError(f"argument 'x' must be real floats{' or integers' * is_extreme}, not {x.dtype}")
    dim, index = _fitted(x, index, dim)
    size = size_for(index) if size is None else size
    require_size_in_range(size)
    require_sorted_size("index", kept, x.shape[dim], size, "'size'")
    grouping = Grouping.of(x, index, dim, size)
    rows = grouping.rows(x)
    return FUNCTIONS[name](grouping, Groups.of(rows, grouping.ids, grouping.total, kept), rows, *options)


def size_for(index: Tensor) -> int:
    """The largest id plus one. In a graph, it is a size that depends on values."""
    if 0 in index.shape:
        return 0
    size = cast(int, (index.max() + 1).clamp(min=0).item())
    private.holds(size >= 0)
    return size


def _fitted(x: Tensor, index: Tensor, dim: int) -> tuple[int, Tensor]:
    """The axis, and the index with the rank of `x`."""
    if not -x.dim() <= dim < x.dim():
        raise IndexError(f"argument 'dim' is {dim}, and 'x' has {x.dim()} axes")
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"argument 'index' must be int32 or int64, not {index.dtype}")
    if index.device != x.device:
        raise ValueError(f"argument 'index' is on {index.device}, and 'x' is on {x.device}")
    dim, given = dim % x.dim(), list(index.shape)
    if index.dim() == 1:
        index = index.view([index.shape[0] if axis == dim else 1 for axis in range(x.dim())])
    lengths = enumerate(zip(index.shape, x.shape, strict=False))
    if index.dim() != x.dim() or not all((axis != dim and n == 1) or private.holds(n == m) for axis, (n, m) in lengths):
        expected = f"[{x.shape[dim]}], or one with that length along 'dim' that broadcasts to {list(x.shape)}"
        raise ValueError(f"argument 'index' must have the shape {expected}, not {given}")
    return dim, index


def _std(grouping: Grouping, members: Groups, rows: Tensor, correction: int) -> Tensor:
    squares, freedom = groups.squares(members, rows), members.counts(rows.dim()) - correction
    return grouping.as_groups(groups.root((squares / freedom.clamp(min=1)).masked_fill(freedom <= 0, 0)).to(rows.dtype))


def _extreme(kind: str, grouping: Grouping, members: Groups, rows: Tensor) -> tuple[Tensor, Tensor]:
    values, entries = groups.extreme(members, rows, kind)
    return grouping.as_groups(values), grouping.as_positions(entries)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "scatter_softmax": lambda grouping, *given: grouping.as_entries(groups.softmax(*given)),
    "scatter_log_softmax": lambda grouping, *given: grouping.as_entries(groups.log_softmax(*given)),
    "scatter_logsumexp": lambda grouping, *given: grouping.as_groups(groups.logsumexp(*given).to(given[1].dtype)),
    "scatter_std": _std,
    "scatter_max": partial(_extreme, "argmax"),
    "scatter_min": partial(_extreme, "argmin"),
}

define_composite("size_for(Tensor index) -> SymInt", size_for)
for _name in FUNCTIONS:
    _ending = {"std": ", int correction) -> Tensor", "max": ") -> (Tensor, Tensor)", "min": ") -> (Tensor, Tensor)"}
    _schema = (
        f"{_name}(Tensor x, Tensor index, Tensor? kept, int dim, SymInt? size{_ending.get(_name[8:], ') -> Tensor')}"
    )
    define_composite(_schema, partial(_over_groups, _name))
