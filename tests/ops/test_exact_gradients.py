"""Derivatives that are easily wrong without a word: of high order, or counted and added in 16 bits."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_same, assert_sum, exact, ids, rand
from torch.autograd import forward_ad

import restride

LONG = 70_000  # more than fp16 can count


def derivative(factors, order):
    """Of their product, by each of the first few in turn."""
    x = torch.tensor(factors, dtype=torch.float64, device=DEVICE, requires_grad=True)
    y = restride.scatter_reduce(x.new_ones(1), 0, ids(1, len(x)), x, "prod").sum()
    for factor in range(order):
        y = torch.autograd.grad(y, x, create_graph=True)[0][factor]
    return y.item()


@pytest.mark.parametrize(
    "factors", [(2, 3, 5, 7), (0, 3, 5, 7), (2, 0, 0, 7), (0, 3, 5, 0), (0, 0, 0, 7), (0, 0, 0, 0)]
)
@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_a_products_derivative_is_right_or_refused(factors, order):
    if order >= 2 and factors.count(0) >= 2:
        with pytest.raises(RuntimeError, match="Double backward is unsupported"):
            derivative(factors, order)
    else:
        assert derivative(factors, order) == pytest.approx(torch.tensor(factors[order:]).prod().item())


def plainly(function, x, grad):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(function(leaf), leaf, grad)[0]


def batched(function, x, grad):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(function(leaf), leaf, grad[None], is_grads_batched=True)[0][0]


def transformed(function, x, grad):
    return torch.func.vjp(function, x)[1](grad)[0]


@pytest.mark.parametrize("way", [plainly, batched, transformed])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_small_circular_pads_gradient_is_rounded_once(dtype, way):
    x, grad = rand(1, 8, 3, 3, dtype=dtype), rand(1, 8, 9, 9, dtype=dtype)
    pad = lambda x: F.pad(x, (3,) * 4, "circular")  # noqa: E731
    want = plainly(pad, exact(x), exact(grad))
    with restride.use(min_bytes=32 << 20):
        assert_sum(way(pad, x, grad), want)


REDUCTIONS = {
    "scatter_reduce": lambda x, index, reduce: x.new_zeros(1).scatter_reduce(0, index, x, reduce, include_self=False),
    "scatter_reduce_": lambda x, index, reduce: x.new_zeros(1).scatter_reduce_(0, index, x, reduce),
    "index_reduce": lambda x, index, reduce: x.new_zeros(1).index_reduce(0, index, x, reduce),
    "index_reduce_": lambda x, index, reduce: x.new_zeros(1).index_reduce_(0, index, x, reduce, include_self=False),
    "direct": lambda x, index, reduce: restride.index_reduce(x.new_zeros(1), 0, index, x, reduce),
}


@pytest.mark.parametrize(
    ("name", "reduce", "way"),
    [
        *((name, "mean", plainly) for name in REDUCTIONS),
        ("scatter_reduce", "mean", batched),
        ("scatter_reduce_", "mean", transformed),
        ("scatter_reduce_", "amax", plainly),
        ("direct", "amax", plainly),
    ],
)
def test_fp16_shares_a_gradient_among_more_terms_than_it_can_count(name, reduce, way):
    x, index = torch.ones(LONG, dtype=torch.float16, device=DEVICE), ids(1, LONG)
    with restride.use(min_bytes=32 << 20), restride.record() as calls:
        got = way(lambda x: REDUCTIONS[name](x, index, reduce), x, x[:1] * 1024)
    # PyTorch's own small extreme is exact, so there only the derivative is ours.
    is_served = name == "direct" or (reduce == "mean" and way is not transformed)
    assert bool(calls["scatter_reduce" if "scatter" in name else "index_reduce"].served) == is_served
    torch.testing.assert_close(got, x * (1024 / LONG), rtol=1e-3, atol=0)


def test_and_in_forward_mode():
    x, index = torch.ones(LONG, dtype=torch.float16, device=DEVICE), ids(1, LONG)
    with restride.use(), forward_ad.dual_level():
        mean = REDUCTIONS["scatter_reduce"](forward_ad.make_dual(x, 3 * x), index, "mean")
        assert_same(forward_ad.unpack_dual(mean).tangent, 3 * x[:1])


def test_a_mean_that_needs_no_gradient_does_not_decide_for_one_that_does():
    x, index = torch.ones(LONG, dtype=torch.float16, device=DEVICE), ids(1, LONG)
    mean = lambda x: REDUCTIONS["scatter_reduce"](x, index, "mean")  # noqa: E731
    with restride.use():
        mean(x)
        assert plainly(mean, x, x[:1] * 1024).all()
