"""A product of narrow rows adds logarithms up, and must be no worse for it than one that multiplies."""

import math

import pytest
import torch
from catalogue import IN_SCRATCH, QUEUED
from harness import DEVICE, assert_same, ids, profile, rand, served

import restride

INF, NAN, MOST, LEAST = math.inf, math.nan, torch.finfo(torch.float32).max, 2.0**-149


@pytest.fixture(params=[{}, QUEUED], ids=["plain", "sampled"])
def multiplied(request):
    def run(base, index, source):
        with profile(**IN_SCRATCH | request.param), served() as lines:
            result = restride.index_reduce(base, 0, index, source, "prod")
        assert "log_scatter" in lines[-1]
        return result

    return run


def test_a_lone_factor_keeps_its_bits(multiplied):
    source = ids(0x7F800000, 2000, dtype=torch.int32).view(torch.float32) * rand(2000).sign()
    assert_same(multiplied(torch.ones_like(source), torch.arange(2000, device=DEVICE), source), source)


def test_a_product_that_fp32_can_hold_is_exact(multiplied):
    """Of up to 15 odd factors, whose errors all have one sign."""
    powers = [(odd, count) for odd in range(3, 40, 2) for count in range(1, 16) if odd**count < 2**24]
    odds, counts = torch.tensor(powers, device=DEVICE).T
    index = torch.arange(len(powers), device=DEVICE).repeat_interleave(counts)
    got = multiplied(torch.ones(len(powers), device=DEVICE), index, -odds[index] / 8)
    assert got.tolist() == [(-odd / 8) ** count for odd, count in powers]


def test_many_factors_are_nearer_than_in_fp32_and_in_any_order(multiplied):
    base, index, source = rand(5, 3), ids(5, 900), rand(900, 3).sign() * (1 + rand(900, 3) / 8)
    got, order = multiplied(base, index, source), torch.randperm(900)
    want = base.cpu().double().index_reduce(0, index.cpu(), source.cpu().double(), "prod")
    torch.testing.assert_close(got.cpu().double(), want, rtol=2.0**-23, atol=0)
    assert_same(multiplied(base, index[order], source[order]), got)


@pytest.mark.parametrize(
    ("held", "factors", "want"),
    [
        (2.0, [MOST, 4.0, -0.25, 0.25], -MOST / 2),
        (1.0, [MOST, -2.0], -INF),
        (2.0**100, [LEAST, 2.0**49], 1.0),
        (1.0, [LEAST, -0.25], -0.0),
        (0.0, [MOST] * 9, 0.0),
        (-INF, [LEAST] * 9, -INF),
        (-2.0, [0.0, -3.0, -0.0], -0.0),
        (2.0, [-INF, -3.0, INF], INF),
        (1.0, [INF, 0.0], NAN),
        (0.0, [INF], NAN),
        (INF, [0.0], NAN),
        (1.0, [NAN, 2.0], NAN),
        (NAN, [2.0], NAN),
        (-0.0, [1.0], -0.0),
        (5.0, [-1.0], -5.0),
    ],
)
def test_the_ends_of_the_range(held, factors, want, multiplied):
    source = torch.tensor([*factors, *[2.0] * 20], device=DEVICE)
    index = (torch.arange(len(source), device=DEVICE) >= len(factors)).long()
    got = multiplied(torch.tensor([held, 1.0], device=DEVICE), index, source)
    assert list(map(repr, got.tolist())) == [repr(want), repr(2.0**20)]


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2**24, 2**24 + 1, 2**26])
@pytest.mark.parametrize(("factor", "size"), [(LEAST, 0.0), (MOST, INF)])
def test_no_cell_overflows(count, factor, size, multiplied):
    index, source = ids(1, 1).expand(count).contiguous(), torch.full((count,), -factor, device=DEVICE)
    got = multiplied(torch.ones(10**5, device=DEVICE), index, source)
    assert repr(got[0].item()) == repr(size * (-1) ** count) and (got[1:] == 1).all()
