"""`restride demo`: five operators beside PyTorch's, checked, and on a GPU timed."""

import argparse
import os
from collections.abc import Callable
from functools import partial

import torch

import restride
from restride.backends import detect
from restride.backends.profile import device_name
from restride.bench import inputs, measure, workloads
from restride.bench.case import Case
from restride.bench.tables import console, plain_table


def run(options: argparse.Namespace) -> int:
    if detect.current() is None:
        os.environ["TRITON_INTERPRET"] = "1"  # in time, since Triton is imported only at the first launch
        detect.forget()
    device = detect.current_device()
    assert device is not None
    timed = device.type != "cpu"
    timings = ["PyTorch µs", "restride µs", "speed-up"] if timed else []
    table = plain_table(["operator", "input", "schedule", "result"], timings)
    print(f"restride beside PyTorch {torch.__version__}: {device_name(device)}")
    wrong = 0
    for name, build in _cases(*((65_536, 256) if timed else (24, 16))).items():
        torch.manual_seed(0)
        case = build()
        want = measure.expected(case)
        with measure.implementation("restride", case, min_bytes=0) as call, restride.record() as calls:
            matches = measure.is_right(case, measure.error(case, call(*case.args), want))
            ours = measure.device_us(lambda: call(*case.args)) if timed else 0  # noqa: B023
        first = case.args[0][0] if name == "vstack" else case.args[0]
        schedule = measure.served_schedules(calls)[0].split("+")[-1]
        cells = [name, f"{tuple(first.shape)}", schedule, "matches" if matches else "WRONG"]
        if timed:
            stock = measure.device_us(lambda: case.call(*case.args))  # noqa: B023
            cells += [f"{stock:.0f}", f"{ours:.0f}", f"{stock / ours:.1f}x"]
        table.add_row(*cells)
        wrong += not matches
    console().print(table)
    if not timed:
        print("The same kernels ran on small CPU tensors. Timing them takes a GPU.")
    return int(wrong > 0)


def _cases(rows: int, width: int) -> dict[str, Callable[[], Case]]:
    rand, ids = partial(inputs.rand, dtype=inputs.BF16), inputs.ids
    return {
        "gather": lambda: workloads.gather(rand(width, rows), 0, ids(width, width, rows)),
        "index_select": lambda: workloads.select(rand(rows, width), 0, ids(rows, 8 * rows)),
        "index_add": lambda: workloads.add(rand(rows, width), 0, ids(rows, 8 * rows)),
        "repeat": lambda: workloads.repeat(rand(rows, width), 2, 4),
        "vstack": lambda: workloads.concat(torch.vstack, [rand(width, rows).T for _ in range(4)]),
    }
