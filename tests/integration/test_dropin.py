"""enable, disable and use."""

import gc
import sys
import threading
import warnings

import pytest
import torch
from harness import DEVICE, assert_same, ids, logged, profile, python, rand, served

import restride
from restride.runtime import private


def ours():
    """The operators that restride serves at this moment."""
    source, index = rand(4, 4), ids(4, 4)
    with logged() as lines:
        source.index_select(0, index), source.repeat(2, 1), torch.vstack([source, source])
    return list(dict.fromkeys(line.split(":")[0] for line in lines if ": pytorch" not in line))


ALL = ["index_select", "repeat", "cat"]


def test_enable_and_disable_may_be_repeated():
    assert ours() == []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        restride.enable(min_bytes=0)
        restride.enable(min_bytes=0)
    assert ours() == ALL
    restride.disable()
    restride.disable()
    assert ours() == []


@pytest.mark.parametrize("enabled", [False, True])
def test_a_block_registers_nothing_and_keeps_nothing(enabled):
    def blocks(count):
        for number in range(count):
            with restride.use(min_bytes=number % 2, exclude=["cat"] * (number % 3)):
                pass
        gc.collect()
        return sys.getallocatedblocks(), torch._C._dispatch_dump("aten::cat")

    if enabled:
        restride.enable()
    (before, kernels), (after, same_kernels) = blocks(50), blocks(2000)
    assert after - before < 100 and kernels == same_kernels


def test_blocks_nest_and_survive_exceptions():
    restride.enable(include=["repeat"], min_bytes=0)
    with restride.use(exclude=["repeat"], min_bytes=0):
        with pytest.raises(KeyError), restride.use(include="vstack", min_bytes=0):
            assert ours() == ["cat"]
            raise KeyError
        assert ours() == ["index_select", "cat"]
        restride.disable()
        assert ours() == []
    assert ours() == ["repeat"]


def test_blocks_may_end_out_of_order_as_on_two_threads():
    first, second = restride.use(min_bytes=0), restride.use(include=["cat"], min_bytes=0)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert ours() == ["cat"]
    second.__exit__(None, None, None)
    assert ours() == []


def test_a_block_covers_other_threads():
    seen = []
    with restride.use(min_bytes=0):
        thread = threading.Thread(target=lambda: seen.extend(ours()))
        thread.start(), thread.join()
    assert seen == ALL


def test_a_block_covers_backward():
    source, index = rand(5, 4).requires_grad_(), ids(5, 7, 4)

    def gradient():
        loss = torch.vstack([source.gather(0, index), source.index_select(0, index[:, 0]).repeat(2, 1)]).square().sum()
        return torch.autograd.grad(loss, source)[0]

    want = gradient()
    with restride.use(min_bytes=0), served() as lines:
        torch.testing.assert_close(gradient(), want)
    assert {"scatter_add", "index_add"} <= {line.split(":")[0] for line in lines}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"include": ["gahter"]}, ValueError, "did you mean 'gather'"),
        ({"exclude": "IndexSelect"}, ValueError, "did you mean 'index_select'"),
        ({"include": [torch.gather]}, TypeError, "by name"),
        ({"min_bytes": -1}, ValueError, "min_bytes"),
        ({"min_bytes": "1MB"}, TypeError, "min_bytes"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options, error, message):
    restride.enable(min_bytes=0)
    with pytest.raises(error, match=message):
        restride.enable(**options)
    with pytest.raises(error, match=message), restride.use(**options):
        pass
    assert ours() == ALL


def test_both_sides_of_min_bytes():
    with restride.use(min_bytes=128):
        assert ours() == ["repeat", "cat"]
    with restride.use(min_bytes=129), logged() as lines:
        rand(4, 4).repeat(2, 1)
    assert lines[0] == "repeat: pytorch (below min_bytes)"


def test_by_default_small_calls_go_to_pytorch_only_on_a_gpu():
    with restride.use():
        assert ours() == (ALL if DEVICE == "cpu" else [])


def test_by_default_many_small_inputs_go_to_pytorch():
    with profile(min_bytes=0, min_bytes_per_input=64), restride.use(), logged() as lines:
        torch.cat([rand(16)] * 3), torch.cat([rand(15)] * 3)
        torch.stack([rand(8)] * 3, 1), torch.stack([rand(7)] * 3, 1)  # narrow ones count double
    assert lines == ["cat: flat_concat", "cat: pytorch (below min_bytes)"] * 2


def test_lazy_conjugates_and_negations_are_honoured():
    conjugate, index = rand(4, 3, dtype=torch.complex64).conj(), ids(4, 4)
    for lazy in (conjugate, conjugate.imag):
        calls = [
            ("index_select", (lazy, 0, index)),
            ("gather", (lazy, 0, index[:, None])),
            ("index_add", (lazy, 0, torch.arange(4, device=DEVICE), lazy)),
            ("repeat", (lazy, (2, 1))),
            ("cat", ([lazy, lazy],)),
        ]
        for name, args in calls:
            function = getattr(torch, name, torch.Tensor.repeat)
            want = function(*args)
            with restride.use(min_bytes=0), served():
                assert_same(function(*args), want)
                assert_same(getattr(restride, name)(*args), want)


@pytest.mark.skipif(not private.has_names, reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_named_tensors_stay_pytorchs():
    named = rand(2, 3).refine_names("a", "b")
    with restride.use(min_bytes=0):
        assert torch.cat([named, named]).names == named.t().contiguous().t().names == ("a", "b")


def test_with_no_accelerator_it_warns_once_and_says_what_to_do():
    script = """
import sys, warnings, torch, restride
assert "triton" not in sys.modules
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    restride.enable(), restride.enable()
    with restride.use():
        assert torch.arange(3).repeat(2).tolist() == [0, 1, 2] * 2
assert [(w.filename, "TRITON_INTERPRET=1" in str(w.message)) for w in caught] == [("<string>", True)], caught
restride.repeat(torch.ones(2), 2)
"""
    done = python("-c", script, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert "found no accelerator" in done.stderr.splitlines()[-1], done.stderr


@pytest.mark.gpu
def test_importing_and_enabling_make_no_gpu_context():
    done = python("-c", "import torch, restride; restride.enable(); print(torch.cuda.is_initialized())")
    assert done.stdout.strip() == "False", done.stderr


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream():
    source, index, stream = rand(64, 64), ids(64, 64), torch.cuda.Stream()
    restride.index_select(source, 0, index)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), served():
        torch.cuda._sleep(200_000_000)
        got = restride.index_select(source.fill_(3), 0, index)
    stream.synchronize()
    assert (got == 3).all()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_tensors_device():
    source = rand(64, 64, device="cuda:1")
    with served():
        assert_same(restride.repeat(source, 2, 1), source.repeat(2, 1))
