"""A compile may be interrupted, or run on two threads at once."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from harness import DEVICE, assert_same, forget_plans, logged, profile, rand, served

import restride
from restride.backends import shipped
from restride.integrations import overrides
from restride.runtime import building, loader, private, retries


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    monkeypatch.setattr(loader, "LOADED", {})
    monkeypatch.setattr(loader, "_loading", {})
    monkeypatch.setattr(loader, "_binary", lambda *_: None)  # these tests are of Triton's own way
    monkeypatch.setattr(overrides, "_warned_of_compiling", True)
    forget_plans()
    yield
    forget_plans()


@pytest.mark.parametrize("error", [MemoryError, RuntimeError("ptxas was killed"), KeyboardInterrupt])
def test_a_failure_that_passes_is_not_remembered(error):
    x = rand(4, 5)
    want = x.flip(0)
    with restride.use(min_bytes=0):
        with mock.patch.object(loader, "_function", side_effect=error), logged() as lines:
            if error is KeyboardInterrupt:
                with pytest.raises(KeyboardInterrupt):
                    x.flip(0)
            else:
                assert_same(x.flip(0), want)
        assert all("failed to compile" in line for line in lines)
        with served():
            assert_same(x.flip(0), want)


def test_a_failure_that_lasts_takes_ever_less_of_the_time_and_is_still_tried(monkeypatch):
    clock, x = SimpleNamespace(now=0.0), rand(4, 5)

    def fails_after_a_second(_):
        clock.now += 1
        raise RuntimeError

    for module in (retries, loader):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with restride.use(min_bytes=0):
        with mock.patch.object(loader, "_function", side_effect=fails_after_a_second) as tried:
            for _ in range(300):
                clock.now += 1
                x.flip(0)
        assert retries.PROMPT_TRIES < tried.call_count < 10
        clock.now += 1000
        with served():
            x.flip(0)


def test_the_fast_paths_build_is_tried_again(monkeypatch):
    monkeypatch.setattr(building, "_loaded", None)
    monkeypatch.setattr(building, "_retries", retries.Retries())
    with mock.patch.object(building, "_started", side_effect=OSError("killed")), pytest.warns(match="killed"):
        assert building.load() is None
    assert building.load() is None and building.load(tries_again=True)


class Kernel:
    """As Triton's, which unloads its code when it is collected."""

    run, packed_metadata, function = None, (), 7

    def __init__(self, **metadata):
        known = {"num_ctas": 1, "global_scratch_size": 0, "profile_scratch_size": 0, "num_warps": 4, "shared": 0}
        self.metadata = SimpleNamespace(**known | metadata, target=SimpleNamespace(warp_size=32))


@pytest.mark.parametrize("keep", [private.handle, lambda kernel: private.relauncher(kernel, int, 0)])
def test_a_launch_owns_its_kernel(keep):
    alive = weakref.ref(kernel := Kernel())
    kept = keep(kernel)
    del kernel
    gc.collect()
    assert kept and alive()


@pytest.mark.parametrize("metadata", [{"instrumentation_mode": "consan"}, {"global_scratch_size": 8}, {"num_ctas": 2}])
def test_a_kernel_with_arguments_of_tritons_own_is_left_to_triton(metadata):
    assert private.handle(Kernel(instrumentation_mode="")) and not private.handle(Kernel(**metadata))


def test_threads_that_compile_one_kernel_leave_a_live_one():
    x, barrier, function = rand(40, 50), threading.Barrier(4), loader._function
    want = x.roll(3, 1)

    def together(bound):
        barrier.wait()
        return function(bound)

    with restride.use(min_bytes=0), restride.record() as calls:
        with mock.patch.object(loader, "_function", together), ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda _: x.roll(3, 1), range(4)))
        for kernel in restride.runtime.code_cache._loaded.values():  # as when another thread's takes its place
            getattr(kernel, "device_caches", {}).clear()
        gc.collect()
        results += [x.roll(3, 1), restride.roll(x, 3, 1)]
    assert calls["roll"].served == 6 and all(torch.equal(result, want) for result in results)


def test_a_profiles_variables_are_set_only_while_it_compiles(monkeypatch):
    wanted, seen = shipped("kunlunxin").toolchain.compile_environment, []

    def warmed_up(*_):
        seen.append({name: os.environ.get(name) for name in wanted})
        raise RuntimeError

    monkeypatch.setattr(loader, "warmed_up", warmed_up)
    monkeypatch.setattr(loader, "_interpreted", lambda bound, backend: loader._compile(bound, backend, DEVICE))
    with profile(compile_environment=wanted, guard=mock.MagicMock()), pytest.raises(NotImplementedError):
        restride.flip(rand(3), [0])
    assert (
        seen == [{"TRITONXPU_OTHER_SIM": "1", "TRITONXPU_STORE_MASK_SIM": "1"}]
        and not wanted.keys() & os.environ.keys()
    )
