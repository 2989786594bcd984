"""Inputs in awkward layouts, and the one comparison with PyTorch."""

import contextlib
import os
import subprocess
import sys
import time
from collections import Counter
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

import restride
from restride.backends import detect
from restride.compiler import pipeline
from restride.log import logger
from restride.runtime import fast_path
from restride.runtime.call import LAUNCHERS
from restride.runtime.signature import ANSWERS

explain = sys.modules["restride.api.explain"]

ROOT = Path(__file__).parents[2]
TEST_FOLDERS = [ROOT / "tests" / name for name in ("support", "ops", "integration", "gpu")]
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
CALLS = 1 if DEVICE == "cpu" else 2  # on a GPU, Python launches the first and the fast path the second
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, torch.complex64, torch.complex128]
TALLY = Counter()  # of the present test's drawn cases
HEARD = {}  # when Python last logged each line


def rand(*shape, dtype=torch.float32, device=DEVICE):
    if device == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    if dtype == torch.bool:
        return (torch.rand(shape) > 0.7).to(device)
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        return torch.randint(limits.min, limits.max, shape, dtype=dtype).to(device)
    return torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else torch.float64).to(dtype).to(device)


def ids(bound, *shape, dtype=torch.int64, device=DEVICE):
    return torch.randint(bound, shape, dtype=dtype).to(device)


def _within(tensor, shape, cut):
    return torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)[cut].copy_(tensor)


# Each gives a tensor of the same shape, and but for "expanded" the same values.
LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "transposed": lambda x: x.permute(*reversed(range(x.dim()))).contiguous().permute(*reversed(range(x.dim()))),
    "sliced": lambda x: _within(x, [n + 3 for n in x.shape], tuple(slice(1, n + 1) for n in x.shape)),
    "stepped": lambda x: _within(x, [2 * n for n in x.shape], (slice(None, None, 2),) * x.dim()),
    "misaligned": lambda x: _within(x.flatten(), [x.numel() + 1], slice(1, None)).view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
}
WRITABLE = [name for name in LAYOUTS if name != "expanded"]


@contextlib.contextmanager
def logged(copies=False):
    """A line for each call in the block, as the debug log would have it. The log stays off, so the fast path stays on.

    That only counts its calls, so those that it takes in a row come in the order in which Python last met them.
    Unless asked for, it leaves out the `copies` that PyTorch and the tests make all along, and that stay PyTorch's.
    """
    lines, counted = [], fast_path.counts()

    def catch_up():
        missed = []
        for verdict, (calls, _) in fast_path.counts().items():
            line = f"{verdict.operator}: {verdict.detail if verdict.served else f'pytorch ({verdict.detail})'}"
            missed += [line] * (calls - counted.get(verdict, (0, 0))[0])
            counted[verdict] = calls, 0
        lines.extend(sorted(missed, key=lambda line: HEARD.get(line, 0)))

    def note(form, *values, outer=logger.debug):
        catch_up()
        lines.append(form % values)
        HEARD[lines[-1]] = time.perf_counter_ns()
        outer(form, *values)

    try:
        with mock.patch.object(logger, "debug", note):
            yield lines
    finally:
        catch_up()
        lines[:] = [line for line in lines if copies or not line.startswith(("clone: pytorch", "copy_: pytorch"))]


@contextlib.contextmanager
def served(schedule=None):
    """Fails unless the block's calls were all served, and launched at least the kernels that their schedules name."""
    before = fast_path.launch_count()
    with logged() as lines:
        yield lines
    assert lines and not any(": pytorch" in line for line in lines), lines
    named = [name for line in lines for name in line.split(": ")[1].split("+")]
    unlaunched = ("empty", "replaced", "compact", "nonzero")  # the last two are left out where a mask chooses nothing
    assert fast_path.launch_count() - before >= sum(name not in unlaunched for name in named)
    assert schedule is None or is_forced() or lines[-1].split(": ")[1] == schedule


def is_forced():
    """Whether the test runs under another vendor's profile, which has schedules of its own."""
    return "RESTRIDE_BACKEND" in os.environ


def forget_plans():
    LAUNCHERS.clear()
    ANSWERS.clear()
    fast_path.forget()


@contextlib.contextmanager
def profile(**changes):
    """Plan with other limits, so that small inputs reach the schedules meant for large ones."""
    original = detect.for_device
    forget_plans()
    with mock.patch.object(
        detect, "for_device", cache(lambda device: original(device) and original(device).updated(**changes))
    ):
        try:
            yield
        finally:
            forget_plans()


def planned(function, arguments, backend, deterministic=False):
    """Each step, with its launch, that the back end would make of a call on meta tensors."""
    found, config = [], pipeline.Config

    def described(step, launch):
        found.append((step, launch))
        return ()

    with (
        mock.patch.object(detect, "for_planning", lambda: backend),
        mock.patch.object(explain, "_described", described),
        mock.patch(
            "restride.runtime.request.Config", lambda *given: config(*given)._replace(deterministic=deterministic)
        ),
    ):
        restride.explain(function, *arguments)
    return found


def steps_of(*call, **options):
    return [step for step, _ in planned(*call, **options)]


def launches_of(*call, **options):
    return [launch for _, launch in planned(*call, **options)]


def outcome(function, *args):
    """The result, or the error."""
    try:
        return function(*args)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return error


def bits(tensor):
    return (
        tensor.resolve_conj()
        .resolve_neg()
        .cpu()
        .flatten()
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
    )


def assert_same(got, want):
    assert (got.shape, got.stride(), got.dtype, got.device) == (want.shape, want.stride(), want.dtype, want.device)
    assert torch.equal(bits(got), bits(want))


def check_move(function, *args, schedule=None):
    """Under the drop-in, `function` runs our kernels and gives PyTorch's bits and strides."""
    for _ in range(CALLS):
        want = function(*args)
        with restride.use(min_bytes=0), served(schedule):
            got = function(*args)
        assert_same(got, want)


def exact(value):
    """A summand, on the CPU, in a type in which its sums are as good as exact."""
    if isinstance(value, (list, tuple)):
        return type(value)(map(exact, value))
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        return value.to("cpu", torch.complex128 if value.is_complex() else torch.float64, copy=True)
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def assert_sum(got, want, terms=0):
    """`got` is the exact `want`, accumulated in at least fp32 and rounded once. Many equal `terms` drift."""
    assert got.shape == want.shape
    if not (got.is_floating_point() or got.is_complex()):
        assert torch.equal(got.cpu(), want)
        return
    rounding = torch.finfo(got.dtype).eps * 0.51
    noise = max(32, terms / 4) * min(torch.finfo(got.dtype).eps, torch.finfo(torch.float32).eps)
    scale = max(float(want.abs().nan_to_num(0, 0, 0).max()), 1) if want.numel() else 1
    torch.testing.assert_close(exact(got), want, rtol=rounding, atol=noise * scale, equal_nan=True)


def check_sum(function, *args, schedule=None, terms=0):
    """Under the drop-in, `function` runs our kernels and gives PyTorch's strides and the float64 result."""
    for _ in range(CALLS):
        want = function(*map(exact, args))
        assert_sum(_served_result(function, args, schedule), want, terms)


def check_write(function, *args, schedule=None, last_wins=False):
    """The same for plain writes of the last argument: each place holds one of the values that were sent to it."""
    for _ in range(CALLS):
        _check_write(function, args, schedule, last_wins)


def _check_write(function, args, schedule, last_wins):
    base, *middle, source = (arg.to("cpu", copy=True) if isinstance(arg, torch.Tensor) else arg for arg in args)
    middle = exact(middle)
    # The gradient of a write tells where each element of the source goes.
    probe = torch.zeros(source.shape, dtype=torch.float64, requires_grad=True)
    numbers = torch.arange(base.numel(), dtype=torch.float64).view(base.shape)
    places = torch.autograd.grad(function(numbers.clone(), *middle, probe), probe, numbers)[0].long().flatten()
    got, sent, held = (
        bits(x).view(-1, base.itemsize) for x in (_served_result(function, args, schedule), source, base)
    )
    last = torch.full((len(held),), -1).scatter_reduce(0, places, torch.arange(len(places)), "amax")
    assert torch.equal(got[last < 0], held[last < 0])
    won = (got[places] == sent).all(1)
    assert won[last[last >= 0]].all() if last_wins else torch.equal(places[won].unique(), places.unique())


def _served_result(function, args, schedule):
    try:
        stock = function(*(arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args))
    except RuntimeError:  # PyTorch lacks some kernels on a GPU, and refuses others in deterministic mode
        stock = function(*(arg.to("cpu", copy=True) if isinstance(arg, torch.Tensor) else arg for arg in args))
    with restride.use(min_bytes=0), served(schedule):
        got = function(*args)
    assert got is args[0] or (got.stride(), got.dtype) == (stock.stride(), stock.dtype)
    return got


def needs_geometric():
    """Its 2.8 calls `torch.jit.script` as it is imported, which torch 2.16 no longer has."""
    try:
        with mock.patch.multiple(torch, index_select=torch.index_select, select=torch.select):  # which it replaces
            pytest.importorskip("torch_geometric")
    except AttributeError as error:
        if hasattr(torch.jit, "script"):
            raise
        pytest.skip(f"PyTorch Geometric cannot be imported with this torch: {error}", allow_module_level=True)


def python(*arguments, cwd=None, executable=sys.executable, **environment):
    """Run a fresh interpreter. A variable set to None is removed."""
    path = os.pathsep.join(map(str, [Path(restride.__file__).parents[1], *TEST_FOLDERS]))
    merged = {**os.environ, "PYTHONPATH": path, **environment}
    merged = {name: str(value) for name, value in merged.items() if value is not None}
    command = [executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=merged, capture_output=True, text=True, timeout=550)
