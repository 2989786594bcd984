"""The plan cache in memory and the code cache on disk."""

import ast
import hashlib
import os
import shutil
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import LAYOUTS, check_move, forget_plans, ids, python, rand

import restride
from restride.runtime import building, code_cache, files, signature
from restride.runtime.bounded import BoundedCache

SCRIPT = """
import harness, restride
source = harness.rand(5, 8)
harness.assert_same(restride.repeat(source, 2, 2), source.repeat(2, 2))
"""


def test_a_signature_is_planned_once():
    forget_plans()
    with mock.patch.object(signature, "answer_for", wraps=signature.answer_for) as plan:
        for _ in range(3):
            check_move(torch.index_select, rand(7, 16), 0, ids(7, 5))
    assert plan.call_count == 1


def test_a_plan_is_not_reused_for_another_alignment_stride_or_dtype():
    for dtype in (torch.float32, torch.float16):
        for index_dtype in (torch.int64, torch.int32):
            for arrange in LAYOUTS.values():
                check_move(torch.index_select, arrange(rand(8, 16, dtype=dtype)), 0, ids(8, 8, dtype=index_dtype))


def test_the_plan_cache_forgets_the_oldest():
    cache = BoundedCache(capacity=10)
    for key in range(100):
        cache.put(key, str(key), weight=3)
    assert [key for key in range(100) if cache.get(key)] == [97, 98, 99]
    cache.put("heavy", "kept alone", weight=50)
    assert (len(cache), cache.get("heavy")) == (1, "kept alone")


def test_plans_do_not_keep_tensors_alive():
    source = rand(9, 3)
    reference = weakref.ref(source)
    restride.vstack([source] * 40)
    del source
    assert reference() is None


@pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="this torch cannot read without copying")
def test_reading_a_copy_on_write_tensor_leaves_it_shared_and_writing_does_not():
    original = rand(4, 4)
    before, lazy = original.clone(), original._lazy_clone()
    assert torch.equal(restride.repeat(lazy, 1, 1), before)
    restride.index_add_(lazy, 0, ids(4, 4), rand(4, 4))
    assert torch.equal(original, before) and not torch.equal(lazy, before)


def test_the_cache_is_private_named_by_content_and_repaired(tmp_path):
    folder = tmp_path / "new" / "cache"
    done = python("-c", SCRIPT, RESTRIDE_CACHE_DIR=folder)
    assert done.returncode == 0, done.stderr
    [path] = folder.glob("*.py")
    source = path.read_text()
    assert path.name == f"{ast.parse(source).body[-1].name}_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    assert folder.stat().st_mode & 0o777 == 0o700

    path.write_text("raise SystemExit(3)")
    assert python("-c", SCRIPT, RESTRIDE_CACHE_DIR=folder).returncode == 0
    assert path.read_text() == source


def test_a_cache_that_cannot_be_written_is_no_obstacle(tmp_path):
    (tmp_path / "file").write_text("")
    closed = tmp_path / "file" / "cache"
    done = python("-c", SCRIPT, RESTRIDE_CACHE_DIR=closed, TRITON_CACHE_DIR=closed)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_triton_is_lent_a_cache_if_it_cannot_write_its_own(tmp_path):
    (closed := tmp_path / "file").write_text("")
    script = """
import argparse, os, compile_ahead
from restride.runtime import compiling, loader
import torch._dynamo  # which on torch 2.11 sets a variable of its own
before, build = dict(os.environ), loader.warmed_up
loader.warmed_up = lambda *args: compiling.with_any_cache(lambda: build(*args))
compile_ahead.FULL_SIZE = compile_ahead.FUSED = {}
compile_ahead.CATALOGUE = {"rows": compile_ahead.CATALOGUE["rows"]}
options = argparse.Namespace(profile="nvidia", target="sm_90", variant="narrow", everything=True, quick=False, only=())
compile_ahead.main(options)
assert os.environ == before
"""
    done = python("-c", script, TRITON_CACHE_DIR=closed, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0 and "ld.global" in done.stdout, done.stderr


def test_without_a_home_nothing_lands_in_the_current_folder(tmp_path):
    (spare := tmp_path / "spare").mkdir()
    script = f"import os; os.path.expanduser = os.fspath  # as it does for such a user\n{SCRIPT}"
    done = python(
        "-c", script, cwd=tmp_path, RESTRIDE_CACHE_DIR=None, XDG_CACHE_HOME=None, TMPDIR=spare, TRITON_CACHE_DIR=spare
    )
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.iterdir()) == [spare] and list(spare.glob(f"restride-{os.geteuid()}/*.py"))


@pytest.fixture
def quick_compiler(tmp_path, monkeypatch):
    """A real build takes seconds. Gives a function that builds and says what was opened, from the cache or not."""
    (compiler := tmp_path / "compiler").write_text('#!/bin/sh\nfor last; do :; done\nprintf new > "$last"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))

    def opened():
        def read(path):
            return Path(path).parent == code_cache.directory(), Path(path).read_bytes()[:3]

        with mock.patch.object(building.ctypes, "PyDLL", read), mock.patch.object(building, "_loaded", None):
            return building.load()

    return opened


@pytest.mark.parametrize("fault", [None, "damage", "open folder", "open file", "closed folder", "another's folder"])
def test_the_fast_path_is_loaded_only_whole_and_from_a_private_place(fault, quick_compiler, recwarn):
    assert quick_compiler() == (True, b"new")
    [path], folder = code_cache.directory().glob("*.so"), code_cache.directory()
    path.write_bytes(files.sealed(b"old")[: -1 if fault == "damage" else None])
    if fault == "closed folder":
        shutil.rmtree(folder)
        folder.write_text("")
    if fault in ("open folder", "open file"):
        (folder if "folder" in fault else path).chmod(0o777)
    if fault == "another's folder":
        if os.geteuid():
            pytest.skip("only root can give a folder away")
        os.chown(folder, 12345, -1)
    assert quick_compiler() == (fault in (None, "damage", "open file"), b"new" if fault else b"old")
    warned = any("Other users can write" in str(one.message) for one in recwarn)
    assert warned == (fault in ("open folder", "another's folder"))
