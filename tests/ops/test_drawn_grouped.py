"""Drawn calls over bags, segments, groups and sparse tensors, and drawn inlays; then every grid and offset width."""

import pytest
import torch
import torch.nn.functional as F
from catalogue import GROUPED, SHORT_CHUNKS, TINY_RADIX
from drawing import SEEDS, Draw, drawn_cases
from harness import DEVICE, assert_same, assert_sum, check_move, check_sum, exact, ids, profile, served
from test_groups import NAMES, one_by_one, ours
from torch.utils._pytree import tree_leaves

import restride
from restride.codegen import step

pytestmark = pytest.mark.profiles
aten = torch.ops.aten
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


class Entries(Draw):
    limits = ({}, SHORT_CHUNKS, SHORT_CHUNKS | TINY_RADIX | {"cache_bytes": 4096})
    if DEVICE != "cpu":
        lengths, elements = (*Draw.lengths, 100, 1025, 9001), 100_000

    def offsets(self, count, entries):
        return F.pad(ids(entries + 1, count).sort().values, (1, 0)).to(self.choice([torch.int64, torch.int32]))

    def rows(self, rank):
        return self.tensor(self.shape(rank, rank, may_be_empty=False), self.choice(FLOATS))


def both_passes(function, x, grad, *rest):
    result = function(leaf := x.detach().requires_grad_(), *rest)
    return result.detach(), torch.autograd.grad(result, leaf, grad)[0]


def trains(draw, function, x, *rest):
    grad = draw.tensor(list(function(x, *rest).shape), x.dtype)
    with restride.use(min_bytes=0), served():
        got = both_passes(function, x, grad, *rest)
    for pair in zip(got, both_passes(function, *exact((x, grad, *rest))), strict=True):
        assert_sum(*pair, terms=len(rest[0]) if rest else 0)


def bag(draw):
    table, count, mode = draw.rows(2), draw.choice(draw.lengths), draw.choice(["sum", "mean", "max"])
    index, offsets = draw.ids(len(table), [count]), draw.offsets(draw.choice(draw.lengths), count)
    weights, padding = [draw.tensor([count], table.dtype)] * (mode == "sum" and draw.one_in(2)), draw.choice([None, 0])

    def pooled(table, index, offsets, weights=None):
        return F.embedding_bag(index, table, offsets, mode=mode, per_sample_weights=weights, padding_idx=padding)

    trains(draw, pooled, table, index, offsets, *weights)


def segments(draw):
    x, reduce = draw.rows(draw.randint(1, 3)), draw.choice(["sum", "mean", "max", "min"])
    offsets = draw.offsets(draw.choice(draw.lengths) + 1, len(x))[draw.one_in(2) :]
    trains(draw, lambda x, offsets: torch.segment_reduce(x, reduce, offsets=offsets), x, offsets)


def groups(draw):
    x, name, size = draw.rows(draw.randint(1, 3)), draw.choice(NAMES), draw.randint(1, 9)
    index = draw.ids(size, [x.shape[dim := draw.randint(0, x.dim() - 1)]])
    with restride.record(verify=True) as calls, served():
        got = ours(name, x, index, dim, size)
    assert_sum(got, one_by_one(name, exact(x), index.cpu(), dim, size), terms=len(index))
    assert calls["segment_statistics"].verified and not calls.difference


def sparse(draw):
    x, count = draw.rows(2), draw.choice(draw.lengths)
    index = torch.stack([draw.ids(7, [count]), draw.ids(len(x), [count])])
    matrix = torch.sparse_coo_tensor(index, draw.tensor([count], x.dtype), (7, len(x)), check_invariants=True)
    with restride.use(min_bytes=0), served():
        product, coalesced = matrix @ x, matrix.coalesce()
        in_order = coalesced @ x
    assert_sum(product, exact(matrix) @ exact(x), terms=count)
    assert_sum(in_order, exact(coalesced) @ exact(x), terms=count)
    assert_sum(coalesced.values(), exact(matrix).coalesce().values(), terms=count)


def counts(draw):
    index = draw.ids(draw.choice([5, 999, 2**28]), draw.shape(1, 3, may_be_empty=False))
    check_move(lambda index: torch.cat([one.flatten() for one in index.unique(True, True, True)]), index)
    check_move(torch.bincount, index.flatten() % 999)
    check_move(torch.nonzero, index % 2)


def inlays(draw):
    shape = draw.shape(2, 4, may_be_empty=False)
    first, second, *_ = draw.order(len(shape))
    start, dtype = draw.randint(0, shape[first] - 1), draw.choice(draw.dtypes)
    views = {"slice": (first, start, draw.randint(start + 1, shape[first]), 1), "select": (first, start)}
    name, options = draw.choice([*views.items(), ("diagonal", (-start, first, second))])
    base = draw.tensor(shape, dtype).clone()
    part = draw.tensor(list(getattr(aten, name)(base, *options).shape), dtype)
    check_move(getattr(aten, f"{name}_scatter"), base, part, *options)
    check_move(getattr(aten, f"{name}_backward"), part, shape, *options)
    check_move(draw.choice([torch.tril, torch.triu]), draw.tensor(shape, dtype), draw.randint(-9, 9))


def windows(draw):
    image = draw.rows(draw.randint(3, 4))
    dilation, padding, stride = ([draw.randint(least, 3) for _ in range(2)] for least in (1, 0, 1))
    room = zip(image.shape[-2:], dilation, padding, strict=True)
    window = (
        [draw.randint(1, min((n + 2 * pad - 1) // apart + 1, 3)) for n, apart, pad in room],
        dilation,
        padding,
        stride,
    )
    check_move(F.unfold, image, *window)
    check_sum(F.fold, draw.tensor(list(F.unfold(image, *window).shape), image.dtype), image.shape[-2:], *window)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("call", [bag, segments, groups, sparse, counts, inlays, windows])
def test_drawn_calls(call, seed):
    def check(draw):
        with draw.planning():
            call(draw)

    drawn_cases(check, 6, seed, Entries)


@pytest.mark.own_profile
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", GROUPED)
def test_64_bit_offsets_on_a_grid_of_two_programs_change_no_bit(name, monkeypatch):
    entry, results = GROUPED[name], []
    for limit, grid in ((step.INT32_LIMIT, {}), (0, {"max_programs": 2})):
        monkeypatch.setattr(step, "INT32_LIMIT", limit)
        torch.manual_seed(0)
        torch.use_deterministic_algorithms(True)
        with profile(**entry.limits, **grid), restride.use(min_bytes=0), served():
            results.append(tree_leaves(entry.function(*entry.arguments())))
    for pair in zip(*results, strict=True):
        assert_same(*pair)
