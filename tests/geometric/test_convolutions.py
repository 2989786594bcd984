"""PyG's layers and a user's are fused, give their own results, and store no messages."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ids, profile, rand
from layered import EDGES, FUSED, NODES, WIDTH, G, Layer, assert_fused, compare, floats, graph, outcomes, passes
from torch import nn
from torch.profiler import ProfilerActivity

import restride
from restride.geometric import calls as gate
from restride.geometric import capture

LAYERS = {
    "gcn": lambda **options: G.GCNConv(WIDTH, WIDTH, **options),
    "sage": lambda **options: G.SAGEConv(WIDTH, WIDTH, **options),
    "gin": lambda **options: G.GINConv(nn.Linear(WIDTH, WIDTH), **options),
    "graph": lambda **options: G.GraphConv(WIDTH, WIDTH, **options),
    "lg": G.LGConv,
    "appnp": lambda **options: G.APPNP(2, 0.1, **options),
    "gat": lambda **options: G.GATConv(WIDTH, WIDTH, 2, **options),
    "gatv2": lambda **options: G.GATv2Conv(WIDTH, WIDTH, 2, **options),
    "transformer": lambda **options: G.TransformerConv(WIDTH, WIDTH, 2, **options),
}
ATTENTION = ["gat", "gatv2", "transformer"]


def widest(layer, *args):
    """The most floats in a tensor that an operator takes in either pass, or that is saved, beside the arguments."""
    saved, given = [], {one.data_ptr() for one in args}
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one)
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], record_shapes=True) as events, hooks:
        passes(layer, *args)
    moving = ("aten::mul", "aten::add", "aten::sum", "aten::scatter_add_", "aten::index_add_", "aten::index_add")
    shapes = [shape for event in events.events() if event.name in moving for shape in event.input_shapes]
    shapes += [one.shape for one in saved if one.is_floating_point() and one.data_ptr() not in given]
    return max(torch.Size(shape).numel() for shape in shapes)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", [*LAYERS, "gine"])
def test_no_messages_are_stored(name):
    args = (*graph(), *[floats(EDGES, WIDTH)] * (name == "gine"))
    layer = G.GINEConv(nn.Linear(WIDTH, WIDTH)) if name == "gine" else LAYERS[name]()
    assert assert_fused(layer, *args)["gather_reduce_sort"].served
    assert widest(layer, *args) >= EDGES * WIDTH - WIDTH * NODES
    with restride.use(min_bytes=0):
        assert widest(layer, *args) <= 2 * WIDTH * NODES


@pytest.mark.sampled(4)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize(
    "aggr", ["sum", "mean", "min", "max", "var", "softmax", ["mean", "min", "max", "sum"]], ids=str
)
def test_bipartite_graphs_and_each_aggregation(aggr, flow):
    ends = [ids(NODES, EDGES), ids(5, EDGES)][:: 1 if flow == "source_to_target" else -1]
    x = floats(NODES, WIDTH), floats(6, WIDTH)
    layer = G.SAGEConv(WIDTH, WIDTH, aggr, root_weight=False, flow=flow)
    assert_fused(layer, x, torch.stack(ends))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("aggr", ["add", "mean", "max"])
def test_edge_weights(aggr, dtype):
    layer = LAYERS["graph"](aggr=aggr).to(dtype)
    assert_fused(layer, *graph(dtype=dtype), floats(EDGES, dtype=dtype))


def test_tied_extremes_share_their_gradient():
    x, edges = graph()
    assert_fused(Layer(lambda _, x_i, x_j, e: x_j.relu(), "max"), x.detach().round().requires_grad_(), edges)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_with_edge_features_dropout_and_its_weights(name):
    layer = LAYERS[name](edge_dim=3, dropout=0.4)
    assert_fused(layer, *graph(), floats(EDGES, 3), return_attention_weights=True)


def test_a_stored_attention_weight_can_be_asked_for_its_gradient():
    layer, args = LAYERS["transformer"]().to(DEVICE), graph()

    def attribution():
        out, (_, weights) = layer(*args, return_attention_weights=True)
        return torch.autograd.grad(out.square().sum(), weights)

    want = attribution()
    with restride.use(min_bytes=0), restride.record() as calls:
        torch.testing.assert_close(attribution(), want, rtol=1e-4, atol=1e-4)
    assert outcomes(calls) == {"fused"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ATTENTION)
def test_a_hub_is_reduced_in_chunks(name):
    x, edges = graph(edges=200)
    edges[1, :150] = 3
    with profile(chunk_length=4):
        assert any("partial_reduce" in one for one in assert_fused(LAYERS[name](), x, edges)[FUSED].schedules)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gcn", "sage", *ATTENTION])
def test_by_default_a_large_graph_with_a_hub_is_fused(name, much_memory):
    kind = type(LAYERS[name]())
    layer = (kind(64, 16, 4) if name in ATTENTION else kind(64, 64)).to(DEVICE)
    x, edges = floats(50_000, 64), ids(50_000, 2, 2_000_000)
    edges[1, ::2] = 7
    with restride.use(), restride.record() as calls:
        got = passes(layer, x, edges)
    assert calls.layers[f"{kind.__name__}#1.propagate"] == {"fused": 1}
    want = passes(layer.double(), x.detach().double().requires_grad_(), edges)
    scale = max(one.norm() for one in want)  # a gradient that should be 0 has none of its own
    assert all((one - other).norm() <= 1e-3 * other.norm() + 1e-6 * scale for one, other in zip(got, want, strict=True))


def test_a_heterogeneous_graph():
    kinds = {("user", "buys", "item"): LAYERS["sage"](), ("item", "suits", "user"): LAYERS["gin"]()}
    x = {"user": floats(NODES, WIDTH), "item": floats(6, WIDTH)}
    edges = {kind: torch.stack([ids(len(x[end]), EDGES) for end in kind[::2]]) for kind in kinds}
    assert len(assert_fused(G.HeteroConv(kinds), x, edges).layers) == 2


def test_around_a_perceptron_the_lookups_and_the_reduction_are_fused():
    layer = G.EdgeConv(
        nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, 4), nn.SiLU())
    )
    assert assert_fused(layer, *graph())[FUSED].served >= 4


@pytest.mark.slow
def test_towers_and_scalers():
    layer = G.PNAConv(WIDTH, WIDTH, ["mean", "max", "std"], ["identity", "attenuation"], torch.tensor([1, 2, 3]), 3, 2)
    assert_fused(layer, *graph(), floats(EDGES, 3), roundings=4096)


def test_a_constant_tensor_and_a_number_of_edges_in_a_message():
    layer = Layer(lambda self, x_i, x_j, e: x_j * torch.tensor(0.5) * x_j.new_tensor([2.0] * WIDTH) / len(x_j))
    for step in range(3):
        assert_fused(layer, *graph(edges=EDGES + step))


def test_a_batch_of_signals_on_one_graph():
    assert_fused(LAYERS["gcn"](), floats(3, NODES, WIDTH), graph()[1])


ACTIVATIONS = {
    "leaky_relu": F.leaky_relu,
    "relu6": F.relu6,
    "hardtanh": F.hardtanh,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "elu": lambda x: F.elu(x, 0.7),
    "softplus": lambda x: F.softplus(x, 2, 3),
    "abs": torch.abs,
    "masked_fill": lambda x: x.masked_fill(x < 0.3, 2),
    "addcmul": lambda x: x.addcmul(x, x, value=0.5),
    "mean": lambda x: x * x.mean(1, keepdim=True),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_part_of_the_term(name):
    layer = Layer(lambda self, x_i, x_j, e: ACTIVATIONS[name](self.scale * x_j - x_i), scale=nn.Parameter(rand(WIDTH)))
    assert_fused(layer, *(args := graph()))
    with restride.use(min_bytes=0):
        assert widest(layer, *args) <= WIDTH * NODES


def test_new_sizes_and_new_layers_are_not_traced_again():
    with mock.patch.object(capture.Traced, "_program", autospec=True, side_effect=capture.Traced._program) as traces:
        gate._shared.clear()
        for step in range(4):
            assert_fused(G.SAGEConv(WIDTH, 2 + step), *graph(NODES + step, EDGES + 3 * step))
    assert traces.call_count == 2


def test_edges_that_change_in_place_are_sorted_again():
    layer, (x, edges) = LAYERS["sage"](), graph()
    for _ in range(2):
        assert_fused(layer, x, edges)
        edges.data.copy_(graph()[1])


def test_by_default_only_large_wide_messages_are_fused(monkeypatch):
    def outcome(nodes, edges, width):
        with restride.use(), restride.record() as calls:
            G.LGConv(normalize=False)(rand(nodes, width), ids(nodes, 2, edges))
        return outcomes(calls)

    monkeypatch.setattr(gate, "LEAST_BYTES", 64 * (32 * 4 + gate.EDGE_BYTES))
    monkeypatch.setattr(gate.settings, "least_bytes", lambda *_: None)
    monkeypatch.setattr(gate, "_run", lambda kind, call, *_: call[3]["x"])
    assert outcome(9, 63, 32) == {"its messages are small"} and outcome(9, 64, 32) == {"fused"}
    assert outcome(9, 999, 31) == {"its messages are narrow"} and outcome(129, 64, 32) == {"it has few edges"}


def test_a_graph_without_edges():
    assert FUSED not in compare(LAYERS["sage"](), *graph(edges=0))
