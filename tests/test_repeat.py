import pytest
from harness import DTYPES, LAYOUTS, assert_same, check_move, rand, served
from torch import Tensor

import restride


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
