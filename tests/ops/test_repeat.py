from functools import partial

import pytest
import torch
from harness import DEVICE, DTYPES, LAYOUTS, assert_same, check_move, ids, python, rand, served
from torch import Tensor

import restride
from restride.backends import detect

pytestmark = pytest.mark.profiles


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    check_move(Tensor.repeat, rand(5, 6, dtype=dtype), (2, 3))


@pytest.mark.parametrize("repeats", [(1, 1, 1), (3, 1, 1), (1, 1, 4), (2, 3, 2), (2, 1, 1, 2, 1)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, repeats):
    check_move(Tensor.repeat, LAYOUTS[layout](rand(9, 2, 12)), repeats)


@pytest.mark.parametrize(
    ("shape", "repeats"),
    [
        ((), ()),
        ((), (3, 2)),
        ((2, 3), (0, 2)),
        ((2, 3), (2, 0, 1)),
        ((0, 3), (2, 2)),
        ((1,), (5000,)),
        ((1, 1), (1, 1)),
    ],
)
def test_empty_0d_and_zero_repeats(shape, repeats):
    check_move(Tensor.repeat, rand(*shape), repeats)


def test_more_than_65536_rows():
    check_move(Tensor.repeat, rand(1, 4), (70_000, 1))


def test_tile_arrives_as_repeat():
    check_move(Tensor.tile, rand(3, 4), (2,))


def test_the_direct_call_takes_repeats_as_torch_does():
    source = rand(2, 3)
    with served():
        for got in (
            restride.repeat(source, 2, 3),
            restride.repeat(source, (2, 3)),
            restride.repeat(source, repeats=[2, 3]),
        ):
            assert_same(got, source.repeat(2, 3))


@pytest.mark.parametrize("dim", [None, 0, -1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_repeat_interleave_by_a_number_or_a_tensor(layout, dim):
    source = LAYOUTS[layout](rand(5, 6))
    counts = ids(4, 30 if dim is None else source.shape[dim], dtype=torch.int32) + (dim == 0)
    for repeats, size in ((3, None), (counts, None), (counts, int(counts.sum())), (counts[:1] + 1, None)):
        want = source.repeat_interleave(repeats, dim, output_size=size)
        check_move(partial(Tensor.repeat_interleave, output_size=size), source, repeats, dim)
        with served():
            assert_same(restride.repeat_interleave(source, repeats, dim, output_size=size), want)


@pytest.mark.parametrize(
    "counts", [[1], [0, 0, 5000, 0], [1023, 1, 1024, 1], [1] * 2049, [3, *[0] * 5000, 3], [0] * 3 + [2, 0] * 700]
)
def test_runs_that_span_tiles_and_tiles_that_span_runs(counts):
    check_move(torch.repeat_interleave, torch.tensor(counts, device=DEVICE), schedule="run_length_decode")


@pytest.mark.parametrize(("counts", "size"), [([2, 3], 4), ([2, 3], 6), ([-1, 3000, 1], 3000)])
def test_a_negative_count_or_a_wrong_output_size_is_an_error(counts, size):
    message = "a count is negative, or output_size is not their sum"
    if not detect.current().device_asserts:
        with pytest.raises(RuntimeError, match=r"is negative|the counts add up to"):
            restride.repeat_interleave(torch.tensor(counts, device=DEVICE), output_size=size)
    elif DEVICE == "cpu":
        with pytest.raises(RuntimeError, match=message):
            restride.repeat_interleave(torch.tensor(counts), output_size=size)
    else:
        call = f"restride.repeat_interleave(torch.tensor({counts}).cuda(), output_size={size})"
        done = python("-c", f"import torch, restride; {call}.cpu()")
        assert done.returncode and message in done.stdout + done.stderr
