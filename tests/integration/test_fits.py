"""The drop-in under PyTorch's other features."""

import contextlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import DEVICE, assert_same, forget_plans, ids, rand
from torch.autograd import forward_ad
from torch.nn.functional import embedding, pad
from torch.testing._internal.two_tensor import TwoTensor

import restride
from restride.runtime import code_cache, loader

FAMILY = {
    "index_select",
    "gather",
    "index_add",
    "scatter_add",
    "index",
    "cat",
    "repeat",
    "roll",
    "flip",
    "pad",
    "clone",
}


def network(x, index):
    """Takes (6, 8) and 6 ids, and passes through most of the family."""
    y = embedding(index, x).sin() + x.gather(0, index[:, None].expand(6, 8)) * x[index]
    y = y.index_add(0, index, x) + x.scatter_add(0, index[:, None].expand(6, 8), y)
    y = torch.cat([y.roll((1, 2), (0, 1)), y.flip(0)[:, :4].repeat(1, 2)])
    return pad(pad(y[None], (1, 2), "circular"), (2, 1), "reflect")[0].T.contiguous()


@contextlib.contextmanager
def serving(operators=FAMILY):
    with restride.use(min_bytes=0), restride.record() as calls:
        yield calls
    assert operators <= {name for name, tally in calls.items() if tally.served}, calls


def check(function, operators=FAMILY, **tolerance):
    """Twice, since the second time the fast path may make the launches."""
    x, index = rand(6, 8, dtype=torch.float64), ids(6, 6)
    want = function(x.clone(), index)
    with serving(operators):
        for _ in range(2):
            torch.testing.assert_close(function(x.clone(), index), want, **tolerance)


def test_double_backward():
    def derivatives(x, index):
        [first] = torch.autograd.grad(network(x.requires_grad_(), index).pow(3).sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    check(derivatives, FAMILY | {"index_put", "embedding_dense_backward", "pad_backward"})


def test_forward_mode():
    def tangent(x, index):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(network(forward_ad.make_dual(x, x.cos()), index)))

    check(tangent)


@pytest.mark.parametrize("batched", [(0, None), (0, 0)])
def test_vmap_and_per_sample_gradients(batched):
    def both(x, index):
        inputs = torch.stack([x, -x]), index if batched[1] is None else torch.stack([index, 5 - index])
        gradient = torch.func.grad(lambda *args: network(*args).square().sum())
        return torch.vmap(network, batched)(*inputs), torch.vmap(gradient, batched)(*inputs)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # PyTorch's own, with restride or without
        check(both, {"gather", "scatter_add", "cat", "flip", "pad"})


def test_autocast():
    def mixed(x, index):
        x = x.float().requires_grad_()
        with torch.autocast(DEVICE, torch.bfloat16):
            low = x @ torch.eye(8, device=DEVICE)
            results = (
                torch.cat([low, x]),
                low.index_select(0, index),
                pad(low[None], (1, 1), "circular"),
                network(x, index),
            )
        return *results, *torch.autograd.grad(results[0].sum() + results[3].sum(), x)

    check(mixed)


def test_inference_mode():
    def inferred(x, index):
        with torch.inference_mode():
            result = network(x, index).index_fill_(0, index, 1)
        assert result.is_inference()
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            result.index_fill_(0, index[:0], 1)
        return result

    check(inferred)


def test_an_in_place_call_spoils_what_autograd_saved():
    index, source = ids(4, 4), rand(4)
    with serving({"index_add"}):
        for _ in range(2):
            saved = rand(4).requires_grad_().exp()
            saved.detach().index_add_(0, index, source)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                saved.sum().backward()


def test_threads_with_shapes_of_their_own_and_in_common():
    forget_plans()
    index, barrier = ids(6, 6), threading.Barrier(6)
    inputs = [rand(6, 8, dtype=torch.float64) for _ in range(6)]

    def work(number):
        x = inputs[number].clone().requires_grad_()
        result = network(x, index)[: 2 + number].repeat(1 + number % 2, 1)
        return result, torch.autograd.grad(result.square().sum(), x)

    wants = list(map(work, range(6)))
    with serving(), ThreadPoolExecutor(6, initializer=barrier.wait) as pool:
        torch.testing.assert_close(list(pool.map(work, [*range(6)] * 2)), wants * 2)


@pytest.mark.gpu
def test_side_streams():
    x, index = rand(6, 8, dtype=torch.float64), ids(6, 6)
    wants = [network(x * n, index) for n in range(4)]
    with serving():
        network(x, index)
        torch.cuda.synchronize()
        streams, results = [torch.cuda.Stream() for _ in wants], []
        for n, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                own = torch.full_like(x, torch.nan)
                torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the NaNs
                results.append(network(torch.mul(x, n, out=own), index))
        torch.cuda.synchronize()
    torch.testing.assert_close(results, wants)


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("options", [{}, {"check": "raise"}])
def test_graph_capture_and_replay(warm, options):
    x, index, many = rand(6, 8, dtype=torch.float64), ids(6, 6), ids(300, 20_000)
    pieces, rows = [rand(1 + n % 5, 24) for n in range(300)], rand(20_000, 64, dtype=torch.bfloat16)

    def step():
        sums = rows.new_zeros(300, 64).index_put_((many,), rows, accumulate=True)
        return network(x, index), torch.cat(pieces), torch.stack([piece[0] for piece in pieces], 1), sums

    step(), forget_plans()
    graph = torch.cuda.CUDAGraph()
    with restride.use(min_bytes=0, **options):
        for _ in range(2 * warm):
            step()
        with restride.record() as calls, torch.cuda.graph(graph):
            results = step()
    assert calls["cat"].served >= 3 and not calls["cat"].handed_back and calls["index_put"].served
    for _ in range(2):
        for tensor in (x, rows, *pieces):
            tensor.normal_()
        index.random_(6), many.random_(300), graph.replay()
        *wants, _ = step()
        torch.testing.assert_close(results[:3], tuple(wants))
        exact = torch.zeros(300, 64, device=DEVICE).index_add_(0, many, rows.float())
        torch.testing.assert_close(results[3].float(), exact, rtol=1e-2, atol=1e-3)


class Tagged(torch.Tensor):
    pass


KINDS = {
    "sparse": lambda x: x.to_sparse(),
    "compressed": lambda x: x.to_sparse_csr(),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.qint8),
    "nested": lambda x: torch.nested.nested_tensor([x, x[:3]]),
    "jagged": lambda x: torch.nested.nested_tensor([x, x[:3]], layout=torch.jagged),
    "wrapper": lambda x: TwoTensor(x, -x),
    "subclass": lambda x: x.as_subclass(Tagged),
    "meta": lambda x: x.to("meta"),
}
USES = [
    lambda x, index: torch.cat([x, x], -1),
    lambda x, index: x.index_select(0, index),
    lambda x, index: x.gather(0, index[:, None]),
    lambda x, index: x[index],
    lambda x, index: x.transpose(-1, -2).contiguous(),
    lambda x, index: x.clone(),
    lambda x, index: x.repeat(2, 1),
    lambda x, index: x.flip(-1),
    lambda x, index: pad(x, (1, 1)),
    lambda x, index: pad(x, (1, 1), "circular"),
]


def outcome(use, x, index):
    """What kind of tensor comes out and its values, or which error."""
    try:
        result = use(x, index)
    except Exception as error:
        return type(error)
    parts = result.unbind() if result.is_nested else [result.a, result.b] if type(result) is TwoTensor else [result]
    values = [None if t.is_meta else (t.dequantize() if t.is_quantized else t.to_dense()).tolist() for t in parts]
    return type(result), result.layout, result.dtype, values


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|deprecated|invariant)")
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_tensor_go_where_they_went(kind):
    x, index = KINDS[kind](rand(6, 8)), ids(6, 4)
    wants = [outcome(use, x, index) for use in USES]
    assert any(isinstance(want, tuple) for want in wants)
    with restride.use(min_bytes=0), restride.record() as calls:
        assert [outcome(use, x, index) for use in USES * 2] == wants * 2
    if kind in ("wrapper", "subclass"):  # whose dense tensors are ours
        assert calls["gather"].served


@pytest.fixture
def broken(monkeypatch):
    """The `index_scan_scatter` kernels do not compile."""
    from restride.integrations import overrides

    load = code_cache.load

    def spoil(kernel):
        return load(kernel._replace(source=kernel.source + "(") if "index_scan_scatter" in kernel.name else kernel)

    def spoiled_texts(kernel, texts=code_cache.texts):  # for a worker
        return texts(kernel._replace(source=kernel.source + "(") if "index_scan_scatter" in kernel.name else kernel)

    monkeypatch.setattr(code_cache, "load", spoil)
    monkeypatch.setattr(code_cache, "texts", spoiled_texts)
    monkeypatch.setattr(loader, "_loading", {})
    monkeypatch.setattr(loader, "LOADED", {})
    monkeypatch.setattr(overrides, "_warned_of_compiling", False)
    forget_plans()
    yield
    forget_plans()


def test_a_kernel_that_does_not_compile_warns_once_and_goes_to_pytorch(broken):
    base, index, source = rand(9, 32, dtype=torch.bfloat16), torch.arange(7, device=DEVICE), rand(7, 32).bfloat16()
    wants = [base.index_add(0, index[:n], source[:n]) for n in (7, 7, 1)]
    with restride.use(min_bytes=0), restride.record() as calls, pytest.warns(RuntimeWarning) as caught:
        gots = [base.index_add(0, index[:n], source[:n]) for n in (7, 7, 1)]
        base.repeat(2, 1)
    assert len(caught) == 1 and "restride_index_scan_scatter_rank2 failed to compile" in str(caught[0].message)
    reasons = calls["index_add"].handed_back
    assert sum(reasons.values()) == 3 and all("failed to compile: '(' was never closed" in one for one in reasons)
    assert calls["repeat"].served
    for got, want in zip(gots, wants, strict=True):
        assert_same(got, want)


def test_a_direct_call_says_that_its_kernel_does_not_compile_and_writes_nothing(broken):
    out = torch.zeros(9, 32, dtype=torch.bfloat16, device=DEVICE)
    with pytest.raises(NotImplementedError, match="failed to compile"):
        restride.index_add(out + 1, 0, ids(9, 7), rand(7, 32).bfloat16(), out=out)  # whose first kernel copies the base
    assert not out.any()


@pytest.mark.parametrize(("value", "on"), [("1", False), ("TRUE", False), ("0", True), ("", True)])
def test_restride_disable_switches_everything_off(value, on, monkeypatch):
    monkeypatch.setenv("RESTRIDE_DISABLE", value)
    table, x = torch._C._dispatch_dump_table("aten::gather"), rand(6, 8).requires_grad_()
    restride.enable(min_bytes=0)
    assert (torch._C._dispatch_dump_table("aten::gather") != table) == on
    with restride.use(min_bytes=0), restride.record() as calls:
        assert_same(restride.pad(x, (1, 2), "reflect"), pad(x, (1, 2), "reflect"))
        restride.gather(x, 0, ids(6, 2, 8), sparse_grad=True).sum().backward()
    assert bool(calls) == on and x.grad.is_sparse
