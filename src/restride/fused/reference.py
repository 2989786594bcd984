"""The steps of `gather_reduce` in PyTorch's own operators: for `RESTRIDE_DISABLE`, and for a record to run beside."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from restride.ops.contract import section_length


def sort(index: Tensor, sizes: Sequence[int]) -> Tensor:
    """Counting comes first, since it is what checks the ids. See Note [Kept sorts]."""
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
    """If all the factors are wider than `dtype`, as when a record wants the exact result, so is the result."""
    count, *shape = sizes
    ids = {"key": kept[:count], **({} if neighbours is None else {"neighbour": neighbours[:count]})}
    rank, narrowest = max(len(shape), *map(Tensor.dim, factors)), min(factors, key=Tensor.element_size).dtype
    dtype = torch.promote_types(dtype, narrowest)
    accumulator = torch.promote_types(dtype, torch.float32)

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


def _product(values: Sequence[Tensor]) -> Tensor:
    return math.prod(values[1:], start=values[0])
