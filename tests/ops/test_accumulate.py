"""index_add and scatter_add."""

import pytest
import torch
from catalogue import SORTED
from harness import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    WRITABLE,
    assert_same,
    assert_sum,
    check_sum,
    exact,
    ids,
    profile,
    rand,
    served,
)

import restride

pytestmark = pytest.mark.profiles


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype, route):
    check_sum(torch.index_add, rand(5, 24, dtype=dtype), 0, ids(5, 40, dtype=torch.int32), rand(40, 24, dtype=dtype))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16, torch.float64, torch.complex64])
def test_along_the_last_axis(dtype, route):
    check_sum(torch.index_add, rand(16, 6, dtype=dtype), 1, ids(6, 20), rand(16, 20, dtype=dtype))
    check_sum(torch.scatter_add, rand(4, 6, dtype=dtype), 1, ids(6, 3, 10), rand(5, 12, dtype=dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, route):
    arrange = LAYOUTS[layout]
    check_sum(torch.index_add, arrange(rand(2, 5, 8)), 1, arrange(ids(5, 19)), arrange(rand(2, 19, 8)))
    check_sum(torch.scatter_add, arrange(rand(5, 8)), 0, arrange(ids(5, 6, 8)), arrange(rand(6, 8)))


@pytest.mark.parametrize("count", [3, 30])
@pytest.mark.parametrize("layout", WRITABLE)
def test_in_place_and_out_write_nothing_else(layout, count, route):
    base, index, source = rand(14, 8), ids(14, count), rand(count, 8)
    want = LAYOUTS[layout](exact(base).index_add(0, index.cpu(), exact(source)))
    updated, out = LAYOUTS[layout](base), LAYOUTS[layout](rand(14, 8))
    with restride.use(min_bytes=0), served():
        assert updated.index_add_(0, index, source) is updated
        assert torch.index_add(base, 0, index, source, out=out) is out
    for got in (updated, out):
        assert_sum(*(x if x._base is None else x._base for x in (got, want)))


def test_out_may_be_the_input():
    check_sum(lambda x, i, s: torch.index_add(x, 0, i, s, out=x), rand(4, 3), ids(4, 9), rand(9, 3))


@pytest.mark.parametrize(
    ("dtype", "alpha"),
    [
        (torch.float32, -2.5),
        (torch.bfloat16, 0.3),
        (torch.float64, 0.1),
        (torch.int64, 2**40 + 1),
        (torch.uint8, -1),
        (torch.int32, 2.5),
        (torch.bool, False),
        (torch.complex128, 0.1 - 2j),
    ],
)
def test_alpha(dtype, alpha, route):
    def add(*args):
        return torch.index_add(*args, alpha=alpha)

    check_sum(add, rand(5, 24, dtype=dtype), 0, ids(5, 40), rand(40, 24, dtype=dtype))


def test_each_alpha_gets_its_own_plan():
    base, index, source = rand(2).zero_(), ids(1, 1), rand(1).fill_(1)
    assert [restride.index_add(base, 0, index, source, alpha=alpha)[0].item() for alpha in (1, 2, 0.5)] == [1, 2, 0.5]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "count", [256, 257, 1000, 2049, *(pytest.param(n, marks=pytest.mark.slow) for n in (2048, 3000, 8192, 8200))]
)
def test_low_precision_ones_do_not_stall_at_any_size(count, dtype):
    zeros, ones, index = rand(2, 128, dtype=dtype).zero_(), rand(count, 128, dtype=dtype).fill_(1), ids(1, count)
    want = torch.tensor([[count], [0]], dtype=dtype, device=DEVICE).repeat(1, 128)
    with restride.use(min_bytes=2**40), served():
        assert_same(zeros.index_add(0, index, ones), want)
        assert_same(zeros[:, 0].scatter_add(0, index, ones[:, 0]), want[:, 0].contiguous())


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("bound", [12, 2000])
def test_runs_of_every_length_around_the_chunks(bound, in_place):
    lengths = torch.tensor([1, 7, 8, 9, 0, 15, 16, 17, 63, 64, 65, 530])
    index = torch.repeat_interleave(lengths)[torch.randperm(795)].to(DEVICE)
    function = torch.Tensor.index_add_ if in_place else torch.index_add
    with profile(**SORTED, chunk_length=8):
        check_sum(
            function,
            ids(99, bound, 16),
            0,
            index,
            ids(99, 795, 16),
            schedule="make_keys+rank_sort+segment_offsets+partial_reduce+segmented_reduce",
        )


def test_special_values_stay_in_their_own_rows(route):
    base, source = rand(4, 8, dtype=torch.bfloat16), rand(6, 8, dtype=torch.bfloat16)
    base[3], source[0, 0], source[3, 1], source[4, 1] = -0.0, torch.nan, torch.inf, -torch.inf
    index = torch.tensor([0, 1, 0, 2, 2, 1], device=DEVICE)
    check_sum(torch.index_add, base, 0, index, source)
    assert_same(restride.index_add(base, 0, index, source, alpha=torch.inf)[3], base[3])


@pytest.mark.parametrize(
    ("shape", "index_shape", "source_shape"),
    [
        ((4, 3), (0,), (0, 3)),
        ((4, 0), (2,), (2, 0)),
        ((), (), ()),
        ((), (1,), ()),
        ((4, 3), (), (1, 3)),
        ((1, 3), (7,), (7, 3)),
    ],
)
def test_empty_and_0d(shape, index_shape, source_shape, route):
    check_sum(torch.index_add, rand(*shape), 0, ids(shape[0] if shape else 1, *index_shape), rand(*source_shape))


@pytest.mark.own_profile
@pytest.mark.parametrize(
    ("count", "width", "transposed", "schedule"),
    [
        (9, 64, False, "segmented_reduce"),
        (8, 63, False, "atomic_scatter"),
        (9, 64, True, "atomic_scatter"),
        (7, 64, False, "atomic_scatter"),
    ],
)
def test_both_sides_of_the_thresholds_for_sorting(count, width, transposed, schedule):
    source = LAYOUTS["transposed" if transposed else "contiguous"](rand(count, width))
    with profile(min_sorted_bytes=4 * 1800, max_index_scan_entries=0, max_pairwise_length=0), served() as lines:
        check_sum(torch.index_add, rand(5, width), 0, ids(5, count), source)
    assert lines[-1].endswith(schedule)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool])
@pytest.mark.parametrize(
    ("length", "schedule"),
    [(1, "pairwise_scatter"), (32, "pairwise_scatter"), (33, "flat_move+atomic_scatter+finalize")],
)
def test_both_sides_of_the_longest_pairwise_axis(length, schedule, dtype):
    arguments = rand(9, 20, dtype=dtype), 1, ids(20, 9, length), rand(9, length, dtype=dtype)
    check_sum(torch.Tensor.scatter_add_, *arguments, schedule=schedule)


@pytest.mark.parametrize(("length", "schedule"), [(8, "pairwise_scatter"), (9, "flat_move+atomic_scatter+finalize")])
def test_a_large_call_is_pairwise_only_on_a_very_short_axis(length, schedule):
    arguments = rand(9, 20, dtype=torch.float16), 1, ids(20, 9, length), rand(9, length, dtype=torch.float16)
    with profile(max_pairs=0):
        check_sum(torch.Tensor.scatter_add_, *arguments, schedule=schedule)


def test_gather_backward():
    grad, source, index = rand(6, 30, dtype=torch.bfloat16), rand(7, 4, dtype=torch.bfloat16), ids(4, 6, 30)
    check_sum(torch.ops.aten.gather_backward, grad, source, 1, index, False)
    with served() as lines:
        got = restride.gather_backward(grad, source, 1, index, False)
    assert lines[0].startswith("scatter_add: ")
    assert_sum(got, torch.ops.aten.gather_backward(exact(grad), exact(source), 1, index.cpu(), False))


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "expanded"])
@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64])
def test_a_complex_alpha_is_rounded_once(dtype, layout, route):
    base, index, source = rand(3, 6, dtype=dtype), ids(3, 40), LAYOUTS[layout](rand(40, 6)) * (1 + 0.5j)
    source = source.to(dtype)
    want = exact(base).index_add(0, index.cpu(), exact(source), alpha=0.3 - 2j)
    with served():
        got = restride.index_add(base, 0, index, source, alpha=0.3 - 2j)
        large = torch.full((1,), 300 + 299j, device=DEVICE).to(dtype)
        squared = restride.index_add(torch.zeros_like(large), 0, index[:1] * 0, large, alpha=300 + 100j)
    assert_sum(torch.view_as_real(got), torch.view_as_real(want))
    assert torch.view_as_real(squared)[0, 0].item() == pytest.approx(300 * 300 - 299 * 100, rel=1e-3)
