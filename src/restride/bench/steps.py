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
from torch import Tensor, nn

import restride
from restride.bench import inputs
from restride.bench.measure import determinism, switched_on, wall_us
from restride.bench.models import Step, Switch
from restride.bench.report import ModelResult

LEAST_ROUNDS, SECONDS = 11, 6.0  # a quick model gets more rounds, since the host's noise does not shrink with it
NOISE_FACTOR = 2  # two runs of PyTorch differ by their noise; a third may be this much further off and still match
FP32_ERROR = 1e-6
AS_NEAR = 1.05  # where other operators' roundings outweigh ours, the two distances from float64 differ by chance

Outcome = Callable[[], list[Tensor]]  # a step's output, and its gradients


def compare(name: str, build: Callable[[bool], Step], min_bytes: int | None, tiny: bool = False) -> ModelResult:
    torch.manual_seed(0)
    step = build(tiny)
    switches: list[Switch] = [contextlib.nullcontext, step.rewritten or partial(switched_on, min_bytes=min_bytes)]
    stock, ours = (partial(_outcome, step, switch) for switch in switches)
    with determinism(step.deterministic, fills=True):
        times = [] if tiny else rounds(*(partial(_milliseconds, step, switch) for switch in switches))
        peaks = [] if tiny else [peak_bytes(step, switch) for switch in switches]
        result = checked(name, stock, ours, partial(_in_float64, step) if step.model.training else None)
    return result if tiny else with_costs(result, times, peaks)


def checked(name: str, stock: Outcome, ours: Outcome, exact: Outcome | None, as_near: float = AS_NEAR) -> ModelResult:
    want = stock()
    noise = _distance(stock(), want)
    with restride.record() as calls:
        got = ours()
    served = sum(tally.served for tally in calls.values())
    handed_back = sum(sum(tally.handed_back.values()) for tally in calls.values())
    result = ModelResult(name, served, handed_back, _distance(got, want), noise)
    if result.error and exact:
        with contextlib.suppress(torch.OutOfMemoryError):
            truth = exact()
            result.float64_errors = {"restride": _distance(got, truth), "eager": _distance(want, truth)}
    far = result.float64_errors
    nearer = far is not None and far["restride"] <= as_near * far["eager"]
    if not nearer and result.error > max(NOISE_FACTOR * noise, FP32_ERROR):
        result.problem = f"wrong: {result.error:.1e} from PyTorch's outputs and gradients"
    return result


def rounds(stock: Callable[[], float], ours: Callable[[], float]) -> list[tuple[float, float]]:
    """The two times of each round but the first, which may compile."""
    stock(), ours()
    times: list[tuple[float, float]] = []
    end = time.perf_counter() + SECONDS
    while len(times) < LEAST_ROUNDS or time.perf_counter() < end:
        times.append((stock(), ours()))
    return times


def peak_bytes(step: Callable[[], object], switch: Switch) -> int:
    """All that is allocated at a step's worst moment: weights, data and kept sorts too."""
    module = torch.get_device_module(inputs.device())
    gc.collect()  # an earlier model may be held by a cycle
    module.reset_peak_memory_stats()
    with switch():
        step()
    return int(module.max_memory_allocated())


def with_costs(result: ModelResult, times: list[tuple[float, float]], peaks: list[int]) -> ModelResult:
    result.stock_ms, result.restride_ms = (round(statistics.median(own), 2) for own in zip(*times, strict=True))
    ratios = statistics.quantiles([before / after for before, after in times], n=4)
    result.stock_peak_bytes, result.restride_peak_bytes = peaks
    result.rounds, result.speedups = len(times), [round(ratio, 3) for ratio in ratios]
    return result


def gradients(model: nn.Module) -> list[Tensor]:
    return [weight.grad.to_dense() for weight in model.parameters() if weight.grad is not None]


def _milliseconds(step: Step, switch: Switch) -> float:
    """Of the second of two steps."""
    with switch():
        step()
        return wall_us(step) / 1e3


def _outcome(step: Step, switch: Switch) -> list[Tensor]:
    """A loss says nothing of the backward pass, so the gradients count too."""
    with switch():
        output = step()
    return [output, *(gradient.data for gradient in gradients(step.model))]  # `double` replaces a gradient's own data


def _in_float64(step: Step) -> list[Tensor]:
    """This converts the model for good, so it comes last."""
    wide = replace(step, model=step.model.double(), inputs=tuple(x.double() for x in step.inputs))
    return _outcome(wide, contextlib.nullcontext)


def _distance(got: list[Tensor], want: list[Tensor]) -> float:
    """Relative, over all the tensors together, and at most 1."""
    apart = math.hypot(*(float((one.double() - other).norm()) for one, other in zip(got, want, strict=True)))
    distance = apart / math.hypot(*(float(tensor.double().norm()) for tensor in want))
    return float(f"{distance:.2e}") if distance < 1 else 1.0
