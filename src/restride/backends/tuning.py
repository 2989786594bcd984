"""The file that `restride tune` saves for a device, and that its user may edit."""

import configparser
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from restride.backends.profile import Backend, Tile
from restride.errors import BadSetting
from restride.ir.arithmetic import is_power

FORMAT_VERSION = 1
HEADER = ("format_version", "backend", "device", "torch")
SIZES = ("min_bytes", "min_bytes_per_input")
# With the most elements that one access of a thread takes, which with the threads and the depth make a tile.
TILES = {"vectors": 16, "scalars": 1, "gathers": 1, "rows": 16, "transposing": 8, "staged": 1, "segments": 1}
MAX_DEPTH = 32  # more would take minutes to compile

Rules = Mapping[str, Tile | int]


def directory() -> Path:
    if chosen := os.environ.get("RESTRIDE_TUNING_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "restride")


def path_for(backend: Backend, device: str) -> Path:
    return directory() / f"{backend.name}-{'-'.join(_words(device))}.ini"


def applied(backend: Backend, device: str) -> Backend:
    rules: Any = load(backend, device)
    return replace(backend, **rules) if rules else backend


def text(backend: Backend, device: str, rules: Rules) -> str:
    header = zip(HEADER, (FORMAT_VERSION, backend.name, device, torch.__version__), strict=True)
    lines = ["# Written by `restride tune`. A tile is `warps x depth`; without its line, the shipped rule holds."]
    lines += [f"{name} = {value}" for name, value in header]
    lines += ["", *(f"{name} = {written(value)}" for name, value in rules.items())]
    return "\n".join(lines) + "\n"


def written(value: Tile | int) -> str:
    return f"{value.warps} x {value.depth}" if isinstance(value, Tile) else str(value)


def objection(backend: Backend, name: str, tile: Tile) -> str | None:
    for part, value, most in (("warps", tile.warps, backend.max_warps), ("depth", tile.depth, MAX_DEPTH)):
        if value > most or not is_power(value):
            return f"{part} must be a power of two, up to {most}"
    if tile.warps * backend.warp_size * tile.depth * TILES[name] > backend.max_tile:
        return f"that makes tiles of over {backend.max_tile:,} elements"
    return None


def load(backend: Backend, device: str) -> Rules:
    """The rules that were saved for this device. Raises `BadSetting`, with the line, if they cannot be used."""
    path = path_for(backend, device)
    if not os.path.exists(path):
        if others := sorted(path.parent.glob(f"{backend.name}-*.ini")) if os.path.isdir(path.parent) else []:
            _ignore(others[0], "another device", device)
        return {}
    entries: dict[str, tuple[str, str]] = {}
    for place, name, value in _entries(path):
        if name in entries:
            raise BadSetting(f"{place}: {name} is set a second time")
        entries[name] = place, value
    for name in HEADER[:3]:
        if not entries.get(name, ("", ""))[1]:
            raise BadSetting(f"{path}, line 1: the line `{name} = ...` is missing; `restride tune --force` writes it")
    place, version = entries["format_version"]
    if version != str(FORMAT_VERSION):
        raise BadSetting(f"{place}: this restride reads format_version {FORMAT_VERSION}, not {version!r}")
    for name, own in (("device", device), ("backend", backend.name)):
        if _words(entries[name][1]) != _words(own):
            _ignore(path, entries[name][1], own)
            return {}
    return {name: _rule(backend, name, *entry) for name, entry in entries.items() if name not in HEADER}


def _entries(path: Path) -> Iterator[tuple[str, str, str]]:
    """Each line's place, name and value. The parser keeps no line numbers, so each line is made a section."""
    parser = configparser.RawConfigParser(delimiters="=", inline_comment_prefixes="#", strict=False)
    try:
        lines = path.read_text(json.detect_encoding(path.read_bytes()), "replace").split("\n")
        parser.read_string("".join(f"[{n}]\n{re.sub('[#;]', ' #', line)}\n" for n, line in enumerate(lines, 1)))
    except OSError as error:
        raise BadSetting(f"cannot read {path}: {error.strerror}") from None
    except configparser.ParsingError as error:
        number = error.errors[0][0] // 2
        raise BadSetting(f"{path}, line {number}: expected `name = value`, not {lines[number - 1][:60]!r}") from None
    for line in parser.sections():
        yield from ((f"{path}, line {line}", name, value.strip("\"'")) for name, value in parser.items(line))


def _rule(backend: Backend, name: str, place: str, value: str) -> Tile | int:
    if name in SIZES:
        if not re.fullmatch(r"[0-9]{1,19}", value):
            raise BadSetting(f"{place}: {name} must be a number of bytes, such as 33554432, not {value!r}")
        return int(value)
    if name not in TILES:
        raise BadSetting(f"{place}: unknown name {name!r}; there are: {', '.join((*TILES, *SIZES))}")
    if not (parts := re.fullmatch(r"([0-9]{1,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*([0-9]{1,9})", value)):
        raise BadSetting(f"{place}: {name} must be `warps x depth`, such as `4 x 2`, not {value!r}")
    tile = Tile(int(parts[1]), int(parts[2]))
    if problem := objection(backend, name, tile):
        raise BadSetting(f"{place}: {name} cannot be {value}: {problem}")
    return tile


def _words(name: str) -> list[str]:
    return re.findall(r"\w+", name.lower())


def _ignore(path: Path, other: str, own: str) -> None:
    message = f"restride ignores {path}, which is for {other} and not for {own}. `restride tune` makes one that is."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
