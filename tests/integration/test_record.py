"""record: its counts, its table, verify and compare."""

import json
import time

import pytest
import torch
from catalogue import CATALOGUE
from harness import DEVICE, assert_same, ids, profile, rand

import restride
from restride.diagnostics import record
from restride.runtime.call import Call


def test_it_counts_calls_bytes_schedules_and_reasons():
    x, index = rand(16, 8), ids(16, 32)
    with restride.use(min_bytes=512), restride.record() as outer:
        x.repeat(2, 1)
        with restride.record() as calls:
            for _ in range(3):
                x.index_select(0, index), x.clone(), x[:2].flip(0)
            assert calls["index_select"].served == 3
            restride.flip(x, [0])
        x.clone(), x.index_select(0, index)
    selects = calls["index_select"]
    assert (selects.served, selects.bytes) == (3, 3 * (16 * 32 + 32 * 32 + 32 * 8))
    assert list(selects.schedules.values()) == [3] and not selects.handed_back
    assert calls["clone"].handed_back == {"a plain copy": 3} and outer["clone"].handed_back == {"a plain copy": 4}
    assert (calls["flip"].served, calls["flip"].handed_back) == (1, {"below min_bytes": 3})
    assert "repeat" not in calls and outer["repeat"].served == 1
    lines = [line.split() for line in str(calls).splitlines()]
    assert lines[:2] == [
        ["operator", "served", "bytes", "schedules", "handed", "back"],
        ["index_select", "3", "5.4", "kB", "3", *selects.schedules],
    ]
    saved = json.loads(json.dumps(calls.as_json()))
    assert (saved["format_version"], saved["operators"]["flip"]["handed_back"]) == (1, {"below min_bytes": 3})


def test_it_turns_nothing_on_and_when_closed_is_not_consulted(monkeypatch):
    with pytest.raises(KeyError), restride.record() as calls:
        rand(4).repeat(2)
        raise KeyError
    assert not calls and "it was off" in str(calls)
    monkeypatch.setattr(record, "served", None), monkeypatch.setattr(record, "handed_back", None)
    with restride.use(min_bytes=0):
        assert rand(4).clone().repeat(2).shape == restride.repeat(rand(4), 2).shape
    assert not calls


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CATALOGUE)
def test_verify_passes_every_schedule_and_fails_a_planted_fault(name, monkeypatch):
    entry, run = CATALOGUE[name], Call.run
    torch.use_deterministic_algorithms(entry.deterministic)

    def verified():
        arguments = entry.arguments()
        with profile(**entry.limits), restride.use(min_bytes=0), restride.record(verify=True) as calls:
            entry.function(*arguments)
        return calls

    calls = verified()
    assert calls.difference is None and calls[entry.operator].verified == calls[entry.operator].served == 1

    def faulty(call):
        result = run(call)
        return result.logical_not_() if result.dtype == torch.bool else result.add_(1 + result.abs())

    monkeypatch.setattr(Call, "run", faulty)
    if "writes_sampled" not in name:  # every place of which is written twice
        assert verified().difference.operator == entry.operator


def test_the_first_difference_has_the_shapes_the_strides_and_the_users_line(monkeypatch, caplog):
    x, index, run = rand(8, 6).T.requires_grad_(), ids(6, 5), Call.run

    def faulty(call):
        result = run(call)
        if call.operator.name == "index_add":
            result[2, 3] += 0.01
        return result

    monkeypatch.setattr(Call, "run", faulty)
    with restride.use(min_bytes=0), restride.record(verify=True) as calls:
        x.index_select(0, index).sum().backward()
        x.detach().index_add(1, index, x.detach()[:, :5])
    text = str(calls.difference)
    assert "index_add" in text and "1 of 48 elements, first at [2, 3]" in text
    assert "test_record.py" in text and "x.index_select(0, index).sum().backward()" in text
    assert "float32 of shape (5, 8), strides (0, 0)" in text and "int64 of shape (5,), strides (1,)" in text
    assert calls["index_add"].differed == 2 and text in str(calls) and caplog.text.count(text) == 1


def test_a_sum_that_is_nearer_to_float64_than_pytorchs_is_no_difference():
    ones, zeros = torch.ones(1000, 8, device=DEVICE).bfloat16(), torch.zeros(1000, dtype=torch.int64, device=DEVICE)
    with restride.use(), restride.record(verify=True) as calls:
        total = torch.zeros_like(ones[:1]).index_put_((zeros,), ones, accumulate=True)
    assert total[0, 0] == 1000 and calls["index_put"].verified == 1 and calls.difference is None


def test_running_on_the_side_changes_nothing():
    base, index, source = rand(6, 4), torch.arange(5, device=DEVICE), rand(5, 4).requires_grad_()
    want, gots, out = base.index_add(0, index, source), [base.clone(), base.clone()], base.new_empty(0)
    with restride.use(min_bytes=0), restride.record(verify=True, compare=True) as calls:
        gots[0].index_add_(0, index, source), restride.index_add_(gots[1], 0, index, source)
        torch.index_add(base, 0, index, source.detach(), out=out)
    for got in (*gots, out):
        assert_same(got.detach(), want.detach())
    assert all(got.grad_fn for got in gots)
    tally = calls["index_add"]
    assert calls.keys() == {"index_add"} and tally.served == tally.verified == tally.compared == 3


def test_compare_charges_each_side_its_own_time(monkeypatch):
    clock, run = [0.0], Call.run
    monkeypatch.setattr(time, "perf_counter", lambda: clock.__setitem__(0, clock[0] + 1) or clock[0])
    monkeypatch.setattr(Call, "run", lambda call: clock.__setitem__(0, clock[0] + 5) or run(call))
    x = rand(4, 4)
    with restride.use(min_bytes=0), restride.record(compare=True) as calls:
        x.repeat(2, 1), x.repeat(2, 1)
    assert (calls["repeat"].stock_seconds, calls["repeat"].restride_seconds) == (2, 12)
    assert "-10,000.00 ms" in str(calls) and "LOST 10,000.00 ms of the 2,000.00 ms" in str(calls)


def test_a_call_that_pytorch_cannot_make_is_served_and_not_verified():
    with restride.use(min_bytes=0), restride.record(verify=True, compare=True) as calls:
        torch.use_deterministic_algorithms(True)
        rand(4).put_(ids(4, 9), rand(9))
    assert (calls["put"].served, calls["put"].verified, calls["put"].compared) == (1, 0, 0)
