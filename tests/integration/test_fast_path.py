"""The fast path: what it does by itself, and all that must send a call to Python again."""

import contextlib
import ctypes
import threading
import warnings
from unittest import mock

import pytest
import torch
from catalogue import CATALOGUE
from harness import DEVICE, LAYOUTS, assert_same, ids, profile, python, rand
from stand_in_driver import driving

import restride
from restride.backends import detect
from restride.backends.profile import triton_stream
from restride.runtime import fast_path, launcher, loader
from restride.runtime.call import Call
from restride.runtime.request import Request

DRIVER_OF = loader.driver_of


@contextlib.contextmanager
def asked():
    """The overloads of the calls that reach Python."""
    overloads, adapted = [], Request.adapted

    def noted(request, *args):
        overloads.append(request.overload)
        return adapted(request, *args)

    with mock.patch.object(Request, "adapted", noted):
        yield overloads


@pytest.fixture(autouse=True)
def driver():
    with driving() as stand_in:
        yield stand_in


def test_a_declined_call_reaches_python_once_and_is_still_counted():
    pieces = [rand(2, 3) for _ in range(300)]
    want = torch.cat(pieces)
    with restride.use(min_bytes=2**20), restride.record() as calls, asked() as overloads:
        results = [torch.cat(pieces) for _ in range(5)]
    assert overloads == ["cat"]
    assert calls["cat"].handed_back == {"below min_bytes": 5}
    assert_same(results[-1], want)


def test_a_declined_join_keeps_its_gradient_its_errors_and_the_kernel_beneath():
    pieces, beneath = [rand(2, 3).requires_grad_(), rand(4, 3)], torch.library.Library("aten", "IMPL")
    with restride.use(min_bytes=2**20), asked() as overloads:
        for join in (torch.cat, torch.cat, torch.ops.aten.cat):  # the last comes boxed
            join(pieces).sum().backward()
            with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
                join(pieces, 1)
    assert (pieces[0].grad == 3).all() and overloads.count("cat") == 4
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        beneath.impl("cat", lambda tensors, dim=0: tensors[1] * 1, detect.current().dispatch_key, allow_override=True)
    with restride.use(min_bytes=2**20):
        assert [len(torch.cat(pieces)) for _ in range(2)] == [4, 4]
        beneath._destroy()
        assert len(torch.cat(pieces)) == 6


def test_a_verdict_holds_only_for_the_same_call_and_settings():
    def add(dtype=torch.float32, count=2):
        rand(4, 4, dtype=dtype).index_add_(0, ids(4, count), rand(count, 4, dtype=dtype))

    square = rand(32, 32)
    with restride.use(min_bytes=1024), restride.record() as calls:
        add(), add(), add(torch.bfloat16), add(count=100)
        square.contiguous().clone(), square.T.contiguous()
        square[:1].repeat(1, 1), square[:1].repeat(8, 1)
        torch.use_deterministic_algorithms(True)
        add()
        torch.use_deterministic_algorithms(False)
        with restride.use(min_bytes=0):
            add()
    assert {name: calls[name].served for name in ("index_add", "clone", "repeat")} == {
        "index_add": 4,
        "clone": 1,
        "repeat": 1,
    }


# The groups are for a back end without tables, whose summary lists more pieces than the fast path's.
LAUNCHED = [name for name, entry in CATALOGUE.items() if entry.operator != "copy_" and name != "flat_concat_groups"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LAUNCHED)
def test_the_second_call_is_launched_by_the_fast_path_and_gives_the_same(name):
    entry = CATALOGUE[name]
    first, second, third = (torch.manual_seed(seed) and entry.arguments() for seed in (0, 1, 1))
    torch.use_deterministic_algorithms(entry.deterministic)
    with profile(**entry.limits), restride.use(min_bytes=0):
        want = entry.function(*third)
        with restride.record() as calls:
            entry.function(*first)
            by_python, in_all = launcher.launch_count, fast_path.launch_count()
            with asked() as overloads:
                got = entry.function(*second)
    assert launcher.launch_count == by_python
    assert not overloads or entry.operator in ("repeat_interleave", "put") or "circular" in second[-1:]  # they adapt
    assert fast_path.launch_count() - in_all >= len(entry.schedule.split("+"))
    assert calls[entry.operator].schedules == {entry.schedule: 2}
    assert (got is second[0]) == entry.in_place
    assert got.stride() == want.stride()
    if DEVICE == "cpu" or not any(step in entry.schedule for step in ("atomic", "scatter_store", "block_sort_scatter")):
        assert_same(got, want)
    elif entry.operator not in ("scatter", "index_copy", "put", "index_put"):
        torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-4)


@pytest.mark.gpu
def test_the_fast_path_launches_what_triton_keeps_only_as_a_binary():
    script = (
        "import test_fast_path as t; t.test_the_second_call_is_launched_by_the_fast_path_and_gives_the_same('rows')"
    )
    done = python("-c", script, TRITON_STORE_BINARY_ONLY=1)
    assert done.returncode == 0, done.stderr


def test_launches_are_not_reused_for_another_alignment_layout_or_scalar():
    index, base = torch.arange(8, device=DEVICE), rand(8, 16)
    sources = [arrange(rand(8, 16)) for arrange in LAYOUTS.values()]
    cases = [(source, alpha) for source in sources for alpha in (1, 2, 0.5, 0.25, -0.0)] * 2
    wants = [base.index_add(0, index, source, alpha=alpha) for source, alpha in cases]
    with restride.use(min_bytes=0), asked() as overloads:
        gots = [base.index_add(0, index, source, alpha=alpha) for source, alpha in cases]
    assert overloads.count("index_add") == len(cases) // 2
    for got, want in zip(gots, wants, strict=True):
        assert_same(got, want)


def test_a_tensor_given_twice_does_not_stand_for_another():
    one, other = rand(4, 8), rand(4, 8)
    with restride.use(min_bytes=0), asked() as overloads:
        torch.cat([one, one])
        got = torch.cat([one, other])
    assert overloads == ["cat"]
    assert_same(got, torch.cat([one, other]))


def test_a_value_that_python_read_is_not_replayed():
    index = torch.tensor([1], device=DEVICE)
    with restride.use(min_bytes=0):
        filled = [torch.zeros(2, device=DEVICE).index_fill_(0, index, torch.tensor(n)).tolist() for n in (1, 2)]
        chosen = [torch.arange(4, device=DEVICE).masked_select(torch.arange(4, device=DEVICE) < n) for n in (1, 3)]
    assert filled == [[0, 1], [0, 2]] and [len(one) for one in chosen] == [1, 3]


def test_an_overlap_is_refused_after_a_call_without_one():
    buffer, index = rand(8, 4), ids(4, 4)
    with restride.use(min_bytes=0):
        buffer[:4].index_add_(0, index, buffer[4:])
        before = buffer.clone()
        with pytest.raises(RuntimeError, match="single memory location"):
            buffer[:4].index_add_(0, index, buffer[2:6])
    assert torch.equal(buffer, before)


def test_an_expanded_index_overlaps_only_what_it_holds():
    buffer, source = ids(4, 6 + 4 * 50), ids(9, 6, 50)
    index, base = buffer[:6, None].expand(6, 50), buffer[6:].view(4, 50)
    want = base.scatter_add(0, index, 2 * source)
    with restride.use(min_bytes=0), asked() as overloads:
        base.scatter_add_(0, index, source).scatter_add_(0, index, source)
    assert overloads.count("scatter_add_") == 1 and torch.equal(base, want)


def test_a_copy_on_write_tensor_is_copied_before_the_fast_path_writes():
    original, index, source = rand(4, 4), ids(4, 4), rand(4, 4)
    before, lazy = original.clone(), original._lazy_clone()
    with restride.use(min_bytes=0), asked() as overloads:
        rand(4, 4).index_add_(0, index, source), lazy.index_add_(0, index, source)
    assert overloads.count("index_add_") == 1
    assert torch.equal(original, before) and not torch.equal(lazy, before)


def test_a_new_thread_gets_the_same():
    source, results = rand(8, 8), []
    with restride.use(min_bytes=0):
        want = source.repeat(2, 2)
        source.repeat(2, 2)  # so that the thread's result needs no memory from the driver, and it has no context
        thread = threading.Thread(target=lambda: results.append(source.repeat(2, 2)))
        thread.start(), thread.join()
    assert_same(results[0], want)


def test_a_driver_that_is_not_there_leaves_the_launches_to_python(monkeypatch):
    source = rand(3, 3)
    missing = type("Missing", (), {"functions": property(lambda _: ctypes.CDLL("libnothing.so"))})()
    monkeypatch.setattr(loader, "driver_of", DRIVER_OF)
    with profile(driver=missing, stream=triton_stream), restride.use(min_bytes=0), asked() as overloads:
        source.repeat(2, 2), source.repeat(2, 2)
    assert overloads.count("repeat") == 2


SCRIPT = """
import harness, restride
source = harness.rand(4, 4)
with restride.use(min_bytes=128), restride.record() as calls:
    for _ in range(2):
        source.repeat(1, 1), source.repeat(2, 1)
with restride.use():
    print(calls["repeat"].served, dict(calls["repeat"].handed_back))
"""


def test_without_a_compiler_it_warns_once_and_decides_the_same(tmp_path):
    done = python("-c", SCRIPT, RESTRIDE_CACHE_DIR=tmp_path, CXX="no-such-compiler")
    assert done.stdout.strip() == "2 {'below min_bytes': 2}", done.stderr
    assert done.stderr.count("could not build its fast path with 'no-such-compiler'") == 1


def test_what_python_says_of_an_inner_call_is_not_kept_for_the_outer_one(monkeypatch):
    source, run = rand(4, 4), Call.run

    def with_an_inner_call(call):
        return restride.flip(call.tensors[0], [1]) if call.operator.name == "roll" else run(call)

    monkeypatch.setattr(Call, "run", with_an_inner_call)
    monkeypatch.setattr(Call, "is_only_launches", property(lambda call: call.operator.name != "roll"))
    with restride.use(min_bytes=0), asked() as overloads:
        source.roll([1], []), source.roll([1], [])
    assert overloads.count("roll") == 2
