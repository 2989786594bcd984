"""masked_select, x[mask] and masked_scatter."""

import contextlib
import warnings

import pytest
import torch
from catalogue import EXPANDED, MASKED, SMALL_GROUPS
from harness import DEVICE, DTYPES, LAYOUTS, WRITABLE, assert_same, check_move, ids, profile, python, rand, served

import restride
from restride.runtime.call import LAUNCHERS

pytestmark = pytest.mark.profiles


def mask(*shape, percent=40):
    return ids(100, *shape) < percent


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    source = rand(7, 12, dtype=dtype)
    for chosen in (mask(7, 12), mask(7, 1), mask(12)):
        check_move(torch.masked_select, source, chosen, schedule=MASKED)
        check_move(torch.masked_scatter, source, chosen, rand(90, dtype=dtype), schedule=EXPANDED)


@pytest.mark.parametrize("mask_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_keeps_row_major_order(layout, mask_layout):
    source, chosen = LAYOUTS[layout](rand(5, 3, 8)), LAYOUTS[mask_layout](mask(5, 3, 8))
    check_move(lambda x, m: x[m], source, chosen, schedule=MASKED)
    check_move(torch.masked_scatter, source, chosen, LAYOUTS[layout](rand(10, 13)), schedule=EXPANDED)


@pytest.mark.parametrize("layout", WRITABLE)
def test_in_place_writes_only_what_is_chosen(layout):
    target, chosen, source = LAYOUTS[layout](rand(6, 8)), mask(6, 8), rand(48)
    want = target.masked_scatter(chosen, source)
    with restride.use(min_bytes=0), served(EXPANDED):
        assert target.masked_scatter_(chosen, source) is target
    assert torch.equal(target, want)


@pytest.mark.parametrize("percent", [0, 3, 100])
@pytest.mark.parametrize("count", [1, 63, 64, 65, 128, 129, 128 * 32, 128 * 33])
def test_both_sides_of_a_tile_a_group_and_a_pass_over_the_groups(count, percent):
    source, chosen = rand(count), mask(count, percent=percent)
    with profile(**SMALL_GROUPS):
        check_move(torch.masked_select, source, chosen)
        check_move(torch.masked_scatter, source, chosen, rand(int(chosen.sum())))


@pytest.mark.parametrize(("width", "schedule"), [(3, MASKED), (32, MASKED), (33, "flat_move")])
def test_narrow_rows_are_packed_and_wide_ones_looked_up(width, schedule):
    check_move(lambda x, m: x[m], rand(4, 9, width), mask(4, 9), schedule=schedule)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (3, 4)])
@pytest.mark.parametrize("percent", [0, 100])
def test_empty_and_0d(shape, percent):
    check_move(torch.masked_select, rand(*shape), mask(percent=percent))
    check_move(torch.masked_scatter, rand(*shape), mask(percent=percent), rand(12))


def test_any_nonzero_byte_is_true_and_counts_once():
    source, chosen = rand(300), (ids(3, 300) * 100).byte()
    assert_same(restride.masked_select(source, chosen.view(torch.bool)), source[chosen != 0])


def test_a_new_count_needs_no_new_plan(monkeypatch):
    source = rand(40, 3)
    check_move(lambda x, m: x[m], source, mask(40))
    monkeypatch.setattr(LAUNCHERS, "put", None)
    for percent in (0, 20, 90):
        check_move(lambda x, m: x[m], source, mask(40, percent=percent))


@pytest.mark.skipif(DEVICE != "cpu", reason="a failed device assert ends the process's GPU context")
@pytest.mark.parametrize(("shape", "available"), [((3000, 1), 2999), ((5, 4), 19), ((2, 1), 0)])
def test_a_short_source_raises_and_nothing_is_written(shape, available):
    target = torch.zeros(shape)
    with pytest.raises(RuntimeError, match=r"the mask chooses .* the source has"):
        restride.masked_scatter_(target, mask(shape[0], 1, percent=100), torch.ones(available))
    assert not target.any()


@pytest.mark.own_profile
@pytest.mark.gpu
def test_a_short_source_fails_a_device_assert():
    script = (
        "import torch, restride, harness as h; restride.masked_scatter_(h.rand(99), h.rand(99) < 9, h.rand(98)).cpu()"
    )
    done = python("-c", script)
    assert "chooses more elements than the source has" in done.stdout + done.stderr
    assert done.returncode != 0 and "device-side assert" in done.stderr


def cost(function):
    """How often a warm call waits for the device, and its peak memory."""
    function()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with contextlib.ExitStack() as stack, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("warn")
        function()
    return sum("called a synchronizing" in str(w.message) for w in caught), torch.cuda.max_memory_allocated() - before


@pytest.mark.own_profile
@pytest.mark.gpu
@pytest.mark.parametrize("percent", [1, 50])
def test_no_more_waits_or_memory_than_pytorch(percent):
    source, elements, rows = rand(8192, 256), mask(8192, 256, percent=percent), mask(8192, percent=percent)
    counts = ids(5, 8192)
    total = int(counts.sum())
    calls = [
        (1, lambda: source[elements]),
        (1, lambda: source[rows]),
        (1, lambda: source.view(-1, 4)[elements[:, ::4].flatten()]),
        (1, lambda: source.masked_select(rows[:, None])),
        (0, lambda: source.masked_scatter(elements, source)),
        (0, lambda: source.repeat_interleave(counts, 0, output_size=total)),
        (1, lambda: source.repeat_interleave(counts, 0)),
    ]
    for waits, function in calls:
        _, stock = cost(function)
        with restride.use(min_bytes=0), served():
            ours = cost(function)
        assert ours[0] == waits
        assert ours[1] <= stock
