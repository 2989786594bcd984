"""The simplifier, the division constants and the rules for strides, against brute force."""

import itertools
import random

import pytest
import torch

from restride.ir.arithmetic import division_constants
from restride.ir.dtypes import DType
from restride.ir.simplify import simplify
from restride.ir.transfer import Transfer, View, dense_strides
from restride.ops.layouts import clone_strides

HALF = DType("float16", 2)


def byte_pairs(transfer):
    """Which byte of the source each byte of the target gets."""
    size = transfer.target.dtype.size
    return sorted(
        tuple(sum(map(int.__mul__, point, view.strides)) * size + byte for view in (transfer.target, transfer.source))
        for point in itertools.product(*map(range, transfer.shape))
        for byte in range(size)
    )


def test_simplifying_keeps_every_byte_in_place():
    chance = random.Random(0)
    for _ in range(500):
        shape = tuple(chance.choice([1, 2, 3, 4, 8]) for _ in range(chance.randint(1, 3)))
        axes = list(range(len(shape)))
        order = chance.sample(axes, len(axes))
        read = dense_strides([n + chance.choice([0, 0, 0, 2]) for n in shape], chance.choice([order, order, axes]))
        source = View(1, HALF, tuple(stride * (chance.random() > 0.1) for stride in read), chance.choice([2, 4, 16]))
        transfer = Transfer(shape, View(0, HALF, dense_strides(shape, order)), (source,))
        simple = simplify(transfer)
        assert byte_pairs(simple) == byte_pairs(transfer)
        assert simple.source.dtype.size <= source.alignment


def test_a_dense_copy_in_any_order_becomes_one_axis_of_words():
    strides = dense_strides((3, 1, 8, 5), (2, 0, 3, 1))
    simple = simplify(Transfer((3, 1, 8, 5), View(0, HALF, strides), (View(1, HALF, strides),)))
    assert (simple.shape, simple.target.dtype.name) == ((30,), "int64")


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 47, 641, 65535, 65536, 65537, 2**30 + 1, 2**31 - 1])
def test_division_constants(divisor):
    magic, shift = division_constants(divisor)
    top = (2**31 - 1) // divisor * divisor
    for n in [0, divisor - 1, divisor, top - 1, top, 2**31 - 1, *random.Random(0).sample(range(2**31), 1000)]:
        assert (((n * (magic % 2**32) >> 32) + n) % 2**32) >> shift == n // divisor


def test_clone_strides_are_pytorchs():
    chance = random.Random(0)
    for _ in range(5000):
        shape = [chance.choice([0, 1, 1, 2, 2, 3, 3]) for _ in range(chance.randint(0, 4))]
        tensor = torch.empty(200).as_strided(shape, [chance.choice([0, 1, 2, 3, 6, 12]) for _ in shape])
        assert clone_strides(shape, tensor.stride()) == tensor.clone().stride()
