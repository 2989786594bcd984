"""flip, rot90, roll and the shuffles."""

import pytest
import torch
from harness import DEVICE, DTYPES, LAYOUTS, assert_same, check_move, logged, rand, served

import restride

pytestmark = pytest.mark.profiles

CALLS = {
    "flip": lambda x: x.flip(1, -1),
    "flip neighbours": lambda x: x.flip(2, 3),
    "flip nothing": lambda x: x.flip(()),
    "rot90": lambda x: x.rot90(3, (3, 1)),
    "roll": lambda x: x.roll((-3, 2, 4), (1, 2, 3)),
    "roll one axis twice": lambda x: x.roll((1, 2**40), (-1, 3)),
    "roll all the way": lambda x: x.roll(8, 1),
    "roll in row-major order": lambda x: x.roll(-13),
    "pixel_shuffle": lambda x: torch.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: torch.pixel_unshuffle(x, 2),
    "channel_shuffle": lambda x: torch.channel_shuffle(x, 4),
}


@pytest.mark.parametrize("layout", [*LAYOUTS, "channels_last"])
@pytest.mark.parametrize("name", CALLS)
def test_any_layout(name, layout):
    arrange = LAYOUTS.get(layout, lambda x: x.contiguous(memory_format=torch.channels_last))
    source = arrange(rand(2, 8, 6, 8))
    if name == "channel_shuffle" and DEVICE != "cpu":  # where PyTorch takes only what it can view in three axes
        with served():
            assert_same(restride.channel_shuffle(source, 4), CALLS[name](source.contiguous()))
    else:
        check_move(CALLS[name], source)


@pytest.mark.parametrize("groups", [1, 4])
def test_a_shuffle_that_moves_nothing_is_pytorchs_which_may_be_a_view(groups):
    source = rand(2, 1, 4).mT
    want = torch.channel_shuffle(source, groups)
    with restride.use(min_bytes=0), logged() as lines:
        got = torch.channel_shuffle(source, groups)
    assert lines == ["channel_shuffle: pytorch (a shuffle that moves nothing)"]
    assert_same(got, want)
    assert (got.data_ptr() == source.data_ptr()) == (want.data_ptr() == source.data_ptr())
    with served():
        assert torch.equal(restride.channel_shuffle(source, groups), source)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    for name in ("flip", "roll", "pixel_unshuffle"):
        check_move(CALLS[name], rand(2, 8, 2, 8, dtype=dtype))


@pytest.mark.parametrize("length", [1, 2, 3, 4, 6, 8, 12, 16, 17])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_elements_are_reversed_within_words_of_any_width(dtype, length):
    check_move(torch.flip, rand(5, length, dtype=dtype), (1,))
    check_move(torch.flip, rand(5, 24, dtype=dtype)[:, 2 : 2 + length], (0, 1))


@pytest.mark.parametrize("shape", [(), (0, 3), (1,)])
def test_empty_and_0d(shape):
    check_move(torch.flip, rand(*shape), (0,))
    check_move(torch.roll, rand(*shape), 2)


def test_several_axes_roll_in_one_pass():
    assert restride.explain(CALLS["roll"], rand(2, 8, 6, 8)).count("\nstep ") == 1
