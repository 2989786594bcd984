"""index_put, put, and the gradient of an embedding."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    WRITABLE,
    assert_same,
    assert_sum,
    check_move,
    check_sum,
    check_write,
    exact,
    ids,
    logged,
    rand,
    served,
)

import restride

pytestmark = pytest.mark.profiles

aten = torch.ops.aten

# Indices into a tensor of shape (4, 5, 6, 8).
INDICES = {
    "rows": lambda: [ids(4, 9)],
    "2-d": lambda: [None, ids(5, 3, 4)],
    "2-d, transposed": lambda: [None, ids(5, 3, 4).T],
    "last axis": lambda: [None, None, None, ids(8, 11)],
    "neighbours": lambda: [None, ids(5, 7), ids(6, 7, dtype=torch.int32)],
    "crossed": lambda: [ids(4, 3, 1), ids(5, 4)],
    "apart": lambda: [None, ids(5, 2, 7), None, ids(8, 7)],
    "every axis": lambda: [ids(n, 40) for n in (4, 5, 6, 8)],
    "negative": lambda: [ids(8, 9) - 4, ids(10, 9) - 5],
    "expanded": lambda: [ids(4, 3, 1).expand(3, 5)],
    "0-d": lambda: [ids(4), None, ids(6)],
    "empty": lambda: [ids(4, 0), ids(5, 1)],
    "mask": lambda: [None, rand(5, 6) > 0],
    "mask and ids": lambda: [torch.arange(4, device=DEVICE) > 1, None, ids(6, 3, 2)],
}


def values_for(base, indices):
    return rand(*aten.index(base, indices).shape, dtype=base.dtype)


@pytest.mark.parametrize("name", INDICES)
def test_every_kind_of_index(name):
    base, indices = rand(4, 5, 6, 8), INDICES[name]()
    values = values_for(base, indices)
    check_sum(aten.index_put, base, indices, values, True)
    check_write(aten.index_put, base, indices, values)
    torch.use_deterministic_algorithms(True)
    check_write(aten.index_put_, base, indices, values, last_wins=True)


@pytest.mark.parametrize("layout", WRITABLE)
@pytest.mark.parametrize("name", ["2-d", "neighbours", "apart"])
def test_in_place_writes_nothing_else(name, layout):
    base, indices = rand(4, 5, 6, 8), INDICES[name]()
    values = values_for(base, indices)
    want, got = LAYOUTS[layout](aten.index_put(exact(base), exact(indices), exact(values), True)), LAYOUTS[layout](base)
    with served():
        assert restride.index_put_(got, indices, values, True) is got
    assert_sum(*(x if x._base is None else x._base for x in (got, want)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, route):
    arrange = LAYOUTS[layout]
    check_sum(torch.index_put, arrange(rand(4, 5, 3)), (arrange(ids(4, 9)), ids(5, 9)), arrange(rand(9, 3)), True)
    check_sum(torch.put, arrange(rand(4, 5, 3)), arrange(ids(120, 6, 9) - 60), arrange(rand(6, 9)), True)
    check_write(torch.put, arrange(rand(4, 5, 3)), arrange(ids(60, 6, 9)), arrange(rand(9, 6)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    check_sum(torch.index_put, rand(5, 8, dtype=dtype), (ids(5, 2, 9),), rand(2, 9, 8, dtype=dtype), True)
    check_sum(torch.Tensor.put_, rand(5, 4, dtype=dtype)[:, :3], ids(15, 40), rand(40, dtype=dtype), True)


@pytest.mark.parametrize("shape", [(), (1,), (8,), (6, 1), (1, 1, 8)])
def test_values_broadcast(shape, route):
    check_sum(torch.index_put, rand(5, 8), (ids(5, 2, 6),), rand(*shape), True)


def test_brackets_and_their_backward_pass_arrive():
    def assign(x, index):
        x = x.clone()
        x[:, index] = 2.5
        x[[0, -1]] = x[1:3] * 2
        return x

    check_move(assign, rand(5, 6), ids(6, 3))
    table = rand(2, 8, dtype=torch.bfloat16).requires_grad_()
    with restride.use(min_bytes=2**40, exclude="index"), served():
        table[ids(1, 1000)].sum().backward()
    assert table.grad.tolist() == [[1000] * 8, [0] * 8]


def test_one_value_under_a_mask_stays_masked_fill():
    base, mask = rand(5), rand(5) > 0
    with restride.use(min_bytes=0), logged() as lines:
        got = base.clone().index_put_((mask,), torch.tensor(1.0))
    assert lines == ["index_put: pytorch (one value under a mask is masked_fill)"]
    assert_same(got, base.masked_fill(mask, 1))


def test_put_with_empty_and_0d():
    check_move(torch.put, rand(), ids(1), rand(1))
    check_move(torch.put, rand(3), ids(3, 0), rand(0, 2))
    check_move(torch.put, rand(0), ids(3, 0), rand(0))


@pytest.mark.parametrize("by_frequency", [False, True])
@pytest.mark.parametrize("padding", [-1, 0, 2])
@pytest.mark.parametrize("rows", [4, 300])
def test_embedding_backward(rows, padding, by_frequency, route):
    index, grad = ids(4, 3, 7, dtype=torch.int32), rand(3, 7, 12, dtype=torch.bfloat16)
    grad[index == padding] = torch.nan
    check_sum(aten.embedding_dense_backward, grad, index, rows, padding, by_frequency)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_embedding_backward_in_any_layout(layout):
    check_sum(aten.embedding_dense_backward, LAYOUTS[layout](rand(3, 7, 8)), LAYOUTS[layout](ids(5, 3, 7)), 6, 1, False)


@pytest.mark.parametrize(("shape", "width"), [((), 3), ((0,), 3), ((2,), 1)])
def test_embedding_backward_with_empty_and_0d(shape, width):
    check_sum(aten.embedding_dense_backward, rand(*shape, width), ids(4, *shape), 4, -1, True)


def test_an_embeddings_backward_pass_arrives():
    table, index = rand(3, 8, dtype=torch.bfloat16).requires_grad_(), torch.arange(2000, device=DEVICE) % 2
    result = F.embedding(index, table, padding_idx=1)
    with restride.use(min_bytes=2**40), served() as lines:
        result.sum().backward()
    assert lines[0].startswith("embedding_dense_backward: ")
    assert table.grad[:, 0].tolist() == [1000, 0, 0]


@pytest.mark.gpu
def test_values_and_ids_from_the_cpu():
    base, index = rand(5, 3).requires_grad_(), ids(5, 2)
    value = torch.tensor(2.5, requires_grad=True)
    for given in (value, value.detach()):
        want, got = (put(base, (index.cpu(),), given, True) for put in (torch.index_put, restride.index_put))
        torch.testing.assert_close(got, want)
    with served():
        assert torch.autograd.grad(restride.index_put(base, (index,), value, True).sum(), value)[0] == 6


@pytest.mark.gpu
def test_a_captured_graph_keeps_its_numbers_and_reads_new_ids():
    base, index, source = rand(9000, 4), ids(9000, 9000), rand(9000, 4)

    def update():
        result = base.index_add(0, index, source).index_put_((index,), source, accumulate=True)
        return result.index_fill_(0, index[:1], torch.tensor(3.0))

    graph = torch.cuda.CUDAGraph()
    with restride.use(min_bytes=0), served():
        update()
        with torch.cuda.graph(graph):
            got = update()
    index[1:] %= 3
    graph.replay()
    torch.testing.assert_close(got, update(), atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("by_frequency", [False, True])
@pytest.mark.parametrize(("rows", "count", "width"), [(4, 7, 8), (4, 90, 1), (1, 90, 20), (64, 12, 8), (2, 90, 40)])
def test_an_id_of_minus_one_is_padding_by_default(rows, count, width, by_frequency, route):
    index, grad = ids(rows, count).masked_fill(rand(count) > 0, -1), rand(count, width)
    index[0], kept = -1, (index >= 0).cpu()
    kept[0] = False
    want = aten.embedding_dense_backward(exact(grad)[kept], index.cpu()[kept], rows, -1, by_frequency)
    with restride.use(min_bytes=0, check="raise"), served():
        got = aten.embedding_dense_backward(
            grad.masked_fill(index[:, None] < 0, torch.nan), index, rows, -1, by_frequency
        )
    assert_sum(got, want)


def test_padding_has_no_second_derivative_and_excuses_no_other_id():
    grad, index = rand(4, 2, dtype=torch.float64).requires_grad_(), torch.tensor([0, -1, 2, 0], device=DEVICE)
    assert torch.autograd.gradcheck(lambda grad: restride.embedding_dense_backward(grad, index, 3, -1, True), grad)
    with restride.use(check="raise"), pytest.raises(IndexError, match=r"index -1 at position \[1\]"):
        restride.embedding_dense_backward(grad, index, 3, 0)
