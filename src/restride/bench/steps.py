"""Timing and checking whole steps of a model, with restride and without."""

import contextlib
import gc
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import restride
from restride.bench import inputs
from restride.bench.measure import determinism, switched_on, wall_us
from restride.bench.models import Step, Switch
from restride.bench.report import ModelResult

LEAST_ROUNDS, SECONDS = 11, 6.0  # a quick model gets more rounds, since the host's noise does not shrink with it
NOISE_FACTOR = 2  # two runs of PyTorch differ by their noise; a third may be this much further off and still match
FP32_ERROR = 1e-6
AS_NEAR = 1.05  # where other operators' roundings outweigh ours, the two distances from float64 differ by chance


def compare(name: str, build: Callable[[bool], Step], min_bytes: int | None, tiny: bool = False) -> ModelResult:
    torch.manual_seed(0)
    step = build(tiny)
    switch = step.rewritten or partial(switched_on, min_bytes=min_bytes)
    with determinism(step.deterministic, fills=True):
        stock = _outcome(step)
        noise = _distance(_outcome(step), stock)
        with switch(), restride.record() as calls:
            ours = _outcome(step)
        times = [] if tiny else _rounds(step, switch)
        peaks = [] if tiny else [_peak_bytes(step, around) for around in (contextlib.nullcontext, switch)]
    served, handed_back = (
        sum(tally.served for tally in calls.values()),
        sum(sum(tally.handed_back.values()) for tally in calls.values()),
    )
    result = ModelResult(name, served, handed_back, _distance(ours, stock), noise)
    if times:
        result.stock_ms, result.restride_ms = (round(statistics.median(own), 2) for own in zip(*times, strict=True))
        ratios = statistics.quantiles([before / after for before, after in times], n=4)
        result.stock_peak_bytes, result.restride_peak_bytes = peaks
        result.rounds, result.speedups = len(times), [round(ratio, 3) for ratio in ratios]
    if result.error and step.model.training:
        with contextlib.suppress(torch.OutOfMemoryError):
            exact = _outcome(replace(step, model=step.model.double(), inputs=tuple(x.double() for x in step.inputs)))
            result.float64_errors = {"restride": _distance(ours, exact), "eager": _distance(stock, exact)}
    far = result.float64_errors
    nearer = far is not None and far["restride"] <= AS_NEAR * far["eager"]
    if not nearer and result.error > max(NOISE_FACTOR * noise, FP32_ERROR):
        result.problem = f"wrong: {result.error:.1e} from PyTorch's outputs and gradients"
    return result


def _rounds(step: Step, switch: Switch) -> list[tuple[float, float]]:
    times: list[tuple[float, float]] = []
    end = time.perf_counter() + SECONDS
    while len(times) < LEAST_ROUNDS or time.perf_counter() < end:
        stock = _milliseconds(step)
        with switch():
            times.append((stock, _milliseconds(step)))
    return times


def _milliseconds(step: Step) -> float:
    """Of the second of two steps."""
    step()
    return wall_us(step) / 1e3


def _peak_bytes(step: Step, switch: Switch) -> int:
    """All that is allocated at a step's worst moment: weights, data and kept sorts too."""
    module = torch.get_device_module(inputs.device())
    gc.collect()  # an earlier model may be held by a cycle
    module.reset_peak_memory_stats()
    with switch():
        step()
    return int(module.max_memory_allocated())


def _outcome(step: Step) -> list[Tensor]:
    """A loss says nothing of the backward pass, so the gradients count too."""
    return [step(), *(weight.grad.data for weight in step.model.parameters() if weight.grad is not None)]


def _distance(got: list[Tensor], want: list[Tensor]) -> float:
    """Relative, over all the tensors together, and at most 1."""
    apart = math.hypot(*(float((one.double() - other).norm()) for one, other in zip(got, want, strict=True)))
    distance = apart / math.hypot(*(float(tensor.double().norm()) for tensor in want))
    return float(f"{distance:.2e}") if distance < 1 else 1.0
