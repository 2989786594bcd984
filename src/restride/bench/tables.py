"""A benchmark run on a terminal."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from statistics import geometric_mean

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from restride.bench.report import Report, Result


def console() -> Console:
    """Piped output is never cut to a terminal's width."""
    return Console(width=None if sys.stdout.isatty() else 200, markup=False, highlight=False)


def with_progress(names: list[str]) -> Iterator[str]:
    """Redrawn only between the names: a thread that did it would take the GIL in mid-measurement."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        task = progress.add_task("", total=len(names))
        for name in names:
            progress.update(task, description=f"{name:<36}", refresh=True)
            yield name
            progress.advance(task)


def plain_table(texts: list[str], numbers: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in texts:
        table.add_column(name, overflow="fold")
    for name in numbers:
        table.add_column(name, justify="right", overflow="fold")
    return table


def show(report: Report) -> None:
    contenders, output = report.contenders, console()
    table = plain_table(["case", "schedule"], ["floor µs", *contenders, "x floor", "extra MB"])
    for case in report.workloads:
        extra = None if case.extra_bytes is None else case.extra_bytes / 1e6
        times = (_cell(value, 0 if case.floor_us else 1) for value in (case.floor_us, *map(case.us, contenders)))
        table.add_row(case.name, case.schedule, *times, _cell(case.over_floor("restride"), 2), _cell(extra, 1))
    others = [_pairs_table, _skew_table, _scale_table, _sweep_table]
    others += [_models_table, _shapes_table, _first_calls_table, _start_ups_table]
    output.print(report.title, *(filled for filled in (table, *(make(report) for make in others)) if filled.rows))
    if report.growth:
        shapes, host, device = report.growth.values()
        output.print(f"{shapes:,} new shapes add {host / 1e6:.1f} MB on the host, and {device / 1e6:.1f} on the device")
    for model in report.models:
        if model.problem:
            output.print(f"{model.name}: restride {model.problem}")
    for contender in contenders:
        if ratios := report.ratios(contender):
            output.print(
                f"{contender:<9}{geometric_mean(ratios):6.2f}x the floor (geometric mean of {len(ratios)} cases)"
            )
    for case in report.cases:
        ours, eager = case.us("restride"), case.us("eager")
        if ours and eager and case.is_slower:
            output.print(f"{case.name}: restride is {ours / eager - 1:.0%} slower than eager, {ours} to {eager} µs")
        for contender, timing in case.timings.items():
            if timing.problem:
                output.print(f"{case.name}: {contender} {timing.problem}")


def _pairs_table(report: Report) -> Table:
    """restride's time over the floor for each kind of input; then the worst ratio to the aligned one."""
    pairs = report.grouped("pair")
    kinds = list(dict.fromkeys(kind for cases in pairs.values() for kind in cases))
    table = plain_table(["pair", "dtype"], [*(f"{kind} x floor" for kind in kinds), "x aligned"])
    for names, cases in pairs.items():
        ratios = {kind: case.over_floor("restride") for kind, case in cases.items()}
        worst = _worst((ratio, ratios.get("aligned")) for ratio in ratios.values())
        table.add_row(*names, *(_cell(ratios.get(kind), 2) for kind in kinds), worst)
    return table


def _skew_table(report: Report) -> Table:
    """restride's µs for each kind of ids; then the worst ratios to uniform ids, and to the default mode."""
    groups = report.grouped("skew")
    skews = list(dict.fromkeys(ids for cases in groups.values() for ids in cases))
    table = plain_table(["skew", "width", "schedule"], ["eager", *skews, "x uniform", "x default", "extra MB"])
    for (kind, width), cases in groups.items():
        first, times = next(iter(cases.values())), {ids: case.us("restride") for ids, case in cases.items()}
        default = groups.get((kind.removesuffix("_deterministic"), width), {}) if "_deterministic" in kind else {}
        table.add_row(
            kind,
            width,
            first.schedule,
            *(_cell(us, 0) for us in (first.us("eager"), *map(times.get, skews))),
            _worst((us, times.get("uniform")) for us in times.values()),
            _worst((times.get(ids), case.us("restride")) for ids, case in default.items()),
            _cell(max(case.extra_bytes or 0 for case in cases.values()) / 1e6, 1),
        )
    return table


def _scale_table(report: Report) -> Table:
    """Each call at its usual size and at ten times that, and how much the bytes, the time and the memory grow."""
    growths = ["x bytes", "x time", "eager's x time", "x extra memory"]
    table = plain_table(["scale", "call", "schedule"], ["µs", "at ten times", *growths])
    for names, cases in report.grouped("scale").items():
        if len(cases) == 2:
            usual, larger = (
                (one.floor_us, one.us("restride"), one.us("eager"), one.extra_bytes) for one in cases.values()
            )
            times, ratios = (_cell(us, 0) for us in (usual[1], larger[1])), zip(larger, usual, strict=True)
            table.add_row(*names, cases["x10"].schedule, *times, *(_worst([pair]) for pair in ratios))
    return table


def _sweep_table(report: Report) -> Table:
    """By operator, and then for all. A case that failed counts as slower."""
    drawn = [case for case in report.cases if case.name.startswith("sweep.")]
    groups: dict[str, list[Result]] = {}
    for case in drawn:
        groups.setdefault(case.name.split(".")[2].removesuffix("_"), []).append(case)
    table = plain_table(["sweep"], ["cases", "served", "speed of those", "slower", "no slower"])
    for name, cases in (*sorted(groups.items()), *[("all", drawn)] * bool(drawn)):
        served = [(case.us("eager"), case.us("restride")) for case in cases if case.schedule != "pytorch"]
        speeds = [eager / ours for eager, ours in served if eager and ours]
        slower = sum(case.is_slower or not case.us("restride") for case in cases)
        speed = f"{geometric_mean(speeds):.2f}x" if speeds else ""
        table.add_row(name, str(len(cases)), str(len(served)), speed, str(slower), f"{1 - slower / len(cases):.1%}")
    return table


def _models_table(report: Report) -> Table:
    errors = ["from eager", "eager's noise", "from float64", "eager from float64"]
    who = "PyG" if any(model.name.startswith("pyg.") for model in report.models) else "restride"
    costs = ["eager ms", f"{who} ms", "speed", "quartiles", "eager GB", f"{who} GB"]
    table = plain_table(["model"], [*costs, "served", "handed back", *errors])
    for model in report.models:
        low, speed, high = model.speedups
        distances = (model.error, model.noise, *(model.float64_errors or {}).values())
        table.add_row(
            model.name,
            *(_cell(ms, 1) for ms in (model.stock_ms, model.restride_ms)),
            *(f"{speed:.2f}x", f"{low:.2f} to {high:.2f}"),
            *(_cell(peak and peak / 1e9, 2) for peak in (model.stock_peak_bytes, model.restride_peak_bytes)),
            *(str(model.served), str(model.handed_back)),
            *(f"{distance:.1e}" for distance in distances),
        )
    return table


def _shapes_table(report: Report) -> Table:
    calls = ["first call", "second call", "handed back", "stock"]
    table = plain_table(["new shapes"], ["shapes", "kernels", "planning µs, median", "mean", *calls])
    for one in report.new_shapes:
        table.add_row(*("" if value is None else str(value) for value in astuple(one)))
    return table


def _first_calls_table(report: Report) -> Table:
    table = plain_table(["first in a process"], [f"{state} cache, s" for state in report.first_calls])
    for step in report.first_calls.get("cold", ()):
        table.add_row(step, *(_cell(seconds[step], 3) for seconds in report.first_calls.values()))
    return table


def _start_ups_table(report: Report) -> Table:
    table = plain_table(["first steps, s"], ["eager, cold", "restride", "eager, warm", "restride", "longest stall"])
    for name, *seconds in map(astuple, report.start_ups):
        table.add_row(name, *(_cell(value, 1) for value in seconds))
    return table


def _worst(pairs: Iterable[tuple[float | None, float | None]]) -> str:
    return _cell(max((us / other for us, other in pairs if us and other), default=None), 2)


def _cell(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"
