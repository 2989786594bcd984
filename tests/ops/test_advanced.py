"""Reads through indices of any shape."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, DTYPES, LAYOUTS, WRITABLE, assert_same, check_move, ids, logged, rand, served

import restride

pytestmark = pytest.mark.profiles

BRACKETS = {
    "rows": lambda x, i, j: x[i],
    "neighbours": lambda x, i, j: x[:, i[:, None], j],
    "apart": lambda x, i, j: x[i[:, None], :, j],
    "apart, inside": lambda x, i, j: x[:, i[:3], :, j],
    "with slices and integers": lambda x, i, j: x[1:, 2, i, None, ::2],
    "every axis": lambda x, i, j: x[i, i, j[:, None], j[:, None]],
    "a list and ids on the CPU": lambda x, i, j: x[[0, -1, 2], j.cpu()],
    "a mask beside ids": lambda x, i, j: x[j[:1], :, i > 0],
}


def signed(bound, *shape, **options):
    return ids(2 * bound, *shape, **options) - bound


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", BRACKETS)
def test_brackets_on_any_layout(name, layout):
    check_move(BRACKETS[name], LAYOUTS[layout](rand(4, 5, 6, 8)), signed(4, 6), signed(4, 3, dtype=torch.int32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    source = rand(5, 3, 4, dtype=dtype)
    check_move(lambda i, j: source[i, :, j], signed(5, 7), signed(4, 7))
    check_move(torch.take, source, signed(60, 3, 9))


@pytest.mark.parametrize(("layout", "index_layout"), [*itertools.product(LAYOUTS, ["transposed", "expanded"])])
def test_take_counts_in_row_major_order(layout, index_layout):
    check_move(torch.take, LAYOUTS[layout](rand(3, 4, 5)), LAYOUTS[index_layout](signed(60, 6, 7)))


@pytest.mark.parametrize("layout", WRITABLE)
def test_out_is_written_in_place(layout):
    source, index = rand(6, 4), signed(6, 5, 4)
    for function, arguments in ((torch.take, index), (torch.ops.aten.index.Tensor_out, [index[:, 0]])):
        want, out = function(source, arguments, out=rand(0)), LAYOUTS[layout](rand(5, 4))
        with restride.use(min_bytes=0), served():
            assert function(source, arguments, out=out) is out
        assert torch.equal(out, want)


def test_empty_and_0d():
    check_move(lambda x, i: x[i], rand(0, 3), ids(1, 0))
    check_move(lambda x, i: x[i], rand(3, 0), ids(3, 5))
    check_move(torch.ops.aten.index, rand(3, 4), [ids(3), ids(4)])
    check_move(torch.take, rand(), signed(1, 4))
    check_move(torch.take, rand(5), ids(5))


@pytest.mark.skipif(DEVICE != "cpu", reason="a failed device assert ends the process's GPU context")
def test_each_index_is_checked_against_its_own_axis():
    expanded, zero, three = rand(1, 1).expand(3, 3), torch.tensor([0]), torch.tensor([3])
    for source, indices in itertools.product((rand(3, 3), expanded), ([zero, three], [three, zero], [-1 - three])):
        with pytest.raises(IndexError, match=r"out of (range|bounds)"):
            restride.index(source, indices)


def test_others_arrive():
    check_move(lambda x, i: x.take_along_dim(i, 1), rand(4, 9), ids(9, 1, 5))
    check_move(lambda x, i: x.take_along_dim(i), rand(4, 9), ids(36, 5))
    check_move(F.embedding, ids(9, 3, 5), rand(8, 9).T)


def test_the_ids_of_a_batch_are_planned_as_one_list():
    table, index = torch.empty(1000, 256, device="meta"), torch.empty(30, 50, dtype=torch.int64, device="meta")
    assert restride.explain(restride.index, table, [index]) == restride.explain(
        restride.index, table, [index.flatten()]
    )


@pytest.mark.own_profile
def test_a_calls_size_is_that_of_its_broadcast_indices():
    source, index = rand(4, 4, 2), ids(4, 8)
    for min_bytes, line in ((512, "index: flat_move"), (513, "index: pytorch (below min_bytes)")):
        with restride.use(min_bytes=min_bytes), logged() as lines:
            source[index[:, None], index]
        assert [one for one in lines if not one.startswith("nonzero")] == [line]  # which PyTorch calls in turn


@pytest.mark.own_profile
def test_a_mask_that_turns_out_to_choose_little_goes_back_with_its_ids():
    source, mask = rand(64, 63), torch.arange(64, device=DEVICE) < 2
    with restride.use(min_bytes=1000), logged() as lines, torch.profiler.profile() as profiler:
        few, many = source[mask], source[mask | True]
    assert lines == ["index: pytorch (below min_bytes)", "index: flat_move"]
    assert sum(event.name == "aten::nonzero" for event in profiler.events()) == 2
    assert_same(few, source[:2]), assert_same(many, source)


@pytest.mark.own_profile
def test_long_aligned_rows_under_a_list_of_booleans_are_served_only_on_request():
    source, mask = rand(8, 256), ids(2, 8) >= 0
    for min_bytes, line in ((1, "index: pytorch (below min_bytes)"), (0, "index: row_gather")):
        with restride.use(min_bytes=min_bytes), logged() as lines:
            assert_same(source[mask], source)
        assert [one for one in lines if not one.startswith("nonzero")] == [line]  # which PyTorch's own calls
