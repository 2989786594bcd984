"""The plan cache in memory and the code cache on disk."""

import ast
import hashlib
import weakref
from unittest import mock

import pytest
import torch
from harness import LAYOUTS, check_move, ids, python, rand

import restride
from restride.dispatch import call, planning
from restride.runtime.plan_cache import PlanCache

SCRIPT = """
import harness, restride
source = harness.rand(5, 8)
harness.assert_same(restride.repeat(source, 2, 2), source.repeat(2, 2))
"""


def test_a_signature_is_planned_once():
    call.PLANS.clear()
    with mock.patch.object(planning, "plan", wraps=planning.plan) as plan:
        for _ in range(3):
            check_move(torch.index_select, rand(7, 16), 0, ids(7, 5))
    assert plan.call_count == 1


def test_a_plan_is_not_reused_for_another_alignment_stride_or_dtype():
    for dtype in (torch.float32, torch.float16):
        for index_dtype in (torch.int64, torch.int32):
            for arrange in LAYOUTS.values():
                check_move(torch.index_select, arrange(rand(8, 16, dtype=dtype)), 0, ids(8, 8, dtype=index_dtype))


def test_the_plan_cache_forgets_the_oldest():
    cache = PlanCache(capacity=10)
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
    [path] = folder.iterdir()
    source = path.read_text()
    assert path.name == f"{ast.parse(source).body[-1].name}_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    assert folder.stat().st_mode & 0o777 == 0o700

    path.write_text("raise SystemExit(3)")
    assert python("-c", SCRIPT, RESTRIDE_CACHE_DIR=folder).returncode == 0
    assert path.read_text() == source


def test_a_cache_that_cannot_be_written_is_no_obstacle(tmp_path):
    (tmp_path / "file").write_text("")
    done = python("-c", SCRIPT, RESTRIDE_CACHE_DIR=tmp_path / "file" / "cache")
    assert done.returncode == 0, done.stderr
