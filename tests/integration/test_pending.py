"""What becomes of a call whose kernels are still being compiled."""

import json
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
from harness import assert_same, assert_sum, exact, forget_plans, ids, logged, python, rand, served

import restride
from restride.integrations import stand_in
from restride.runtime import loader

BF16 = torch.bfloat16


class Build(Future):
    """Is done only once someone waits for it."""

    def hurry(self):
        self.done() or self.set_result(b"")


@pytest.fixture
def builds(monkeypatch):
    started, compiled = [], loader.Loading._compiled

    def finish(loading, wait, original=loader.Loading.finish):
        with mock.patch.object(loader, "_from_binary", lambda *_: compiled(loading)):
            return original(loading, wait)

    monkeypatch.delenv("RESTRIDE_WAIT")
    monkeypatch.setattr(loader, "LOADED", {})
    monkeypatch.setattr(loader, "_loading", {})
    monkeypatch.setattr(loader, "_binary", lambda *_: started.append(Build()) or started[-1])
    monkeypatch.setattr(loader.Loading, "finish", finish)
    forget_plans()
    yield started
    forget_plans()


def test_pytorch_stands_in_until_every_kernel_is_there(builds):
    base, index, source = rand(9, 4).round(), ids(9, 30), rand(30, 4).round()
    want = base.index_add(0, index, source)
    with restride.use(min_bytes=1, include="index_add"), logged() as lines:
        results = [base.index_add(0, index, source)]
        assert len(builds) == 2  # which are all started at once
        for build in builds:
            results.append(base.index_add(0, index, source))
            build.hurry()
        results.append(base.index_add(0, index, source))
    assert lines == ["index_add: pytorch (compiling)"] * 3 + ["index_add: flat_move+atomic_scatter"]
    assert all(torch.equal(result, want) for result in results)


SUMS = {
    "index_add": lambda x, i, s: (x, 0, i, s),
    "index_reduce": lambda x, i, s: (x, 0, i, s, "mean"),
    "scatter_add": lambda x, i, s: (x, 0, i[:, None].expand_as(s), s),
    "scatter_reduce": lambda x, i, s: (x, 0, i[:, None].expand_as(s), s, "sum"),
    "put": lambda x, i, s: (x, 2 * i, s[:, 0], True),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("ending", ["", "_"])
@pytest.mark.parametrize("name", SUMS)
def test_a_16_bit_sum_adds_in_fp32_meanwhile_and_stores_only_where_its_ids_lead(name, ending, builds):
    base, index, source = rand(4, 2, dtype=BF16), ids(2, 2000), 1 + rand(2000, 2, dtype=BF16) / 8
    base[3].view(torch.int16).fill_(0x7F81)  # a NaN that no cast keeps
    want = getattr(torch.Tensor, name)(*SUMS[name](*exact([base, index, source])))
    with restride.use(), logged() as lines:
        got = getattr(torch.Tensor, name + ending)(*SUMS[name](base, index, source))
    assert lines[-1] == f"{name}: pytorch (compiling)" and got.dtype == BF16 and (got is base) == bool(ending)
    assert_sum(got, want, 1000)
    assert (base[3].view(torch.int16) == 0x7F81).all()


def deterministic(x, index):
    torch.use_deterministic_algorithms(True)
    x.index_add(0, index, x)


def verified(x, index):
    with restride.record(verify=True):
        x.flip(0)


def asked_to_wait(x, index):
    with mock.patch.dict("os.environ", RESTRIDE_WAIT="1"):
        x.flip(0)


def at_any_size(x, index):
    with restride.use(min_bytes=0):
        x.flip(0)


def too_large_to_widen(x, index):
    with mock.patch.object(stand_in, "MAX_WIDENED_BYTES", x.numel()):
        x.half().index_add_(0, index, x.half())


WAITING = {
    **{one.__name__: one for one in (deterministic, verified, asked_to_wait, at_any_size, too_large_to_widen)},
    "direct": lambda x, index: restride.flip(x, [0]),
    "gather_reduce": lambda x, index: restride.gather_reduce(x, index, index, 4),
    "accumulating_put": lambda x, index: x.index_put_((index,), x + 1, accumulate=True),
    "embedding_gradient": lambda x, index: torch.ops.aten.embedding_dense_backward(x, index, 4, -1, False),
    "overlap": lambda x, index: x[:, ::2].index_add_(0, index, x[:, :2]),
    "out": lambda x, index: torch.index_add(x.half(), 0, index, x.half(), out=x.half()),
    "pytorch_has_no_kernel": lambda x, index: x.to(torch.float8_e5m2).take(index),
}


@pytest.mark.parametrize("name", WAITING)
def test_a_call_waits_where_pytorch_would_not_do(name, builds):
    x, index = rand(4, 4), ids(4, 4)
    with restride.use(min_bytes=1), served():
        WAITING[name](x, index)
    assert builds[-1].done()


def test_a_worker_that_fails_leaves_the_kernel_to_this_process(builds):
    x = rand(4, 4)
    want = x.flip(0)
    with restride.use(min_bytes=1):
        x.flip(0)
        builds[0].set_exception(OSError("killed"))
        with mock.patch.dict("os.environ", RESTRIDE_WAIT="1"), served():
            assert_same(x.flip(0), want)


def training():
    """Prints, for the first step and for one with every kernel in place, the bits of sums that must repeat."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    x, index = rand(20_000, 64).requires_grad_(), ids(100, 20_000)
    restride.enable(min_bytes=2**20)
    steps = []
    while not steps or "compiling" in repr(steps[-1][1]):
        with restride.record() as calls:
            total = x.new_zeros(100, 64).index_add(0, index, x.flip(0)[index])
            gradient = torch.autograd.grad(total.square().sum(), x)[0]
        steps.append((hash(tuple(torch.cat([total, gradient[-100:]]).view(torch.int32).flatten().tolist())), calls))
    print(json.dumps([len(steps), len({bits for bits, _ in steps}), steps[-1][1]["flip"].served]))


def captured():
    x, index, graph = rand(4096, 256), ids(4096, 4096), torch.cuda.CUDAGraph()
    restride.enable(min_bytes=2**20)
    with restride.record() as calls:
        x.index_select(0, index)
        with torch.cuda.graph(graph):
            got = x.index_select(0, index).flip(0)
    x.normal_()
    graph.replay()
    assert calls["index_select"].served == calls["flip"].served == calls["index_select"].handed_back["compiling"] == 1
    assert torch.equal(got.cpu(), x.cpu()[index.cpu()].flip(0))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "amd"])  # which has no driver, and so compiles on a thread
def test_with_empty_caches_the_first_steps_bits_are_those_of_every_later_one(backend, tmp_path):
    cold = {"RESTRIDE_CACHE_DIR": tmp_path, "RESTRIDE_WAIT": None, "RESTRIDE_BACKEND": backend}
    done = python("-c", "import test_pending; test_pending.training()", **cold)
    assert done.returncode == 0, done.stderr
    steps, kinds_of_bits, flips = json.loads(done.stdout)
    assert steps > 1 and kinds_of_bits == 1 and flips == 2


@pytest.mark.gpu
def test_a_graph_that_is_captured_meanwhile_gets_our_kernels(tmp_path):
    done = python("-c", "import test_pending; test_pending.captured()", RESTRIDE_CACHE_DIR=tmp_path, RESTRIDE_WAIT=None)
    assert done.returncode == 0, done.stderr
