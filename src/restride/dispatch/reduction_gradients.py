"""The derivatives of scatter_reduce, and of index_reduce, which is the same with its index expanded."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import restride
from restride.dispatch.gradients import Gradients, Input, Rule, count, shared_out, zeros


class Slopes(NamedTuple):
    """To first order the result is (base * `base` + the scattered sum of source * `source`) / `share`."""

    base: Tensor
    source: Tensor
    share: Tensor | int = 1


def rule_for(reduce: str) -> Rule:
    return Rule(_linear_backward) if reduce in ("sum", "mean") else Rule(_backward, forward=_forward)


def _linear_backward(
    grad: Tensor, base: Input, dim: int, index: Tensor, source: Input, reduce: str, include_self: bool
) -> Gradients:
    index = _expanded(index, dim, source.shape)
    if reduce == "mean":
        grad = shared_out(grad, count(grad, dim, index) + include_self)
    kept = grad if include_self or not base.wanted else restride.scatter(grad, dim, index, 0)
    return kept, restride.gather(grad, dim, index) if source.wanted else None


def _backward(
    result: Tensor, grad: Tensor, base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Gradients:
    index = _expanded(index, dim, source.shape)
    # PyTorch's gradient lets the base take its share of a tie even where it is left out.
    slopes = _slopes(result, base, dim, index, source, reduce, include_self or reduce != "prod")
    shared = grad / slopes.share
    kept = shared * slopes.base
    kept = kept if include_self else restride.scatter(kept, dim, index, 0)
    return kept, restride.gather(shared, dim, index) * slopes.source


def _forward(result: Tensor, tangents: list[Tensor], base: Tensor, dim: int, index: Tensor, *args: Any) -> Tensor:
    index = _expanded(index, dim, args[0].shape)
    slopes = _slopes(result, base, dim, index, *args)
    return restride.scatter_add(tangents[0] * slopes.base, dim, index, tangents[1] * slopes.source) / slopes.share


def _slopes(
    result: Tensor, base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Slopes:
    if reduce == "prod":
        return _product_slopes(result, base, dim, index, source, include_self)
    base_wins, source_wins = base == result, source == restride.gather(result.detach(), dim, index)
    if not include_self:
        base_wins = restride.scatter(base_wins, dim, index, False)
    winners = restride.scatter_add(base_wins.to(base.dtype), dim, index, source_wins.to(base.dtype))
    return Slopes(base_wins, source_wins, winners)


def _product_slopes(
    result: Tensor, base: Tensor, dim: int, index: Tensor, source: Tensor, include_self: bool
) -> Slopes:
    """A factor's slope is the product of the others: the result over that factor, unless it is zero."""
    factor = base if include_self else zeros(base, base.shape) + 1
    nonzero = restride.scatter_reduce(factor.where(factor != 0, 1), dim, index, source.where(source != 0, 1), "prod")
    zero_count = restride.scatter_add((factor == 0).int(), dim, index, (source == 0).int())
    # Of two zeros, each has the other in its slope. That is 0, but shows in the second derivative.
    zero_sum = restride.scatter_add(factor.where(factor == 0, 0), dim, index, source.where(source == 0, 0))

    def slope(own: Tensor, result: Tensor, nonzero: Tensor, zero_count: Tensor, zero_sum: Tensor) -> Tensor:
        other_zeros = (zero_sum - own).where(zero_count == 2, 0).where(zero_count != 1, 1)
        return torch.where(own == 0, nonzero * other_zeros, result / own.where(own != 0, 1))

    totals = (result, nonzero, zero_count, zero_sum)
    of_base = slope(base, *totals) if include_self else restride.scatter(factor, dim, index, 0)
    return Slopes(of_base, slope(source, *(restride.gather(total, dim, index) for total in totals)))


def _expanded(index: Tensor, dim: int, shape: torch.Size) -> Tensor:
    """index_reduce's index as scatter_reduce's, which is left as it is."""
    if index.dim() == len(shape):
        return index
    return index.reshape([index.numel() if axis == dim % len(shape) else 1 for axis in range(len(shape))]).expand(shape)
