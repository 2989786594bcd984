"""Trying the cases on a device, against PyTorch on the CPU."""

import contextlib
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import restride
from restride.backends import detect
from restride.backends.profile import Backend
from restride.bench.fused import unfused
from restride.bench.measure import determinism, served_schedules
from restride.compiler.pipeline import REPLACED
from restride.errors import CompileFailed, Unsupported
from restride.integrations.force import forced
from restride.integrations.twins import twin
from restride.runtime import fast_path, settings
from restride.selftest.cases import (
    AS_IF_LARGE,
    CASES,
    VARIANTS,
    Case,
    Maker,
    Variant,
    every_operation,
    over_groups,
    with_gradients,
)

CPU = torch.device("cpu")
ROWS, INTERPRETED_ROWS = 4160, 96  # on a device, enough for programs to race
NO_DROP_IN = "the drop-in needs torch 2.9"
READY, NOTICED = "the good index passed", "the bad index raised"


@dataclass
class Verdict:
    passed: int = 0
    schedules: set[str] = field(default_factory=set)
    refusals: list[str] = field(default_factory=list)  # which are no fault: the drop-in hands such calls back
    failures: list[str] = field(default_factory=list)


def trials(backend: Backend, device: torch.device) -> dict[str, Callable[[], Verdict]]:
    """One for each operator, and two for what they share."""
    operators = {case.operator: partial(_operator, case.operator, backend, device) for case in CASES}
    shared = {"copy_": _copy, "drop-in": _drop_in}
    overridden = {name: partial(_overridden, program, device) for name, program in shared.items()}
    fused = {"gather_reduce": partial(_fused, backend, device), "groups": partial(_groups, backend, device)}
    return {**operators, **fused, "terms": partial(_terms, backend, device), **overridden, "bad index": _bad_index}


def _operator(name: str, backend: Backend, device: torch.device) -> Verdict:
    verdict, rows = Verdict(), INTERPRETED_ROWS if backend.is_interpreted else ROWS
    for variant in VARIANTS:
        for number, case in enumerate((case for case in CASES if case.operator == name), 1):
            if case.only_floats and not variant.dtype.is_floating_point:
                continue
            want = _expected(case, Maker(variant, CPU, rows))
            with _as_in(variant, backend):
                _judge(verdict, f"case {number}, {variant}", partial(_got, case, Maker(variant, device, rows)), want)
    return verdict


def _fused(backend: Backend, device: torch.device) -> Verdict:
    verdict, rows = Verdict(), INTERPRETED_ROWS if backend.is_interpreted else ROWS
    floats = [variant for variant in VARIANTS if variant.dtype.is_floating_point]
    for variant, reduce in zip(floats, cycle(("sum", "amax")), strict=False):
        want = with_gradients(unfused, reduce, Maker(variant, CPU, rows), torch.float64).to(variant.dtype)
        run = partial(with_gradients, restride.gather_reduce, reduce, Maker(variant, device, rows), variant.dtype)
        with _as_in(variant, backend):
            _judge(verdict, f"{reduce}, {variant}", run, want)
    return verdict


def _groups(backend: Backend, device: torch.device) -> Verdict:
    verdict, rows = Verdict(), INTERPRETED_ROWS if backend.is_interpreted else ROWS
    for variant in (variant for variant in VARIANTS if variant.dtype.is_floating_point):
        with mock.patch.dict(os.environ, RESTRIDE_DISABLE="1"):
            want = over_groups(Maker(variant, CPU, rows), torch.float64).to(variant.dtype)
        with _as_in(variant, backend):
            _judge(verdict, str(variant), partial(over_groups, Maker(variant, device, rows), variant.dtype), want)
    return verdict


def _terms(backend: Backend, device: torch.device) -> Verdict:
    """Their functions are approximate, so this asks only that each element be near."""
    verdict, rows = Verdict(), INTERPRETED_ROWS if backend.is_interpreted else ROWS

    def is_near(variant: Variant, want: Tensor) -> Tensor:
        got = every_operation(Maker(variant, device, rows), variant.dtype).cpu()
        return got.double().isclose(want, max(torch.finfo(variant.dtype).eps, 1e-5))

    for variant in (variant for variant in VARIANTS if variant.dtype.is_floating_point):
        with mock.patch.dict(os.environ, RESTRIDE_DISABLE="1"):
            want = every_operation(Maker(variant, CPU, rows), torch.float64)
        with _as_in(variant, backend):
            _judge(verdict, str(variant), partial(is_near, variant, want), torch.ones_like(want, dtype=torch.bool))
    return verdict


@contextlib.contextmanager
def _as_in(variant: Variant, backend: Backend) -> Iterator[None]:
    large = backend.updated(**AS_IF_LARGE) if variant.as_if_large else None
    with detect.choosing(large), determinism(variant.deterministic, False):
        yield


def _got(case: Case, make: Maker) -> Tensor:
    if not case.program:
        return forced(case.function or case.operator, *case.build(make), **case.keyword)
    if not settings.can_override():
        raise Unsupported(NO_DROP_IN)
    with restride.use(include=case.operator, min_bytes=0, backend=detect.chosen):
        return case.program(*case.build(make))


def _expected(case: Case, make: Maker) -> Tensor:
    """Floats go through float64, which changes no move, and rounds a sum once."""

    def widened(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(widened, value))
        return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that an operator is in beta
        exact = (case.program or twin(case.function or case.operator))(*widened(list(case.build(make))), **case.keyword)
    return exact.to(make.variant.dtype) if exact.is_floating_point() else exact


def _judge(verdict: Verdict, what: str, run: Callable[[], Tensor], want: Tensor) -> None:
    launches = fast_path.launch_count()
    try:
        with restride.record() as calls:
            got = run().cpu()
    except Exception as error:  # whatever a new chip raises is a finding
        if isinstance(error, Unsupported) and not isinstance(error, CompileFailed):
            verdict.refusals.append(str(error))
        else:
            verdict.failures.append(f"{what}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
        return
    if reasons := [reason for tally in calls.values() for reason in tally.handed_back if "back end has no" in reason]:
        verdict.refusals += reasons[:1]
    elif not (schedules := served_schedules(calls)) or (
        fast_path.launch_count() == launches and REPLACED not in schedules
    ):
        verdict.failures.append(f"{what}: no kernel of restride's ran")
    elif (got.shape, got.dtype) != (want.shape, want.dtype):
        verdict.failures.append(f"{what}: {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}")
    elif wrong := int((got != want).count_nonzero()):
        verdict.failures.append(f"{what}: {wrong:,} of {want.numel():,} elements are wrong ({schedules[-1]})")
    else:
        verdict.passed += 1
        verdict.schedules.update(step for schedule in schedules for step in schedule.split("+"))


def _overridden(program: Callable[[Maker], Tensor], device: torch.device) -> Verdict:
    if not settings.can_override():
        return Verdict(refusals=[NO_DROP_IN])

    def run() -> Tensor:
        with restride.use(include=["default", "copy_"], min_bytes=0):
            return program(Maker(variant, device, INTERPRETED_ROWS))

    verdict, variant = Verdict(), Variant(torch.float32)
    _judge(verdict, str(variant), run, program(Maker(variant, CPU, INTERPRETED_ROWS)))
    return verdict


def _copy(make: Maker) -> Tensor:
    return make.values(40, 50).copy_(make.values(50, 40).T)


def _drop_in(make: Maker) -> Tensor:
    """Forward and backward. Twice, since the second time takes another way through the dispatcher."""
    table, index, grad = make.terms(20, 64).requires_grad_(), make.ids(20, make.rows), make.terms(make.rows, 64)
    steps = [table.index_select(0, index) for _ in range(2)]
    return torch.cat([steps[1].detach(), *(torch.autograd.grad(rows, table, grad)[0] for rows in steps)])


def _bad_index() -> Verdict:
    """In a process of its own, since a failed assert takes the device with it."""
    done = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True)
    if READY not in done.stdout:
        return Verdict(failures=[f"a good index failed: {(done.stderr.strip().splitlines() or ['no output'])[-1]}"])
    if done.returncode == 0 and NOTICED not in done.stdout:
        return Verdict(failures=["it went unnoticed; the profile should say device_asserts=False"])
    return Verdict(passed=1)


def _try_a_bad_index() -> None:
    device = detect.current_device()
    table, good, bad = (tensor.to(device) for tensor in (torch.ones(4, 8), torch.tensor([3]), torch.tensor([4])))
    restride.index_select(table, 0, good).cpu()
    print(READY, flush=True)
    try:
        restride.index_select(table, 0, bad).cpu()
    except RuntimeError:
        print(NOTICED, flush=True)


if __name__ == "__main__":
    _try_a_bad_index()
