"""What a tensor's storage may hold: less than its shape says, as after sharding, or any byte for True."""

import pytest
import torch
from catalogue import CATALOGUE, FIBER_SORT, SORTED
from harness import DEVICE, DTYPES, assert_same, ids, profile, rand, served
from test_fast_path import driver  # noqa: F401

import restride
from restride.compiler.arguments import tensors_in

GONE = "out of bounds for storage of size"
ONE_OF_EACH = {(entry.operator, entry.in_place): name for name, entry in CATALOGUE.items()}
ONE_OF_EACH.pop(("repeat_interleave", False))  # whose counts only PyTorch's own operators read


@pytest.mark.parametrize("name", ONE_OF_EACH.values())
def test_a_freed_or_shrunk_storage_raises(name):
    entry = CATALOGUE[name]
    with profile(**entry.limits), restride.use(min_bytes=0):
        entry.function(*(arguments := entry.arguments()))  # which the fast path keeps
        count = 1 if entry.operator == "pad_backward" else min(len(tensors_in(arguments)), 3)
        for slot in range(count):
            tensor = tensors_in(arguments := entry.arguments())[slot]
            storage = tensor.untyped_storage()
            storage.resize_(slot % 2 * storage.nbytes() // 2)
            with pytest.raises(RuntimeError, match=GONE):
                entry.function(*arguments)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("check", ["assert", "raise"])
def test_direct_calls_raise_too(check):
    x, index = rand(4, 3), ids(4, 4)
    for call in (
        lambda: restride.index_select(freed(x.clone()), 0, index),
        lambda: restride.index_select(x, 0, freed(index.clone())),
        lambda: restride.index_select(x, 0, index, out=freed(x.clone())),
        lambda: restride.gather_reduce(freed(x.clone()), index, index, 4),
        lambda: restride.Segments(freed(index.clone()), 4),
    ):
        with restride.use(check=check), pytest.raises(RuntimeError, match=GONE):
            call()


def test_a_tensor_that_only_lends_its_shape_may_be_freed():
    grad, source = rand(2, 7), rand(2, 4)
    want = torch.ops.aten.reflection_pad1d_backward(grad, source, (1, 2))
    with restride.use(min_bytes=0), served():
        torch.testing.assert_close(torch.ops.aten.reflection_pad1d_backward(grad, freed(source), (1, 2)), want)


def test_and_so_may_one_that_no_id_reads():
    with served():
        assert restride.index_select(freed(rand(4, 3)), 0, ids(4, 0)).shape == (0, 3)


def loud(*shape):
    """A mask that stores True as an even number or as 255, and the same as it should be."""
    stored = torch.tensor([0, 255, 128, 128, 2], dtype=torch.uint8, device=DEVICE)[ids(5, *shape)]
    return stored.view(torch.bool), stored != 0


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_true_converts_to_one(dtype):
    (mask, clean), other = loud(40, 6), rand(40, 6, dtype=dtype)
    for count, dim in [(1, 0), (40, 0), (40, 1)]:  # by arguments, by a table, and in narrow pieces
        with served():
            got = restride.cat([other, *[mask] * count], dim)
        assert_same(got, torch.cat([other, *[clean] * count], dim))
    if not dtype.is_complex:
        with restride.use(include="copy_", min_bytes=0), served():
            other.T.copy_(mask.view(6, 40))
        assert torch.equal(other.T, clean.view(6, 40).to(dtype))


@pytest.mark.parametrize("reduce", ["sum", "prod", "amax", "amin"])
@pytest.mark.parametrize("limits", [{}, {"max_index_scan_entries": 0}, SORTED, SORTED | FIBER_SORT])
def test_true_counts_as_one_in_a_reduction(reduce, limits):
    for index in (ids(6, 1, 30).expand(16, 30), ids(6, 16, 30)):
        (base, clean_base), (source, clean_source) = loud(16, 6), loud(16, 30)
        want = clean_base.cpu().scatter_reduce(1, index.cpu(), clean_source.cpu(), reduce)
        with profile(**limits), served():
            got = restride.scatter_reduce(base, 1, index, source, reduce)
        assert torch.equal(got.view(torch.uint8).cpu() != 0, want)


def test_any_true_chooses_and_verifies():
    (mask, clean), x = loud(40, 6), rand(40, 6)
    want = x[clean], x.masked_scatter(clean, x), clean.T.contiguous()
    with restride.use(min_bytes=0), restride.record(verify=True) as calls:
        got = x[mask], x.masked_scatter(mask, x), mask.T.contiguous().view(torch.uint8) != 0
    assert all(map(torch.equal, got, want)) and calls["clone"].verified and not calls.difference
