"""check="raise"."""

import re

import pytest
import torch
from catalogue import CATALOGUE
from harness import DEVICE, bits, ids, profile, rand
from test_schedules import spoiled

import restride

INDEXED = [name for name, entry in CATALOGUE.items() if entry.index_position and "mask" not in name]


def tensor(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("min_bytes", [0, 2**40])
@pytest.mark.parametrize("name", INDEXED)
def test_every_schedule_raises_before_it_writes_and_the_device_lives(name, min_bytes):
    entry = CATALOGUE[name]
    with profile(**entry.limits):
        for kind in ("bound", "negative", "huge"):
            good, arguments = entry.arguments(), spoiled(entry, kind)
            before = bits(arguments[0])
            with restride.use(min_bytes=min_bytes, check="raise"):
                entry.function(*good)
                with pytest.raises(IndexError, match=rf"{entry.operator}\(\): index -?\d+ at position \[.*size of \d+"):
                    entry.function(*arguments)
            assert torch.equal(bits(arguments[0]), before)


MESSAGES = {
    "gather(): index 7 at position [1, 0] is out of bounds for a size of 4": lambda x: x.gather(
        1, tensor([0, 3], [7, 9])
    ),
    "gather(): index 3 at position [1, 0] is out of bounds for a size of 3": lambda x: restride.gather(
        x, 0, tensor([0], [3]).expand(2, 4)
    ),
    "index_select(): index -1 at position [1] is out of bounds for a size of 3": lambda x: torch.embedding(
        x, tensor(0, -1).int()
    ),
    "index_select(): index 0 at position [0] is out of bounds for a size of 0": lambda x: x[:0].index_select(
        0, tensor(0)
    ),
    "index_select(): index 1 at position [] is out of bounds for a size of 1": lambda x: x[:1].index_select(
        0, tensor(1)[0]
    ),
    "index(): index -5 at position [2] is out of bounds for a size of 4": lambda x: x[
        tensor(-3, 2, 0), tensor(-4, 3, -5)
    ],
    "index(): index 4 at position [0] is out of bounds for a size of 4": lambda x: x[
        tensor(True, False, False), tensor(4)
    ],
    "take(): index 12 at position [1] is out of bounds for a size of 12": lambda x: x.T.take(tensor(-12, 12)),
    "index_put(): index 3 at position [0] is out of bounds for a size of 3": lambda x: x.__setitem__(
        torch.tensor([3, 0]), x.new_ones(4)
    ),
    "repeat_interleave(): count -1 at position [1] is negative": lambda x: x.repeat_interleave(
        tensor(2, -1, 2), 0, output_size=3
    ),
    "repeat_interleave(): the counts add up to 4, and output_size is 5": lambda x: x.repeat_interleave(
        tensor(1, 1, 2), 0, output_size=5
    ),
    "masked_scatter(): the mask chooses 8 elements, and the source has 7": lambda x: x.masked_scatter_(
        tensor([True], [False], [True]), rand(7)
    ),
}


@pytest.mark.parametrize("message", MESSAGES)
def test_the_error_names_the_operator_the_value_its_position_and_the_bound(message):
    x = rand(3, 4)
    before = x.clone()
    with restride.use(check="raise"), pytest.raises(IndexError, match=f"^{re.escape(message)}$"):
        MESSAGES[message](x)
    assert torch.equal(x, before)


def test_a_bad_index_in_the_backward_pass_and_after_good_calls():
    x, index = rand(5, 4).requires_grad_(), ids(5, 3)
    with restride.use(check="raise"), restride.record() as calls:
        for _ in range(3):
            result = x.index_select(0, index)
        index.data[2] = 5
        with pytest.raises(IndexError, match=r"index_add\(\): index 5 at position \[2\]"):
            result.sum().backward()
    assert calls.keys() <= {"index_select", "gather"}  # the check's own calls are not counted


def test_an_unknown_check_is_named():
    with pytest.raises(ValueError, match="check must be 'assert' or 'raise', not True"):
        restride.enable(check=True)
