"""`restride tune`: search on this device, and save what later runs load."""

import argparse
from dataclasses import replace
from typing import Any

import torch

from restride.backends import detect, tuning
from restride.backends.profile import device_name
from restride.bench import tables
from restride.cli import setting
from restride.cli.errors import UserError, check_output
from restride.runtime import files, settings
from restride.tuner import search


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Find this GPU's tile rules, and the sizes below which PyTorch is quicker. Keep it idle."
    setting.add_backend(parser)
    parser.add_argument("--force", action="store_true", help="replace this device's tuning file if it exists")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    device = setting.device(options, timed="tune")
    shipped = backend = detect.untuned(None, device)
    assert backend is not None
    path = tuning.path_for(backend, device_name(device))
    if not path.is_absolute():
        raise UserError("there is no home folder to save the rules in; name a folder in RESTRIDE_TUNING_DIR")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    check_output(path, options.force)

    searches = dict.fromkeys(tuning.TILES, search.best_tile)
    if settings.can_override():  # the sizes are the drop-in's
        searches |= dict.fromkeys(tuning.SIZES, search.least_size)
    rules: dict[str, Any] = {}
    table = tables.plain_table(["rule"], ["shipped", "found", "speed-up"])
    torch.manual_seed(0)
    for name in tables.with_progress(list(searches)):
        try:
            found = searches[name](backend, name)
        except (search.WrongResult, torch.OutOfMemoryError) as error:
            raise UserError(f"nothing was saved: {str(error).splitlines()[0]}") from None
        before = getattr(shipped, name)
        # A tile that did not change is left out, so that the device follows a later release's rule.
        rules |= {name: found.value} if found.value != before or name in tuning.SIZES else {}
        backend = replace(backend, **rules)
        gain = f"{found.gain:.2f}x" if found.gain and found.value != before else ""
        table.add_row(name, tuning.written(before), tuning.written(found.value), gain)
    tables.console().print(f"{device_name(device)}, back end {backend.name}, torch {torch.__version__}", table)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.store(path, tuning.text(backend, device_name(device), rules).encode())
    print(f"Saved {path}, which later runs on this kind of device load.")
    return 0
