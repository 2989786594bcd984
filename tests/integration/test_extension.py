"""Another package's back end: its entry point, its schedule and its operator."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from harness import ROOT, TEST_FOLDERS, assert_same, ids, launches_of, python, rand, served

import restride
from restride.backends import Array, Backend, Kernel, Work

SCRIPT = """
import harness, pytest, restride, torch
table, index = harness.rand(9, 20).requires_grad_(), harness.ids(9, 5)
calls = [lambda: table.index_select(0, index), lambda: table.flip(1), lambda: table.index_select(1, index)]
wants = [call() for call in calls]
with restride.use(min_bytes=0, backend="Acme"), restride.record(verify=True) as record:
    for call, want in [*zip(calls, wants)] * 2:
        harness.assert_same(call(), want)
    harness.assert_same(restride.index_select(table, 0, index), wants[0])
    restride.flip(table, [0]).sum().backward()
    assert "the back end's own kernel" in restride.explain(calls[0])
    assert restride.explain(calls[1]).startswith("flip: replaced")
    with pytest.raises(IndexError, match="index 9 at position"):
        table.index_select(0, index * 0 + 9)
assert not record.difference and (table.grad == 1).all()
print(record["index_select"].schedules["short_rows"], record["index_select"].served, dict(record["flip"].schedules))
from restride.cli import main
assert main(["info"]) == main(["selftest", "--backend", "acme", "--only", "flip|index_select"]) == 0
"""


def test_the_example_package_once_it_is_installed(tmp_path):
    pytest.importorskip("hatchling")
    source = shutil.copytree(ROOT / "examples/backend", tmp_path / "source")
    install = ["install", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    path = [tmp_path / "site", Path(restride.__file__).parents[1], *TEST_FOLDERS]
    done = python("-c", SCRIPT, PYTHONPATH=os.pathsep.join(map(str, path)))
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("3 5 {'replaced': 4}")
    assert "acme, amd" in done.stdout and "short_rows" in done.stdout


def shown(function, *args, deterministic=False):
    works = []
    launches_of(function, args, Backend(name="chip", schedules={"watch": works.append}), deterministic)
    return list(dict.fromkeys(works))  # `explain` asks again for the steps that it describes


def test_what_a_schedule_is_shown():
    base, index, source = rand(5, 6, device="meta"), ids(5, 7, device="meta"), rand(7, 6, device="meta")
    words, floats, numbers = Array("int64", (3, 1), 16), Array("float32", (6, 1), 16), Array("int64", (1, 0), 16)
    assert shown(lambda: base[index]) == [Work("lookup", (7, 3), words, words, numbers, 0, 5, wraps=True)]
    assert shown(base.index_add_, 0, index, source) == [Work("sum", (7, 6), floats, floats, numbers, 0, 5)]
    assert [work.kind for work in shown(base.T.contiguous)] == ["copy"]


def test_it_is_shown_nothing_that_a_work_cannot_say():
    base, index, source = rand(5, 6, device="meta"), ids(5, 7, device="meta"), rand(7, 6, device="meta")
    calls = [
        lambda: base.flip(0),
        lambda: base[index, index],
        lambda: torch.cat([base, base]),
        lambda: base.index_add_(0, index, source, alpha=2),
        lambda: base.half().index_add_(0, index, source.half()),
        lambda: base.index_put_((index,), source, accumulate=True),
        lambda: base.index_reduce_(0, index, source, "amax"),
        lambda: base.index_copy_(0, index, source),
    ]
    assert not any(map(shown, calls))
    assert not shown(base.index_add_, 0, index, source, deterministic=True)


@triton.jit
def add_in_turn(target, source, index, count):
    entry = 0
    while entry < count:
        place = target + tl.load(index + entry)
        tl.store(place, tl.load(place) + tl.load(source + entry))
        entry += 1


def test_a_sum_of_its_own_starts_from_the_base_and_gets_plain_numbers():
    def in_turn(work):
        assert all(type(length) is int for length in work.shape)
        return Kernel(add_in_turn, 1, work.shape, warps=1) if work.kind == "sum" else None

    for count in (1, 16, 7):  # Triton specialises on the first two
        base, index, source = ids(9, 4), ids(4, count), ids(9, count)
        want = base.index_add(0, index, source)
        with restride.use(backend=Backend(name="chip", schedules={"in_turn": in_turn})), served("flat_move+in_turn"):
            assert_same(restride.index_add(base, 0, index, source), want)


def test_a_schedule_past_the_limits_is_an_error():
    backend = Backend(name="chip", schedules={"greedy": lambda work: Kernel(add_in_turn, 70_000)})
    with restride.use(backend=backend), pytest.raises(ValueError, match="'greedy' asks for 70,000 programs"):
        restride.repeat(rand(3), 2)


def test_a_replacement_gets_every_argument_and_only_valid_calls():
    seen = []

    def index_add(base, dim, index, source, alpha, *, out):
        seen.append((alpha, out is base))
        out.copy_(base.index_add(dim, index, source, alpha=alpha))

    base, index, source = ids(9, 4), ids(4, 3), ids(9, 3)
    want = base.index_add(0, index, source, alpha=3)
    with restride.use(min_bytes=0, backend=Backend(name="chip", operators={"index_add": index_add})):
        with served("replaced"):
            assert_same(base.index_add(0, index, source).index_add_(0, index, source, alpha=2), want)
        with pytest.raises((RuntimeError, IndexError), match="Number of indices"):
            base.index_add(0, index, source[:2])
    assert seen == [(1, False), (2, True)]
