"""`restride demo`: five operators and a fused layer beside PyTorch's, checked, and on a GPU timed."""

import argparse
import contextlib
import inspect
import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import restride
from restride.backends import detect
from restride.backends.profile import device_name
from restride.bench import inputs, measure, steps, workloads
from restride.bench.case import Case
from restride.bench.tables import console, plain_table
from restride.cli import setting
from restride.fuser import private


def layer(x: Tensor, source: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    setting.add_backend(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if detect.current() is None:
        os.environ["TRITON_INTERPRET"] = "1"  # in time, since Triton is imported only at the first launch
        detect.forget()
    device = setting.device(options)
    timed = device.type != "cpu"
    rows, width = (65_536, 256) if timed else (24, 16)
    print(f"restride beside PyTorch {torch.__version__}: {device_name(device)}")
    verdicts = _show_operators(rows, width, timed)
    graph = inputs.rand(rows, width).requires_grad_(), *inputs.ids(rows, 2, 8 * rows), inputs.rand(8 * rows)
    try:
        verdicts.append(_show_layer(*graph))
        if timed:
            _time_layer(*graph)
    except private.compile_failure() as failure:  # it needs more of a machine than the operators do
        print(f"torch.compile failed here: {failure}\n")
    if not timed:
        print("The same kernels ran on small CPU tensors. Timing them takes a GPU.")
    return int("WRONG" in verdicts)


def _show_operators(rows: int, width: int, timed: bool) -> list[str]:
    timings = ["PyTorch µs", "restride µs", "speed-up"] if timed else []
    table, verdicts = plain_table(["operator", "input", "schedule", "result"], timings), []
    for name, build in _cases(rows, width).items():
        torch.manual_seed(0)
        case = build()
        want, call = measure.expected(case), partial(case.call, *case.args)
        with measure.switched_on(min_bytes=0), restride.record() as calls:
            verdicts.append(_verdict(case, call(), want))
            ours = measure.device_us(call) if timed else 0
        first = case.args[0][0] if name == "vstack" else case.args[0]
        cells = [name, f"{tuple(first.shape)}", measure.served_schedules(calls)[0].split("+")[-1], verdicts[-1]]
        if timed:
            stock = measure.device_us(call)
            cells += [f"{stock:.0f}", f"{ours:.0f}", f"{stock / ours:.1f}x"]
        table.add_row(*cells)
    console().print(table)
    return verdicts


def _cases(rows: int, width: int) -> dict[str, Callable[[], Case]]:
    rand, ids = partial(inputs.rand, dtype=inputs.BF16), inputs.ids
    return {
        "gather": lambda: workloads.gather(rand(width, rows), 0, ids(width, width, rows)),
        "index_select": lambda: workloads.select(rand(rows, width), 0, ids(rows, 8 * rows)),
        "index_add": lambda: workloads.add(rand(rows, width), 0, ids(rows, 8 * rows)),
        "repeat": lambda: workloads.repeat(rand(rows, width), 2, 4),
        "vstack": lambda: workloads.concat(torch.vstack, [rand(width, rows).T for _ in range(4)]),
    }


def _show_layer(*args: Tensor) -> str:
    nodes, edges = map(len, args[:2])
    print(f"A graph layer in plain PyTorch, on {nodes:,} nodes and {edges:,} edges:\n\n{inspect.getsource(layer)}")
    case = Case(partial(_both_passes, layer), args, sums=True)
    with measure.switched_on(min_bytes=0), restride.record() as calls:
        got = _both_passes(_compiled(), *args)
    verdict = _verdict(case, got, measure.expected(case))
    table = plain_table(["under torch.compile, both passes run", "schedule"], ["calls"])
    for name, tally in calls.items():
        for schedule, count in tally.schedules.items():
            table.add_row(name, schedule, str(count))
    console().print(table)
    print(f"Its gradient, beside PyTorch's in float64: {verdict}\n")
    return verdict


def _time_layer(*args: Tensor) -> None:
    table = plain_table(["both passes by"], ["µs", "peak MB"])
    table.add_row("eager PyTorch", *_costs(layer, *args))
    table.add_row("torch.compile", *_costs(_compiled(), *args))
    with measure.switched_on(min_bytes=0):
        table.add_row("torch.compile with restride", *_costs(_compiled(), *args))
    console().print(table)


def _compiled() -> Callable[..., Tensor]:
    torch.compiler.reset()  # a function stays as it was compiled
    return torch.compile(layer)


def _both_passes(forward: Callable[..., Tensor], x: Tensor, *graph: Tensor) -> Tensor:
    """The gradient of half the result's squared norm, which is wrong if either pass is."""
    y = forward(x, *graph)
    return torch.autograd.grad(y, x, y.detach())[0]


def _costs(forward: Callable[..., Tensor], *args: Tensor) -> tuple[str, str]:
    call = partial(_both_passes, forward, *args)
    call()
    return f"{measure.device_us(call):.0f}", f"{steps.peak_bytes(call, contextlib.nullcontext) / 1e6:.0f}"


def _verdict(case: Case, got: Tensor, want: Tensor) -> str:
    return "matches" if measure.is_right(case, measure.error(case, got, want)) else "WRONG"
