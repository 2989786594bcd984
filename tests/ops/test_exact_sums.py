"""A repeatable sum of single elements is the exact one, rounded once, whatever the order and the magnitudes."""

import math

import pytest
import torch
from catalogue import IN_SCRATCH, QUEUED
from harness import DEVICE, assert_same, ids, profile, rand, served

import restride

INF, NAN, MOST, LEAST = math.inf, math.nan, torch.finfo(torch.float32).max, 2.0**-149


@pytest.fixture(params=[{}, QUEUED], ids=["plain", "sampled"])
def summed(request):
    def run(base, index, source, **limits):
        with profile(**IN_SCRATCH | request.param | limits), served() as lines:
            result = restride.index_put(base, [index], source, accumulate=True)
        assert "exact_scatter" in lines[-1]
        return result

    return run


def test_each_bin_is_exact_at_its_own_magnitude(summed):
    bins = 270
    index = ids(bins, 1200)
    source = (rand(1200).double() * 2.0 ** (index - 149 + ids(6, 1200)).double()).float()
    want = [math.fsum(source[index == one].tolist()) for one in range(bins)]
    got = summed(torch.zeros(bins, device=DEVICE), index, source)
    assert torch.equal(got.cpu(), torch.tensor(want, dtype=torch.float64).float())


def test_the_order_of_the_entries_does_not_show(summed):
    base, index, source = rand(5, 2), ids(5, 400), rand(400, 2) * 10 ** (20 * rand(400, 2)).clamp(-30, 30)
    order = torch.randperm(400)
    assert_same(summed(base, index[order], source[order]), summed(base, index, source))


@pytest.mark.parametrize(
    ("held", "terms", "want"),
    [
        (1.0, [1e30, 3.0, -1e30], 4.0),
        (0.0, [MOST, MOST, -MOST], MOST),
        (0.0, [MOST, MOST], INF),
        (LEAST, [LEAST, 2 * LEAST], 4 * LEAST),
        (1.0, [INF, -MOST, INF], INF),
        (1.0, [-INF, 2.0], -INF),
        (1.0, [INF, -INF], NAN),
        (INF, [-INF], NAN),
        (1.0, [NAN, 2.0], NAN),
        (-0.0, [-0.0], -0.0),
        (-0.0, [0.0], 0.0),
    ],
)
def test_the_ends_of_the_range(held, terms, want, summed):
    source = torch.tensor([*terms, *[1.0] * 20], device=DEVICE)
    index = (torch.arange(len(source), device=DEVICE) >= len(terms)).long()
    got = summed(torch.tensor([held, 0.0], device=DEVICE), index, source)
    assert list(map(repr, got.tolist())) == [repr(want), "20.0"]


@pytest.mark.parametrize("alpha", [-0.5, INF])
def test_alpha_scales_each_term(alpha):
    base, index, source = rand(3), ids(3, 90), rand(90).abs()
    torch.use_deterministic_algorithms(True)
    with profile(**IN_SCRATCH | QUEUED), served() as lines:
        got = restride.index_add(base, 0, index, source, alpha=alpha)
    assert "exact_scatter" in lines[-1]
    assert torch.equal(
        got.cpu(), base.cpu().double().index_add(0, index.cpu(), source.cpu().double(), alpha=alpha).float()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2**24, 2**24 + 1, 2**28])
def test_no_cell_overflows(count, summed):
    """The largest term of a cell, with either number of powers to one."""
    term = -(2 - 2.0**-23) * 2.0 ** (1 if count == 2**24 else 5)
    index, source = ids(1, 1).expand(count).contiguous(), torch.full((count,), term, device=DEVICE)
    got = summed(torch.zeros(10**5, device=DEVICE), index, source)
    assert got[0] == torch.tensor(count * term, dtype=torch.float64).float() and not got[1:].any()
