"""The derivatives of scatter_reduce, and of index_reduce, which is the same with its index expanded."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

import restride
from restride.dispatch.gradients import Gradients, Input, Rule, count, is_plain, shared_out, zeros
from restride.dispatch.tracking import is_tracked


class Slopes(NamedTuple):
    """To first order the result is (base * `base` + the scattered sum of source * `source`) / `share`."""

    base: Tensor
    source: Tensor
    share: Tensor | int = 1


def rule_for(reduce: str) -> Rule:
    return Rule(_linear_backward) if reduce in ("sum", "mean") else Rule(_backward, forward=_forward)


def _linear_backward(
    grad: Tensor, base: Input, dim: int, index: Tensor, source: Input, reduce: str, include_self: bool = True
) -> Gradients:
    index, calls = _expanded(index, dim, source.shape), _calls_for(grad)
    if reduce == "mean":
        grad = shared_out(grad, count(grad, dim, index) + include_self)
    kept = grad if include_self or not base.wanted else calls.scatter(grad, dim, index, 0)
    return kept, calls.gather(grad, dim, index) if source.wanted else None


def _backward(
    result: Tensor,
    grad: Tensor,
    base: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Gradients:
    index, calls = _expanded(index, dim, source.shape), _calls_for(grad)
    # PyTorch's gradient lets the base take its share of a tie even where it is left out.
    slopes = _slopes(result, base, dim, index, source, reduce, include_self or reduce != "prod")
    shared = (grad / slopes.share).to(grad.dtype)
    kept = shared * slopes.base
    kept = kept if include_self else calls.scatter(kept, dim, index, 0)
    return kept, calls.gather(shared, dim, index) * slopes.source


def _forward(result: Tensor, tangents: list[Tensor], base: Tensor, dim: int, index: Tensor, *args: Any) -> Tensor:
    index, wide = _expanded(index, dim, args[0].shape), torch.promote_types(base.dtype, torch.float32)
    slopes = _slopes(result, base, dim, index, *args)
    total = restride.scatter_add(tangents[0].to(wide) * slopes.base, dim, index, tangents[1].to(wide) * slopes.source)
    return (total / slopes.share).to(base.dtype)


def _calls_for(grad: Tensor) -> Any:
    return restride if is_plain(grad) else torch


def _slopes(
    result: Tensor, base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Slopes:
    if reduce == "prod":
        return _product_slopes(result, base, dim, index, source, include_self)
    base_wins, source_wins = base == result, source == restride.gather(result.detach(), dim, index)
    if not include_self:
        base_wins = restride.scatter(base_wins, dim, index, False)
    winners = restride.scatter_add(base_wins.int(), dim, index, source_wins.int())
    return Slopes(base_wins, source_wins, winners.to(torch.promote_types(base.dtype, torch.float32)))


def _product_slopes(
    result: Tensor, base: Tensor, dim: int, index: Tensor, source: Tensor, include_self: bool
) -> Slopes:
    """A factor's slope is the product of the others: the result over that factor, unless it is zero."""
    factor = base if include_self else zeros(base, base.shape) + 1
    nonzero = restride.scatter_reduce(factor.where(factor != 0, 1), dim, index, source.where(source != 0, 1), "prod")
    zero_count = restride.scatter_add((factor == 0).int(), dim, index, (source == 0).int())
    # Of two zeros, each has the other in its slope. That is 0, but shows in the second derivative.
    zero_sum = restride.scatter_add(factor.where(factor == 0, 0), dim, index, source.where(source == 0, 0))
    if is_tracked([zero_sum]):
        zero_sum = zero_sum.where(zero_count < 3, _ProductOfZeros.apply(zero_sum, zero_count, True))

    def slope(own: Tensor, result: Tensor, nonzero: Tensor, zero_count: Tensor, zero_sum: Tensor) -> Tensor:
        other_zeros = (zero_sum - own.where(zero_count == 2, 0)).where(zero_count != 1, 1)
        return torch.where(own == 0, nonzero * other_zeros, result / own.where(own != 0, 1))

    totals = (result, nonzero, zero_count, zero_sum)
    of_base = slope(base, *totals) if include_self else restride.scatter(factor, dim, index, 0)
    return Slopes(of_base, slope(source, *(restride.gather(total, dim, index) for total in totals)))


class _ProductOfZeros(torch.autograd.Function):
    """Stands for two or more zero factors. It is 0, and so is its slope. The next derivative is refused."""

    @staticmethod
    def forward(ctx: Any, zero_sum: Tensor, zero_count: Tensor, has_slope: bool) -> Tensor:
        ctx.save_for_backward(zero_sum, zero_count)
        ctx.save_for_forward(zero_sum, zero_count)
        ctx.has_slope = has_slope
        return torch.zeros_like(zero_sum)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, None, None]:
        return _ProductOfZeros.jvp(ctx, *grads), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        zero_sum, zero_count = ctx.saved_tensors
        if not ctx.has_slope and (zero_count >= 3).any():
            raise NotImplementedError("a product of three or more zeros has no third derivative here, as in PyTorch")
        return cast(Tensor, _ProductOfZeros.apply(zero_sum, zero_count, False) * tangents[0])


def _expanded(index: Tensor, dim: int, shape: torch.Size) -> Tensor:
    """index_reduce's index as scatter_reduce's, which is left as it is."""
    if index.dim() == len(shape):
        return index
    return index.reshape([index.numel() if axis == dim % len(shape) else 1 for axis in range(len(shape))]).expand(shape)
