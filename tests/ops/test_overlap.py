"""What is written shares memory with what is read, or with itself."""

from unittest import mock

import pytest
import torch
from harness import DEVICE, assert_same, ids, logged, outcome, rand, served
from hypothesis import given, settings
from hypothesis import strategies as st
from test_fast_path import driver  # noqa: F401

import restride
from restride.integrations.twins import twin
from restride.ops.layouts import may_overlap_itself
from restride.runtime import memory

ROWS = 600 if DEVICE == "cpu" else 20_000

# Each takes two views of one shape, and a permutation of their rows. It writes to the first.
CALLS = {
    "index_put_": lambda f, to, of, p: f(to, [p], of, True),
    "index_add_": lambda f, to, of, p: f(to, 0, p, of),
    "index_copy_": lambda f, to, of, p: f(to, 0, p, of),
    "index_reduce_": lambda f, to, of, p: f(to, 0, p, of, "amax"),
    "scatter_": lambda f, to, of, p: f(to, 0, p[:, None].expand(of.shape), of),
    "scatter_add_": lambda f, to, of, p: f(to, 0, p[:, None].expand(of.shape), of),
    "put_": lambda f, to, of, p: f(to, p[:, None] * 16 + torch.arange(16, device=DEVICE), of),
    "masked_scatter_": lambda f, to, of, p: f(to[:, 0], p % 2 == 0, of[:, 0]),
    "index_select": lambda f, to, of, p: f(of, 0, p, out=to),
    "gather": lambda f, to, of, p: f(of, 0, p[:, None].expand(of.shape), out=to),
    "cat": lambda f, to, of, p: f([of[9:], of[:9]], out=to),
    "index_add": lambda f, to, of, p: f(of, 0, p, of, out=to),
}


def whole(*shape):
    return (ids(9, *shape) - 4).float()


@pytest.mark.parametrize("way", ["drop_in", "direct"])
@pytest.mark.parametrize("first", [0, 5], ids=["same", "shifted"])
@pytest.mark.parametrize("name", CALLS)
def test_a_source_in_the_targets_memory_is_read_first(name, first, way):
    got, order = whole(ROWS, 32), torch.randperm(ROWS, device=DEVICE)
    want, before = got.clone(), got.clone()
    CALLS[name](twin(name), want[:, :16], before[:, first : first + 16], order)
    function = twin(name) if way == "drop_in" else getattr(restride, name)
    with restride.use(min_bytes=0), restride.record() as calls:
        CALLS[name](function, before.clone()[:, :16], before[:, first : first + 16], order)  # which the fast path keeps
        for _ in range(2):
            CALLS[name](function, got.copy_(before)[:, :16], got[:, first : first + 16], order)
            assert torch.equal(got, want)
    assert calls[name.removesuffix("_")].served == 3


def test_the_copy_is_not_taken_for_the_callers_tensor_by_the_fast_path():
    buffer, other, order = whole(8, 8), whole(8, 8), torch.arange(8, device=DEVICE)
    want = 2 * buffer[:, :4] + other[:, :4]
    with restride.use(min_bytes=0):
        buffer[:, :4].index_add_(0, order, buffer[:, :4]).index_add_(0, order, other[:, :4])
    assert torch.equal(buffer[:, :4], want)


def test_masked_scatter_from_its_own_dense_tensor():
    x, mask = whole(40 * ROWS), rand(40 * ROWS) > 0
    want = x.masked_scatter(mask, x)
    with restride.use(min_bytes=0), served():
        assert_same(x.masked_scatter_(mask, x), want)


def test_an_index_in_the_targets_memory_is_read_first():
    table = torch.stack([torch.randperm(ROWS, device=DEVICE), ids(9, ROWS)], 1)
    source = ids(ROWS, ROWS)
    want = table[:, 0].index_copy(0, table[:, 0], source)
    with served():
        assert_same(restride.index_copy_(table[:, 0], 0, table[:, 0], source).clone(), want)


def test_the_gradient_reaches_a_source_that_was_copied():
    def gradient(add):
        leaf = torch.ones(4, 4, device=DEVICE, requires_grad=True)
        h = leaf * 1
        add(h[:, :2], [torch.tensor([1, 1, 0, 3], device=DEVICE)], h[:, 1:3], True)
        return torch.autograd.grad(h, leaf, torch.arange(16.0, device=DEVICE).view(4, 4))[0]

    want = gradient(lambda target, indices, source, add: target.index_put_(indices, source.clone(), add))
    with served():
        assert_same(gradient(restride.index_put_), want)


@pytest.mark.parametrize("way", ["drop_in", "direct"])
def test_a_target_that_overlaps_itself_is_pytorchs(way):
    frames, order, got = whole(37, 32), torch.arange(37, device=DEVICE), whole(320)
    want = got.clone()
    want.unfold(0, 32, 8).index_add_(0, order, frames)
    with restride.use(min_bytes=0), logged() as lines:
        (torch.Tensor if way == "drop_in" else restride).index_add_(got.unfold(0, 32, 8), 0, order, frames)
    assert torch.equal(got, want) and lines[0] == "index_add: pytorch (the written tensor overlaps itself)"


def test_an_overlap_that_pytorch_refuses_is_refused():
    buffer, index = whole(8, 4), ids(4, 4)
    for target, source in [(buffer[:4], buffer[2:6]), (buffer[:1].expand(4, 4), whole(4, 4)), (buffer[::2],) * 2]:
        want = outcome(target.index_add_, 0, index, source)
        assert isinstance(want, RuntimeError) and repr(outcome(restride.index_add_, target, 0, index, source)) == repr(
            want
        )


@pytest.mark.parametrize(
    "halves",
    [lambda x: x.chunk(2, 0), lambda x: x.chunk(2, 1), lambda x: (x[::2], x[1::2]), lambda x: (x[:, ::2], x[:, 1::2])],
)
def test_disjoint_slices_of_one_buffer_are_not_copied(halves):
    target, source = halves(whole(ROWS, 32))
    index = ids(len(target), len(source))
    want = target.index_add(0, index, source)
    with served(), mock.patch.object(memory, "with_copies") as copies:
        restride.index_add_(target, 0, index, source)
    assert torch.equal(target, want) and not copies.called


views = st.tuples(
    st.sampled_from([torch.uint8, torch.int16, torch.int64]),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), max_size=3),
    st.integers(0, 12),
)


def bytes_of(view):
    numbers = torch.arange(4096).as_strided(view.shape, view.stride(), view.storage_offset())
    return (numbers[..., None] * view.itemsize + torch.arange(view.itemsize)).flatten().tolist()


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(views, views)
def test_sharing_is_found_exactly(first, second):
    buffer = torch.zeros(4096, dtype=torch.uint8)
    one, other = (
        buffer.view(dtype).as_strided([n for n, _ in axes], [step for _, step in axes], offset)
        for dtype, axes, offset in (first, second)
    )
    assert memory._may_share(one, other) == bool(set(bytes_of(one)) & set(bytes_of(other)))
    assert may_overlap_itself(one.shape, one.stride()) or len(set(bytes_of(one))) == one.nbytes
