"""What each vendor's profile changes about the plan, and what happens where an ability is missing."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from catalogue import CATALOGUE, FULL_SIZE
from harness import DEVICE, assert_same, check_move, ids, logged, planned, profile, python, rand, served, steps_of

import restride
from restride.backends import Backend, Tile, shipped
from restride.backends.registry import SHIPPED
from restride.errors import BadSetting


def meta(*shape, dtype=torch.float32):
    return rand(*shape, dtype=dtype, device="meta")


def index(*shape):
    return meta(*shape, dtype=torch.int64)


def plan(name, function, *args):
    return steps_of(function, args, shipped(name))


def programs(name, step):
    return min(step.tile_count, shipped(name).max_programs)


@pytest.mark.parametrize(("width", "block"), [(47, 64), (4095, 4096), (100_001, 4096)])
def test_metax_selects_with_a_program_per_row(width, block):
    [launch] = plan("metax", torch.index_select, meta(999, width), 0, index(5000))
    assert (launch.name, launch.tiling.height, launch.tiling.width) == ("row_loop_gather", 1, block)
    assert programs("metax", launch) == 5000


def test_metax_loops_past_its_grid():
    [launch] = plan("metax", torch.index_select, meta(999, 64), 0, index(70_000))
    assert (launch.tile_count, programs("metax", launch)) == (70_000, 65_536)


@pytest.mark.parametrize(("source", "dim"), [(meta(500, 300), 1), (meta(300, 500).T, 0)])
def test_metax_takes_2d_tiles_otherwise(source, dim):
    [launch] = plan("metax", torch.index_select, source, dim, index(900))
    assert launch.name == "tiled_gather" and min(launch.tiling.height, launch.tiling.width) > 1


@pytest.mark.parametrize(
    ("rows", "width", "tile"), [(4095, 100, (4, 128)), (4096, 100, (8, 128)), (10**6, 10_000, (8, 4096))]
)
def test_moore_threads_adds_rows_in_2d_tiles(rows, width, tile):
    [launch] = plan("mthreads", torch.Tensor.index_add_, meta(50, width), 0, index(rows), meta(rows, width))
    assert (launch.name, launch.tiling.height, launch.tiling.width) == ("tiled_atomic_scatter", *tile)


@pytest.mark.parametrize("bound", [1, 3])
def test_moore_threads_tiles_are_right_under_repeated_indices(bound):
    rows = 200 if DEVICE == "cpu" else 50_000
    base, chosen, source = ids(9, 3, 40).float(), ids(bound, rows), ids(9, rows, 40).float()
    want = base.index_add(0, chosen, source)
    with restride.use(min_bytes=0, backend="mthreads"), served("tiled_atomic_scatter"):
        assert_same(base.index_add_(0, chosen, source), want)


@pytest.mark.parametrize(("rows", "block", "count"), [(48, 4096, 12), (49, 8192, 7), (10**6, 8192, 12)])
def test_kunlunxin_stacks_in_twelve_persistent_programs(rows, block, count):
    [launch] = plan("kunlunxin", torch.vstack, [meta(rows, 256, dtype=torch.int64) for _ in range(4)])
    assert (launch.name, launch.tiling.height * launch.tiling.width) == ("persistent_move", block)
    assert programs("kunlunxin", launch) == count and launch.wide_offsets


def test_kunlunxin_takes_four_inputs_to_a_launch():
    launches = plan("kunlunxin", torch.vstack, [meta(9, 64) for _ in range(102)])
    assert [launch.arguments["count"] for launch in launches] == [4] * 25 + [2]
    (_, first), *_ = planned(torch.vstack, [[meta(9, 64) for _ in range(102)]], shipped("kunlunxin"))
    assert [slot for slot, _ in first.pointers] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", SHIPPED)
def test_only_profiles_with_a_recent_triton_get_the_sort_that_is_slow_to_compile(name):
    def tile(count):
        launches = plan(name, torch.index_put, meta(5000, 32), (index(count),), meta(count, 32), True)
        return max(launch.tiling.height for launch in launches if launch.name in ("radix_histogram", "radix_place"))

    assert (tile(40_000), tile(10**7)) == (1024, 4096 if name in ("nvidia", "amd") else 1024)


@pytest.mark.parametrize("name", SHIPPED)
def test_no_plan_asks_for_more_than_its_profile_has(name):
    backend, text = replace(shipped(name), float64=True), ""
    for entry in (CATALOGUE | FULL_SIZE).values():
        limited = backend.updated(**entry.limits)
        for launch, bound in planned(entry.function, entry.arguments(device="meta"), limited, entry.deterministic):
            assert bound.kernel.warps <= backend.max_warps and bound.programs <= backend.max_programs
            assert "tl.atomic" not in bound.kernel.source or launch.node.target.dtype.name in backend.atomic_types
            text += bound.kernel.source
    found = [word in text for word in ("tl.atomic", "pick(", ".to(target.dtype)")]
    assert found == [bool(backend.atomic_types), bool(backend.gather_bytes), backend.pointer_tables]
    assert name != "kunlunxin" or not any(found)


def test_amd_keeps_its_threads_to_a_program_in_warps_of_either_size():
    cdna = shipped("amd")
    assert (cdna.warp_size, cdna.max_warps, cdna.transposing) == (64, 16, Tile(4, 8))
    assert cdna.with_warp_size(32).tile_rules == Backend(name="defaults").updated(radix=Tile(4, 32)).tile_rules


@pytest.mark.parametrize("name", ["mthreads", "kunlunxin", "generic"])
def test_without_float64_it_is_moved_and_its_sums_go_back(name):
    base, chosen, source = rand(4, 8, dtype=torch.float64), ids(4, 1), rand(1, 8, dtype=torch.float64)
    want, before = (base.index_add(0, chosen, source), base[chosen]), base.clone()
    with restride.use(min_bytes=0, backend=name), restride.record() as calls:
        assert_same(base.index_add(0, chosen, source), want[0])
        assert_same(base[chosen], want[1])
        with pytest.raises(NotImplementedError, match="no float64 arithmetic"):
            restride.index_add_(base, 0, chosen, source)
        assert "pytorch (the" in restride.explain(torch.index_add, base, 0, chosen, source)
    assert calls["index_add"].handed_back[f"the {name} back end has no float64 arithmetic"]
    assert calls["index"].served == 1 and torch.equal(base, before)


def test_without_float64_a_circular_pad_keeps_its_gradient():
    source = rand(1, 2, 5, dtype=torch.float64).requires_grad_()
    with restride.use(min_bytes=0, backend="generic"), restride.record() as calls:
        torch.nn.functional.pad(source, (1, 2), "circular").sum().backward()
    assert calls["pad"].served and source.grad[0, 0].tolist() == [2, 2, 1, 1, 2]


def test_a_tile_past_the_limit_goes_back_with_the_reason():
    with profile(max_tile=64), restride.use(min_bytes=0), logged() as lines:
        assert rand(40, 40).repeat(2, 1).shape == (80, 40)
    assert lines[0].startswith("repeat: pytorch (the flat_move schedule needs a larger tile")


@pytest.mark.parametrize("call", [torch.Tensor.index_add_, restride.index_add_])
def test_without_asserts_the_host_checks_every_call(call):
    base, source = rand(4, 8), rand(2, 8)
    good, bad = (torch.tensor([0, last], device=DEVICE) for last in (3, 4))
    with restride.use(min_bytes=0, backend="generic"):
        call(base, 0, good, source), call(base, 0, good, source)
        before = base.clone()
        with pytest.raises(IndexError, match=r"index_add\(\): index 4 at position \[1\]"):
            call(base, 0, bad, source)
    assert torch.equal(base, before)


def test_the_host_checks_before_a_record_gives_the_index_to_pytorch(monkeypatch):
    monkeypatch.setattr("restride.diagnostics.record.Expectation", lambda *_: pytest.fail("PyTorch got the bad index"))
    with restride.use(min_bytes=0, backend="generic"), restride.record(verify=True):
        for select in (torch.index_select, restride.index_select):
            with pytest.raises(IndexError, match="index 4 at position"):
                select(rand(4, 8), 0, torch.tensor([4], device=DEVICE))


def test_each_back_end_has_its_own_plans_in_any_letter_case():
    table, chosen = rand(9, 256), ids(9, 4)
    for name, schedule in [
        ("nvidia", "row_gather"),
        ("MetaX", "row_loop_gather"),
        (" AMD ", "row_gather"),
        ("METAX", "row_loop_gather"),
    ]:
        with restride.use(min_bytes=0, backend=name), restride.record() as calls:
            table.index_select(0, chosen), table.index_select(0, chosen), restride.index_select(table, 0, chosen)
            assert f"back end     {name.strip().lower()}" in restride.explain(torch.index_select, table, 0, chosen)
        assert calls["index_select"].schedules == {schedule: 3}
    check_move(torch.index_select, table, 0, chosen, schedule="row_gather")


def test_an_unknown_name_lists_the_known_ones_and_changes_nothing():
    restride.enable(min_bytes=0, backend="metax")
    with pytest.raises(ValueError, match=r"'cuda'; there are: amd, generic, kunlunxin, metax, mthreads, nvidia$"):
        restride.enable(backend="cuda")
    with pytest.raises(TypeError, match="backend must be a name"):
        restride.enable(backend=3)
    with served("row_loop_gather"):
        rand(9, 8).index_select(0, ids(9, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "My Chip"}, "lower-case word"),
        ({"warp_size": 48}, "warp_size must be a power of two"),
        ({"rows": Tile(3, 2)}, "rows.warps must be a power of two"),
        ({"max_programs": 0}, "max_programs must be 1 or more"),
        ({"atomic_types": frozenset({"bfloat16"})}, "not 'bfloat16'"),
    ],
)
def test_a_profile_refuses_what_cannot_work(change, message):
    with pytest.raises(ValueError, match=message):
        Backend(**{"name": "chip", **change})


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.gpu), 8, 128])
def test_warps_of_any_size(size):
    for name in ("rows", "unaligned", "transposing", "packed", "segments_dense", "index_scan_few"):
        entry = CATALOGUE[name]
        entry.check(entry.arguments(), warp_size=size)


def test_only_some_operators_can_be_replaced():
    backend = Backend(name="chip", operators={"masked_select": print})
    with restride.use(backend=backend), pytest.raises(BadSetting, match="cannot replace 'masked_select', only: cat, "):
        restride.flip(rand(3), [0])


def test_an_operator_that_pytorch_lacks_is_served_at_any_size(monkeypatch):
    def get_kernel(name, key, original=torch.library.get_kernel):
        if name == "aten::index_select":
            raise RuntimeError(f"no kernel for {key} for {name}")
        return original(name, key)

    table, chosen = rand(9, 8), ids(9, 2)
    want = table[chosen]
    monkeypatch.setattr(torch.library, "get_kernel", get_kernel)
    with restride.use(min_bytes=2**40):
        with served():
            assert_same(table.index_select(0, chosen), want)
        with pytest.raises(NotImplementedError, match="dim is out of range; and PyTorch has no aten::index_select"):
            table.index_select(2, chosen)


OLD_TORCH = """
import torch
del torch.library.get_kernel
import harness, pytest, restride
table, index = harness.rand(9, 64).requires_grad_(), harness.ids(9, 4)
with harness.served() as lines:
    restride.index_select(table, 0, index).sum().backward()
assert table.grad.sum() == 256
with pytest.raises(RuntimeError, match="needs torch 2.9.*direct calls work"):
    restride.enable()
print(lines[0])
"""


def test_direct_calls_follow_the_variable_and_need_no_get_kernel():
    done = python("-c", OLD_TORCH, RESTRIDE_BACKEND="MetaX")
    assert done.stdout.strip() == "index_select: row_loop_gather", done.stderr


def test_no_vendor_is_named_outside_the_back_ends():
    package = Path(restride.__file__).parent
    names = re.compile("nvidia|\\bamd\\b|metax|mthreads|moore|kunlun|rocm|cuda|musa|\\bhip\\b|maca", re.IGNORECASE)
    sources = [path for path in package.rglob("*") if path.suffix in (".py", ".cpp", ".h")]
    assert {path.parent.name for path in sources if names.search(path.read_text())} == {"backends"}
