"""Timing and checking one workload under each implementation."""

import contextlib
import importlib
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import restride
from restride.bench import inputs
from restride.bench.case import Case, stored
from restride.bench.report import Result, Timing
from restride.diagnostics.record import Record
from restride.integrations import registration
from restride.runtime import settings

GENERAL_PEERS = ("eager", "compile", "flaggems")
PEERS = (*GENERAL_PEERS, "sparse")  # the vendor's sparse product, such as cuSPARSE
GEMS_FAMILY = re.compile("gather|scatter|index|embedding|repeat|tile|cat|stack|flip|roll|pad|copy|contiguous")
MAX_COMPILED_INPUTS = 64  # torch.compile takes minutes over longer lists
BY_WALL_CLOCK = ("small.", "sweep.")
LEAST_TURNS, TURNS, SECONDS_OF_TURNS = 3, 7, 0.25  # a long call varies less, and gets fewer
BATCH_US, MOST_BATCHED = 1000, 30  # calls between two waits for the device, which takes some microseconds itself
SETTLING_BYTES_PER_S = 1e11  # for some milliseconds after gigabytes go back to the driver, any kernel is slower
SINGLE_PRECISION_ERROR = 1e-5  # allowed to any fp32 sum, since skew makes some runs far longer than the mean


@contextlib.contextmanager
def switched_on(**options: Any) -> Iterator[None]:
    """`use`, which leaves nothing in front of the peers. See Note [Entries stay]."""
    with restride.use(**options):
        yield
    if settings.active is None:
        registration.withdraw()


@contextlib.contextmanager
def implementation(name: str, case: Case, min_bytes: int | None = None) -> Iterator[Callable[..., Tensor]]:
    if name in case.own:
        yield case.own[name]
    elif name == "eager":
        yield case.call
    elif name == "compile":
        torch.compiler.reset()
        yield torch.compile(case.call, dynamic=False)
    elif name == "restride":
        with switched_on(min_bytes=min_bytes):
            yield case.call
    else:
        gems = importlib.import_module("flag_gems")
        with gems.use_gems(include=list(filter(GEMS_FAMILY.search, gems.FULL_CONFIG_BY_FUNC))):
            yield case.call


def served_schedules(calls: Record) -> list[str]:
    return [schedule for tally in calls.values() for schedule in tally.schedules]


def device_us(call: Callable[[], Any], runs: int = 9) -> float:
    """Median time on the device, from a cold cache, with the host's time hidden."""
    module, evictor = torch.get_device_module(inputs.device()), torch.empty(64 << 20, device=inputs.device())
    times = []
    for _ in range(runs):
        start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
        for _ in range(16):  # also keeps the device busy for a millisecond or more, while the host runs ahead
            evictor.sum()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return float(statistics.median(times))


def wall_us(call: Callable[[], Any], calls: int = 1, batches: int = 1) -> float:
    """Median time per call by the wall clock, which for a small call is the host's time."""
    synchronize, times = torch.get_device_module(inputs.device()).synchronize, []
    for _ in range(batches):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)


def copy_bytes_per_us() -> float:
    large = inputs.rand(1 << 28)
    return 2 * stored(large) / device_us(large.clone)


def expected(case: Case) -> Tensor:
    """PyTorch's result, in float64 for sums."""
    return (case.reference or case.call)(*_fresh(case, torch.float64 if case.sums else None))


def error(case: Case, got: Tensor, want: Tensor) -> float:
    """For sums the relative error, at most 1; for moves, the share of elements that differ."""
    if got.shape != want.shape:
        return 1.0
    if case.sums:
        return float(((got - want).norm() / want.norm()).nan_to_num(1).clamp(max=1))
    return int((got != want).count_nonzero()) / want.numel()


def is_right(case: Case, error: float) -> bool:
    if not case.sums:
        return error == 0
    # Rounding errors in an fp32 accumulator grow with the root of the number of terms.
    terms = case.args[-1].numel() / case.args[0].numel() if isinstance(case.args[-1], Tensor) else 1
    drift = max(torch.finfo(torch.float32).eps * math.sqrt(terms), SINGLE_PRECISION_ERROR)
    return error <= max(torch.finfo(case.args[0].dtype).eps / 2, drift)


def compare(name: str, build: Callable[[], Case], peers: list[str], bandwidth: float, min_bytes: int | None) -> Result:
    torch.manual_seed(0)
    case = build()
    want, written = expected(case), stored(case.call(*_fresh(case)))
    by_wall_clock = name.startswith(BY_WALL_CLOCK)
    floor = None if by_wall_clock else round((case.moved or stored(case.args) + written) / bandwidth, 1)
    result = Result(name, floor)
    peers = [peer for peer in peers if peer in (GENERAL_PEERS if case.peers is None else case.peers)]
    if isinstance(case.args[0], list) and len(case.args[0]) > MAX_COMPILED_INPUTS:
        peers = [peer for peer in peers if peer != "compile"]
    for contender in ("restride", *peers):
        try:
            with determinism(case.deterministic, fills=False), implementation(contender, case, min_bytes) as call:
                args = _fresh(case)
                _poison(written)
                with restride.record() as calls:
                    got, extra_bytes = _with_extra_memory(call, args, 0 if case.in_place else written)
                timed = partial(call, *case.args)
                microseconds = min(wall_us(timed) for _ in range(3)) if by_wall_clock else device_us(timed)
        except Exception as failure:  # a failure is a result too, and the run goes on
            result.timings[contender] = Timing(problem=f"failed: {failure!r}"[:200])
            continue
        distance = error(case, got, want)
        timing = result.timings[contender] = Timing(round(microseconds, 1), float(f"{distance:.1e}"))
        if contender == "restride":
            schedules = served_schedules(calls)
            result.schedule, result.extra_bytes = ", ".join(schedules) or "pytorch", extra_bytes
            timing.problem = f"wrong: error {distance:.1e}" if schedules and not is_right(case, distance) else None
    if by_wall_clock:
        _in_turns(case, [name for name in ("restride", "eager") if result.us(name)], result, min_bytes)
    return result


def _in_turns(case: Case, contenders: list[str], result: Result, min_bytes: int | None) -> None:
    """The host's speed drifts by more than these two differ, so they are timed again, turn and turn about."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    slowest = max((result.us(name) or 1 for name in contenders), default=1)
    calls, end = min(math.ceil(BATCH_US / slowest), MOST_BATCHED), time.perf_counter() + SECONDS_OF_TURNS
    for turn in range(TURNS):
        if turn >= LEAST_TURNS and time.perf_counter() > end:
            break
        for name in contenders:
            with determinism(case.deterministic, fills=False), implementation(name, case, min_bytes) as call:
                times[name].append(wall_us(partial(call, *case.args), calls, batches=5 if calls > 1 else 1))
    for name, own in times.items():
        result.timings[name].us = round(statistics.median(own), 1)


def _fresh(case: Case, dtype: torch.dtype | None = None) -> list[Any]:
    """The arguments, with floats cast to `dtype`, and the first one copied if the call writes to it."""
    args = [a.to(dtype) if dtype and isinstance(a, Tensor) and a.is_floating_point() else a for a in case.args]
    return [args[0].clone(), *args[1:]] if case.in_place else args


def _poison(size: int) -> None:
    """Spoil the block that the next output gets, so that an unwritten element cannot look right."""
    module = torch.get_device_module(inputs.device())
    held = module.memory_reserved()
    module.empty_cache()
    time.sleep((held - module.memory_reserved()) / SETTLING_BYTES_PER_S)
    torch.full((size,), 0xFF, dtype=torch.uint8, device=inputs.device())


def _with_extra_memory(call: Callable[..., Tensor], args: list[Any], written: int) -> tuple[Tensor, int]:
    """The call's result, and the most memory that it asked for beyond that."""
    module = torch.get_device_module(inputs.device())
    module.reset_peak_memory_stats()
    before = module.memory_stats()["requested_bytes.all.current"]
    got = call(*args)
    return got, module.memory_stats()["requested_bytes.all.peak"] - before - written


@contextlib.contextmanager
def determinism(deterministic: bool, fills: bool) -> Iterator[None]:
    """Deterministic mode or not. It `fills` new memory by default, which would count against one operator's peers."""
    options: Any = importlib.import_module("torch.utils.deterministic")
    before = torch.are_deterministic_algorithms_enabled(), options.fill_uninitialized_memory
    torch.use_deterministic_algorithms(deterministic)
    options.fill_uninitialized_memory = fills
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        options.fill_uninitialized_memory = before[1]
