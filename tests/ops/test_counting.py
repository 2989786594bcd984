"""bincount, unique and nonzero."""

import pytest
import torch
from harness import CALLS, DEVICE, LAYOUTS, assert_same, check_move, check_sum, ids, outcome, rand, served

import restride

pytestmark = pytest.mark.profiles


@pytest.mark.parametrize(("dtype", "least"), [(torch.int64, 0), (torch.uint8, 40), (torch.int32, 9)])
def test_bincount(dtype, least, route):
    check_move(lambda index: index.bincount(minlength=least), LAYOUTS["stepped"](ids(9, 70, dtype=dtype)))


def test_the_length_of_a_bincount_follows_the_values_in_calls_that_look_alike():
    for highest in (3, 8, 3):
        check_move(lambda index: index.bincount(minlength=4), torch.tensor([0, highest], device=DEVICE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bincount_with_weights(dtype):
    check_sum(torch.bincount, ids(9, 70), rand(70, dtype=dtype))


@pytest.mark.parametrize("index", [[1, -1], [[1]], [1.0]])
def test_the_errors_of_bincount_are_pytorchs(index):
    want = outcome(torch.bincount, torch.tensor(index, device=DEVICE))
    with restride.use(min_bytes=0):
        got = outcome(torch.bincount, torch.tensor(index, device=DEVICE))
    assert isinstance(want, RuntimeError) and str(got) == str(want)


@pytest.mark.parametrize(("inverse", "counts"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(
    ("dtype", "lowest", "step", "schedule"),
    [(torch.int64, 0, 1, "flat_move"), (torch.int8, -120, 8, "flat_move"), (torch.int64, -(2**40), 2**25, "make_keys")],
)
def test_unique(dtype, lowest, step, schedule, inverse, counts):
    index = (ids(30, 9, 7) * step + lowest).to(dtype).T
    want = torch._unique2(index, True, inverse, counts)
    for _ in range(CALLS):
        with restride.use(min_bytes=0), served() as lines:
            got = torch._unique2(index, True, inverse, counts)
        assert lines[-1].startswith(f"unique: {schedule}") or "persistent" in lines[-1]
        assert_same(got[0], want[0])
        for one, other, is_wanted in zip(got[1:], want[1:], (inverse, counts), strict=True):
            assert torch.equal(one, other) if is_wanted else not one.numel()


@pytest.mark.sampled(4)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2500,), (37, 41), (3, 1, 9, 8)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64])
def test_nonzero(dtype, shape, layout):
    check_move(torch.nonzero, LAYOUTS[layout](rand(*shape, dtype=torch.bool).to(dtype)))


@pytest.mark.parametrize("values", [[0.0, -0.0], [torch.nan, 0.0, -torch.inf, 1e-30]])
def test_nonzero_of_special_values(values):
    x = torch.tensor(values, device=DEVICE)
    with restride.use(min_bytes=0), restride.record() as calls:
        got = x.nonzero()
    assert torch.equal(got, x.nonzero()) and calls["nonzero"].served == 1
