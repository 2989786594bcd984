import contextlib

import pytest
import torch
from catalogue import NO_ATOMICS, SORTED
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

ROUTES = {"default": {}, "no_atomics": NO_ATOMICS, "sorted": {**SORTED, "chunk_length": 8}}


@pytest.fixture(params=ROUTES)
def route(request):
    with profile(**ROUTES[request.param]):
        yield


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype, route):
    check_sum(torch.index_add, rand(5, 24, dtype=dtype), 0, ids(5, 40, dtype=torch.int32), rand(40, 24, dtype=dtype))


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
@pytest.mark.parametrize("count", [256, 257, 1000, 2048, 2049, 3000, 8192, 8200])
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
        check_sum(function, ids(99, bound, 4), 0, index, ids(99, 795, 4), schedule="keys+count+edges+chunks+segments")


@pytest.mark.parametrize("bound", [2**15 - 1, 2**15, 2**15 + 1])
def test_the_largest_id_on_both_sides_of_16_bit_keys(bound):
    index = torch.tensor([bound - 1, 0, bound - 1], device=DEVICE)
    with profile(**SORTED, max_counted_entries=0):
        check_sum(torch.Tensor.index_add_, rand(bound), 0, index, rand(3), schedule="keys+sort+edges+segments")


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


@pytest.mark.parametrize(
    ("count", "width", "transposed", "schedule"),
    [(9, 64, False, "segments"), (8, 63, False, "atomics"), (9, 64, True, "atomics"), (7, 64, False, "atomics")],
)
def test_both_sides_of_the_thresholds_for_sorting(count, width, transposed, schedule):
    source = LAYOUTS["transposed" if transposed else "contiguous"](rand(count, width))
    with profile(min_sorted_bytes=4 * 1800, max_owner_entries=0, max_pairwise_length=0), served() as lines:
        check_sum(torch.index_add, rand(5, width), 0, ids(5, count), source)
    assert lines[-1].endswith(schedule)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool])
@pytest.mark.parametrize(("length", "schedule"), [(1, "pairwise"), (32, "pairwise"), (33, "strided+atomics+finish")])
def test_both_sides_of_the_longest_pairwise_axis(length, schedule, dtype):
    arguments = rand(9, 20, dtype=dtype), 1, ids(20, 9, length), rand(9, length, dtype=dtype)
    check_sum(torch.Tensor.scatter_add_, *arguments, schedule=schedule)


@pytest.mark.parametrize(("length", "schedule"), [(8, "pairwise"), (9, "strided+atomics+finish")])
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "dim", "per_element"), [(1, 0, False), (96, 0, False), (32, 1, False), (3, 0, True)])
@pytest.mark.parametrize(
    "count", [200, pytest.param(4000, marks=pytest.mark.gpu), pytest.param(300_000, marks=pytest.mark.gpu)]
)
def test_deterministic_mode_repeats_bit_for_bit(count, width, dim, per_element, dtype):
    base, source = (rand(n, width, dtype=dtype).transpose(0, dim).contiguous() for n in (6, count))
    index = ids(6, *source.shape) if per_element else ids(6, count) * ids(2, count)
    function = torch.scatter_add if per_element else torch.index_add
    want = function(exact(base), dim, index.cpu(), exact(source))
    torch.use_deterministic_algorithms(True)
    with restride.use(), served() as lines:
        first, *others = (function(base, dim, index, source) for _ in range(2 if DEVICE == "cpu" else 20))
    assert not any("atomics" in line for line in lines)
    assert_sum(first, want)
    for other in others:
        assert_same(other, first)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_no_call_waits_for_the_device(deterministic):
    torch.use_deterministic_algorithms(deterministic)
    base, source, index = rand(50, 256, dtype=torch.bfloat16), rand(9000, 256, dtype=torch.bfloat16), ids(50, 9000)
    with contextlib.ExitStack() as stack, served():
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        for attempt in range(3):
            # Compiling and loading may wait; from then on the host must get ahead of a busy device.
            torch.cuda.synchronize()
            torch.cuda._sleep(1_000_000_000 if attempt == 2 else 0)
            restride.index_add(base, 0, index, source)
            restride.index_select(base, 0, index)
            restride.vstack(list(base))
            restride.vstack(list(source[:3000]))  # a table too long to ride in the command stream
        assert not torch.cuda.current_stream().query()
