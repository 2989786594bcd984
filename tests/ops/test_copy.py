"""clone, contiguous, reshape and copy_."""

import itertools

import pytest
import torch
from harness import DEVICE, DTYPES, LAYOUTS, WRITABLE, assert_same, check_move, logged, rand, served
from torch import Tensor

import restride

pytestmark = pytest.mark.profiles


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[1:])
@pytest.mark.parametrize(("shape", "dtype"), [((2, 3, 37, 41), torch.uint8), ((5, 8, 16, 8), torch.float16)])
def test_any_permutation(shape, dtype, order):
    check_move(Tensor.contiguous, rand(*shape, dtype=dtype).permute(order))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    check_move(Tensor.contiguous, rand(40, 70, dtype=dtype).T, schedule="tiled_transpose")


@pytest.mark.parametrize("channels", [2, 3, 4, 17])
@pytest.mark.parametrize(("formatted", "size"), [(torch.channels_last, (24, 31)), (torch.channels_last_3d, (6, 8, 16))])
def test_to_channels_last_and_back(formatted, size, channels):
    planes = rand(2, channels, *size, dtype=torch.uint8)
    check_move(lambda x: x.contiguous(memory_format=formatted), planes, schedule="tiled_transpose")
    check_move(Tensor.contiguous, planes.contiguous(memory_format=formatted), schedule="tiled_transpose")


@pytest.mark.parametrize(("side", "schedule"), [(31, "flat_move"), (32, "tiled_transpose")])
def test_a_small_plane_needs_no_tile(side, schedule):
    check_move(Tensor.contiguous, rand(3, side, side).mT, schedule=schedule)


@pytest.mark.parametrize("layout", ["sliced", "stepped", "expanded"])
def test_a_clone_keeps_the_order_of_the_axes(layout):
    check_move(torch.clone, LAYOUTS[layout](rand(4, 5, 6)).permute(2, 0, 1))


def test_others_arrive():
    check_move(lambda x: x.T.reshape(-1), rand(5, 6))
    check_move(lambda x: x.repeat_interleave(3, 1), rand(4, 2, 8))


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "misaligned"])
def test_a_dense_clone_stays_pytorchs_unless_it_is_called_directly(layout):
    source = LAYOUTS[layout](rand(5, 6))
    with restride.use(min_bytes=0), logged(copies=True) as lines:
        want = source.clone()
    assert lines == ["clone: pytorch (a plain copy)"]
    with served():
        assert_same(restride.clone(source), want)


@pytest.mark.parametrize("include", [None, ["clone", "copy_"]])
def test_lazy_tensors_are_made_real(include):
    conjugate = rand(4, 6, dtype=torch.complex64).conj()
    for lazy in (conjugate.T, conjugate.imag, torch._efficientzerotensor((4, 6), device=DEVICE)):
        calls = [lambda x: x.clone(memory_format=torch.contiguous_format), lambda x: x.new_empty(x.shape).copy_(x)]
        for function, want in [(function, function(lazy)) for function in calls]:
            with restride.use(min_bytes=0, include=include):
                assert_same(function(lazy), want)
    source = rand(6, 4, dtype=torch.complex64)
    with restride.use(min_bytes=0, include=include):
        assert torch.equal(conjugate.T.copy_(source), source)


def test_copy_can_be_added_to_the_default():
    target, source = rand(5, 6), rand(6, 5).T
    with restride.use(min_bytes=0, include=["default", "copy_"], exclude="roll"), served() as lines:
        target.copy_(source.flip(0)), source.roll(1)
    assert {line.partition(":")[0] for line in lines} - {"clone", "cat"} == {"flip", "copy_"}


@pytest.mark.own_profile
def test_copy_is_served_only_when_named():
    target, source = rand(5, 6), rand(6, 5).T
    for options, want in (({}, []), ({"exclude": "cat"}, []), ({"include": "copy_"}, ["copy_: flat_move"])):
        with restride.use(min_bytes=0, **options), logged(copies=True) as lines:
            target.copy_(source)
        assert [line for line in lines if "plain" not in line] == want


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("source_layout", ["stepped", "expanded"])
@pytest.mark.parametrize("layout", WRITABLE)
def test_copy_between_any_layouts(layout, source_layout, dtype):
    target, source = LAYOUTS[layout](rand(3, 5, 8, dtype=dtype)), LAYOUTS[source_layout](rand(5, 8))
    version = target._version
    with restride.use(min_bytes=0, include="copy_"), served():
        assert target.copy_(source, non_blocking=True) is target
    assert torch.equal(target, source.to(dtype).expand(3, 5, 8))
    assert target._version == version + 1


def test_with_copy_named_numbers_casts_and_other_devices_still_work():
    def everyday(x):
        y = torch.zeros_like(x)
        y[:, ::2], y[0] = 2.5, x[1].cpu()
        return (
            x + 1,
            x * 0.5,
            x.long() + 2**62,
            x + 1j,
            x + True,
            x.where(x > 0, 0),
            x.T.half(),
            x.T.cpu(),
            y,
            x.copy_(x),
        )

    source = rand(4, 6)
    want = everyday(source)
    with restride.use(min_bytes=0, include=["clone", "copy_"]):
        torch.testing.assert_close(everyday(source), want, rtol=0, atol=0)


def test_an_overlapping_or_expanded_target_raises_pytorchs_error():
    square = rand(4, 4)
    before = square.clone()
    for target, source in ((square, square.T), (square[:1].expand(4, 4), before.T), (square, rand(5, 4))):
        with (
            restride.use(min_bytes=0, include="copy_"),
            pytest.raises(RuntimeError, match=r"memory location|must match"),
        ):
            target.copy_(source)
    assert torch.equal(square, before)
