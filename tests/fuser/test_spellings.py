"""Every way to write a lookup, a reduction and what lies between them becomes one node in each pass."""

import math

import pytest
import torch
import torch.nn.functional as F
from fusing import Fused, assert_near, check, exact_results, results
from harness import DEVICE, LAYOUTS, ids, rand

import restride

NODES, EDGES, WIDTH = 7, 30, 8


def graph(dtype=torch.float32, *features):
    """The last node has no edge."""
    x = rand(NODES, *features or (WIDTH,), dtype=dtype).requires_grad_()
    return x, rand(EDGES, dtype=dtype).requires_grad_(), torch.stack([ids(NODES, EDGES), ids(NODES - 1, EDGES)])


def wide(index, like):
    return index.view(-1, *[1] * (like.dim() - 1)).expand(-1, *like.shape[1:])


def summed(messages, target, size=NODES):
    return messages.new_zeros(size, *messages.shape[1:]).index_add(0, target, messages)


def all_fused(function, *args, nodes, sorts=2, **options):
    compiled, calls = check(function, *args, **options)
    assert compiled.outcomes == ["fused"] * len(compiled.outcomes), compiled.verdicts
    assert (calls["gather_reduce_fused"].served, calls["gather_reduce_sort"].served) == (nodes, sorts), (
        compiled.verdicts
    )
    assert not [shape for shape in compiled.shapes() if EDGES in shape and math.prod(shape) >= EDGES * WIDTH]
    return compiled


LOOKUPS = {
    "brackets": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(0, i),
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(0, wide(i, x)),
    "gather_repeated": lambda x, i: x.gather(0, i[:, None].repeat(1, WIDTH)),
}
REDUCTIONS = {
    "index_add_": lambda zeros, i, m: zeros.index_add_(0, i, m, alpha=-2),
    "scatter_add": lambda zeros, i, m: zeros.scatter_add(0, wide(i, m), m),
    "scatter_reduce": lambda zeros, i, m: zeros.scatter_reduce(0, wide(i, m), m, "sum", include_self=False),
    "index_put": lambda zeros, i, m: zeros.index_put((i,), m, accumulate=True),
    "onto_a_base": lambda zeros, i, m: (zeros + 3).index_add(-2, i, m),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("decomposed", [True, False])
@pytest.mark.parametrize(("lookup", "reduction"), list(zip(LOOKUPS, REDUCTIONS, strict=True)))
def test_a_weighted_sum_and_both_of_its_gradients(lookup, reduction, decomposed):
    def layer(x, weight, edges):
        return REDUCTIONS[reduction](torch.zeros_like(x), edges[1], weight[:, None] * LOOKUPS[lookup](x, edges[0]))

    compiled = all_fused(layer, *graph(), nodes=3, decomposed=decomposed)
    assert sorted(detail.split()[0] for detail in compiled.details) == ["dot", "sum", "sum"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("reduce", ["amax", "amin", "mean"])
def test_other_reductions(reduce, include_self):
    def layer(x, weight, edges):
        messages = x[edges[0]] * weight.detach()[:, None]
        return (x * 0.5).scatter_reduce(0, wide(edges[1], x), messages, reduce, include_self=include_self)

    compiled, _ = check(layer, *graph())
    assert set(compiled.outcomes) == {"fused"} and compiled.details[0].startswith(reduce)
    assert (EDGES, WIDTH) not in compiled.shapes()


MESSAGES = {
    "heads_flattened": lambda x, w, s, t: (x.view(-1, 2, 4)[s] * x[:, :2][t].unsqueeze(2)).flatten(1) * x[t],
    "heads_transposed": lambda x, w, s, t: (x[s].view(-1, 2, 4).transpose(1, 2) * w.view(-1, 1, 1)).flatten(1),
    "a_parameter": lambda x, w, s, t: F.leaky_relu(x[s] + x[t]) * x[0],
    "a_third_index": lambda x, w, s, t: x[s] * x[:3][(s + t) % 3],
    "a_narrow_third_index": lambda x, w, s, t: x[s] * w[:3, None][(s + t) % 3],
    "halves": lambda x, w, s, t: torch.mul(*x.repeat(1, 2)[s].chunk(2, 1)),
    "only_narrow": lambda x, w, s, t: w[:, None].expand(-1, WIDTH),
    "a_constant": lambda x, w, s, t: x.new_ones(EDGES, WIDTH),
    "a_mask": lambda x, w, s, t: x[s].masked_fill((s == t)[:, None], 2),
}


@pytest.mark.parametrize("name", MESSAGES)
def test_views_and_operands(name):
    def layer(x, weight, edges):
        return summed(MESSAGES[name](x, weight, *edges), edges[1])

    x, weight, edges = graph()
    all_fused(layer, x.detach(), weight.detach(), edges, nodes=1, sorts=1 + (name == "a_third_index"))


FUNCTIONS = [
    *(torch.abs, torch.neg, torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal),
    *(torch.sin, torch.cos, torch.tanh, torch.erf, torch.sigmoid, torch.relu, torch.sign, F.silu, F.gelu, F.elu),
    *(F.softplus, F.hardtanh, lambda x: x**2 + x**-0.5, lambda x: 1 - x**3, lambda x: x.clamp(-0.5, math.inf)),
    lambda x: torch.where((x >= 1) | (x != x) & ~(x <= 0), -0.0, x),
    lambda x: torch.maximum(x, -x / 3) - torch.minimum(x, x * x),
    lambda x: x.isinf().to(x.dtype) * 2 + x.isnan(),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_function_keeps_its_digits_and_its_special_values(dtype):
    def layer(x, index):
        return [summed(function(x[index]), index, 2) for function in FUNCTIONS]

    sizes = [0, 1e-20, 1e-7, 1e-3, 0.3, 0.99, 1, 2.5, 20, math.inf, math.nan]
    x, index = (
        torch.tensor([sizes, [-size for size in sizes]], dtype=dtype, device=DEVICE),
        torch.arange(2, device=DEVICE),
    )
    compiled = Fused(layer)
    with restride.record() as calls:
        got = compiled(x, index)
    assert calls["gather_reduce_fused"].served == len(FUNCTIONS) and set(compiled.shapes()[1:]) == {x.shape}
    for function, one, other in zip(FUNCTIONS, got, exact_results(layer, x, index), strict=True):
        floor = 4 * torch.finfo(dtype).eps if function in (F.gelu, F.silu) else 0
        if function is F.gelu:  # of infinity, PyTorch's own kernels disagree
            one, other = one[:, :-2], other[:, :-2]
        torch.testing.assert_close(one, other.to(dtype), rtol=32 * torch.finfo(dtype).eps, atol=floor, equal_nan=True)


def test_ids_with_several_axes_and_padding():
    def bags(table, tokens):
        return F.embedding(tokens, table, padding_idx=2).tanh() * table[tokens]

    compiled, calls = check(bags, graph()[0], ids(NODES, 5, 6))
    assert compiled.outcomes == ["fused"] * 2 and calls["gather_reduce_sort"].served == 1


def test_nodes_along_a_middle_axis():
    def layer(x, weight, edges):
        return torch.zeros_like(x).index_add(1, edges[1], x[:, edges[0]] * weight.detach()[:, None])

    _, weight, edges = graph()
    all_fused(layer, rand(3, NODES, WIDTH).requires_grad_(), weight, edges, nodes=2)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_int32_ids(layout):
    def layer(x, weight, edges):
        return summed(x[edges[0].long()] * weight[:, None], edges[1])

    x, weight, edges = (LAYOUTS[layout](one.detach()) for one in graph())
    compiled, _ = check(layer, x, weight, LAYOUTS["stepped"](edges.int()))
    assert compiled.outcomes == ["fused"]


def test_a_score_for_each_edge():
    def scores(x, weight, edges):
        return (x[edges[0]] * x[edges[1]]).sum(-1) * weight[:, None]

    x, weight, edges = graph(torch.float32, 2, 6)
    compiled, calls = check(scores, x, weight, edges)
    assert [detail.split()[0] for detail in compiled.details] == ["dot", "sum", "sum"]
    assert [name for name in calls["gather_reduce_fused"].schedules if name.endswith("edge_dot")]


def softmax(scores, target, start, detached=True):
    base = scores.new_full((NODES, *scores.shape[1:]), start)
    own = scores.detach() if detached else scores
    top = base.scatter_reduce(0, wide(target, scores), own, "amax", include_self=start != 0)
    powers = (scores - top[target]).exp()
    return powers / (summed(powers, target)[target] + 1e-16), top


@pytest.mark.parametrize(("start", "detached"), [(0, True), (-math.inf, False), (0.5, True)])
def test_attention_takes_its_maximum_and_its_sum_in_one_pass(start, detached):
    def attention(x, weight, edges):
        source, target = edges
        weights, top = softmax(F.leaky_relu(x[..., 0][source] + x[..., 1][target]) * 3, target, start, detached)
        return summed(weights[..., None] * x[source], target), top.detach()

    compiled, calls = check(attention, *graph(torch.float32, 2, 4))
    assert set(compiled.outcomes) == {"fused"} and calls["gather_reduce_sort"].served == 2
    assert compiled.details[0].startswith("softmax") and compiled.details[1].startswith("with")
    assert (EDGES, 2, 4) not in compiled.shapes()


def test_a_softmax_of_huge_and_infinite_scores():
    scores = torch.tensor(
        [1e30, 1e30, -1e30, math.inf, 0, -math.inf, -math.inf, -math.inf, 2, math.nan, 1], device=DEVICE
    )
    target = torch.tensor([0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4], device=DEVICE)
    compiled = Fused(softmax)
    assert_near(results(compiled, scores, target, 0), results(softmax, scores, target, 0))
    assert compiled.details[0].startswith("softmax")
