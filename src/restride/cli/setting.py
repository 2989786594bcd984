"""What the commands that work on a device share: choosing the back end, and the cases."""

import argparse
import os
import re
from collections.abc import Iterable

import torch

from restride.backends import detect, registry
from restride.cli.errors import UserError
from restride.runtime.settings import is_disabled


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="NAME", help="force this profile, whatever the device is")


def device(options: argparse.Namespace, timed: str | None = None) -> torch.device:
    """The device at hand, which must be a real one for a `timed` command."""
    if options.backend is not None:
        os.environ["RESTRIDE_BACKEND"] = registry.named(options.backend).name  # for the processes that it starts too
        detect.forget()
    if is_disabled():
        raise UserError("RESTRIDE_DISABLE is set, so there is nothing to run")
    found = detect.current_device()
    if timed and (found is None or found.type == "cpu"):
        raise UserError(f"{timed} needs a supported GPU, with TRITON_INTERPRET unset. `restride demo` runs without one")
    if found is None:
        raise UserError(detect.NO_BACKEND.removeprefix("restride "))
    return found


def matching(pattern: str, known: Iterable[str], hint: str) -> list[str]:
    try:
        names = list(filter(re.compile(pattern).search, known))
    except re.error as error:
        raise UserError(f"--only {pattern!r} is not a regular expression: {error}") from None
    if not names:
        raise UserError(f"no case matches --only {pattern!r}; {hint}")
    return names
