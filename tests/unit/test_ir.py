"""The simplifier, the division constants and the rules for strides, against brute force."""

import itertools
import random
from math import prod

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from restride.ir.arithmetic import dense_strides, division_constants
from restride.ir.dtypes import DType
from restride.ir.nodes import Copy
from restride.ir.simplify import simplify
from restride.ir.views import View
from restride.ops.layouts import clone_strides

HALF = DType("float16", 2)
BELOW_2_31 = st.integers(0, 2**31 - 1) | st.sampled_from(
    [2**n + d for n in range(31) for d in (-1, 0, 1)] + [2**31 - 1]
)
seeded = settings(max_examples=500, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def byte_pairs(node):
    """Which byte of the source each byte of the target gets."""
    size = node.target.dtype.size
    return sorted(
        tuple(sum(map(int.__mul__, point, view.strides)) * size + byte for view in (node.target, node.source))
        for point in itertools.product(*map(range, node.shape))
        for byte in range(size)
    )


@st.composite
def copies(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=1, max_size=8).filter(lambda s: prod(s) <= 600))
    orders = st.permutations(range(len(shape)))
    order, padded = draw(orders), [n + draw(st.sampled_from([0, 0, 0, 2])) for n in shape]
    read = dense_strides(padded, draw(st.just(order) | orders))
    strides = tuple(stride * draw(st.sampled_from([1] * 9 + [0])) for stride in read)
    source = View(1, HALF, strides, draw(st.sampled_from([16, 4, 2])))
    return Copy(tuple(shape), View(0, HALF, dense_strides(shape, order)), source)


@seeded
@given(copies())
def test_simplifying_keeps_every_byte_in_place(node):
    simple = simplify(node)
    assert byte_pairs(simple) == byte_pairs(node)
    assert simple.rank <= node.rank and simple.source.dtype.size <= node.source.alignment


def test_a_dense_copy_in_any_order_becomes_one_axis_of_words():
    strides = dense_strides((3, 1, 8, 5), (2, 0, 3, 1))
    simple = simplify(Copy((3, 1, 8, 5), View(0, HALF, strides), View(1, HALF, strides)))
    assert (simple.shape, simple.target.dtype.name) == ((30,), "int64")


def assert_divides(divisor, dividends):
    magic, shift = division_constants(divisor)
    top = (2**31 - 1) // divisor * divisor
    for n in (0, *dividends, divisor - 1, divisor, top - 1, top, 2**31 - 1):
        assert (((n * (magic % 2**32) >> 32) + n) % 2**32) >> shift == n // divisor


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 47, 641, 65535, 65536, 65537, 2**30 + 1, 2**31 - 1])
def test_division_constants(divisor):
    assert_divides(divisor, random.Random(0).sample(range(2**31), 1000))


@seeded
@given(BELOW_2_31.filter(bool), BELOW_2_31)
def test_division_by_any_divisor(divisor, dividend):
    assert_divides(divisor, [dividend])


def test_clone_strides_are_pytorchs():
    chance = random.Random(0)
    for _ in range(5000):
        shape = [chance.choice([0, 1, 1, 2, 2, 3, 3]) for _ in range(chance.randint(0, 4))]
        tensor = torch.empty(200).as_strided(shape, [chance.choice([0, 1, 2, 3, 6, 12]) for _ in shape])
        assert clone_strides(shape, tensor.stride()) == tensor.clone().stride()
