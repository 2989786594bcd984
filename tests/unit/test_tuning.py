"""`restride tune`: its search, on made-up timings, and its file, as people and editors leave it."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from catalogue import CATALOGUE, FULL_SIZE
from harness import DEVICE, forget_plans, logged, rand, steps_of

import restride
from restride.backends import Tile, detect, shipped, tuning
from restride.backends.profile import device_name
from restride.backends.registry import SHIPPED
from restride.bench import inputs, measure
from restride.cli import main, setting
from restride.tuner import probes, search

# As the first release wrote it, which every later one must read.
VERSION_1 = """\
# Written by `restride tune`. A tile is `warps x depth`; without its line, the shipped rule holds.
format_version = 1
backend = nvidia
device = NVIDIA H200
torch = 2.11.0+cu130

vectors = 2 x 4
scalars = 8 x 4
gathers = 4 x 4
rows = 8 x 1
transposing = 4 x 8
staged = 2 x 16
segments = 1 x 4
min_bytes = 1024
min_bytes_per_input = 0
"""
TILES = {"vectors": (2, 4), "scalars": (8, 4), "gathers": (4, 4), "rows": (8, 1), "transposing": (4, 8)}
RULES = {**TILES, "staged": (2, 16), "segments": (1, 4), "min_bytes": 1024, "min_bytes_per_input": 0}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_TUNING_DIR", str(tmp_path))
    yield tmp_path
    detect.forget()


def loaded(content):
    tuning.path_for(shipped("nvidia"), "NVIDIA H200").write_bytes(content)
    return tuning.load(shipped("nvidia"), "NVIDIA H200")


def own_file():
    device = detect.current_device()
    backend = detect.untuned(None, device)
    return tuning.path_for(backend, device_name(device)), backend, device_name(device)


@pytest.mark.parametrize(
    "content",
    [
        VERSION_1.encode(),
        VERSION_1.replace("\n", "\r\n").encode("utf-8-sig"),
        VERSION_1.replace("\n", "\r").encode("utf-16"),
        VERSION_1.upper().encode(),
        VERSION_1.replace("\n", "#note\n  ").encode(),
        VERSION_1.lower().replace(" = ", "=").replace(" x ", "x").rstrip().encode(),
        VERSION_1.replace(" = ", "\t=  ").replace("\n", "  ; Größe\n\n").encode("cp1252"),
        "\n".join(reversed(VERSION_1.replace("NVIDIA H200", '"NVIDIA H200"').splitlines())).encode(),
    ],
)
def test_it_loads_however_it_was_saved(content):
    assert loaded(content) == RULES


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rows = 8 x 1", "rows 8 x 1", "line 10: expected `name = value`"),
        ("rows = 8 x 1", "= 8 x 1", "line 10: expected `name = value`"),
        ("rows = 8 x 1", "row = 8 x 1", "line 10: unknown name 'row'; there are: vectors, "),
        ("rows = 8 x 1", "rows = 8", "line 10: rows must be `warps x depth`"),
        ("rows = 8 x 1", "rows = 3 x 1", "line 10: rows cannot be 3 x 1: warps must be a power of two, up to 32"),
        ("rows = 8 x 1", "rows = 8 x 0", "line 10: rows cannot be 8 x 0: depth must"),
        ("rows = 8 x 1", "Vectors = 8 x 1", "line 10: vectors is set a second time"),
        ("= 1024", "= 1,024", "line 14: min_bytes must be a number of bytes"),
        ("= 1024", "= -1", "line 14: min_bytes must be a number of bytes"),
        ("version = 1", "version = 2", "line 2: this restride reads format_version 1, not '2'"),
        ("device = NVIDIA H200", "", "line 1: the line `device = ...` is missing"),
    ],
)
def test_an_error_names_the_line(old, new, message):
    with pytest.raises(ValueError, match=f"nvidia-nvidia-h200.ini, {message}"):
        loaded(VERSION_1.replace(old, new).replace("\n", "\r\n").encode())


def test_one_for_another_device_is_ignored_with_a_warning():
    with pytest.warns(RuntimeWarning, match="is for NVIDIA H100 and not for NVIDIA H200"):
        assert loaded(VERSION_1.replace("H200", "H100").encode()) == {}
    with pytest.warns(RuntimeWarning, match=r"h200\.ini, which is for another device and not for NVIDIA A100"):
        assert tuning.load(shipped("nvidia"), "NVIDIA A100") == {}


def test_later_calls_follow_the_file(capsys):
    path, backend, device = own_file()
    path.write_text(tuning.text(backend, device, {"vectors": Tile(1, 1), "min_bytes": 4096}))
    detect.forget()
    with restride.use(), logged() as lines:
        rand(511).repeat(2), rand(512).repeat(2)
    assert (lines[0], lines[-1]) == ("repeat: pytorch (below min_bytes)", "repeat: flat_move")
    assert "tile         32 x 2" in restride.explain(restride.repeat, rand(512), 2)
    assert main(["info"]) == 0 and f"{path} (vectors = 1 x 1, min_bytes = 4096)" in capsys.readouterr().out

    path.write_text(path.read_text() + "rows = many\n")
    detect.forget()
    forget_plans()
    with restride.use(), pytest.raises(ValueError, match="line 9: rows must be"):
        rand(512).repeat(2)
    assert main(["info"]) == 2 and "line 9" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["nvidia", "metax"])
def test_every_tile_that_a_file_may_hold_can_be_planned_with(name):
    backend = replace(SHIPPED[name], max_tile=2**20)
    for tile in (Tile(1, 1), Tile(1, tuning.MAX_DEPTH), Tile(backend.max_warps, 1), Tile(backend.max_warps, 32)):
        for entry in (CATALOGUE | FULL_SIZE).values():
            tuned = backend.updated(**dict.fromkeys(tuning.TILES, tile) | entry.limits)
            for launch in steps_of(entry.function, entry.arguments(device="meta"), tuned, entry.deterministic):
                if launch.name != "realigned_transpose":  # whose tile is its own, and smaller than what it stages
                    assert all(side > 0 and side.bit_count() == 1 for side in launch.tiling[2:5])


@pytest.mark.parametrize("rule", tuning.TILES)
def test_every_probe_follows_its_rule(rule, monkeypatch):
    monkeypatch.setattr(inputs, "device", lambda: "meta")
    backend = shipped("nvidia")
    changed = replace(backend, **{rule: Tile(16, 1)})
    for case in probes.TILES[rule](search.PROBE_MIB):
        one, other = ([step.tiling for step in steps_of(case.reference, case.args, b)] for b in (backend, changed))
        assert one != other


def timed_by(monkeypatch, *probes_times):
    """Each of these gives one probe's time from the back end in force."""
    monkeypatch.setattr(probes, "TILES", dict.fromkeys(tuning.TILES, lambda size: list(probes_times)))
    monkeypatch.setattr(measure, "expected", lambda case: None)
    monkeypatch.setattr(search, "_time", lambda case, want: case(detect.chosen))


def distance(tile, best):
    return abs(math.log2(tile.warps / best.warps)) + abs(math.log2(tile.depth / best.depth))


def test_the_search_climbs_and_ignores_noise_and_trades(monkeypatch):
    backend = shipped("nvidia")
    timed_by(monkeypatch, lambda b: 10 + distance(b.rows, Tile(1, 16)))
    assert search.best_tile(backend, "rows") == (Tile(1, 16), pytest.approx(1.5))
    timed_by(monkeypatch, lambda b: 100 if b.rows == backend.rows else 99)
    assert search.best_tile(backend, "rows").value == backend.rows
    timed_by(monkeypatch, lambda b: 100 if b.rows == backend.rows else 50, lambda b: 100 + 5 * (b.rows != backend.rows))
    assert search.best_tile(backend, "rows").value == backend.rows


def test_a_wrong_result_is_never_the_quickest(monkeypatch):
    monkeypatch.setattr(measure, "device_us", lambda call: 1.0)
    case = probes._contiguous(rand(9, 8).T)
    assert [search._time(case, measure.expected(case) + off) for off in (0, 1)] == [1.0, math.inf]


@pytest.mark.parametrize(("overhead", "found"), [(0, 256 << 10), (5 << 20, 8 << 20), (1 << 40, 512 << 20)])
def test_the_threshold_is_where_serving_starts_to_win(overhead, found, monkeypatch):
    monkeypatch.setattr(inputs, "device", lambda: "meta")
    monkeypatch.setattr(
        search, "_wall", lambda _, shapes, __, least: shapes[0][0].nbytes * (1 + bool(least)) + overhead * (not least)
    )
    assert search.least_size(shipped("nvidia"), "min_bytes").value == found


def test_the_command_saves_what_changed_and_overwrites_nothing(monkeypatch, capsys):
    assert DEVICE != "cpu" or (main(["tune"]) == 2 and "needs a supported GPU" in capsys.readouterr().err)
    monkeypatch.setattr(setting, "device", lambda options, timed: detect.current_device())
    monkeypatch.setattr(search, "least_size", lambda backend, name: search.Finding(77))
    timed_by(monkeypatch, lambda b: 10 + distance(b.staged, Tile(8, 16)))
    path, backend, device = own_file()
    path.write_text("precious, and no tuning file")
    assert main(["tune"]) == 2 and "exists; --force" in capsys.readouterr().err
    assert path.read_text().startswith("precious")
    assert main(["tune", "--force"]) == 0
    output = capsys.readouterr()
    assert "9/9" in output.err and "1.10x" in output.out and str(torch.__version__) in path.read_text()
    assert tuning.load(backend, device) == {"staged": Tile(8, 16), "min_bytes": 77, "min_bytes_per_input": 77}

    timed_by(monkeypatch, lambda b: math.inf)
    assert main(["tune", "--force"]) == 2 and "nothing was saved" in capsys.readouterr().err
    assert tuning.load(backend, device)["min_bytes"] == 77

    monkeypatch.setattr(tuning, "directory", lambda: Path("~/.config/restride"))  # as for a user without a home
    assert main(["tune"]) == 2 and "no home folder" in capsys.readouterr().err
