"""`restride selftest`: a verdict on each operator, on the device at hand."""

import argparse
import textwrap

import torch

from restride.backends import detect
from restride.backends.profile import device_name
from restride.cli import setting
from restride.cli.info import triton_version
from restride.selftest.trials import Verdict, trials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run every operator on this device, and compare it with PyTorch on the CPU."
    setting.add_backend(parser)
    parser.add_argument("--only", default="", metavar="REGEX", help="try the operators whose names match")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    device = setting.device(options)
    backend = detect.for_device(device)
    assert backend is not None
    every = trials(backend, device)
    names = setting.matching(options.only, every, f"there are: {', '.join(every)}")
    print(f"{device_name(device)}; back end {backend.name}; torch {torch.__version__}; Triton {triton_version()}\n")
    failed = []
    for name in names:
        print(f"{name:<32}", end="", flush=True)  # first, so that a crash leaves the operator's name behind
        verdict = every[name]()
        print(_described(verdict), flush=True)
        failed += [name] * bool(verdict.failures)
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\nNothing failed.")
    return int(bool(failed))


def _described(verdict: Verdict) -> str:
    word = "FAIL" if verdict.failures else "pass" if verdict.passed else "skip"
    tried = verdict.passed + len(verdict.failures)
    first = f"{word}  {verdict.passed:>2} of {tried:<2}  {' '.join(sorted(verdict.schedules))}".rstrip()
    refusals = [f"{verdict.refusals.count(why)} left to PyTorch: {why}" for why in dict.fromkeys(verdict.refusals)]
    return "\n".join([first, *(textwrap.indent(line, "    ") for line in (*verdict.failures, *refusals))])
