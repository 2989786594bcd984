"""Scatters into few bins, at sizes that take each kind of table, with ids that make lanes meet."""

from functools import partial

import pytest
import torch
from catalogue import TABLES
from harness import DEVICE, assert_same, check_sum, check_write, ids, logged, profile, rand
from test_skew import SKEWS

import restride

ORDERS = SKEWS | {"ascending": lambda bound, count: torch.arange(count, device=DEVICE) * bound // count}
SMALL, LARGE = (TABLES, 330, 2), pytest.param({}, 3000, 750, marks=pytest.mark.gpu)
SIZES = pytest.mark.parametrize(("limits", "length", "fibers"), [SMALL, LARGE], ids=["small", "large"])


def in_tables(check, *arguments, **limits):
    with profile(**limits), logged() as lines:
        check(*arguments)
    assert "table_scatter" in lines[-1]


@SIZES
@pytest.mark.sampled(3)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("bins", [1, 40, 200, 1100])
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
def test_bins_within_each_row(reduce, bins, order, limits, length, fibers):
    index = ORDERS[order](bins, fibers * length).view(fibers, length)
    function = partial(torch.scatter_reduce, reduce=reduce, include_self=reduce == "sum")
    in_tables(partial(check_sum, terms=length), function, rand(fibers, bins), 1, index, rand(fibers, length), **limits)


@SIZES
@pytest.mark.parametrize(("bins", "width"), [(4, 3), (300, 1)])
def test_products(bins, width, limits, length, fibers):
    count = length * fibers
    factors = torch.where(ids(count, count, width) < 40, 2.0, torch.where(ids(2, count, width) == 0, 1.0, -1.0))
    in_tables(check_sum, torch.index_reduce, rand(bins, width), 0, ids(bins, count), factors, "prod", **limits)


@SIZES
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("function", [torch.scatter, torch.Tensor.scatter_])
def test_the_last_write_wins(function, order, limits, length, fibers):
    torch.use_deterministic_algorithms(True)
    arguments = rand(fibers, 99), 1, ORDERS[order](99, fibers * length).view(fibers, length), rand(fibers, length)
    in_tables(partial(check_write, last_wins=True), function, *arguments, **limits)


@SIZES
@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize(("bins", "width"), [(3, 1), (900, 1), (50, 3), (7, 16), (30, 74), (2, 136)])
def test_few_rows_have_the_same_bits_at_any_alignment(bins, width, dtype, limits, length, fibers):
    torch.use_deterministic_algorithms(True)
    count = length * fibers // min(width, 4)
    base, index, source = rand(bins, width, dtype=dtype), SKEWS["half"](bins, count), rand(count, width, dtype=dtype)
    in_tables(partial(check_sum, terms=count), torch.index_add, base, 0, index, source, **limits)
    shifted = source.new_empty(source.numel() + 1)[1:].view_as(source).copy_(source)
    with profile(**limits):
        assert_same(restride.index_add(base, 0, index, shifted), restride.index_add(base, 0, index, source))
