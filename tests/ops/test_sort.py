"""Both radix sorts are stable, and the one that counts finds out by itself whether ids ascend."""

import pytest
import torch
from catalogue import BITONIC, NO_PTX, RADIX, TINY_RADIX
from harness import DEVICE, ids, profile, served
from test_skew import SKEWS
from test_untouched import stores

import restride
from restride.ops.contract import section_length

TILE = 128  # of the sort that counts, under TINY_RADIX


def check(index, bound, schedule, **limits):
    with profile(**limits), served() as lines:
        kept = torch.ops.restride.segments(index, bound).long()
    assert schedule in lines[-1]
    section = section_length(len(index))
    ascending, order = index.sort(stable=True)
    assert torch.equal(kept[: 3 * section].view(3, -1)[:, : len(index)], torch.stack([index, ascending, order]))
    assert torch.equal(kept[3 * section :], torch.searchsorted(ascending, torch.arange(bound + 1, device=DEVICE)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("schedule", "limits"), [(RADIX, {}), (BITONIC, NO_PTX)], ids=["counting", "bitonic"])
@pytest.mark.parametrize("skew", ["uniform", "half"])
@pytest.mark.parametrize(("bound", "digit_bits"), [(10, 4), (16, 2), (17, 2), (3000, 5), (500, 9)])
@pytest.mark.parametrize("count", [TILE - 1, TILE, TILE + 1, 300])
def test_the_sort_is_stable(count, bound, digit_bits, skew, schedule, limits):
    check(SKEWS[skew](bound, count), bound, schedule, **TINY_RADIX | limits | {"max_digit_bits": digit_bits})


@pytest.mark.parametrize("digit_bits", [2, 3, 6])
@pytest.mark.parametrize("descent", [None, 1, 32, TILE - 1, TILE, 2 * TILE, 299])
def test_one_descent_anywhere_is_seen(descent, digit_bits):
    index = torch.arange(300, device=DEVICE) // 5 + 1
    if descent:
        index[descent] = index[descent - 1] - 1
    check(index, 61, RADIX, **TINY_RADIX | {"max_digit_bits": digit_bits})


@pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter shows its stores")
def test_ascending_ids_are_not_moved_again():
    def stored(index):
        with profile(**TINY_RADIX), served(), stores() as seen:
            restride.Segments(index, 64)
        return len(seen)

    index = ids(64, 300)
    assert 5 * stored(index.sort().values) < stored(index)


@pytest.mark.gpu
@pytest.mark.parametrize("limits", [{}, NO_PTX], ids=["counting", "bitonic"])
@pytest.mark.parametrize("order", ["uniform", "half", "ascending", "but_the_last"])
@pytest.mark.parametrize(("count", "bound"), [(8193, 100), (300_001, 2049), (2_400_000, 2**18), (9_000_000, 2**23 + 1)])
def test_long_indices(count, bound, order, limits):
    index = SKEWS[order](bound, count) if order in SKEWS else ids(bound, count).sort().values
    if order == "but_the_last":
        index[-1] = 0
    check(index, bound, BITONIC if limits else RADIX, **limits)
