"""Sparse tensors: coalesce, adding into a dense tensor, and products."""

import re
from unittest import mock

import pytest
import torch
from harness import CALLS, DEVICE, assert_sum, exact, ids, outcome, profile, rand, served

import restride
from restride.integrations import registration, serving

pytestmark = [pytest.mark.profiles, pytest.mark.filterwarnings("ignore:Sparse")]


def coo(lengths, features=(), count=40, dtype=torch.float32):
    index = torch.stack([ids(min(length, 5), count) * (length // min(length, 5)) for length in lengths])
    return torch.sparse_coo_tensor(index, rand(count, *features, dtype=dtype), (*lengths, *features))


@pytest.mark.parametrize(
    ("lengths", "features", "dtype"),
    [
        ((50,), (16,), torch.float32),
        ((9,), (2, 3), torch.bfloat16),
        ((7, 3, 4), (), torch.int32),
        ((10**6, 10**6), (), torch.float32),
    ],
)
def test_coalesce(lengths, features, dtype):
    sparse = coo(lengths, features, dtype=dtype)
    want = exact(sparse).coalesce()
    for _ in range(CALLS):
        with restride.use(min_bytes=0), served():
            got = sparse.coalesce()
        assert got.is_coalesced() and (got.shape, got.dtype) == (sparse.shape, dtype)
        assert torch.equal(got.indices().cpu(), want.indices())
        assert_sum(got.values(), want.values())


@pytest.mark.parametrize(("lengths", "features"), [((9,), (8,)), ((7, 3), ())])
@pytest.mark.parametrize(("name", "dtype"), [("add_", torch.float32), ("add", torch.bfloat16)])
def test_adding_into_a_dense_tensor(name, dtype, lengths, features):
    for _ in range(CALLS):
        sparse, base = coo(lengths, features, dtype=dtype), rand(*lengths, *features, dtype=dtype)
        want = exact(base).add(exact(sparse), alpha=-0.5)
        with restride.use(min_bytes=0), served():
            got = getattr(base, name)(sparse, alpha=-0.5)
        assert (got is base) == (name == "add_")
        assert_sum(got, want)


@pytest.mark.parametrize("other", [1, torch.ones(3, 2), torch.ones(9, 2).to_sparse()])
def test_other_sums_with_a_sparse_tensor_are_pytorchs(other):
    sparse, other = coo((9, 2)), other.to(DEVICE) if torch.is_tensor(other) else other
    want = outcome(lambda: (sparse + other).to_dense())
    with restride.use(min_bytes=0):
        got = outcome(lambda: (sparse + other).to_dense())
    assert torch.allclose(got, want, atol=1e-5) if torch.is_tensor(want) else str(got) == str(want)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_products_in_both_passes(layout):
    matrix, x, grad = coo((11, 7)), rand(7, 8).requires_grad_(), rand(11, 8)
    dense, matrix = exact(matrix.to_dense()), matrix if layout == torch.sparse_coo else matrix.to_sparse(layout=layout)
    for _ in range(CALLS):
        with restride.use(min_bytes=0), served() as lines:
            result = torch.sparse.mm(matrix, x)
            [slope] = torch.autograd.grad(result, x, grad)
        assert sum(line.startswith("sparse_mm") for line in lines) == 2
        assert_sum(result.detach(), dense @ exact(x.detach()))
        assert_sum(slope, dense.T @ exact(grad))


def test_a_coalesced_matrix_is_not_sorted_again():
    index = torch.stack([ids(3, 150) * 4, ids(60, 150)])
    matrix, x = torch.sparse_coo_tensor(index, rand(150), (11, 60)).coalesce(), rand(60, 8)
    for _ in range(CALLS):
        with profile(chunk_length=4), restride.use(min_bytes=0), served() as lines:
            result = torch.sparse.mm(matrix, x)
        assert any("make_keys+segment_offsets" in line for line in lines)
        assert_sum(result, exact(matrix) @ exact(x))


@pytest.mark.own_profile
@pytest.mark.skipif(DEVICE != "cpu", reason="a failed assert ends a GPU's context")
def test_a_matrix_that_only_claims_to_be_coalesced_fails():
    matrix = torch.sparse_coo_tensor([[0, 2, 1], [0, 0, 0]], rand(3), is_coalesced=True, check_invariants=False)
    with restride.use(min_bytes=0), pytest.raises(Exception, match="coalesced tensor are out of order"):
        torch.sparse.mm(matrix, rand(1, 8))


@pytest.mark.parametrize("optimizer", [torch.optim.Adagrad, torch.optim.SparseAdam, torch.optim.SGD])
def test_a_table_with_sparse_gradients_trains_as_in_pytorch(optimizer):
    def trained():
        torch.manual_seed(0)
        table = torch.nn.EmbeddingBag(12, 4, sparse=True, device=DEVICE)
        steps = optimizer(table.parameters(), 0.1)
        for _ in range(2):
            steps.zero_grad()
            table(ids(12, 3, 6)).square().sum().backward()
            steps.step()
        return table.weight

    with restride.use(min_bytes=0), restride.record(verify=True) as calls:
        got = trained()
    assert calls["sparse_add"].verified and not calls.difference
    torch.testing.assert_close(got, trained())


@pytest.mark.own_profile
def test_the_fast_path_hands_small_calls_back_by_their_number_of_entries():
    small, large, base = coo((9,), (4,), 8), coo((9,), (4,), 99), rand(9, 4)
    with restride.use(include="sparse_add", min_bytes=2048), restride.record() as calls:
        base.add_(small)
        with mock.patch.object(serving, "serve", side_effect=AssertionError("in Python")):
            base.add_(coo((9,), (4,), 11))
        base.add_(large)
    assert (calls["sparse_add"].served, calls["sparse_add"].handed_back) == (1, {"below min_bytes": 2})


@pytest.mark.own_profile
def test_a_device_with_no_sparse_keys_gets_the_other_operators():
    places = registration._places("MTIA", frozenset({"coalesce", "tril"}))
    assert list(places) == [("tril", "MTIA")]


@pytest.mark.own_profile
def test_explain_takes_sparse_calls_and_leaves_dense_sums_out():
    text = restride.explain(lambda base, sparse: base + base + sparse.coalesce(), rand(9, 4), coo((9,), (4,)))
    assert re.findall(r"^(\w+): ", text, re.M) == ["coalesce", "sparse_add"]
