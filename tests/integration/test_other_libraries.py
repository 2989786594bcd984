"""Another library overrides the same operator, before or after restride, and either may be switched at any time."""

import itertools
import warnings

import pytest
import torch
from harness import DEVICE, assert_same, ids, python, rand, served

import restride
from restride.backends import detect
from restride.integrations import registration
from restride.runtime import settings


class Other:
    """As most do, it fetches the kernel that it covers, and falls back on that."""

    def __init__(self):
        self.library, self.calls = None, 0

    def toggle(self):
        if self.library:
            self.library = self.library._destroy()
            return
        key = detect.current().dispatch_key
        beneath = torch.library.get_kernel("aten::flip", key)

        def kernel(keys, *args):
            self.calls += 1
            return beneath.call_boxed(keys, *args)

        self.library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.library.impl("flip", kernel, key, with_keyset=True, allow_override=True)


def follow(steps):
    """After each step the result is right, and whoever is on gets the call."""
    other, x, is_on = Other(), rand(3, 4), False
    want = x[torch.tensor([2, 1, 0], device=DEVICE)]
    try:
        for step in steps:
            if step == "other":
                other.toggle()
            elif is_on := step != "disable":
                restride.enable(include="flip", min_bytes=0 if step == "serve" else 2**40)
            else:
                restride.disable()
            serves = is_on and settings.active.min_bytes == 0
            for _ in range(2):  # by Python, then by the fast path
                other.calls = 0
                with restride.record() as calls:
                    assert torch.equal(x.flip(0), want)
                assert ("flip" in calls and calls["flip"].served) == serves, steps
                assert other.calls == bool(other.library) or (serves and other.calls == 0), steps
    finally:
        if other.library:
            other.toggle()
        restride.disable()
        registration.withdraw()


@pytest.mark.parametrize("first", ["other", "serve", "hand back"])
def test_every_order(first):
    for rest in itertools.product(["other", "serve", "hand back", "disable"], repeat=4):
        follow((first, *rest))


def without_the_fast_path():
    for steps in itertools.product(["other", "hand back", "disable"], repeat=4):
        follow(steps)


def test_every_order_without_the_fast_path(tmp_path):
    script = "import test_other_libraries; test_other_libraries.without_the_fast_path()"
    done = python("-c", script, CXX="no-such-compiler", RESTRIDE_CACHE_DIR=tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_kernel_beneath_ours_may_be_removed():
    beneath = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        beneath.impl("index_select", lambda x, dim, index: x * 0, detect.current().dispatch_key, allow_override=True)
    source, index = rand(3), torch.arange(3, device=DEVICE)
    with restride.use(min_bytes=2**40):
        assert not (
            source.index_select(0, index) + source.index_select(0, index)
        ).any()  # by Python, then the fast path
        beneath._destroy()
        assert_same(source.index_select(0, index), source)


def test_a_kernel_that_is_put_over_or_taken_from_beneath_an_idle_entry_counts():
    source, index, other = rand(3), ids(3, 3), torch.library.Library("aten", "IMPL")
    want = source[index]
    restride.enable(), restride.disable()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        other.impl("index_select", lambda x, dim, index: x * 0, detect.current().dispatch_key, allow_override=True)
    with restride.use(min_bytes=0), served():
        assert_same(source.index_select(0, index), want)
    assert not source.index_select(0, index).any()
    other._destroy()
    assert_same(source.index_select(0, index), want)


def torchs_own():
    from torch._native import registry

    key, x, index, seen = detect.current().dispatch_key, rand(4, 4).round(), ids(4, 4, 4), []
    want = x.scatter_add(0, index, x)

    def declines(*args, **kwargs):
        seen.append(True)
        return False

    restride.enable(min_bytes=2**40)
    registry.register_op_override("triton", "aten", "scatter_add", key, declines, x.new, allow_multiple_override=True)
    registry._register_all_overrides()
    off = lambda: registry.deregister_op_overrides(disable_op_symbols="scatter_add")  # noqa: E731
    on = lambda: registry.reenable_op_overrides(enable_op_symbols="scatter_add")  # noqa: E731
    for step in (restride.disable, restride.enable, off, on, restride.disable, off, restride.enable, on):
        step()
        assert torch.equal(x.scatter_add(0, index, x), want)
    assert seen


def test_torchs_own_overrides():
    pytest.importorskip("torch._native.registry")
    done = python("-c", "import test_other_libraries; test_other_libraries.torchs_own()")
    assert done.returncode == 0, done.stderr
