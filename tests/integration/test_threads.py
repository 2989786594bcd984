"""Turning restride on and off while other threads are in its operators, and forking while they hold its locks."""

import contextlib
import itertools
import multiprocessing
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import torch.nn.functional as F
from harness import ids, python, rand
from test_dropin import ALL, ours
from test_fast_path import asked

import restride
from restride.diagnostics import record
from restride.integrations import registration
from restride.runtime import call, code_cache, private, settings
from restride.runtime.request import Request

SETTINGS = [{"min_bytes": 0}, {"min_bytes": 2**40}, {"min_bytes": 0, "check": "raise", "exclude": "cat"}]
SWITCHES = 150


def went_both_ways(calls):
    return all(name in calls and calls[name].served and calls[name].handed_back for name in ("flip", "cat"))


def eight_threads_and_a_switch():
    x, index, done = rand(8, 4, 6).round(), ids(8, 8), threading.Event()
    leaf = x.clone().requires_grad_()
    calls = [
        lambda: x.index_select(0, index),
        lambda: torch.cat([x, x], 1),
        lambda: torch.ops.aten.flip(x, [0]),  # which comes boxed
        lambda: x.clone().index_add_(0, index, x),
        lambda: x.mT.contiguous() + 1,
        lambda: torch.autograd.grad(F.pad(leaf, (1, 2), "circular").sum(), leaf)[0].contiguous(),
        lambda: restride.roll(x, 1, 0),
        lambda: x[index],
    ]

    def keep_calling(function, want):
        while not done.is_set():
            assert torch.equal(function(), want)

    wants = [function() for function in calls]
    with restride.record() as seen, ThreadPoolExecutor(len(calls)) as pool:
        running = [pool.submit(keep_calling, *pair) for pair in zip(calls, wants, strict=True)]
        try:
            for number, options in enumerate(itertools.cycle(SETTINGS)):
                restride.enable(**options)
                time.sleep(0.001)
                with restride.use(min_bytes=0, include=["default", "copy_"]):
                    time.sleep(0.001)
                restride.disable()
                if (number >= SWITCHES and went_both_ways(seen)) or any(future.done() for future in running):
                    break
        finally:
            done.set()
        for future in running:
            future.result()


def test_a_composite_has_its_gradient_between_any_two_registrations(monkeypatch):
    """Autograd warns of a call that it lets through, which would lose its gradient if it was then served."""
    leaf, register, found = rand(1, 2, 6).requires_grad_(), private.register, []

    def as_another_thread_might(overload, *rest):
        unregister = register(overload, *rest)
        if overload == "_pad_circular":
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                F.pad(leaf, (1, 2), "circular").sum().backward()
            found.append([str(one.message) for one in caught])
        return unregister

    monkeypatch.setattr(private, "register", as_another_thread_might)
    with torch.autograd.set_multithreading_enabled(False):  # a GPU's own thread would wait for `enable` to end
        restride.enable()
    assert found == [[], []]


def test_eight_threads_call_while_another_enables_and_disables():
    """In a process of its own, since the fault is a use of freed memory."""
    done = python("-c", "import test_threads; test_threads.eight_threads_and_a_switch()")
    assert done.returncode == 0, done.stderr


def test_the_entries_stay_and_stand_aside():
    restride.enable(min_bytes=0)
    table = torch._C._dispatch_dump_table("aten::index_select")
    assert ours() == ALL
    with restride.use(min_bytes=0, include="cat"):
        assert ours() == ["cat"]
    restride.disable()
    with restride.record() as calls, mock.patch.object(registration.Entry, "__call__") as through_python:
        assert ours() == []
    assert not calls and not through_python.called
    assert torch._C._dispatch_dump_table("aten::index_select") == table


def test_a_verdict_that_was_reached_across_a_switch_is_not_kept():
    source, adapted = rand(4, 4), Request.adapted

    def switching(request):
        restride.enable(min_bytes=2**40)
        return adapted(request._replace(settings=settings.active))

    restride.enable(min_bytes=0)
    with mock.patch.object(Request, "adapted", switching):
        source.flip(0)
    restride.enable(min_bytes=0)
    with asked() as overloads:
        source.flip(0)
    assert overloads == ["flip"]


def forked_while_every_lock_is_held():
    def child():
        with restride.use(min_bytes=0), restride.record() as calls:
            source.flip(0)
        assert calls["flip"].served

    def hold():
        with contextlib.ExitStack() as stack:
            for lock in (
                registration.lock,
                code_cache._lock,
                call.LAUNCHERS._lock,
                record._lock,
                private._interpreter_lock,
            ):
                stack.enter_context(lock)
            turn.wait(), turn.wait()

    source, turn = rand(3, 4), threading.Barrier(2)
    threading.Thread(target=hold).start()
    turn.wait()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    turn.wait()
    process.join(200)
    assert process.exitcode == 0


def test_a_fork_while_another_thread_holds_every_lock():
    script = "import test_threads; test_threads.forked_while_every_lock_is_held()"
    done = python("-c", script, TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
