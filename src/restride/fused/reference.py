"""The steps in PyTorch's own operators: for `RESTRIDE_DISABLE`, for a record to run beside, and to differentiate."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from restride.ops.contract import section_length, sort_length
from restride.ops.groups import FORMULAS, statistics_types


def sort(index: Tensor, sizes: Sequence[int], wraps: bool = False) -> Tensor:
    """Counting comes first, since it is what checks the ids. See Note [Kept sorts]."""
    index = index.where(index >= 0, index + sizes[0]) if wraps else index
    counts = index.new_zeros(sizes).index_add_(0, index, torch.ones_like(index))
    gap = section_length(len(index)) - len(index)
    sections = [pad(section.int(), (0, gap)) for section in (index, *index.sort(stable=True))]
    return torch.cat([*sections, pad(counts.cumsum(0).int(), (1, 0))])


def contract(
    kept: Tensor,
    neighbours: Tensor | None,
    neighbours_are_kept: bool,
    factors: Sequence[Tensor],
    rows: str,
    tested: int,
    sizes: Sequence[int],
    dtype: torch.dtype,
    reduce: str | None,
) -> Tensor:
    count, *shape = sizes
    ids = {"key": kept[:count], **({} if neighbours is None else {"neighbour": neighbours[:count]})}
    rank, accumulator = max(len(shape), *map(Tensor.dim, factors)), torch.promote_types(dtype, torch.float32)

    def widened(tensor: Tensor) -> Tensor:
        return tensor[(..., *[None] * (rank - tensor.dim()))]

    values = [
        widened(factor.index_select(0, ids[row]) if row in ids else factor).to(accumulator)
        for factor, row in zip(factors, rows.split(), strict=True)
    ]
    if tested:
        *values, (*candidate, extreme) = *values[:-tested], values[-tested:]
        values.append((_product(candidate).to(factors[-1].dtype) == extreme).to(accumulator))
    terms = _product(values)
    if reduce is None:
        terms = terms.sum(list(range(len(shape), rank))) if rank > len(shape) else terms
        return terms.new_empty(shape, dtype=dtype).copy_(terms)
    terms = terms.expand(count, *shape[1:])
    keys = widened(ids["key"].long()).expand_as(terms)
    return terms.new_zeros(shape).scatter_reduce_(0, keys, terms, reduce, include_self=reduce == "sum").to(dtype)


def statistics(kept: Tensor, factors: Sequence[Tensor], kind: str) -> tuple[Tensor, Tensor]:
    count = factors[0].shape[0]
    return statistics_of(kept[:count].long(), kept.shape[0] - sort_length(count, 0), factors, kind)


def statistics_of(ids: Tensor, size: int, factors: Sequence[Tensor], kind: str) -> tuple[Tensor, Tensor]:
    x = _product([factor.to(statistics_types(factor.dtype, kind)[0]) for factor in factors])
    column, zeros = ids.view(-1, *[1] * (x.dim() - 1)), x.new_zeros(size, *x.shape[1:])
    if kind == "sum":
        return zeros.index_add(0, ids, x), zeros.new_empty(0)
    if kind == "moments":
        counts = ids.new_zeros(size, *column.shape[1:]).index_add(0, ids, torch.ones_like(column))
        mean = zeros.index_add(0, ids, x) / counts.clamp(min=1)
        return mean, zeros.index_add(0, ids, (x - mean.index_select(0, ids)).square())
    wide, values = column.expand_as(x), x.detach()
    top = torch.full_like(zeros, -math.inf) if kind == "logsumexp" else zeros
    top = top.detach().scatter_reduce(0, wide, values, "amin" if kind == "argmin" else "amax", include_self=False)
    if kind == "logsumexp":
        return top, zeros.index_add(0, ids, (x - top.nan_to_num(0, 0, 0).index_select(0, ids)).exp())
    wins, count = (values == top.index_select(0, ids)) | (values != values), x.shape[0]
    entries = torch.arange(count, device=x.device).view_as(column).where(wins, count)
    return top, entries.new_full(top.shape, -1).scatter_reduce(0, wide, entries, "amin", include_self=False)


def formula(kept: Tensor, own: Sequence[Tensor], shared: Sequence[Tensor], name: str) -> Tensor:
    """`kept` may be just the ids."""
    ids, wide = kept[: own[0].shape[0]], torch.promote_types(own[0].dtype, torch.float32)
    values = FORMULAS[name](torch, *(one.to(wide) for one in own), *(one.index_select(0, ids) for one in shared))
    return cast(Tensor, values.to(own[0].dtype))


def _product(values: Sequence[Tensor]) -> Tensor:
    return math.prod(values[1:], start=values[0])
