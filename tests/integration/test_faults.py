"""What goes wrong around a call: other processes, the disk, and the caller's own objects."""

import multiprocessing
import os
import resource
import signal
import sys
from unittest import mock

import pytest
from harness import assert_same, ids, profile, python, rand, served

import restride
from restride.runtime import call, code_cache, launcher, loader, signature

FORK = multiprocessing.get_context("fork")


def repeat():
    source = rand(5, 8)
    with served():
        assert_same(restride.repeat(source, 2, 2), source.repeat(2, 2))


def forked(*targets):
    """The exit codes of children that start at one moment."""
    barrier = FORK.Barrier(len(targets))
    children = [FORK.Process(target=lambda run=run: (barrier.wait(), run())) for run in targets]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]


def sixteen_at_once():
    import triton  # noqa: F401, once for all of them

    assert forked(*[repeat] * 16) == [0] * 16
    assert [path.suffix for path in code_cache.directory().iterdir()] == [".py"]


def after_a_killed_writer():
    def killed():
        with mock.patch.object(os, "replace", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
            repeat()

    assert forked(killed) == [-signal.SIGKILL]
    assert [path.suffix for path in code_cache.files()] == [".tmp"]
    repeat()
    assert [path.suffix for path in code_cache.files()] == [".py", ".tmp"]
    assert code_cache.clear() == 2


def on_a_full_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    repeat()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)  # coverage has yet to write its data
    assert not code_cache.files()


def after_a_fork():
    repeat()
    assert forked(repeat, lambda: restride.flip(rand(3, 4), [0])) == [0, 0]


@pytest.mark.parametrize("scene", [sixteen_at_once, after_a_killed_writer, on_a_full_disk, after_a_fork])
def test_a_cold_cache(scene, tmp_path):
    """Under the interpreter everywhere, since a GPU context does not survive a fork."""
    script = f"import test_faults; test_faults.{scene.__name__}()"
    done = python("-c", script, RESTRIDE_CACHE_DIR=tmp_path / "cache", TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr


class Sly(str):
    def __str__(self):
        return "injected"

    __repr__ = __str__


NAMED = {
    "scatter_reduce": lambda x, index: restride.scatter_reduce(x, 0, index, x, Sly("amax")),
    "index_reduce": lambda x, index: restride.index_reduce(x, 0, index[:, 0], x, Sly("mean")),
    "gather_reduce": lambda x, index: restride.gather_reduce(x, None, index[:, 0], 2, reduce=Sly("amin")),
    "pad": lambda x, _: restride.pad(x, (1, 1), Sly("reflect")),
}


@pytest.mark.parametrize("name", NAMED)
def test_a_callers_text_never_reaches_a_kernel(name):
    with profile(), served(), mock.patch.object(loader, "loaded", wraps=loader.loaded) as compiled:
        NAMED[name](rand(6, 5), ids(2, 6, 5))
    sources = [launch.kernel.source for one in compiled.call_args_list for launch in one.args[0]]
    assert sources and not any("injected" in source for source in sources)


@pytest.mark.parametrize("kind", [int, float])
def test_numbers_that_print_alike_share_no_plan(kind):
    sly = type("Sly", (kind,), {"__repr__": lambda _: "injected"})
    zeros, index = rand(1) * 0, ids(1, 1)
    with served():
        assert [restride.index_add(zeros, 0, index, zeros + 1, alpha=sly(n)).item() for n in (2, 3)] == [2, 3]


@pytest.mark.slow
def test_100_000_shapes_take_bounded_memory():
    """In Python. The fast path keeps nothing for a shape."""
    source, blocks = rand(100_000), []
    with profile(driver=None), mock.patch.object(launcher.Launcher, "__call__", lambda _, tensors, *rest: tensors[0]):
        for length in range(1, 100_001):
            restride.repeat(source[:length], 2)
            if length % 50_000 == 0:
                blocks.append(sys.getallocatedblocks())
        assert len(call.LAUNCHERS) == call.LAUNCHERS.capacity // 2 and len(signature.ANSWERS) < 10
    assert blocks[1] - blocks[0] < 5000  # one for every tenth shape
