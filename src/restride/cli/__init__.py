"""The `restride` command."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence

import restride
from restride.cli import bench, demo, info, run, selftest, tune
from restride.cli.errors import UserError
from restride.errors import BadSetting
from restride.runtime import settings


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="restride", description="Fast indexing and data movement for PyTorch.")
    parser.add_argument("--version", action="version", version=f"restride {restride.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    run.add_arguments(commands.add_parser("run", help="run a program with restride on", allow_abbrev=False))
    demo.add_arguments(commands.add_parser("demo", help="run five operators and a fused layer beside PyTorch's"))
    bench.add_arguments(commands.add_parser("bench", help="time the benchmark's workloads on a GPU"))
    selftest.add_arguments(commands.add_parser("selftest", help="check every operator on this device"))
    tune.add_arguments(commands.add_parser("tune", help="find and save this GPU's tile rules and thresholds"))
    commands.add_parser("info", help="show versions, device, back end, tuning, operators and cache").set_defaults(
        run=info.show
    )
    cache = commands.add_parser("cache", help="manage the generated kernels on disk")
    actions = cache.add_subparsers(title="actions", required=True, metavar="ACTION")
    actions.add_parser("clear", help="delete them").set_defaults(run=info.clear_cache)
    options = parser.parse_args(argv)
    try:
        with contextlib.nullcontext() if options.run is run.run else settings.waiting():
            return int(options.run(options))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 1
    except (UserError, BadSetting, OSError) as error:
        print(f"restride: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
