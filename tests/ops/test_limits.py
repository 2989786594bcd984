"""The most axes and inputs that are served, and what happens past them."""

from unittest import mock

import pytest
import torch
from harness import DEVICE, assert_same, check_move, ids, logged, outcome, rand, served

import restride
from restride import schedules
from restride.integrations.twins import twin
from restride.ops import concat
from restride.ops.operand import MAX_RANK


def of_rank(rank, make=rand):
    return make(3, 2, 5).view(3, *[1] * (rank - 3), 2, 5)


RANKED = {
    "gather": lambda rank: (of_rank(rank), 0, of_rank(rank, lambda *shape: ids(3, *shape))),
    "index_add": lambda rank: (of_rank(rank), 0, torch.arange(3, device=DEVICE), of_rank(rank)),
    "repeat": lambda rank: (rand(3), [2] + [1] * (rank - 1)),  # only the result has so many
    "cat": lambda rank: ([of_rank(rank)] * 2, -1),
    "masked_select": lambda rank: (of_rank(rank), of_rank(rank) > 0),  # and here only the inputs
}


def assert_refused(name, args, limit):
    want = outcome(twin(name), *args)
    with restride.use(min_bytes=0), logged() as lines:
        got = outcome(twin(name), *args)
    assert lines[0].startswith(f"{name}: pytorch") and limit in lines[0]
    if torch.is_tensor(want):
        assert_same(got, want)
    else:
        assert repr(got) == repr(want)
    with mock.patch.object(schedules, "make_plan") as planned, pytest.raises(NotImplementedError, match=limit):
        getattr(restride, name)(*args)
    assert not planned.called


@pytest.mark.parametrize("name", RANKED)
def test_rank(name):
    torch.manual_seed(0)
    with served():
        got = getattr(restride, name)(*RANKED[name](MAX_RANK))
    torch.manual_seed(0)
    assert torch.equal(got.squeeze(), twin(name)(*RANKED[name](3)).squeeze())
    assert_refused(name, RANKED[name](MAX_RANK + 1), "65 axes, and the limit is 64")


def test_many_axes_that_do_not_merge():
    rank = 12 if DEVICE == "cpu" else 24
    check_move(torch.Tensor.contiguous, rand(2**rank, dtype=torch.uint8).view([2] * rank).permute(*range(rank)[::-1]))


def test_inputs_that_are_copied_one_by_one(monkeypatch):
    if DEVICE == "cpu":  # where each takes milliseconds
        monkeypatch.setattr(concat, "MAX_COPIES", 40)
    inputs = [*rand(concat.MAX_COPIES, 1, 40).unbind(), rand(1, 40).half()]
    check_move(torch.cat, inputs[1:], schedule="flat_move")
    assert_refused("cat", (inputs,), f"one by one, and the limit is {concat.MAX_COPIES:,}")
