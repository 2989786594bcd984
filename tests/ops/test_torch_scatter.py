"""restride.torch_scatter against a loop over the entries, on the plain path and through the kernels."""

import math
import subprocess
import sys
import zipfile
from functools import partial

import pytest
import torch
from harness import DEVICE, ROOT, assert_sum, exact, ids, logged, python, rand, served

from restride import torch_scatter as ts
from restride.torch_scatter import operators

FOLDS = {"sum": sum, "mul": math.prod, "mean": lambda own: sum(own) / max(len(own), 1)}
FOLDS |= {"min": lambda own: min(own, default=0), "max": lambda own: max(own, default=0)}
NAMES = ts.__all__


@pytest.fixture(params=["plain", "kernels"])
def path(request, monkeypatch):
    """The interpreter's tensors are on the CPU, which gets no kernels unless it is told to."""
    monkeypatch.setattr(operators, "_has_kernels", lambda _: request.param == "kernels")
    with served() if request.param == "kernels" else logged() as lines:
        yield
    assert request.param == "kernels" or not lines


def numbers(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def by_loop(src, index, dim, size, fold):
    src, index = exact(src).movedim(dim, -1), ts.utils.broadcast(index.cpu(), src.cpu(), dim).movedim(dim, -1)
    fibers = zip(src.reshape(-1, src.shape[-1]).tolist(), index.reshape(-1, src.shape[-1]).tolist(), strict=True)
    totals = [
        [fold([x for x, i in zip(*fiber, strict=True) if i == group]) for group in range(size)] for fiber in fibers
    ]
    return torch.tensor(totals, dtype=torch.float64).view(*src.shape[:-1], size).movedim(-1, dim)


def sample(name, dtype=torch.float32):
    offsets, index = numbers([1, 3, 3, 6]), numbers([0, 0, 2, 2, 2, 3])
    src = rand(3 if name == "gather_csr" else 6, dtype=dtype)
    return src, offsets if name.endswith("csr") else index


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize(("shape", "dim"), [((6,), 1), ((2, 6), 1), ((1, 6, 3), -2)])
@pytest.mark.parametrize("reduce", FOLDS)
def test_scatter(reduce, shape, dim, path):
    src, index = rand(2, 6, 3), ids(3, *shape) * 2
    got = ts.scatter(src, index, dim, dim_size=6, reduce=reduce)
    assert got.is_contiguous()
    assert_sum(got, by_loop(src, index, dim, 6, FOLDS[reduce]))


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_segments_that_repeat_an_offset_and_leave_entries_out(reduce, path):
    src, offsets, index = (
        rand(2, 6, 2),
        numbers([[1, 3, 3, 5], [0, 0, 2, 6]]),
        numbers([[3, 0, 0, 2, 2, 3], [1, 1, 2, 2, 2, 2]]),
    )
    out = rand(2, 3, 2)
    assert ts.segment_csr(src, offsets, out, reduce) is out
    assert_sum(out, by_loop(src, index, 1, 3, FOLDS[reduce]))
    assert_sum(ts.segment_coo(src, index[1:], reduce=reduce), by_loop(src, index[1:], 1, 3, FOLDS[reduce]))


def test_what_out_holds_takes_part(path):
    src, index = numbers([1, 5, 5, -2], torch.float32), numbers([0, 0, 0, 2])
    want = {"sum": [13, 3, -6], "mul": [50, 3, 8], "mean": [13 / 3, 3, -6], "min": [1, 3, -4], "max": [5, 3, -2]}
    for reduce, values in want.items():
        out = numbers([2, 3, -4], torch.float32)
        assert ts.scatter(src, index, out=out, reduce=reduce) is out and out.tolist() == pytest.approx(values)
    assert ts.scatter_min(src, index, out=numbers([2, 3, -4], torch.float32))[1].tolist() == [0, 4, 4]
    assert ts.scatter_max(src, index)[1].tolist() == [1, 4, 3]
    assert ts.scatter_logsumexp(src[:1], index[:1], out=src[:2].clone()).tolist() == pytest.approx([1 + math.log(2), 5])


def test_gathers(path):
    src = numbers([[1, 2, 3]], torch.float32)
    assert ts.gather_coo(src, numbers([[0, 0, 2]])).tolist() == [[1, 1, 3]]
    assert ts.gather_csr(src[0], numbers([1, 3, 3, 4])).tolist() == [0, 1, 1, 3]
    assert ts.gather_csr(src[0], numbers([1, 3, 3, 4]), src.new_full([5], 9)).tolist() == [9, 1, 1, 3, 9]


def test_the_composites(path):
    src, index = rand(7), numbers([0, 3, 0, 3, 3, 0, 1])

    def logsumexp(own, eps=0):
        return math.log(sum(map(math.exp, own)) + eps * math.exp(max(own))) if own else 0

    def deviation(own, less):
        return math.sqrt(sum((x - FOLDS["mean"](own)) ** 2 for x in own) / (max(len(own) - less, 1) + 1e-6))

    for options in ({}, {"eps": 0.25}):
        totals = by_loop(src, index, 0, 4, partial(logsumexp, **options))
        assert_sum(ts.scatter_logsumexp(src, index, **options), totals)
        assert_sum(ts.scatter_log_softmax(src, index, **options), exact(src) - totals[index.cpu()])
    assert_sum(ts.scatter_softmax(src, index), exact(ts.scatter_log_softmax(src, index)).exp())
    for unbiased in (False, True):
        assert_sum(
            ts.scatter_std(src, index, unbiased=unbiased), by_loop(src, index, 0, 4, partial(deviation, less=unbiased))
        )


def test_the_originals_faults_are_not_copied(path):
    ones, index = torch.ones(320, dtype=torch.bfloat16, device=DEVICE), ids(1, 320)
    assert (ts.scatter_sum(ones, index).item(), ts.scatter_mean(3 * ones, index).item()) == (320, 3)
    factors = numbers([0, 2, 3], torch.float32).requires_grad_()
    assert torch.autograd.grad(ts.scatter_mul(factors, index[:3]), factors)[0].tolist() == [6, 0, 0]
    assert ts.scatter_max(numbers([-128], torch.int8), index[:1])[0].item() == -128


def test_integer_means():
    assert ts.scatter_mean(numbers([-3, 0, 3, 4]), numbers([0, 0, 1, 1])).tolist() == [-2, 3]
    assert ts.segment_mean_csr(numbers([-3, 0, 3, 4]), numbers([0, 2, 4])).tolist() == [-1, 3]


@pytest.mark.parametrize("name", NAMES)
def test_gradients_autocast_and_no_entries(name):
    function, (src, index) = getattr(ts, name), sample(name, torch.float64)
    assert torch.autograd.gradcheck(lambda src: first(function(src, index)), src.requires_grad_())
    with torch.autocast(DEVICE, torch.bfloat16):
        for dtype in (torch.bfloat16, torch.float32):
            assert first(function(src.to(dtype), index)).dtype == dtype
    assert first(function(src[:0], index[:0])).shape == (0,)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", NAMES)
def test_under_torchscript(name):
    function, arguments = getattr(ts, name), sample(name)
    torch.testing.assert_close(torch.jit.script(function)(*arguments), function(*arguments))


@pytest.mark.parametrize("sized", [False, True])
def test_in_one_compiled_graph_with_no_break(sized, scalars_in_graphs):
    names = (
        NAMES
        if DEVICE != "cpu"
        else ["scatter_mean", "scatter_max", "segment_min_csr", "gather_csr", "scatter_softmax"]
    )
    samples = {name: sample(name) for name in names}

    def model(samples):
        sizes = {
            name: {"dim_size": 5} if sized and "csr" not in name and "gather" not in name else {} for name in names
        }
        return sum(first(getattr(ts, name)(*samples[name], **sizes[name])).square().sum() for name in names)

    leaves = [src.requires_grad_() for src, _ in samples.values()]
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if sized and DEVICE != "cpu" else "aot_eager")
    got, want = ([total := one(samples), *torch.autograd.grad(total, leaves)] for one in (compiled, model))
    torch.testing.assert_close(got, want)
    samples["scatter_max"][1][2] = -1
    with pytest.raises(IndexError, match=r"index -1 at position \[2\]"):
        compiled(samples)


def test_a_graph_that_may_break_takes_a_size_that_depends_on_the_ids():
    compiled = torch.compile(lambda x, index: ts.scatter_max(x, index)[0] * 2, backend="aot_eager")
    for ids_, want in (([0, 0, 1], [4, 6]), ([2, 0, 0], [6, 0, 2])):
        assert compiled(numbers([1, 2, 3], torch.float32), numbers(ids_)).tolist() == want


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, out: ts.scatter(x, numbers([0, 2, 1]), out=out), IndexError, r"index 2 at position \[1\]"),
        (lambda x, out: ts.scatter_max(x, numbers([0, 1, -1])), IndexError, r"index -1 at position \[2\]"),
        (lambda x, out: ts.gather_coo(x, numbers([0, 3]), out), IndexError, r"index 3 at position \[1\]"),
        (lambda x, out: ts.segment_csr(x, numbers([0, 2, 4]), out), IndexError, r"offset 4 at position \[2\] is out"),
        (lambda x, out: ts.segment_csr(x, numbers([2, 1, 3]), out), IndexError, r"offset 1 at position \[1\] is less"),
        (lambda x, out: ts.gather_csr(x, numbers([0, 2]), out), ValueError, "3 segments"),
        (lambda x, out: ts.scatter(x, numbers([0, 1])), ValueError, r"shape \[2\] does not broadcast"),
        (lambda x, out: ts.segment_csr(x, numbers([0, 2]), out), ValueError, "the result's shape"),
        (lambda x, out: ts.scatter(x, x), TypeError, "`index` must be int32 or int64"),
        (lambda x, out: ts.scatter(x.long(), ids(2, 3), out=out), ValueError, "does not match `src`"),
        (lambda x, out: ts.scatter(x, ids(2, 3), reduce="amax"), ValueError, "no such reduction: amax"),
        (lambda x, out: ts.segment_coo(x, ids(1, 3), reduce="mul"), ValueError, "no such reduction"),
        (lambda x, out: ts.scatter_softmax(x.long(), ids(2, 3)), ValueError, "must hold floats"),
    ],
)
def test_an_error_names_its_cause_and_nothing_is_written(call, error, message):
    out = torch.ones(2, device=DEVICE)
    with pytest.raises(error, match=message):
        call(rand(3), out)
    assert out.tolist() == [1, 1]


def test_the_second_distribution_alone_has_the_import_name(tmp_path):
    names = {}
    for folder in (ROOT, ROOT / "packages/torch-scatter"):
        command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / folder.name]
        pytest.importorskip("hatchling")
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        with zipfile.ZipFile(next((tmp_path / folder.name).iterdir())) as wheel:
            names[folder] = {name.partition("/")[0] for name in wheel.namelist() if "dist-info" not in name}
            wheel.extractall(tmp_path / "site")
    assert list(names.values()) == [{"restride"}, {"torch_scatter"}]
    program = """
import sys, torch, torch_scatter
from torch_scatter import scatter, scatter_add
from torch_scatter.composite import scatter_softmax
from torch_scatter.scatter import scatter_max
from torch_scatter.segment_coo import gather_coo
from torch_scatter.segment_csr import segment_sum_csr
from torch_scatter.utils import broadcast
print(torch_scatter.__version__, len(torch_scatter.__all__), scatter(torch.ones(3), torch.tensor([1, 1, 0])).tolist())
"""
    done = python("-c", program, PYTHONPATH=tmp_path / "site", TRITON_INTERPRET=None)
    assert done.stdout == "2.1.2 25 [1.0, 2.0]\n", done.stderr
