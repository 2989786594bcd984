"""The pass as users get it: `enable`, and then torch.compile. Inductor's code for the CPU takes seconds to build."""

import pytest
import torch
from fusing import assert_near, check, results
from harness import DEVICE, ids, needs_geometric, python, rand
from test_meaning import layer, network
from test_spellings import WIDTH, graph, wide
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx.experimental.proxy_tensor import make_fx

import restride
from restride.bench import networks
from restride.fuser import inductor

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # the libraries' own

FUSED = "gather_reduce_fused"


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    """With empty caches. Probing the processor's vectors would take longer than any test."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    with config.patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        yield


def fused_calls(compiled, *arguments):
    with restride.record() as calls:
        compiled(*arguments)
    return calls[FUSED].served if FUSED in calls else 0


def bare(x, edges):
    """All of it is fused, which leaves Inductor nothing to build."""
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])


def test_both_passes_are_fused_and_seen():
    x, _, edges = graph()
    with restride.use(min_bytes=0), torch.profiler.profile() as profiler:
        _, calls = check(bare, x, edges, compiled=torch.compile(bare, fullgraph=True))
    assert calls[FUSED].served == 2 and f"restride::{FUSED}" in {event.name for event in profiler.events()}


def test_a_compiled_function_stays_as_it_was_compiled():
    x, _, edges = graph()
    with restride.use(min_bytes=0):
        (compiled := torch.compile(bare))(x, edges)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert fused_calls(compiled, x, edges) == 1


@pytest.mark.slow
def test_the_caches_hit_and_keep_the_settings_apart():
    x, _, edges = graph()

    def compiled_anew():
        torch.compiler.reset()
        counters.clear()
        fused = fused_calls(torch.compile(bare), x.detach(), edges)
        return fused, counters["aot_autograd"]["autograd_cache_hit"]

    def under(**options):
        with restride.use(**options):
            return compiled_anew()

    assert [under(min_bytes=0), compiled_anew(), under(min_bytes=0), compiled_anew()] == [
        (1, 0),
        (0, 0),
        (1, 1),
        (0, 1),
    ]
    assert under(min_bytes=0, fuse=False) == (0, 1)
    assert under(min_bytes=2**30) == under(min_bytes=0, exclude="index_add") == (0, 0)


class Keyed(CustomGraphPass):
    seen: list = []  # noqa: RUF012, since Inductor copies its passes

    def __call__(self, graph):
        self.seen.append({str(node.target) for node in graph.nodes})

    def uuid(self):
        return "keyed"


@pytest.mark.parametrize("way", ["config", "options", "function"])
def test_a_users_pass_runs_first(way, monkeypatch):
    monkeypatch.setattr(Keyed, "seen", [])
    (x, _, edges), own = graph(), {"joint_custom_post_pass": Keyed().__call__ if way == "function" else Keyed()}
    restride.enable(min_bytes=0)
    with config.patch({} if way == "options" else own):
        for _ in range(2):
            torch.compiler.reset()
            assert fused_calls(torch.compile(bare, options=own if way == "options" else None), x.detach(), edges) == 1
    assert len(Keyed.seen) == 1 + (way == "function") and "aten.index_put.default" in Keyed.seen[0]
    assert not config.joint_custom_post_pass


def test_the_list_comes_even_if_the_caches_have_the_graph(monkeypatch, capsys):
    x, _, edges = graph()
    restride.enable(min_bytes=0)
    for listing in ("", "1", "1"):
        monkeypatch.setenv("RESTRIDE_LIST_FUSIONS", listing)
        torch.compiler.reset()
        torch.compile(bare)(x.detach(), edges)
        said = capsys.readouterr().err
        assert ("fused    index_put (test_inductor.py:" in said and "sum over 30 x 8" in said) == bool(listing)


def test_a_pass_that_fails_halfway_leaves_the_graph_as_it_was(monkeypatch):
    from restride.fuser import graph_pass

    monkeypatch.setattr(graph_pass, "_described", None)
    module = make_fx(bare, tracing_mode="fake")(*(arguments := (graph()[0].detach(), graph()[2])))
    restride.enable(min_bytes=0)
    with pytest.warns(RuntimeWarning, match="left a compiled graph as it was"):
        inductor._own_pass()[0](module.graph)
    module.graph.eliminate_dead_code()
    assert "restride" not in module.recompile().src
    assert_near([module(*arguments)], [bare(*arguments)])


def test_enable_imports_no_compiler_and_checks_its_option():
    script = "import restride, sys; restride.enable(); print([name for name in sys.modules if '._inductor' in name])"
    assert python("-c", script).stdout.strip() == "[]"
    with pytest.raises(TypeError, match="fuse must be True or False"):
        restride.enable(fuse="no")


@pytest.mark.slow
def test_a_16_bit_sum_into_a_large_input_is_in_place_and_in_fp32():
    def update(table, index, rows):
        table.scatter_add_(0, index, rows)

    table, rows = torch.zeros(4, 2, dtype=torch.bfloat16, device=DEVICE), rand(600, 2).fill_(1).bfloat16()
    with restride.use(min_bytes=0), restride.record() as calls, torch.profiler.profile() as profiler:
        torch.compile(update)(table, ids(1, 600, 2), rows)
    assert table[:2].tolist() == [[600, 600], [0, 0]] and calls["scatter_add"].served == 1
    assert not [event for event in profiler.events() if "_fused_" in event.name]  # which is how a copy would show


@pytest.mark.slow
@pytest.mark.parametrize("min_bytes", [0, 2**40])
def test_a_16_bit_maximum_finds_its_winners_again(min_bytes):
    """Inductor would work the table out again for the backward pass, and leave it unrounded."""

    def largest(x, edges):
        table = x * 0.3
        return (table * 0.7).scatter_reduce(0, wide(edges[1], x), table[edges[0]], "amax")

    x, _, edges = graph(torch.bfloat16)
    want = results(largest, x, edges)
    with restride.use(min_bytes=min_bytes):
        assert_near(results(torch.compile(largest), x, edges), want, 128)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"dynamic": True, "fullgraph": True},
        pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.gpu),
        pytest.param({"mode": "max-autotune"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_modes_follow_ids_that_change(options):
    x, weight, edges = graph()
    compiled = torch.compile(network, **options)
    counters.clear()
    for step in range(4):
        if "dynamic" in options:
            x, weight, edges = rand(5 + step, WIDTH).requires_grad_(), rand(30 + step), ids(5 + step, 2, 30 + step)
        edges.copy_(ids(len(x), *edges.shape))
        want = results(network, x, weight, edges)
        with restride.use(min_bytes=0), restride.record() as calls:
            torch.compiler.cudagraph_mark_step_begin()
            assert_near(results(compiled, x, weight, edges), want)
        assert step or calls[FUSED].served == 6
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
    assert (FUSED in calls) == ("mode" not in options)  # a CUDA graph replays its launches


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3, 64])
def test_deterministic_mode_repeats_with_hubs(width):
    torch.use_deterministic_algorithms(True)
    edges = torch.stack([ids(5000, 300_000), ids(70, 300_000) ** 2])
    arguments = rand(5000, width).requires_grad_(), rand(300_000).requires_grad_(), edges
    with restride.use():
        compiled, calls = check(layer, *arguments, compiled=torch.compile(layer))
        assert calls[FUSED].served >= 2
        assert all(map(torch.equal, results(compiled, *arguments), results(compiled, *arguments)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "autocast"),
    [
        ("GCNConv", {}, False),
        ("SAGEConv", {"aggr": ["mean", "max"]}, False),
        ("GraphConv", {}, True),
        ("GATConv", {"heads": 2}, True),
        ("GATv2Conv", {"heads": 2}, False),
        ("TransformerConv", {"heads": 2}, False),
        ("ResGatedGraphConv", {}, False),
    ],
    ids=str,
)
def test_layers_of_pytorch_geometric(kind, options, autocast):
    needs_geometric()
    module, (x, _, edges) = networks.convolution(kind, **options)(WIDTH, WIDTH).to(DEVICE), graph()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        want = results(module, x, edges)
        with restride.use(min_bytes=0), restride.record(verify=True) as calls:
            got = results(torch.compile(module), x, edges)
    for one, other in zip(got, want, strict=True):
        assert one.dtype == other.dtype and (one - other).norm() <= (0.05 if autocast else 1e-5) * other.norm()
    assert calls[FUSED].verified >= 2 and not calls.difference
