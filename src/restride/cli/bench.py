"""`restride bench`: options, progress and output files."""

import argparse
import importlib.util
import json
import os
from pathlib import Path

import torch

import restride
from restride.backends import detect
from restride.backends.profile import device_name
from restride.bench import host, measure, models, pyg, report, start_up, steps, sweep, tables, trainer, trainings
from restride.bench.family import FAMILY
from restride.bench.fused import FUSED
from restride.bench.grouped import GROUPED
from restride.bench.inlays import INLAYS
from restride.bench.kinds import KINDS
from restride.bench.pairs import PAIRS
from restride.bench.scale import SCALE
from restride.bench.skew import SKEWED
from restride.bench.workloads import WORKLOADS
from restride.cli import setting
from restride.cli.errors import UserError, check_output
from restride.cli.info import triton_version

CASES = WORKLOADS | FAMILY | FUSED | PAIRS | SKEWED | SCALE | GROUPED | INLAYS | KINDS
GROWTH = "growth"
FIRST_CALLS = "first_calls"
CHART_SUFFIXES = (".svg", ".png", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Time restride beside its peers and the memory floor, and check every result."
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--models", action="store_true", help="time whole models instead; needs the models extra")
    kind.add_argument("--training", action="store_true", help="time training on changing batches instead; likewise")
    kind.add_argument("--pyg", action="store_true", help="time PyTorch Geometric's own ways to speed instead; likewise")
    kind.add_argument("--start-up", action="store_true", help="time the first steps of a training instead")
    kind.add_argument("--host", action="store_true", help="time the planning of new shapes, and first calls, instead")
    kind.add_argument("--sweep", type=int, metavar="SEED", help=f"time {sweep.CASES} drawn cases beside eager instead")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose names match")
    parser.add_argument("--list", action="store_true", help="print the cases' names, and run nothing")
    parser.add_argument("--peers", nargs="+", choices=measure.PEERS, help="default: all that are installed")
    parser.add_argument("--min-bytes", type=int, metavar="N", help="as for restride.use; 0 serves every call")
    setting.add_backend(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--chart", type=Path, metavar="FILE", help=f"draw them as {', '.join(CHART_SUFFIXES)}")
    parser.add_argument("--force", action="store_true", help="replace those files if they exist")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    cases = CASES if options.sweep is None else sweep.cases(options.sweep)
    names = setting.matching(options.only, _other_names(options) or cases, "--list names them")
    if options.list:
        print("\n".join(names))
        return 0
    _check_options(options)
    peers = _chosen_peers(options.peers)
    device = setting.device(options, timed="bench")
    backend = detect.for_device(device)
    assert backend is not None

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic mode insists on
    bandwidth = measure.copy_bytes_per_us()
    versions = {"restride": restride.__version__, "torch": str(torch.__version__), "triton": triton_version()}
    results = report.Report(device_name(device), versions, round(bandwidth / 1e6, 3), options.min_bytes)
    results.backend, results.sweep_seed = backend.name, options.sweep
    try:
        for name in tables.with_progress(names):
            if options.models:
                results.models.append(steps.compare(name, models.MODELS[name], options.min_bytes))
            elif options.training:
                results.models.append(trainer.compare(name, trainings.TRAININGS[name], options.min_bytes))
            elif options.pyg:
                results.models.append(pyg.compare(name))
            elif options.start_up:
                results.start_ups.append(start_up.compare(name, options.min_bytes))
            elif name == FIRST_CALLS:
                results.first_calls = host.first_calls()
            elif name == GROWTH:
                results.growth = host.growth()
            elif options.host:
                results.new_shapes.append(host.new_shapes(name))
            else:
                results.cases.append(measure.compare(name, cases[name], peers, bandwidth, options.min_bytes))
    finally:  # an interrupted run keeps what it measured
        if not results.is_empty:
            _publish(results, options)
    problems = [case.timings["restride"].problem for case in results.cases] + [one.problem for one in results.models]
    return int(any(problems))


def _other_names(options: argparse.Namespace) -> list[str]:
    """What is to be timed, unless that is single calls."""
    if options.training or options.start_up:
        return list(trainings.TRAININGS)
    if options.pyg:
        return pyg.NAMES
    return list(models.MODELS) if options.models else [*host.SEQUENCES, GROWTH, FIRST_CALLS] * options.host


def _publish(results: report.Report, options: argparse.Namespace) -> None:
    if options.json:
        options.json.write_text(json.dumps(results.as_json(), indent=1, allow_nan=False) + "\n")
    tables.show(results)
    if options.chart:
        from restride.bench.chart import draw

        draw(results, options.chart)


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
        check_output(path, options.force)
    is_default = not _other_names(options) and options.sweep is None
    if options.peers and not is_default:
        raise UserError("--peers is for the operators' cases, which are timed by default")
    if options.chart and not (is_default or options.models or options.training):
        raise UserError("--chart is for the operators' cases, which are timed by default, --models and --training")
    trains = options.training or options.start_up or options.pyg
    needed = models.PACKAGES if options.models else trainings.PACKAGES if trains else ()
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise UserError(f"this needs {' and '.join(missing)}: in restride's folder, pip install '.[models]'")
    if options.chart and options.chart.suffix.lower() not in CHART_SUFFIXES:
        raise UserError(f"--chart must end in one of {', '.join(CHART_SUFFIXES)}")
    if options.chart and importlib.util.find_spec("matplotlib") is None:
        raise UserError("--chart needs matplotlib: pip install matplotlib")
