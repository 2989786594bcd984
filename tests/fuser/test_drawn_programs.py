"""Seeded random layers, beside eager float64 in values and gradients. SEEDS=n runs n times as many."""

import random
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from drawing import SEEDS
from fusing import check
from harness import LAYOUTS, TALLY, ids, profile, rand
from test_spellings import softmax, wide

from restride.fuser import pointwise

PROGRAMS, NODES, KINDS = 32, 7, 3
Tensors = namedtuple("Tensors", "x table features weight edges kinds")

LOOKUPS = [lambda x, i: x[i], lambda x, i: x.index_select(0, i), lambda x, i: x.gather(0, wide(i, x))]
LOOKUPS += [lambda x, i: F.embedding(i, x.flatten(1)).view(-1, *x.shape[1:]), lambda x, i: x[i - len(x)]]
UNARY = [torch.tanh, torch.sigmoid, torch.relu, F.leaky_relu, F.silu, F.elu, torch.sin, torch.neg, torch.square]
UNARY += [
    lambda m: m * 0.3 + 1,
    lambda m: m.clamp(-1, 1),
    lambda m: (m * m + 1).rsqrt(),
    lambda m: m.double().to(m.dtype),
]
UNARY += [
    lambda m: m.flatten(1).cos().view(m.shape),
    lambda m: m.transpose(1, 2).abs().transpose(1, 2),
    lambda m: m[:, :, 1:2] * m,
    lambda m: m[:, -1].unsqueeze(1) + m,
    lambda m: m.sum(2, keepdim=True).tanh() * m,
    lambda m: m.sum((1, 2)).sigmoid()[:, None, None] * m,
    # No term holds these.
    lambda m: m @ m.new_ones(m.shape[2], m.shape[2]).tril() / 2,
    lambda m: m.flip(2),
    lambda m: m.atan(),
]
BINARY = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    lambda a, b: a / (b * b + 1),
    lambda a, b: a.where(b > 0.2, b),
]
BINARY += [lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1)]


def reduced(reduce, include_self):
    return lambda base, i, m: base.scatter_reduce(0, wide(i, m), m, reduce, include_self=include_self)


REDUCTIONS = [
    lambda base, i, m: base.index_add(0, i, m),
    lambda base, i, m: base.scatter_add(0, wide(i, m), m),
    lambda base, i, m: base.index_put((i,), m, accumulate=True),
    lambda base, i, m: base.flatten(1).index_add(0, i, m.flatten(1), alpha=0.5).view(base.shape),
    lambda base, i, m: base.index_add(0, i, softmax(m.mean(2), i, 0)[0][..., None] * m),
    lambda base, i, m: base.index_reduce(0, i, m, "mean", include_self=False),
    *(reduced(reduce, include_self) for reduce in ("amax", "amin", "mean") for include_self in (False, True)),
]


def message(draw, depth):
    """A function of the tensors at hand, with a row of heads by channels for each edge."""
    if not depth:
        lookup, end = draw.choice(LOOKUPS), draw.randrange(2)
        return draw.choice(
            [
                *[lambda t: lookup(t.x, t.edges[end])] * 4,
                lambda t: lookup(t.x, t.edges[end]) * t.weight[:, None, None],
                lambda t: lookup(t.x[:, :, :1], t.edges[end]) * t.x[0],
                lambda t: lookup(t.table, t.kinds),
                lambda t: t.features,
            ]
        )
    first, second = message(draw, depth - 1), message(draw, draw.randrange(depth))
    unary, binary = draw.choice(UNARY), draw.choice(BINARY)
    return draw.choice([lambda t: unary(first(t)), lambda t: binary(first(t), second(t))])


def drawn(seed):
    draw = random.Random(seed)
    layers = [
        (message(draw, draw.randint(1, 3)), draw.choice(REDUCTIONS), draw.randrange(2), draw.random() < 0.3)
        for _ in range(draw.randint(1, 2))
    ]

    def program(x, table, features, weight, edges, kinds):
        for compute, reduce, end, has_base in layers:
            at_hand = Tensors(x, table, features, weight, edges, kinds)
            # Tied extremes would share their gradient by their last bits.
            messages = compute(at_hand) + weight.detach()[:, None, None]
            x = reduce(x * 0.5 if has_base else x.new_full(x.shape, 0), edges[end], messages).tanh()
        return x

    count, shape = draw.choice([5, 19, 40]), (draw.choice([2, 3]), draw.choice([4, 5, 8]))
    dtype, layouts = draw.choice([torch.float32] * 3 + [torch.float64]), ["contiguous"] * 4 + ["sliced", "misaligned"]
    shapes = (NODES, *shape), (KINDS, *shape), (count, *shape), (count,)
    floats = [
        LAYOUTS[draw.choice(layouts)](rand(*own, dtype=dtype)).requires_grad_(draw.random() < 0.8) for own in shapes
    ]
    edges = ids(draw.choice([NODES, 2]), 2, count)
    options = {"decomposed": draw.random() < 0.7, "dynamic": draw.random() < 0.15}
    return program, (*floats, edges, ids(KINDS, count)), options, draw.choice([{}, {"chunk_length": 4}])


def run(seed):
    program, arguments, options, limits = drawn(seed)
    with profile(**limits):
        compiled, calls = check(program, *arguments, roundings=512, **options)
    assert "fused" in compiled.outcomes and calls["gather_reduce_fused"].served
    TALLY.update(drawn=1, served=1)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", range(PROGRAMS * len(SEEDS)))
def test_a_drawn_program(seed):
    run(seed)


def test_the_draws_find_a_planted_fault(monkeypatch):
    monkeypatch.setitem(pointwise.ARITHMETIC, "add", lambda m, x, y, alpha: m.sub(x, y))
    with pytest.raises(AssertionError, match="not close"):
        for seed in range(PROGRAMS):
            run(seed)
