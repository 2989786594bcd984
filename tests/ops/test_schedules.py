"""Every schedule: as planned, with 64-bit offsets, past the grid limit, and with a bad index."""

import pytest
import torch
from catalogue import BROADCASTS, CATALOGUE, SORTED, TINY_RADIX, broadcast
from harness import DEVICE, logged, profile, python, served

import restride
from restride.codegen import step

INDEXED = [name for name, entry in CATALOGUE.items() if entry.index_position]


def check(entry, **limits):
    entry.check(entry.arguments(), entry.schedule, **limits)


@pytest.mark.profiles
@pytest.mark.parametrize("name", CATALOGUE)
def test_as_planned(name):
    check(CATALOGUE[name])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CATALOGUE)
def test_with_64_bit_counts_on_a_grid_of_two(name, monkeypatch):
    monkeypatch.setattr(step, "INT32_LIMIT", 0)
    check(CATALOGUE[name], max_programs=2)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CATALOGUE)
def test_with_64_bit_offsets_on_a_grid_of_one(name, monkeypatch):
    monkeypatch.setattr(step.Step, "wide_offsets", True)
    check(CATALOGUE[name], max_programs=1)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("name", CATALOGUE)
@pytest.mark.parametrize(("who", "axes"), BROADCASTS)
def test_with_broadcast_operands(name, who, axes):
    entry = CATALOGUE[name]
    entry.check(broadcast(entry, entry.arguments(), who, axes))


def spoiled(entry, kind):
    arguments = entry.arguments()
    index = arguments[entry.index_position]
    axis = len(index) - 1 if isinstance(index, list) else None
    index = index if axis is None else index[axis]
    bound = {
        "put": arguments[0].numel,
        "take": arguments[0].numel,
        "embedding_dense_backward": lambda: arguments[2],
    }.get(entry.operator, lambda: arguments[0].shape[arguments[1] if axis is None else axis])()
    negative = -bound - 1 if entry.operator in ("index", "take", "index_put", "put", "index_fill") else -1
    past_int32 = 2**32 if index.dtype == torch.int64 else 2**31 - 1
    index[(-1,) * index.dim()] = {"bound": bound, "negative": negative, "huge": past_int32}[kind]
    return arguments


@pytest.mark.sampled(2)
@pytest.mark.skipif(DEVICE != "cpu", reason="a failed device assert ends the process's GPU context")
@pytest.mark.parametrize("kind", ["bound", "negative", "huge"])
@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_index_raises_under_the_interpreter(name, kind):
    entry = CATALOGUE[name]
    arguments = spoiled(entry, kind)
    torch.use_deterministic_algorithms(entry.deterministic)
    with profile(**entry.limits), restride.use(), logged() as lines, pytest.raises(IndexError) as raised:
        entry.function(*arguments)
    assert lines[-1] == f"{entry.operator}: {entry.schedule}"
    assert str(raised.value) == f"{entry.operator}(): index out of range: an id is out of bounds"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("flat_scalars", "huge"),
        ("rows", "bound"),
        ("shared_memory_last_axis", "negative"),
        ("atomics_rows", "bound"),
        ("index_scan_many", "negative"),
        ("private_bins_flat_index", "negative"),
        ("writes_sampled", "bound"),
        ("segments_two_indices", "bound"),
        ("segments_dense", "huge"),
    ],
)
def test_a_bad_index_fails_a_device_assert(name, kind):
    script = f"""
import torch, restride, harness, test_schedules
entry = test_schedules.CATALOGUE[{name!r}]
with harness.profile(**entry.limits), restride.use(min_bytes=0):
    entry.function(*test_schedules.spoiled(entry, {kind!r}))
torch.cuda.synchronize()
"""
    done = python("-c", script)
    assert done.returncode != 0
    assert "restride: index out of range" in done.stdout + done.stderr
    assert "device-side assert" in done.stderr


def test_the_last_rows_of_a_table_past_2_to_the_31(much_memory):
    table = torch.empty(32769, 65536, dtype=torch.uint8, device=DEVICE)[:, 1:64]
    index = torch.tensor([32768, 0, 32768, 32767], dtype=torch.int32, device=DEVICE)
    table[index.long()] = torch.arange(63, dtype=torch.uint8, device=DEVICE) + (index % 7)[:, None].byte()
    want = table[index.long()]
    assert "64-bit offsets" in restride.explain(torch.index_select, table, 0, index)
    with served():
        assert torch.equal(restride.index_select(table, 0, index), want)
        assert torch.equal(restride.gather(table, 0, index[:, None].expand(4, 63)), want)
        assert torch.equal(restride.repeat(table[::32768], 2, 1), want[[1, 0, 1, 0]])
        assert torch.equal(restride.vstack([table[::32768]] * 40), want[[1, 0] * 40])
        restride.index_add_(table, 0, index, torch.ones_like(want))
    assert torch.equal(table[index.long()], want + torch.tensor([2, 1, 2, 1], device=DEVICE).byte()[:, None])


@pytest.mark.parametrize("limits", [{}, SORTED | TINY_RADIX | {"max_digit_bits": 6}])
def test_two_indices_into_a_table_past_2_to_the_31(limits, much_memory):
    table = torch.empty(32769, 65536, dtype=torch.uint8, device=DEVICE)[:, 1:64]
    rows, columns = (torch.tensor(ids, dtype=torch.int32, device=DEVICE) for ids in ([-1, 0, 32768], [62, 62, -1]))
    ones = torch.ones(3, dtype=torch.uint8, device=DEVICE)
    with profile(**limits), served():
        restride.index_put_(table, [rows, columns], ones)
        restride.index_put_(table, [rows, columns], ones, accumulate=True)
        restride.put_(table, torch.tensor([-1], device=DEVICE), ones[:1] * 10, accumulate=True)
    assert (table[0, 62], table[32768, 62]) == (2, 13)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements_in_one_walk(much_memory):
    source, index = torch.arange(3 * 65537, device=DEVICE).view(3, -1).byte(), torch.arange(32769, device=DEVICE) % 3
    with served():
        selected, repeated = restride.index_select(source, 0, index), restride.repeat(source, 10923, 1)
    assert selected.numel() > 2**31
    assert torch.equal(selected, repeated)
    assert torch.equal(selected.view(-1, 3, 65537), source.expand(10923, 3, 65537))


@pytest.mark.gpu
def test_windows_tiles_and_masks_past_2_to_the_31(much_memory):
    source = torch.randint(256, (32771, 65537), dtype=torch.uint8, device=DEVICE)
    mask = source == 7
    calls = [
        lambda: source.T.contiguous(),
        lambda: source.flip(0, 1),
        lambda: source.view(-1).roll(2**31 + 5),
        lambda: torch.nn.functional.pad(source, (1, -2, 0, 3), value=9),
        lambda: source[mask],
    ]
    for function in calls:
        want = function()
        with restride.use(), served():
            assert torch.equal(function(), want)
    assert torch.equal(restride.masked_scatter(source, ~mask, restride.masked_select(source, ~mask)), source)
