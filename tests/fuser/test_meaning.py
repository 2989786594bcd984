"""What the pass must not change: errors, accuracy, and the order of reads and writes."""

import pytest
import torch
import torch.nn.functional as F
from fusing import Fused, assert_near, check, results
from harness import DEVICE, ids, profile, rand
from test_spellings import EDGES, NODES, WIDTH, graph, summed, wide
from torch.utils.checkpoint import checkpoint

import restride
from restride.fused import terms
from restride.ir.notation import parsed
from restride.runtime.call import Call
from restride.runtime.settings import BY_DEFAULT


def layer(x, weight, edges):
    return summed(x[edges[0]] * weight[:, None], edges[1], x.shape[0])


def network(x, weight, edges):
    for _ in range(3):
        x = layer(x, weight.detach(), edges).tanh()
    return x


def test_one_sort_of_each_end_serves_every_layer_and_is_never_stale():
    x, weight, edges = graph()
    compiled, calls = check(network, x, weight, edges)
    assert (calls["gather_reduce_sort"].served, calls["gather_reduce_fused"].served) == (2, 6)
    edges.data.copy_(graph()[2])  # which no version counter sees
    check(network, x, weight, edges, compiled=compiled)
    check(network, x, weight, graph()[2], compiled=compiled)
    assert compiled.compiles == 1


def test_ids_that_each_layer_works_out_again_are_sorted_once():
    def with_loops(x, weight, edges):
        for _ in range(2):
            looped = torch.cat([edges, torch.arange(NODES, device=DEVICE).expand(2, -1)], 1)
            x = summed(x[looped[0]], looped[1])
        return x

    assert check(with_loops, *graph())[1]["gather_reduce_sort"].served == 2


def test_other_ids_or_another_size_get_a_sort_of_their_own():
    def layers(x, weight, edges):
        messages, random = x[edges[0]], [torch.randint(1, (EDGES,), device=DEVICE) for _ in range(2)]
        parts = summed(messages[:9], edges[1, :9]), summed(messages[1:10], edges[1, 1:10])
        return (
            *parts,
            summed(messages, edges[1]),
            summed(messages, edges[1], NODES + 1),
            *(summed(messages, i) for i in random),
        )

    x, weight, edges = graph()
    assert check(layers, x.detach(), weight.detach(), edges)[1]["gather_reduce_sort"].served == 6


def test_new_shapes_need_no_new_graph():
    compiled = Fused(network, dynamic=True)
    for nodes, count in [(7, 30), (12, 9), (3, 3), (5, 64)]:
        arguments = rand(nodes, WIDTH).requires_grad_(), rand(count), ids(nodes, 2, count)
        assert check(network, *arguments, compiled=compiled)[1]["gather_reduce_fused"].served == 6
    assert compiled.compiles == 1


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its graphs hold no size that depends on values")
def test_edges_that_a_mask_chooses_may_be_none():
    def chosen(x, weight, edges):
        source, target = edges[:, weight > 0]
        return summed(x[source] * x[target], target)

    x, weight, edges = graph()
    compiled, calls = check(chosen, x, weight.detach(), edges)
    assert calls["gather_reduce_fused"].served == 3
    check(chosen, x, -weight.detach().abs(), edges, compiled=compiled)


def test_a_negative_id_counts_from_the_end_only_where_it_did():
    def wrapping(x, weight, edges):
        return torch.zeros_like(x).index_put((edges[1],), x[edges[0]] * x[edges[1]], accumulate=True)

    x, weight, edges = graph()
    assert set(check(wrapping, x, weight, edges - NODES * (ids(2, 2, EDGES)))[0].outcomes) == {"fused"}


@pytest.mark.parametrize(
    "check_first",
    [True, pytest.param(False, marks=pytest.mark.skipif(DEVICE != "cpu", reason="would end the context"))],
)
def test_a_bad_id_raises(check_first):
    def strict(x, edges):
        return summed(x.index_select(0, edges[0]) * x[:3].gather(0, wide(edges[2], x)), edges[1])

    x, compiled = graph()[0].detach(), Fused(strict)
    for row, bad in [(0, NODES), (0, -1), (1, NODES), (1, -1), (1, 2**32), (2, 3)]:
        edges = ids(3, 3, EDGES)
        edges[row, 11] = bad
        with (
            restride.use(check="raise" if check_first else "assert"),
            pytest.raises(IndexError, match="gather_reduce_"),
        ):
            compiled(x, edges)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("outcome", "min_bytes"), [("fused", 0), ("widened", 2**40), ("served", 0)])
def test_16_bit_sums_add_in_fp32(outcome, min_bytes, dtype):
    def total(x, index):
        index = index[:, :1].expand_as(x) if outcome != "served" else index
        return x.new_ones(2, 2).scatter_add(0, index, x * 2)

    x, compiled = torch.full((2048 + 15, 2), 0.5, dtype=dtype, device=DEVICE), Fused(total, min_bytes=min_bytes)
    assert compiled(x, ids(1, *x.shape)).tolist() == [[2064, 2064], [1, 1]] and compiled.outcomes == [outcome]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_maximum_finds_its_winners_again(dtype):
    """Its gradient tests the messages for equality, so both passes must have the same bits of them."""

    def largest(x, weight, edges):
        messages = (x[edges[0]] * weight[:, None] + x[edges[1]]).exp()
        return torch.zeros_like(x).scatter_reduce(0, wide(edges[1], x), messages, "amax", include_self=False)

    arguments, compiled = graph(dtype), Fused(largest)
    assert_near(results(compiled, *arguments), results(largest, *arguments), 128)
    assert compiled.details[0].startswith("amax") and "[ids]" not in compiled.details[0]


def test_a_message_that_is_returned_is_read_as_it_is():
    def both(x, weight, edges):
        messages = x[edges[0]] * weight[:, None]
        return summed(messages, edges[1]), messages

    assert "[ids]" not in check(both, *graph())[0].details[0]


def test_dropout_draws_once_for_both_passes():
    def dropped(x, edges):
        return summed(F.dropout(x[edges[0]], 0.5), edges[1])

    x, edges = torch.ones(NODES, WIDTH, device=DEVICE, requires_grad=True), graph()[2]
    total = (compiled := Fused(dropped))(x, edges)
    total.sum().backward()
    assert compiled.outcomes == ["fused"] * 2 and torch.equal(total.sum(0), x.grad.sum(0)) and total.sum(0).std() > 0


WRITING = {
    "table": lambda x, edges: x.mul_(2),
    "part of the table": lambda x, edges: x[:3].zero_(),
    "sources": lambda x, edges: edges.unbind()[0].clamp_(max=1),
    "targets": lambda x, edges: edges[1].zero_(),
}


@pytest.mark.parametrize("name", WRITING)
def test_inputs_that_the_graph_overwrites(name):
    def twice(x, weight, edges):
        first = layer(x, weight, edges.clone())
        WRITING[name](x, edges)
        return first + layer(x, weight, edges.clone()), layer(x, weight.detach(), edges)

    x, weight, edges = graph()
    found = [(x.detach().clone(), weight, edges.clone()) for _ in range(2)]
    assert_near(results(Fused(twice), *found[0]), results(twice, *found[1]))
    assert all(map(torch.equal, *found))


def test_a_sum_into_an_input():
    def update(total, x, edges):
        return total.index_add_(0, edges[1], total[edges[0]] * x[edges[0]]) + 1

    x, _, edges = graph()
    totals, compiled = [x.detach().clone() for _ in range(2)], Fused(update)
    got, want = compiled(totals[0], x.detach(), edges), update(totals[1], x.detach(), edges)
    assert_near([got, totals[0]], [want, totals[1]])
    assert compiled.outcomes == ["fused"]


def test_checkpointed_layers_are_run_again_and_their_sort_is_not():
    def checkpointed(x, weight, edges):
        for _ in range(2):
            x = checkpoint(lambda x: layer(x, weight.detach(), edges).sin(), x, use_reentrant=False)
        return x

    _, calls = check(checkpointed, *graph())
    assert (calls["gather_reduce_sort"].served, calls["gather_reduce_fused"].served) == (2, 6)


def test_a_symbolic_number_and_one_on_the_cpu():
    def scaled(x, weight, edges):
        return summed(x[edges[0]] / edges.shape[1] * weight, edges[1])

    x, _, edges = graph()
    compiled = Fused(scaled, dynamic=True)
    assert_near([compiled(x.detach(), half := torch.tensor(0.5), edges)], [scaled(x, half, edges)])
    assert "[ids]" in compiled.details[0]


def test_an_index_add_that_is_not_fused_is_served_as_one():
    def transposed(x, index):
        return (x * 2).T.index_add(1, index, x[index].T, alpha=3)

    compiled, calls = check(transposed, graph()[0].detach(), ids(NODES, EDGES))
    assert compiled.outcomes == ["served"] and calls["index_add"].served == 1


LEFT = {
    "it is a product": lambda x, i: x.scatter_reduce(0, wide(i, x), x[i], "prod"),
    "it has several indices": lambda x, i: x.index_put((i, i), x[i, 0], accumulate=True),
    "it does not have one id for each row": lambda x, i: x.index_put((x[:, 0] > 0,), x[0], accumulate=True),
    "its index covers only some of the features": lambda x, i: x.scatter_reduce(0, i[:, None], x[i], "amax"),
    "its result is not contiguous": lambda x, i: x.T.index_put((i,), x.T[i], accumulate=True),
    "it has no entries, or too many for 32-bit ids": lambda x, i: x.index_add(0, i[:0], x[:0]),
    "restride is not to serve its operator": lambda x, i: x.scatter_add(0, wide(i, x), x[i]),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_says_why(reason):
    options = {"decomposed": False, "operators": BY_DEFAULT - {"scatter_add"}}
    compiled, calls = check(LEFT[reason], graph()[0].detach(), ids(NODES, EDGES), **options)
    assert compiled.details == [reason] and not calls


def test_verify_checks_each_kind_of_node_and_finds_a_wrong_one(monkeypatch):
    def attention(x, weight, edges):
        scores = (x[edges[0]] * x[edges[1] - NODES]).sum(1).float()
        top = scores.new_zeros(NODES).scatter_reduce(0, edges[1], scores.detach(), "amax", include_self=False)
        total = summed((scores - top[edges[1]]).exp(), edges[1])
        return total, x.scatter_reduce(0, wide(edges[1], x), x.detach()[edges[0]].exp(), "amin").detach()

    compiled, arguments, run = Fused(attention), graph(torch.bfloat16), Call.run
    with restride.record(verify=True, compare=True) as calls:
        results(compiled, *arguments)
    assert not calls.difference and all(one.served == one.verified == one.compared > 1 for one in calls.values())
    monkeypatch.setattr(Call, "run", lambda call: run(call).mul_(1 if "sort" in call.operator.name else 1.1))
    with restride.record(verify=True) as calls:
        results(compiled, *arguments)
    assert calls["gather_reduce_fused"].differed == calls["gather_reduce_fused"].served


def test_without_kernels_a_fused_graph_still_runs(monkeypatch):
    compiled, _ = check(layer, *graph())
    with profile(max_tile=1):
        assert check(layer, *graph(), compiled=compiled)[1]["gather_reduce_fused"].handed_back
    monkeypatch.setenv("RESTRIDE_DISABLE", "1")
    assert not check(layer, *graph(), compiled=compiled)[1]


@pytest.mark.parametrize(
    "text", ["", "#1", "#0 #0", "mul:float32", "#0 exp:int32", "#0 print(1):float32", "1;2:float32"]
)
def test_only_known_words_make_a_term(text):
    with pytest.raises(ValueError):
        parsed(text, 1)
    kept = terms.sort(ids(2, 3), [2], False)
    with pytest.raises(ValueError):
        terms.fused(kept, None, False, [], [rand(3)], "entry", text, None, "sum", True, [3], 0, torch.float32)
