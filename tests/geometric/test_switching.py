"""Standing in front of PyG's classes leaves no trace, in them or in what is saved."""

import copy
import gc
import io
import json
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
import torch
from fusing import assert_near
from harness import DEVICE, python
from layered import FUSED, WIDTH, G, Layer, assert_fused, compare, graph, outcomes

import restride
from restride.geometric import graphs, patching

TRAINING = """
import torch
from torch_geometric.nn import GCNConv
layer, device = GCNConv(4, 4), "cuda" if torch.cuda.is_available() else "cpu"
arguments = torch.ones(3, 4, device=device), torch.tensor([[0, 1, 2], [1, 1, 0]], device=device)
torch.save((layer, arguments, layer.to(device)(*arguments)), "saved.pt")
layer.register_message_forward_hook(lambda *given: None)
layer(*arguments)
"""
LOADING = """
import sys, torch
sys.modules["restride"] = None
layer, arguments, want = torch.load("saved.pt", weights_only=False)
torch.testing.assert_close(layer(*arguments), want)
"""


class Network(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edges):
        return self.layer(x, edges)


def classes():
    return {kind: dict(vars(kind)) for kind in patching._family(G.MessagePassing)}


def test_disable_restores_every_class_even_one_that_was_first_used_meanwhile():
    class Fresh(G.MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

    before, finders = classes(), list(sys.meta_path)
    restride.enable()
    layer = Fresh()
    assert classes() != before
    restride.disable()
    after = classes()
    assert not any(one in patching._originals for one in after.pop(Fresh).values() if callable(one))
    assert after == {kind: own for kind, own in before.items() if kind is not Fresh} and sys.meta_path == finders
    assert_fused(layer, *graph())


def test_fusion_can_be_switched_off_alone():
    before = classes()
    with restride.use(min_bytes=0, fuse=False), restride.record() as calls:
        assert classes() == before
        G.SimpleConv()(*graph())
    assert calls["scatter_add"].served and not calls.layers and FUSED not in calls


def test_an_operator_that_is_excluded_is_not_fused():
    with restride.use(min_bytes=0, exclude=["scatter_add", "index_add"]), restride.record() as calls:
        G.SimpleConv()(*graph())
    assert outcomes(calls) == {"fusing would spare it nothing"}


@pytest.mark.parametrize("moved", ["_set_jittable_templates", "explain", "edge_updater"])
def test_a_version_in_which_something_has_moved_is_left_alone(moved, monkeypatch):
    own = {name: one for name, one in vars(G.MessagePassing).items() if name != moved}
    module = ModuleType(patching.MODULE)
    module.MessagePassing = type("MessagePassing", (torch.nn.Module,), own)
    monkeypatch.setitem(sys.modules, patching.MODULE, module)
    with restride.use():
        assert module.MessagePassing.propagate is own["propagate"]


def test_so_is_a_layer_whose_hooks_have_moved():
    class Moved(G.SimpleConv):
        def register_new_hook(self, hook): ...

    assert outcomes(compare(Moved(), *graph())) == {"it has hooks"}


def test_copies_and_pickles_hold_nothing_of_ours():
    args = graph()
    with restride.use(min_bytes=0):
        layer = G.SAGEConv(WIDTH, WIDTH).to(DEVICE)
        names, _ = set(vars(layer)), layer(*args)
        assert set(vars(layer)) == names
        layer.explain, layer.explain = True, False  # which binds a method to the layer
        torch.save(layer, saved := io.BytesIO())
        copies = copy.deepcopy(layer), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert b"restride" not in saved.getvalue()
    for one in copies:
        assert_fused(one, *args)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["SAGEConv", "TransformerConv"])
def test_torchscript(name):
    args = graph()
    with restride.use(min_bytes=0):
        layer = Network(getattr(G, name)(WIDTH, WIDTH)).to(DEVICE)
        got = [layer(*args), torch.jit.script(layer)(*args), torch.jit.trace(layer, args, check_trace=False)(*args)]
    assert_near(got, [layer(*args)] * 3)


def test_torch_compile_sees_the_layers_own_code_and_compiles_once():
    layer, args, graphs = G.SAGEConv(WIDTH, WIDTH).to(DEVICE), graph(), []
    compiled = torch.compile(layer, backend=lambda module, _: graphs.append(module) or module.forward, fullgraph=True)
    for _ in range(2):
        with restride.use(min_bytes=0), restride.record() as calls:
            got = compiled(*args)
        assert_near([got], [layer(*args)])
    assert len(graphs) == 1 and not calls.layers


def test_torch_compile_with_a_graph_break_in_a_message(capsys):
    layer, args = Layer(lambda self, x_i, x_j, e: print("break") or x_i * x_j), graph()
    with restride.use(min_bytes=0):
        got = torch.compile(layer, backend="eager")(*args)
    assert capsys.readouterr().out == "break\n"
    assert_near([got], [layer(*args)])


def test_nothing_keeps_a_layer_or_its_tensors_alive():
    def step(layer):
        x, edges = graph()
        (out := layer(x, edges)).sum().backward()
        return [weakref.ref(one) for one in (x, edges, out)]

    layer = G.TransformerConv(WIDTH, 2).to(DEVICE)
    with restride.use(min_bytes=0):
        first = step(layer)
        gc.collect()
        gc.disable()
        try:
            assert not any(one() is not None for one in (*first, *step(layer)))
        finally:
            gc.enable()
    layer = weakref.ref(layer)
    gc.collect()
    assert layer() is None


def test_threads_share_a_layer():
    layer, graphs = Layer(lambda self, x_i, x_j, e: x_i - x_j, "mean"), [graph(9 + n, 50 + n) for n in range(3)]
    with restride.use(min_bytes=0), restride.record() as calls, ThreadPoolExecutor(3) as pool:
        got = list(pool.map(lambda args: layer(*args), graphs))
    assert_near(got, [layer(*args) for args in graphs])
    assert calls.layers == {"Layer#1.propagate": {"fused": 3}}


def test_another_threads_hooks_run_while_a_layer_is_traced(monkeypatch):
    hooked, args, seen = G.SimpleConv(), graph(), []
    hooked.register_message_forward_hook(lambda *_: seen.append(True))

    def meanwhile(*given, original=graphs.of_dynamo):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(hooked, *args).result()
        return original(*given)

    monkeypatch.setattr(graphs, "of_dynamo", meanwhile)
    with restride.use(min_bytes=0):
        Layer(lambda self, x_i, x_j, e: x_i + x_j)(*args)
    assert seen == [True]


def test_after_a_reset_of_the_compiler():
    assert_fused(layer := G.SimpleConv(), *graph())
    torch.compiler.reset()
    assert_fused(layer, *graph())


def test_enable_does_not_import_it():
    script = "import sys, restride; restride.enable(); assert not {'torch_geometric', 'torch._dynamo'} & {*sys.modules}"
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


def test_run_lists_the_layers_and_the_saved_model_loads_without_restride(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    done = python("-m", "restride", "run", "--min-bytes", "0", "--json", "calls.json", "train.py", cwd=tmp_path)
    assert "GCNConv#1.propagate 1 fused 1 left alone: it has hooks" in " ".join(done.stderr.split()), done.stderr
    saved = json.loads((tmp_path / "calls.json").read_text())
    assert saved["layers"] == {"GCNConv#1.propagate": {"fused": 1, "it has hooks": 1}} and FUSED in saved["operators"]
    assert (loaded := python("-c", LOADING, cwd=tmp_path)).returncode == 0, loaded.stderr
