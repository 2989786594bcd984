"""Whatever a layer does or depends on, and whatever is done with it, it means what it does without restride."""

import contextlib
import copy
import functools
import random
import sys

import pytest
import torch
from fusing import assert_near
from harness import DEVICE, rand
from layered import EDGES, FUSED, WIDTH, G, Layer, assert_fused, assert_left, compare, floats, graph, outcomes, passes
from torch import nn
from torch.compiler import is_dynamo_compiling as in_dynamo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric import is_compiling as in_compiler
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import restride
from restride.geometric import calls as gate
from restride.geometric import capture
from restride.geometric.passes import Passes

SCALE, ASKERS = 2.0, [torch.compiler.is_compiling]
CHANGES = (
    "attribute closure global list mode function method class override helper reload default rebound recoded own aggr"
)


def gated(self, x_i, x_j, edge_attr):
    return x_j * x_i.sigmoid()


class Helper:
    factor = 2

    def scaled(self, x, by=2):
        return by * x

    @classmethod
    def by_class(cls):
        return cls.factor

    def by_default(self, factors=[3]):  # noqa: B006
        return factors[0]

    @functools.cache  # noqa: B019
    def by_cache(self):
        return SCALE


@functools.cache
def remembered():
    return SCALE


class Doubling(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        return result + result if operator is torch.ops.aten.mul.Tensor else result


def halved(x):
    return x / 2


def same(function, outcome="fused", roundings=256):
    """`function` gives a list of tensors."""
    want = function()
    with restride.use(min_bytes=0), restride.record() as calls:
        assert_near(function(), want, roundings)
    assert any(outcome in one for one in outcomes(calls)), calls


@pytest.mark.sampled(3)
@pytest.mark.parametrize("what", CHANGES.split())
def test_what_changed_since_tracing_is_followed(what, monkeypatch):
    factor, factors, helper = 3, [1.5], Helper()

    def message(self, x_i, x_j, edge_attr):
        scale = self.scale * factor * SCALE * factors[0] * self.shared
        return halved(helper.scaled(x_j)) * scale + (x_i if self.training else 0)

    gate._shared.clear()
    monkeypatch.setattr(Layer, "shared", 1, raising=False)
    layer, args = Layer(message, scale=0.5), graph()
    assert_fused(layer, *args)
    before = layer(*args)
    factor = 4 if what == "closure" else factor
    {
        "attribute": lambda: setattr(layer, "scale", 0.25),
        "closure": lambda: None,
        "global": lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 7.0),
        "list": lambda: factors.insert(0, 9),
        "mode": layer.eval,
        "function": lambda: setattr(layer, "function", gated),
        "method": lambda: monkeypatch.setattr(Layer, "message", gated),
        "class": lambda: monkeypatch.setattr(Layer, "shared", 2),
        "override": lambda: monkeypatch.setattr(Layer, "update", lambda self, inputs: -inputs),
        "helper": lambda: monkeypatch.setattr(Helper, "scaled", lambda self, x: x),
        "reload": lambda: monkeypatch.setattr(Helper.scaled, "__code__", (lambda self, x, by: x).__code__),
        "default": lambda: monkeypatch.setattr(Helper.scaled, "__defaults__", (5,)),
        "rebound": lambda: monkeypatch.setattr(sys.modules[__name__], "halved", lambda x: x),
        "recoded": lambda: monkeypatch.setattr(halved, "__code__", (lambda x: x).__code__),
        "own": lambda: setattr(layer, "message", lambda x_i, x_j, edge_attr: x_j - x_i),
        "aggr": lambda: setattr(layer, "aggr_module", G.MeanAggregation()),
    }[what]()
    assert not torch.equal(layer(*args), before)
    assert_fused(layer, *args)


def test_a_methods_own_closure_is_followed():
    factor, table, weight = 2.0, {"shift": 1}, rand(WIDTH)

    class Closing(G.MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

        def message(self, x_j):
            return x_j * factor * weight * SCALE + table["shift"]

    layer, args = Closing(), graph()
    assert_fused(layer, *args)
    factor = 5.0
    assert_fused(layer, *args)
    table["shift"], weight = 4, rand(WIDTH)
    assert_fused(layer, *args)


@pytest.mark.filterwarnings("ignore:.*lru_cache")  # Dynamo's
@pytest.mark.parametrize("name", ["by_class", "by_default", "by_cache", "remembered"])
def test_what_cannot_be_guarded_is_left_alone(name):
    def message(self, x_i, x_j, edge_attr):
        return x_j * (remembered if name == "remembered" else getattr(helper, name))()

    helper = Helper()
    assert_left("cache" if name.endswith(("cache", "remembered")) else "cannot be guarded", Layer(message), *graph())


def test_a_side_effect_happens_once_in_every_call(monkeypatch):
    def message(self, x_i, x_j, edge_attr):
        self.count += 1
        self.seen.append(x_j)
        return x_j * self.count

    monkeypatch.setattr(capture, "MOST_TRACES", 1)
    gate._shared.clear()
    layer, (x, edges) = Layer(message, count=0, seen=[]), graph()
    once = G.SimpleConv()(x, edges)
    with restride.use(min_bytes=0), restride.record() as calls:
        assert_near([layer(x, edges) / count for count in range(1, 5)], [once] * 4)
    assert layer.count == len(layer.seen) == 4 and all(torch.equal(one, x[edges[0]]) for one in layer.seen)
    assert calls.layers == {"Layer#1.propagate": {"fused": 2, "what it depends on keeps changing": 2}}


class Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: x * 1), staticmethod(lambda ctx, grad: -grad)


def hooked(self, x_i, x_j, edge_attr):
    x_j.register_hook(lambda grad: 2 * grad)
    return x_j


def unrecorded(self, x_i, x_j, edge_attr):
    with torch.no_grad():
        gate = x_i.sigmoid()
    return gate * x_j


def overwriting(self, x_i, x_j, edge_attr):
    first = x_j[:, :1]
    x_j[:, 0] = 5
    return x_j + first


UNTRACEABLE = {
    "branch": lambda self, x_i, x_j, e: x_j if x_j.sum() > 0 else -x_j,
    "item": lambda self, x_i, x_j, e: x_j / x_j.abs().max().item(),
    "mask": lambda self, x_i, x_j, e: x_j * x_j[x_j > 0].mean(),
    "print": lambda self, x_i, x_j, e: print(x_j.shape) or x_j,
    "numpy": lambda self, x_i, x_j, e: x_j * float(x_j.detach().cpu().numpy().max()),
    "function": lambda self, x_i, x_j, e: Reversed.apply(x_j),
    "hook": hooked,
    "no_grad": unrecorded,
    "overwriting": overwriting,
    "statistics": lambda self, x_i, x_j, e: (x_i - self.norm.running_mean) * self.norm(x_j),
}
REASONS = {
    "function": "would not keep",
    "no_grad": "would not keep",
    "overwriting": "in place",
    "statistics": "in place",
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_a_trace_would_lose_is_left_alone(name, capsys):
    layer = Layer(UNTRACEABLE[name], norm=nn.BatchNorm1d(WIDTH))
    assert_left(REASONS.get(name, "cannot be traced|values|would not keep"), layer, *graph())
    assert layer.norm.num_batches_tracked == (name == "statistics")
    assert capsys.readouterr().out.count("Size") == 2 * (name == "print")


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "asks",
    [
        lambda: torch.compiler.is_compiling(),
        lambda: in_dynamo(),
        lambda: torch.compiler.is_exporting(),
        lambda: in_compiler(),
        (lambda held: lambda: held())(in_dynamo),
        lambda held=in_compiler: held(),
        lambda: ASKERS[0](),
    ],
)
def test_a_message_is_not_told_that_it_is_compiled(asks):
    assert_left("being compiled", Layer(lambda self, x_i, x_j, e: -x_j if asks() else x_j), *graph())


@pytest.mark.sampled(1)
@pytest.mark.parametrize("way", ["super", "class", "inner"])
def test_a_propagate_within_a_propagate_is_fused(way):
    class Outer(G.SimpleConv):
        def propagate(self, edge_index, **given):
            if way == "inner":
                return self.inner(given["x"], edge_index)
            if way == "class":
                return G.MessagePassing.propagate(self, edge_index, **given)
            return super().propagate(edge_index, **given)

    layer = Outer()
    layer.inner = G.SimpleConv()
    assert_fused(layer, *graph())


def test_a_batch_norm_in_a_message_is_updated_once_in_every_call():
    layer, args = (
        Layer(lambda self, x_i, x_j, e: self.norm(x_j - x_i).relu(), "max", norm=nn.BatchNorm1d(WIDTH)),
        graph(),
    )
    stock = copy.deepcopy(layer.to(DEVICE))
    for _ in range(2):
        assert_fused(layer, *args)
        stock(*args)
    torch.testing.assert_close(layer.state_dict(), stock.state_dict())


@pytest.mark.parametrize("by_python", [False, True])
def test_random_numbers_are_drawn_afresh_and_in_the_same_order(by_python):
    layer = Layer(lambda self, x_i, x_j, e: x_j * (random.random() if by_python else torch.randn_like(x_i)))
    args = graph()

    def twice():
        random.seed(0), torch.manual_seed(0)
        return [layer(*args), layer(*args), torch.rand(3, device=DEVICE), torch.tensor(random.random())]

    same(twice, "" if by_python else "fused")  # only newer releases of Dynamo follow Python's


@pytest.mark.sampled(3)
@pytest.mark.parametrize("place", ["message", "aggregate", "propagate", "edge_update", "inner", "all"])
def test_a_hook_that_is_added_later_runs(place):
    layer, args = G.GATConv(WIDTH, WIDTH).to(DEVICE), graph()
    assert_fused(layer, *args)
    register = {"inner": layer.aggr_module.register_forward_hook, "all": nn.modules.module.register_module_forward_hook}
    with (register.get(place) or getattr(layer, f"register_{place}_forward_hook"))(lambda *given: 2 * given[-1]):
        assert_left("hooks", layer, *args)
    assert_fused(layer, *args)


def test_explain_mode_and_then_training():
    layer, (x, edges), mask = G.SAGEConv(WIDTH, WIDTH).to(DEVICE), graph(), floats(EDGES)

    def explained():
        set_masks(layer, mask, edges)
        found = torch.autograd.grad(layer(x, edges).sum(), mask)
        clear_masks(layer)
        return [*found, layer(x, edges)]

    same(explained, "explained")
    same(explained, "fused")


def test_what_pytorch_geometric_fuses_itself_is_left_to_it():
    x, edges = graph()
    ordered = EdgeIndex(edges, sparse_size=(len(x), len(x))).sort_by("col")[0]
    same(lambda: [G.SimpleConv()(x, ordered)], "not a plain edge_index")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["linear", "gated", "attention"])
def test_second_derivatives(name):
    kinds = {"linear": lambda: G.GCNConv(WIDTH, WIDTH), "gated": lambda: Layer(gated, "mean")}
    layer, (x, edges) = kinds.get(name, lambda: G.GATv2Conv(WIDTH, 4, 2, dropout=0.3))().to(DEVICE), graph()

    def forces():
        torch.manual_seed(0)
        [force] = torch.autograd.grad(layer(x.sin(), edges).tanh().sum(), x, create_graph=True)
        return [force, *torch.autograd.grad(force.square().sum(), [x, *layer.parameters()])]

    same(forces, roundings=1024)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["grad", "vmap", "jvp", "batched", "mode", "anomaly"])
def test_transforms_and_modes(name):
    layer, (x, edges) = Layer(gated), graph()
    call = lambda x: layer(x, edges)  # noqa: E731

    def under(mode):
        with mode:
            return passes(layer, x, edges)

    function, outcome = {
        "grad": (lambda: [torch.func.grad(lambda x: call(x).square().sum())(x)], "torch.func"),
        "vmap": (lambda: [torch.func.vmap(call)(torch.stack([x, 2 * x]))], "torch.func"),
        "jvp": (lambda: torch.func.jvp(call, (x,), (x,)), "forward mode"),
        "batched": (lambda: torch.autograd.grad(call(x), x, torch.stack([x, -x]), is_grads_batched=True), "fused"),
        "mode": (lambda: under(Doubling()), "mode"),
        "anomaly": (lambda: under(torch.autograd.set_detect_anomaly(True)), "anomalies"),
    }[name]
    same(function, outcome)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device(DEVICE)])
def test_inference_and_a_default_device(mode):
    layer, args = Layer(gated), graph()
    with mode():
        assert_fused(layer, *args)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["GCNConv", "GINEConv", "TransformerConv"])
def test_autocast_and_then_without(name):
    layer = G.GINEConv(nn.Linear(WIDTH, 4), edge_dim=3) if name == "GINEConv" else getattr(G, name)(WIDTH, 4)
    layer, args = layer.to(DEVICE), (*graph(), *[floats(EDGES, 3)] * (name == "GINEConv"))
    with torch.autocast(DEVICE, torch.bfloat16):
        want = passes(layer, *args)
        with restride.use(min_bytes=0), restride.record() as calls:
            got = passes(layer, *args)
    assert outcomes(calls) == {"fused"} and [one.dtype for one in got] == [one.dtype for one in want]
    assert all((one - other).norm() <= 0.05 * other.norm() + 0.1 for one, other in zip(got, want, strict=True))
    assert_fused(layer, *args)


@pytest.mark.parametrize("use_reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_checkpointing_as_the_sizes_change(use_reentrant):
    layer, graphs = Layer(lambda *given: torch.dropout(gated(*given), 0.3, True)), [graph(), graph(11, 60)]

    def step():
        torch.manual_seed(0)
        leaves = [x.detach().requires_grad_() for x, _ in graphs]
        both = [
            checkpoint(layer, x, one[1], use_reentrant=use_reentrant) for x, one in zip(leaves, graphs, strict=True)
        ]
        sum(one.square().sum() for one in both).backward()
        return [x.grad for x in leaves]

    gate._shared.clear()
    same(step)


def test_inputs_and_results_may_be_overwritten_before_the_backward_pass():
    layer, (x, edges), features = G.GINEConv(nn.Identity()).to(DEVICE), graph(), floats(EDGES, WIDTH)

    def residual():
        h, e = x * 1, features * 1
        h += layer.propagate(edges, x=(h, h), edge_attr=e, size=None).mul_(3)
        e -= 5
        return [h, *torch.autograd.grad(h.square().sum() + e.sum(), [x, features])]

    same(residual)


def test_a_leaf_of_edge_features_is_not_copied_so_overwriting_it_raises():
    layer, (x, edges), features = G.GINEConv(nn.Identity()).to(DEVICE), graph(), rand(EDGES, WIDTH)
    with restride.use(min_bytes=0), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out = layer(x, edges, features)
        features.zero_()
        out.sum().backward()


def test_an_input_that_is_not_used_gets_no_gradient_and_a_graph_can_be_kept():
    layer, (x, edges), unused = Layer(lambda self, x_i, x_j, e: x_j * e.detach()), graph(), floats(EDGES, WIDTH)
    with restride.use(min_bytes=0), restride.record() as calls:
        total = layer(x, edges, unused).sum()
    first, second = (torch.autograd.grad(total, [x, unused], retain_graph=True, allow_unused=True) for _ in range(2))
    assert outcomes(calls) == {"fused"} and first[1] is None and torch.equal(first[0], second[0])


@pytest.mark.parametrize("bad", [-1, 99])
def test_a_bad_id_gets_pytorch_geometrics_own_error(bad):
    layer, (x, edges) = Layer(gated), graph()
    assert_fused(layer, x, edges)
    edges[0, 3] = bad
    with restride.use(min_bytes=0, check="raise"), pytest.raises(IndexError, match="indices in 'edge_index'"):
        layer(x, edges)


def test_a_mistake_in_a_layer_gets_its_own_error():
    with restride.use(min_bytes=0), pytest.raises(ValueError, match="Node and edge feature dimensionalities"):
        G.GINEConv(nn.Identity())(*graph(), rand(EDGES, 3))


def test_an_extreme_that_is_torch_scatters_is_left_alone(monkeypatch):
    monkeypatch.setattr(gate, "_has_one_winner", lambda backend: True)
    gate._shared.clear()
    assert_left("torch_scatter", Layer(gated, "max"), *graph())
    gate._shared.clear()


def test_the_layer_stands_in_while_its_kernels_compile_unless_it_must_repeat(monkeypatch):
    monkeypatch.delenv("RESTRIDE_WAIT")
    monkeypatch.setattr("restride.fuser.warming.start_compiling", lambda graph: lambda: bool(done))
    layer, args, done = Layer(lambda *given: gated(*given)), graph(), []

    def outcome(context=None):
        with restride.use(min_bytes=1), restride.record() as calls, context or contextlib.nullcontext():
            layer(*args)
        return outcomes(calls)

    assert outcome() == {"its kernels are being compiled"}
    assert outcome(torch.autograd.graph.save_on_cpu()) == {"fused"}
    done.append(True)
    assert outcome() == {"fused"}
    torch.use_deterministic_algorithms(True), done.clear()
    assert outcome() == {"fused"}


def test_with_the_compiler_switched_off():
    with torch.compiler.set_stance("force_eager"):
        assert_left("switched off", layer := Layer(gated), *graph())
    assert_fused(layer, *graph())


def test_verify_checks_the_fused_nodes_and_a_planted_fault_shows(monkeypatch):
    layer, args = Layer(gated), graph()
    with restride.use(min_bytes=0), restride.record(verify=True) as calls:
        passes(copy.deepcopy(layer), *args)
    assert calls[FUSED].verified >= 3 and not calls.difference
    monkeypatch.setattr(Passes, "forward", lambda *given, own=Passes.forward: [1.01 * one for one in own(*given)])
    with pytest.raises(AssertionError, match="not close"):
        compare(layer, *args)


@pytest.mark.gpu
def test_a_step_is_captured_in_a_cuda_graph():
    layer, (x, edges), stream = Layer(gated, "mean"), graph(), torch.cuda.Stream()
    step = lambda: torch.autograd.grad(layer(x, edges).square().sum(), x)  # noqa: E731
    stream.wait_stream(torch.cuda.current_stream())
    with restride.use(min_bytes=0), restride.record() as calls:
        with torch.cuda.stream(stream):
            step(), step()
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph(), stream=stream):
            got = step()
    edges.copy_(graph()[1])
    captured.replay()
    assert outcomes(calls) == {"fused"}
    assert_near(got, step())
