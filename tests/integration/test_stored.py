"""What users have stored opens whole. `stored/` has a sample of each format's versions, as its release wrote them."""

import json
from dataclasses import replace

import torch
from harness import DEVICE, ROOT

import restride
from restride.backends import Tile, shipped, tuning
from restride.bench import report

FIRST = ROOT / "tests/stored/1"


def test_a_tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_TUNING_DIR", str(tmp_path))
    (tmp_path / "nvidia-nvidia-h200.ini").write_bytes((FIRST / "tuning.ini").read_bytes())
    assert tuning.load(shipped("nvidia"), "NVIDIA H200") == {"gathers": Tile(16, 4), "min_bytes": 2**26}


def test_pickled_segments():
    with torch.serialization.safe_globals([restride.Segments]):
        segments = torch.load(FIRST / "segments.pt", map_location=DEVICE)
    assert restride.gather_reduce(torch.tensor([1.0, 2, 4, 8], device=DEVICE), None, segments).tolist() == [
        2,
        0,
        5,
        8,
        0,
    ]


def test_a_records_json_is_still_written_so():
    with restride.use(min_bytes=32), restride.record(verify=True) as calls:
        torch.ones(4, 4, device=DEVICE).flip(0), torch.ones(2, device=DEVICE).flip(0)
    stored = (FIRST / "record.json").read_text().replace("strided", "flat_move")  # a schedule's name may change
    assert calls.as_json() == json.loads(stored)


def test_the_benchmarks_json_is_still_written_so():
    stored = json.loads((FIRST / "bench.json").read_text())
    read = report.Report(**{name: value for name, value in stored.items() if name != "format_version"})
    cases = [report.Result(**case) for case in read.cases]
    cases = [
        replace(case, timings={name: report.Timing(**one) for name, one in case.timings.items()}) for case in cases
    ]
    assert replace(read, cases=cases).as_json() == stored | {"start_ups": [], "growth": {}}  # keys may be added
