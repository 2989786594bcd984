"""scatter_reduce, index_reduce, and scatter with reduce=."""

from functools import partial

import pytest
import torch
from harness import DEVICE, DTYPES, LAYOUTS, WRITABLE, assert_same, assert_sum, check_sum, exact, ids, rand, served

import restride

pytestmark = pytest.mark.profiles

REDUCTIONS = ["sum", "mean", "prod", "amax", "amin"]


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_by_row_by_element_and_by_column(reduce, include_self, route):
    scatter_reduce = partial(torch.scatter_reduce, include_self=include_self)
    check_sum(scatter_reduce, rand(7, 8), 0, ids(5, 20, 1).expand(20, 8), rand(20, 8), reduce)
    check_sum(scatter_reduce, rand(4, 9), -1, ids(7, 3, 40), rand(5, 41), reduce)
    check_sum(scatter_reduce, rand(16, 7), 1, ids(5, 12).expand(16, 12), rand(16, 12), reduce)
    if reduce != "sum":
        in_place = partial(torch.Tensor.index_reduce_, include_self=include_self)
        check_sum(in_place, rand(2, 40, 3), 1, ids(40, 6, dtype=torch.int32), rand(2, 6, 3), reduce)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype not in (torch.float32, torch.complex128)])
def test_every_dtype(dtype, route):
    reductions = ["sum", "mean"] if dtype.is_complex else [r for r in REDUCTIONS if (dtype, r) != (torch.bool, "mean")]
    for number, reduce in enumerate(reductions):
        function = partial(torch.scatter_reduce, include_self=number % 2 == dtype.itemsize % 2)
        check_sum(function, rand(2, 7, dtype=dtype), 1, ids(5, 2, 12), rand(2, 12, dtype=dtype), reduce)


def test_the_mean_without_self(route):
    got = restride.scatter_reduce(tensor([10, 20]), 0, ids(1, 2), tensor([1, 2]), "mean", include_self=False)
    assert got.tolist() == [1.5, 20]


def test_an_integer_mean_rounds_down(route):
    base, index, source = (
        tensor([0, 0], torch.int16),
        tensor([0, 0, 1, 1], torch.int64),
        tensor([-3, -4, 3, 4], torch.int16),
    )
    assert restride.index_reduce(base, 0, index, source, "mean", include_self=False).tolist() == [-4, 3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_nan_of_either_sign_wins_from_any_position(reduce, dtype, route):
    nan, inf = torch.nan, torch.inf
    index = tensor([0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5], torch.int64)
    base = tensor([0, 0, 0, nan, -nan, 0, -0.0], dtype)
    source = tensor([nan, 5, 5, nan, -nan, -inf, inf, 1, inf, -inf, -inf, -inf], dtype)
    for include_self in (True, False):
        check_sum(partial(torch.index_reduce, include_self=include_self), base, 0, index, source, reduce)
    with served():
        got = restride.scatter_reduce(base[None], 1, index[None], source[None], reduce)[0]
    assert got[:5].isnan().all()
    assert_same(got[6], base[6])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_an_integers_extremes_replace_what_is_left_out(dtype, route):
    limits, index = torch.iinfo(dtype), ids(1, 1)
    for reduce, value in (("amax", limits.min), ("amin", limits.max)):
        got = restride.index_reduce(tensor([5, 6], dtype), 0, index, tensor([value], dtype), reduce, include_self=False)
        assert got.tolist() == [value, 6]


def test_what_is_left_out_may_be_nan(route):
    for reduce in REDUCTIONS:
        got = restride.scatter_reduce(tensor([torch.nan, 3]), 0, ids(1, 1), tensor([2]), reduce, include_self=False)
        assert got.tolist() == [2, 3]


@pytest.mark.parametrize("count", [200, 1000])
def test_16_bit_means_and_products_round_once_at_any_size(count):
    base, index, factor = rand(1, 8, dtype=torch.bfloat16).fill_(1), ids(1, count), 1 + 2**-7
    source = base.expand(count, 8) * factor
    with restride.use(min_bytes=2**40), served():
        mean = base.index_reduce(0, index, source, "mean", include_self=False)
        product = base.index_reduce(0, index, source, "prod")
    assert (mean == factor).all()
    assert_sum(product, exact(base) * factor**count)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, route):
    arrange = LAYOUTS[layout]
    alone = partial(torch.index_reduce, include_self=False)
    check_sum(alone, arrange(rand(2, 5, 8)), 1, arrange(ids(4, 9)), arrange(rand(2, 9, 8)), "mean")
    check_sum(torch.scatter_reduce, arrange(rand(5, 8)), 0, arrange(ids(5, 6, 8)), arrange(rand(6, 8)), "amax")


@pytest.mark.parametrize("layout", WRITABLE)
def test_in_place_and_out_write_nothing_else(layout, route):
    base, index, source = rand(6, 14), ids(14, 5, 12), rand(5, 12)
    want = LAYOUTS[layout](base.scatter_reduce(1, index, source, "amin", include_self=False))
    updated, out = LAYOUTS[layout](base), LAYOUTS[layout](rand(6, 14))
    with restride.use(min_bytes=0), served():
        assert updated.scatter_reduce_(1, index, source, "amin", include_self=False) is updated
        assert torch.scatter_reduce(base, 1, index, source, "min", include_self=False, out=out) is out
    for got in (updated, out):
        assert_same(*(x if x._base is None else x._base for x in (got, want)))


@pytest.mark.parametrize("reduce", ["add", "multiply"])
@pytest.mark.parametrize(("dtype", "value"), [(torch.float32, 1.5), (torch.int16, -3), (torch.bfloat16, 0.75)])
def test_scatter_with_reduce(dtype, value, reduce, route):
    base, index = rand(3, 6, dtype=dtype), ids(6, 3, 10)
    check_sum(partial(torch.scatter, reduce=reduce), base, 1, index, value)
    check_sum(partial(torch.Tensor.scatter_, reduce=reduce), base, 1, index, rand(3, 10, dtype=dtype))


def test_a_complex_number_is_added_to_both_halves(route):
    check_sum(partial(torch.scatter, reduce="add"), rand(3, 6, dtype=torch.complex64), 0, ids(3, 10, 6), 1 - 2j)


def test_empty_and_0d(route):
    check_sum(torch.scatter_reduce, rand(4, 3), 0, ids(4, 0, 3), rand(0, 3), "mean")
    check_sum(torch.scatter_reduce, rand(), 0, ids(1), rand(), "amax")
    check_sum(torch.index_reduce, rand(4, 0), 0, ids(4, 2), rand(2, 0), "prod")
    check_sum(torch.index_reduce, rand(), 0, ids(1, 1), rand(), "mean")


def test_a_direct_call_refuses_a_complex_product():
    with pytest.raises(NotImplementedError, match="products of complex numbers"):
        restride.scatter_reduce(rand(3).cfloat(), 0, ids(3, 2), rand(2).cfloat(), "prod")
