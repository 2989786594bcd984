"""The registered operators behind the functions. None writes to `out`: each only reads what it holds.

On a device with kernels, floats are reduced in sorted order, so results repeat. CPU tensors take PyTorch's operators.
"""

import math
from typing import Any, Literal, cast

import torch
from torch import Tensor

from restride.api import direct
from restride.api.gather_reduce import gather_reduce
from restride.api.groups import size_for
from restride.fused import groups, steps
from restride.fused.grouping import Grouping
from restride.fused.groups import Groups
from restride.integrations.derivatives import wide
from restride.integrations.graph_operators import define_composite
from restride.ops.entries import FLOATS
from restride.runtime import private
from restride.torch_scatter.checks import checked_ids, checked_offsets

NEGLIGIBLE = 1e-12  # an `eps` that is added to a total of 1 or more


def reduce_by_ids(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    grouping = _grouping(src, index, dim, out, size)
    values, rows = _reduced(grouping, grouping.rows(src), None if out is None else grouping.rows(out.clone()), reduce)
    return grouping.as_groups(values), grouping.as_positions(rows) if reduce in ("min", "max") else rows


def reduce_by_offsets(src: Tensor, offsets: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    dim = _axis(offsets.dim() - 1, src)
    count = max(offsets.shape[-1] - 1, 0)
    ids = _segment_ids(checked_offsets(offsets, src.shape[dim]), src.shape[dim])
    grouping = Grouping.of(src, _fitted(ids, src, dim), dim, count + 1)
    values, rows = _reduced(grouping, grouping.rows(src), None, reduce, "trunc")
    positions = grouping.as_positions(rows).narrow(dim, 0, count).contiguous() if reduce in ("min", "max") else rows
    return grouping.as_groups(values).narrow(dim, 0, count).clone(memory_format=torch.contiguous_format), positions


def gather_by_ids(src: Tensor, index: Tensor) -> Tensor:
    dim = _axis(index.dim() - 1, src)
    return _gathered(src, checked_ids(index, src.shape[dim]), dim)


def gather_by_offsets(src: Tensor, offsets: Tensor, out: Tensor | None) -> Tensor:
    """An entry in no segment keeps what `out` holds, or is 0."""
    dim = _axis(offsets.dim() - 1, src)
    if not private.holds((count := src.shape[dim]) == max(offsets.shape[-1] - 1, 0)):
        raise ValueError(f"`src` has {count} segments along axis {dim}, and `indptr` has {offsets.shape[-1]} offsets")
    length = size_for(offsets[..., -1:] - 1) if out is None else out.shape[dim]
    ids = _segment_ids(checked_offsets(offsets, length), length)
    zeros = src.new_zeros(*src.shape[:dim], 1, *src.shape[dim + 1 :])
    result = _gathered(torch.cat([src, zeros], dim), ids, dim)
    return result if out is None else result.where(_fitted(ids, result, dim) < count, out)


def over_groups(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, name: str, eps: float
) -> Tensor:
    grouping = _grouping(src, index, dim, out, size)
    rows, held = grouping.rows(src), None if out is None else wide(grouping.rows(out.clone()))
    members = _members(grouping, rows)
    if name.endswith("std"):
        squares, counts = groups.squares(members, rows), members.counts(rows.dim())
        divisor = (counts - (name == "unbiased_std") * 1).clamp(min=1).to(squares.dtype) + eps
        return grouping.as_groups(groups.root((squares if held is None else squares + held) / divisor).to(src.dtype))
    if name == "softmax" or (name == "log_softmax" and eps <= NEGLIGIBLE):
        return grouping.as_entries(getattr(groups, name)(members, rows))
    total = groups.logsumexp(members, rows)
    total = total if held is None else total.logaddexp(held)
    if eps > NEGLIGIBLE:
        total = total.logaddexp(groups.extreme(members, rows, "argmax")[0] + math.log(eps)).where(
            total > -math.inf, total
        )
    if name == "log_softmax":
        return grouping.as_entries((rows - total.index_select(0, grouping.ids)).to(src.dtype))
    return grouping.as_groups((total.masked_fill(total == -math.inf, 0) if held is None else total).to(src.dtype))


def _reduced(
    grouping: Grouping, rows: Tensor, held: Tensor | None, reduce: str, rounding: Literal["floor", "trunc"] = "floor"
) -> tuple[Tensor, Tensor]:
    """The values, and for an extreme the rows that they came from."""
    ids, size, unwanted = grouping.ids, grouping.total, rows.new_empty(0, dtype=torch.int64)
    if reduce in ("min", "max"):
        values, found = groups.extreme(_members(grouping, rows), rows, f"arg{reduce}")
        if held is None:
            return values, found
        wins = (found >= 0) & ((values > held if reduce == "max" else values < held) | (values != values))
        return values.where(wins, held), found.where(wins, -1)
    shape = (size, *rows.shape[1:])
    is_ours = _has_kernels(rows) and rows.dtype in FLOATS
    if reduce == "mul":
        column = ids.long().view(-1, *[1] * (rows.dim() - 1))
        start, scatter = (
            rows.new_ones(shape) if held is None else held,
            direct.scatter_reduce if is_ours else torch.scatter_reduce,
        )
        return scatter(wide(start), 0, column.expand_as(rows), wide(rows), "prod").to(rows.dtype), unwanted
    if is_ours and held is None:
        return gather_reduce(rows, None, ids, size, reduce="mean" if reduce == "mean" else "sum"), unwanted
    terms = wide(rows)
    total = gather_reduce(terms, None, ids, size) if is_ours else terms.new_zeros(shape).index_add(0, ids, terms)
    total = total if held is None else total + held
    if reduce == "mean":
        counts = Groups(ids, size, None).counts(rows.dim()).clamp(min=1)
        total = total.div(counts, rounding_mode=None if rows.is_floating_point() or rows.is_complex() else rounding)
    return total.to(rows.dtype), unwanted


def _gathered(src: Tensor, ids: Tensor, dim: int) -> Tensor:
    """The gradient is a sum in 32 bits or more."""
    library: Any = direct if _has_kernels(src) else torch
    source = src if library is direct else wide(src)
    if ids.dim() == 1:
        return cast(Tensor, library.index_select(source, 0, ids).to(src.dtype))
    shape = (*src.shape[:dim], ids.shape[-1], *src.shape[dim + 1 :])
    spread = ids.long()[(..., *[None] * (src.dim() - ids.dim()))].expand(shape)
    return cast(Tensor, library.gather(source, dim, spread).to(src.dtype))


def _grouping(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None) -> Grouping:
    dim = _axis(dim, src)
    if out is not None:
        others = [(n, m) for axis, (n, m) in enumerate(zip(out.shape, src.shape, strict=False)) if axis != dim]
        if (out.dim(), out.dtype) != (src.dim(), src.dtype) or not all(private.holds(n == m) for n, m in others):
            own, wanted = (f"{one.dtype} {list(one.shape)}" for one in (out, src))
            raise ValueError(f"`out` is {own}, which does not match `src`, {wanted}, beside axis {dim}")
        size = out.shape[dim]
    size = size_for(index) if size is None else size
    if not private.holds(size >= 0):
        raise ValueError(f"`dim_size` must be 0 or more, not {size}")
    return Grouping.of(src, _fitted(checked_ids(index, size), src, dim), dim, size)


def _axis(dim: int, src: Tensor) -> int:
    if not -src.dim() <= dim < src.dim():
        raise IndexError(f"the axis to reduce is {dim}, and `src` has {src.dim()} axes")
    return dim % src.dim()


def _fitted(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """With the rank of `src`."""
    if index.device != src.device:
        raise ValueError(f"the index is on {index.device}, and `src` is on {src.device}")
    leading = dim if index.dim() == 1 else 0
    fitted = index[(*[None] * leading, ..., *[None] * (src.dim() - index.dim() - leading))]
    pairs = zip(fitted.shape, src.shape, strict=False)
    if fitted.dim() != src.dim() or not all(n == 1 or private.holds(n == m) for n, m in pairs):
        raise ValueError(
            f"an index of shape {list(index.shape)} does not broadcast to {list(src.shape)} along axis {dim}"
        )
    return fitted


def _segment_ids(offsets: Tensor, length: int) -> Tensor:
    """Each entry's segment. Those in none get one more, after the last."""
    entries = torch.arange(length, device=offsets.device).expand(*offsets.shape[:-1], length)
    ended = torch.searchsorted(offsets.long().contiguous(), entries.contiguous(), right=True)
    return (ended - 1).masked_fill(ended == 0, max(offsets.shape[-1] - 1, 0))


def _members(grouping: Grouping, rows: Tensor) -> Groups:
    return Groups.of(rows, grouping.ids, grouping.total, is_plain=not _has_kernels(rows))


def _has_kernels(tensor: Tensor) -> bool:
    return not tensor.is_cpu and steps.has_kernels(tensor.device)


_BY_IDS = "Tensor src, Tensor index, int dim, Tensor? held, SymInt? size"
for _function, _signature in (
    (reduce_by_ids, f"({_BY_IDS}, str reduce) -> (Tensor, Tensor)"),
    (reduce_by_offsets, "(Tensor src, Tensor offsets, str reduce) -> (Tensor, Tensor)"),
    (gather_by_ids, "(Tensor src, Tensor index) -> Tensor"),
    (gather_by_offsets, "(Tensor src, Tensor offsets, Tensor? held) -> Tensor"),
    (over_groups, f"({_BY_IDS}, str name, float eps) -> Tensor"),
):
    define_composite(_function.__name__ + _signature, private.hidden_from_dynamo(_function))
