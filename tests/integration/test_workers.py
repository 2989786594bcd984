"""Building in other processes, while the program goes on, ends, forks or is interrupted."""

import ast
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from catalogue import CATALOGUE, FUSED
from harness import launches_of, python, rand
from test_faults import forked

import restride
from restride.backends import shipped
from restride.codegen import ptx_twins
from restride.integrations import registration
from restride.runtime import building, code_cache, fast_path, files, loader, workers

# It notes that it ran, waits to be let go, and then copies a library that was built before.
COMPILER = """#!/bin/sh
for last; do :; done
echo $PPID >> {folder}/builds
while [ ! -e {folder}/go ]; do [ -e {folder} ] || exit 1; sleep 0.05; done
cp {folder}/library "$last"
"""


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def folder():
    return Path(os.environ["CXX"]).parent


def is_alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def small_call_skips_python():
    before = sum(calls for calls, _ in fast_path.counts().values())
    assert torch.equal(torch.arange(3).flip(0), torch.tensor([2, 1, 0]))
    return sum(calls for calls, _ in fast_path.counts().values()) > before


def begin():
    restride.enable(min_bytes=2**30)
    until((folder() / "builds").exists)
    assert not any(small_call_skips_python() for _ in range(3))


def finish():
    (folder() / "go").touch()
    until(small_call_skips_python)


def beside_threads():
    x, done = rand(4, 4), threading.Event()

    def keep_calling():
        while not done.is_set():
            assert torch.equal(torch.cat([x.flip(0), x]).flip(0)[4:], x)

    begin()
    with ThreadPoolExecutor(4) as pool:
        running = [pool.submit(keep_calling) for _ in range(4)]
        finish()
        done.set()
    assert not any(future.exception() for future in running)


def halfway():
    """Another thread's call may come when the routes are up, and have yet to learn the settings."""
    switch, seen = registration._switch, []

    def with_a_call(*args, **kwargs):
        with restride.record() as calls:
            rand(3).flip(0)
        seen.append("flip" in calls)
        switch(*args, **kwargs)

    begin()
    with mock.patch.object(registration, "_switch", with_a_call):
        finish()
    assert seen == [True]


def interrupted():
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job that a shell starts with & ignores it
    begin()
    with pytest.raises(KeyboardInterrupt):
        os.killpg(0, signal.SIGINT)
        until(lambda: False)
    finish()


def in_a_forked_child():
    begin()
    assert forked(finish) == [0]


def eight_ranks():
    def rank():
        begin()
        barrier.wait()
        finish()

    barrier = torch.multiprocessing.get_context("fork").Barrier(8)
    assert forked(*[rank] * 8) == [0] * 8


@pytest.fixture
def scene(tmp_path):
    """Runs a function of this file in a new process, whose fast path is built only when it says so."""
    assert building.load()
    built = max(code_cache.directory().glob("restride_fast_path_*.so"), key=lambda path: path.stat().st_size)
    (tmp_path / "library").write_bytes(files.unsealed(built))
    (compiler := tmp_path / "compiler").write_text(COMPILER.format(folder=tmp_path))
    compiler.chmod(0o700)

    def run(function):
        variables = {"CXX": compiler, "RESTRIDE_CACHE_DIR": tmp_path / "cache", "RESTRIDE_WAIT": None}
        script = f"import test_workers; test_workers.{function.__name__}()"
        done = python("-c", script, TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="", **variables)
        assert (done.returncode, done.stderr) == (0, "")
        return (tmp_path / "builds").read_text().split()

    yield run
    (tmp_path / "go").touch()


@pytest.mark.parametrize("function", [beside_threads, halfway, interrupted, in_a_forked_child, eight_ranks])
def test_the_fast_path_is_built_once_and_put_up_in_mid_run(function, scene):
    assert len(scene(function)) == 1


def test_a_program_ends_at_once_and_its_worker_fills_the_cache_and_then_ends(scene, tmp_path):
    [worker] = scene(begin)
    assert is_alive(worker) and not list(tmp_path.glob("cache/*.so"))
    (tmp_path / "go").touch()
    until(lambda: not is_alive(worker))
    assert [files.unsealed(path) for path in tmp_path.glob("cache/*.so")] == [(tmp_path / "library").read_bytes()]


def test_builds_run_side_by_side_and_a_worker_that_dies_fails_only_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_pool", workers.Pool())
    monkeypatch.setattr(workers, "IDLE_SECONDS", 2)

    def build(script):
        return workers.Build(None, workers.compiled_library, ["sh", "-c", f'{script}; printf made > "$1"'])

    meeting = f"touch {tmp_path}/{{}}; while [ ! -e {tmp_path}/{{}} ]; do sleep 0.02; done"
    both = build(meeting.format("a", "b")), build(meeting.format("b", "a"))
    assert [one.result(60) for one in both] == [b"made"] * 2
    assert "a worker failed" in str(build("kill -9 $PPID").exception(60))
    assert str(build("echo an error >&2; exit 1").exception(60)) == "an error"
    assert build("true").result(60) == b"made"
    until(lambda: not workers._pool._threads)


def launches(entry):
    backend = shipped("nvidia").updated(**entry.limits)
    return launches_of(entry.function, entry.arguments(device="meta"), backend, entry.deterministic)


def test_a_worker_gets_every_function_that_a_kernel_leads_to():
    """They all go into one module there. The interpreter's twins never do."""
    jitted = {}
    for path in set(Path(restride.__file__).parent.rglob("*.py")) - {Path(ptx_twins.__file__)}:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and "triton.jit" in map(ast.unparse, node.decorator_list):
                assert jitted.setdefault(node.name, path) == path
    for kernel in {launch.kernel for entry in (CATALOGUE | FUSED).values() for launch in launches(entry)}:
        nodes = list(ast.walk(ast.parse("".join(text.source for text in code_cache.texts(kernel)))))
        called = {node.id for node in nodes if isinstance(node, ast.Name)} & jitted.keys()
        assert called <= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}, kernel.name


def test_a_worker_compiles_with_no_device_and_the_next_process_needs_none(tmp_path, monkeypatch):
    driver = SimpleNamespace(target=lambda _: ("cuda", 90, 32))
    monkeypatch.setattr(workers, "_pool", workers.Pool())
    monkeypatch.setattr(workers, "IDLE_SECONDS", 1)
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    [launch], place = launches(CATALOGUE["batched_vectors"]), (shipped("nvidia"), torch.device("cuda", 0))
    monkeypatch.setattr(loader, "driver_of", lambda _: driver)
    header, _, binary = (content := loader._binary(launch, *place).result(120)).partition(b"\n")
    assert json.loads(header)["name"] == launch.kernel.name and binary.startswith(b"\x7fELF")
    with mock.patch.object(workers, "_pool", None):
        assert loader._binary(launch, *place).result(0) == content
    assert code_cache.clear() == 3 and not list(tmp_path.iterdir())
