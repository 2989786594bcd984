"""`restride bench`: options, progress and output files."""

import argparse
import importlib.util
import json
import re
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import restride
from restride.backends import detect
from restride.bench import measure, report
from restride.bench.family import FAMILY
from restride.bench.pairs import PAIRS
from restride.bench.skew import SWEEP
from restride.bench.workloads import WORKLOADS
from restride.cli.errors import UserError
from restride.cli.info import device_name, triton_version

CASES = WORKLOADS | FAMILY | PAIRS | SWEEP
CHART_SUFFIXES = (".svg", ".png", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Time restride beside its peers and the memory floor, and check every result."
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose names match")
    parser.add_argument("--list", action="store_true", help="print the cases' names, and run nothing")
    parser.add_argument("--peers", nargs="+", choices=measure.PEERS, help="default: all that are installed")
    parser.add_argument("--min-bytes", type=int, metavar="N", help="as for restride.use; 0 serves every call")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--chart", type=Path, metavar="FILE", help=f"draw them as {', '.join(CHART_SUFFIXES)}")
    parser.add_argument("--force", action="store_true", help="replace those files if they exist")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    names = _chosen_cases(options.only)
    if options.list:
        print("\n".join(names))
        return 0
    _check_options(options)
    peers = _chosen_peers(options.peers)
    if detect.current() in (None, detect.INTERPRETER):
        raise UserError("bench needs a supported GPU, with TRITON_INTERPRET unset. `restride demo` runs without one")

    bandwidth = measure.copy_bytes_per_us()
    versions = {"restride": restride.__version__, "torch": str(torch.__version__), "triton": triton_version()}
    results = report.Report(device_name(), versions, round(bandwidth / 1e6, 3), options.min_bytes)
    try:
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
            task = progress.add_task("", total=len(names))
            for name in names:
                progress.update(task, description=f"{name:<36}")
                results.cases.append(measure.compare(name, CASES[name], peers, bandwidth, options.min_bytes))
                progress.advance(task)
    finally:  # an interrupted run keeps what it measured
        if results.cases:
            _publish(results, options)
    return int(any(case.timings["restride"].problem for case in results.cases))


def _publish(results: report.Report, options: argparse.Namespace) -> None:
    if options.json:
        options.json.write_text(json.dumps(results.as_json(), indent=1, allow_nan=False) + "\n")
    report.show(results)
    if options.chart:
        from restride.bench.chart import draw

        draw(results, options.chart)


def _chosen_cases(pattern: str) -> list[str]:
    try:
        names = list(filter(re.compile(pattern).search, CASES))
    except re.error as error:
        raise UserError(f"--only {pattern!r} is not a regular expression: {error}") from None
    if not names:
        raise UserError(f"no case matches --only {pattern!r}; `restride bench --list` names them")
    return names


def _chosen_peers(asked: list[str] | None) -> list[str]:
    has_gems = importlib.util.find_spec("flag_gems") is not None
    if asked and "flaggems" in asked and not has_gems:
        raise UserError("--peers flaggems needs the flag_gems package, which is not installed")
    return [peer for peer in measure.PEERS if (peer in asked if asked else has_gems or peer != "flaggems")]


def _check_options(options: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of timing."""
    if options.min_bytes is not None and options.min_bytes < 0:
        raise UserError("--min-bytes must be 0 or more")
    paths = [path for path in (options.json, options.chart) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("--json and --chart name the same file")
    for path in paths:
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"cannot write {path}: it must name a file in a folder that exists")
        if path.exists() and not options.force:
            raise UserError(f"{path} exists; --force replaces it")
    if options.chart and options.chart.suffix.lower() not in CHART_SUFFIXES:
        raise UserError(f"--chart must end in one of {', '.join(CHART_SUFFIXES)}")
    if options.chart and importlib.util.find_spec("matplotlib") is None:
        raise UserError("--chart needs matplotlib: pip install matplotlib")
