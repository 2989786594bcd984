"""The fast path: what it does by itself, and all that must send a call to Python again."""

import contextlib
import ctypes
import threading
import warnings
from unittest import mock

import pytest
import torch
from catalogue import CATALOGUE
from harness import DEVICE, LAYOUTS, assert_same, forget_plans, ids, profile, python, rand

import restride
from restride.backends import detect
from restride.runtime import building, fast_path, launcher, loader, private
from restride.runtime.call import Call
from restride.runtime.request import Request


@contextlib.contextmanager
def asked():
    """The overloads of the calls that reach Python."""
    overloads, decide = [], Request.decide

    def noted(request):
        overloads.append(request.overload)
        return decide(request)

    with mock.patch.object(Request, "decide", noted):
        yield overloads


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    """Without a GPU, two callbacks stand in for the vendor's, and run the interpreter on the addresses they get."""
    forget_plans()
    if DEVICE != "cpu":
        yield
        return
    kernels, interpreted, pointer = [], loader._interpreted, ctypes.c_void_p

    def loaded(bound, backend):
        kernel = interpreted(bound, backend)
        kernels.append((kernel.launch, bound))
        return kernel._replace(handle=private.Handle(len(kernels), 32 * bound.kernel.warps, 0))

    @ctypes.CFUNCTYPE(ctypes.c_int, pointer, *[ctypes.c_uint] * 7, pointer, ctypes.POINTER(pointer), pointer)
    def launch(function, programs, *rest):
        run, bound = kernels[function - 1]
        values = [ctypes.c_int64.from_address(rest[-2][n]).value for n in range(len(bound.pointers + bound.scalars))]
        firsts = (torch.frombuffer((ctypes.c_byte * 1).from_address(v), dtype=torch.uint8) for v in values)
        pointers = [loader.pointer(next(firsts), 0, dtype) for dtype in bound.kernel.types]
        run(programs, *pointers, *values[len(pointers) :])
        return 0

    stream = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, pointer)(lambda device, place: 0)
    building.load().set_driver(launch, stream)
    monkeypatch.setattr(loader, "_interpreted", loaded)
    monkeypatch.setattr(loader, "LOADED", {})
    monkeypatch.setattr(fast_path, "_has_driver", lambda backend: True)
    yield
    forget_plans()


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


# Those that the fast path cannot make by itself: they adapt their tensors, upload a table, or wait for a count.
def is_replayed(entry):
    special = entry.schedule.endswith(("_concat", "compact", "expand", "run_length_decode"))
    return not special and entry.operator != "copy_"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", [name for name, entry in CATALOGUE.items() if is_replayed(entry)])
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
    adapted = entry.operator in ("put", "pad_backward", "roll") or "circular" in second[-1:]
    assert (not overloads and launcher.launch_count == by_python) or adapted
    assert fast_path.launch_count() - in_all >= len(entry.schedule.split("+"))
    assert calls[entry.operator].schedules == {entry.schedule: 2}
    assert (got is second[0]) == entry.in_place
    assert got.stride() == want.stride()
    if DEVICE == "cpu" or not any(step in entry.schedule for step in ("atomic", "scatter_store", "block_sort_scatter")):
        assert_same(got, want)
    elif entry.operator not in ("scatter", "index_copy", "put", "index_put"):
        torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-4)


@pytest.mark.gpu
def test_the_fast_path_launches_what_triton_keeps_only_as_a_binary(tmp_path):
    script = (
        "import test_fast_path as t; t.test_the_second_call_is_launched_by_the_fast_path_and_gives_the_same('rows')"
    )
    done = python("-c", script, TRITON_STORE_BINARY_ONLY=1, TRITON_CACHE_DIR=tmp_path)
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("*/*.cubin")) and not list(tmp_path.glob("*/*.ptx"))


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
    monkeypatch.undo()
    source = rand(3, 3)
    with profile(driver=(("libnothing.so", "launch"),) * 2), restride.use(min_bytes=0), asked() as overloads:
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


def test_a_damaged_fast_path_is_never_loaded_and_a_whole_one_is_not_rebuilt(tmp_path, monkeypatch):
    built = building._built_in(building.code_cache.directory())
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / built.name).write_bytes(built.read_bytes())
    assert building._built_in(tmp_path) == tmp_path / built.name
    (tmp_path / built.name).write_bytes(built.read_bytes()[:-1])
    with pytest.raises(FileNotFoundError, match="no-such-compiler"):
        building._built_in(tmp_path)


def test_what_python_says_of_an_inner_call_is_not_kept_for_the_outer_one(monkeypatch):
    source, index, run = rand(4, 4, dtype=torch.complex64), ids(4, 4), Call.run

    def with_an_inner_call(call):
        if call.operator.name == "roll":  # which is adapted, and so says nothing itself
            source.index_fill(0, index, 1j)  # and the fast path cannot describe a complex number
        return run(call)

    monkeypatch.setattr(Call, "run", with_an_inner_call)
    with restride.use(min_bytes=0), asked() as overloads:
        source.roll(1), source.roll(1)
    assert overloads.count("roll") == 2
