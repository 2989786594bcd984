import json
import re
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import DEVICE, ROOT, python, served

import restride
from restride.bench import fused, inputs, measure, pairs, report, scale, skew, sweep, tables, workloads
from restride.bench.case import Case, stored
from restride.bench.chart import draw
from restride.cli import main
from restride.runtime.call import Call

NO_GPU = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": ""}


def test_the_demo_runs_from_a_wheel_with_no_gpu_and_claims_no_speed(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {"restride/py.typed", "restride/csrc/job.h"} <= set(wheel.namelist())
    installed = {"cwd": tmp_path, "PYTHONPATH": tmp_path / "site", **NO_GPU}
    assert python("-c", "import restride; print(restride.__file__)", **installed).stdout.startswith(str(tmp_path))
    done = python("-m", "restride", "demo", **installed)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("matches") == 6
    assert re.search(r"gather_reduce_fused .*segmented_reduce +2", done.stdout)
    assert "µs" not in done.stdout and "speed" not in done.stdout


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    expected = measure.expected
    monkeypatch.setattr(measure, "expected", lambda case: expected(case) + 1)
    assert main(["demo"]) == 1
    output = capsys.readouterr().out
    assert output.count("WRONG") == 6
    assert ("speed-up" in output) == ("peak MB" in output) == (DEVICE != "cpu")


def lacking(graph, inputs):
    raise RuntimeError("no compiler")


def test_the_demo_shows_the_operators_where_torch_compile_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lacking))
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert output.count("matches") == 5 and "torch.compile failed here" in output and "no compiler" in output


@pytest.mark.gpu
def test_the_demo_fails_on_a_wrong_layer_that_it_then_cannot_time(monkeypatch, capsys):
    wrong = [lambda layer, compile=torch.compile: compile(lambda *args: layer(*args) + 1)]
    failing = partial(torch.compile, backend=lacking)
    monkeypatch.setattr(torch, "compile", lambda layer: (wrong.pop() if wrong else failing)(layer))
    assert main(["demo"]) == 1
    output = capsys.readouterr().out
    assert output.count("WRONG") == 1 and "no compiler" in output


def test_the_demo_says_that_restride_is_disabled(monkeypatch, capsys):
    monkeypatch.setenv("RESTRIDE_DISABLE", "1")
    assert main(["demo"]) == 2
    assert "RESTRIDE_DISABLE is set" in capsys.readouterr().err


def test_info_and_cache_clear_which_spares_other_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path))
    for name in ("restride_rows_rank2_0123456789abcdef.py", "restride_notes.py", "thesis.tex"):
        (tmp_path / name).write_text("")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    for fact in (restride.__version__, torch.__version__, "index_select", f"{tmp_path} (1 file)"):
        assert fact in output
    assert main(["cache", "clear"]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["restride_notes.py", "thesis.tex"]


def test_bench_lists_its_cases(capsys):
    assert main(["bench", "--list", "--only", r"^(gather|index_select|index_add|repeat|cat)\."]) == 0
    assert len(capsys.readouterr().out.split()) == 33


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "("], "not a regular expression"),
        (["--only", "nothing"], "no case matches"),
        (["--json", "kept.json"], "exists; --force"),
        (["--json", "missing/new.json"], "cannot write"),
        (["--chart", "chart.txt"], "must end in"),
        (["--json", "a.svg", "--chart", "a.svg"], "the same file"),
        (["--host", "--chart", "a.svg"], "--chart is for"),
        (["--training", "--peers", "eager"], "--peers is for"),
        (["--min-bytes", "-1"], "0 or more"),
        *([([], "needs a supported GPU")] if DEVICE == "cpu" else []),
    ],
)
def test_bench_refuses_before_it_starts(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("kept.json").write_text("precious")
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert Path("kept.json").read_text() == "precious"


def test_a_report_as_a_table_and_a_chart(tmp_path, capsys):
    def result(name, floor, ours, eager):
        timings = {"restride": report.Timing(ours), "eager": report.Timing(eager)}
        return report.Result(name, floor, "rows", 0, {**timings, "compile": report.Timing(problem="failed: [boom]")})

    results = report.Report("chip", {"torch": "2"}, 3.0, None, [result("a.x", 10, 10, 80), result("a.y", 10, 40, 20)])
    results.cases.append(result("small.z", None, 5, 5))
    tables.show(results)
    output = capsys.readouterr().out
    for line in ("restride   2.00x", "eager      4.00x", "a.y: restride is 100% slower", "compile failed: [boom]"):
        assert line in output
    draw(results, tmp_path / "chart.svg")
    assert "restride 2.00x" in (tmp_path / "chart.svg").read_text()


def test_a_chart_of_steps_has_each_ones_speed_and_memory_and_its_baseline(tmp_path):
    def chart(*names):
        costs = {"speedups": [1.5, 2.25, 2.5], "stock_peak_bytes": 4_000_000_000, "restride_peak_bytes": 1_500_000_000}
        models = [report.ModelResult(name, 1, 0, 0, 0, **costs) for name in names]
        draw(report.Report("chip", {"torch": "2.1"}, 3.0, None, models=models), tmp_path / "chart.svg")
        return (tmp_path / "chart.svg").read_text()

    eager = chart("graph.a")
    assert all(text in eager for text in ("graph.a", "2.25x", "1.5 of 4.0 GB", "beside eager", "chip", "torch 2.1"))
    assert "torch.compile" not in eager and "beside torch.compile alone" in chart("graph.a", "compiled.b")


def test_the_skew_sweep_is_compared_with_itself(capsys):
    times = {"sum.4.uniform": 100, "sum.4.one": 150, "sum_deterministic.4.uniform": 110, "sum_deterministic.4.one": 330}
    cases = [
        report.Result(f"skew.{name}", 50, "atomics", 2_000_000, {"restride": report.Timing(us)})
        for name, us in times.items()
    ]
    tables.show(report.Report("chip", {}, 3.0, None, cases))
    output = capsys.readouterr().out
    rows = [line.split() for line in output.splitlines() if "atomics" in line]
    assert [row[3:] for row in rows] == [["100", "150", "1.50", "2.0"], ["110", "330", "3.00", "2.20", "2.0"]]
    assert "the floor" not in output


def test_pairs_are_compared_with_their_aligned_neighbours(capsys):
    cases = [
        report.Result(f"pair.flip.fp16.{kind}", floor, "strided", 0, {"restride": report.Timing(us)})
        for kind, floor, us in (("aligned", 100, 110), ("odd", 50, 77), ("shifted", 100, 121))
    ]
    tables.show(report.Report("chip", {}, 3.0, None, cases))
    assert capsys.readouterr().out.split()[-6:] == ["flip", "fp16", "1.10", "1.54", "1.21", "1.40"]


def test_a_larger_call_is_compared_with_its_usual_size(capsys):
    cases = [
        report.Result(
            f"scale.a.b.{size}",
            floor,
            "rows",
            extra,
            {"restride": report.Timing(us), "eager": report.Timing(4 * floor)},
        )
        for size, floor, us, extra in (("x1", 50, 60, 1000), ("x10", 500, 540, 7000))
    ]
    tables.show(report.Report("chip", {}, 3.0, None, cases))
    assert capsys.readouterr().out.split()[-6:] == ["60", "540", "10.00", "9.00", "10.00", "7.00"]


@pytest.mark.parametrize("call", scale.CALLS)
def test_ten_times_the_size_is_ten_times_the_bytes(call, monkeypatch):
    monkeypatch.setattr(inputs, "device", lambda: "meta")
    monkeypatch.setattr(workloads, "selected", lambda *_: None)  # which looks at the ids
    usual, larger = (stored(scale.SCALE[f"scale.{call}.{size}"]().args) for size in ("x1", "x10"))
    assert larger / usual == pytest.approx(10, rel=0.001)


def test_a_pair_differs_only_in_what_its_name_says(monkeypatch):
    monkeypatch.setattr(pairs, "BYTES", 1 << 15)
    aligned, odd, shifted = (pairs.PAIRS[f"pair.rows.fp16.{kind}"]().args[0] for kind in pairs.KINDS)
    found = [(x.shape, x.data_ptr() % 16) for x in (aligned, odd, shifted)]
    assert found == [((32, 512), 0), ((31, 511), 0), ((32, 512), 2)]


@pytest.mark.parametrize("kind", skew.KINDS)
def test_the_skew_sweeps_cases_pass_their_own_check(kind, monkeypatch):
    monkeypatch.setattr(skew, "ELEMENTS", 256)
    for name in skew.SKEWS:
        case = skew.SKEWED[f"skew.{kind}.4.{name}"]()
        want = measure.expected(case)
        with restride.use(min_bytes=0), served():
            assert measure.is_right(case, measure.error(case, case.call(*case.args), want))
    assert case.args[1].unique().numel() == 1


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", [name for name in fused.FUSED if not name.endswith(("experts", "pooled", "fused"))])
def test_each_contender_of_a_fused_case_gives_its_result(name, monkeypatch):
    monkeypatch.setattr(fused, "NODES", 6)
    monkeypatch.setattr(fused, "EDGES", 20)
    case = fused.FUSED[name]()
    want = measure.expected(case)
    with served():
        assert all(measure.is_right(case, measure.error(case, call(*case.args), want)) for call in case.own.values())


def test_one_wrong_element_or_a_stalled_sum_is_not_right():
    want = torch.ones(100_000)
    move, summed = Case(torch.clone, (want,)), Case(torch.clone, (want.bfloat16(),), sums=True)
    assert not measure.is_right(move, measure.error(move, want.index_fill(0, torch.tensor(0), 0), want))
    assert not measure.is_right(summed, measure.error(summed, want * 0.99, want))
    assert measure.is_right(summed, measure.error(summed, want * 1.001, want))


def test_a_longer_fp32_sum_may_drift_further():
    short, long = (Case(torch.clone, (torch.empty(4), torch.empty(4 * n)), sums=True) for n in (10, 250_000))
    assert (measure.is_right(short, 2e-5), measure.is_right(long, 2e-5), measure.is_right(long, 1e-4)) == (
        False,
        True,
        False,
    )


@pytest.mark.gpu
def test_bench_writes_json_and_a_chart(tmp_path):
    files = ["--json", str(tmp_path / "run.json"), "--chart", str(tmp_path / "run.png")]
    assert main(["bench", "--only", "token_shuffle|small.repeat", "--peers", "eager", *files]) == 0
    saved = json.loads((tmp_path / "run.json").read_text())
    assert saved["format_version"] == 1
    assert [(case["schedule"], case["extra_bytes"]) for case in saved["cases"]] == [("row_gather", 0), ("pytorch", 0)]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_bench_draws_a_training(tmp_path):
    pytest.importorskip("torch_geometric")
    assert main(["bench", "--training", "--only", "bags.dense", "--chart", str(tmp_path / "run.svg")]) == 0
    assert re.search(r"bags\.dense.* of [\d.]+ GB", (tmp_path / "run.svg").read_text(), re.S)


def test_the_demo_compares_with_pytorch_and_not_with_itself(monkeypatch, capsys):
    def spoiled(call, run=Call.run):
        result = run(call)
        return result.fill_(1) if result.is_floating_point() else result  # later kernels read through a sort

    monkeypatch.setattr(Call, "run", spoiled)
    assert main(["demo"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 6


def test_a_sweep_follows_its_seed_and_spans_what_it_says(capsys):
    assert main(["bench", "--sweep", "0", "--list"]) == 0
    assert capsys.readouterr().out.split() == list(sweep.cases(0)) != list(sweep.cases(1))
    draws = [build.args[0] for build in sweep.cases(1).values()]
    for field, every in [("operator", sweep.OPERATORS), ("dtype", sweep.DTYPES), ("layout", sweep.LAYOUTS)]:
        assert {getattr(one, field) for one in draws} == set(every)
    widths, sizes = [one.width for one in draws], [d.rows * d.width * sweep.DTYPES[d.dtype].itemsize for d in draws]
    assert min(widths) == 1 and 7000 < max(widths) <= 8192 and 150 < sum(width % 2 for width in widths) < 300
    assert min(sizes) < 2**17 and 2**30 < max(sizes) <= 2**31


@pytest.mark.parametrize("operator", sweep.OPERATORS)
def test_a_sweeps_cases_pass_their_own_check(operator):
    draws = [build.args[0] for build in sweep.cases(0).values() if build.args[0].operator == operator]
    for drawn in draws[:3]:
        case = sweep.build(drawn._replace(rows=50, width=drawn.width % 9 + 2))
        want = measure.expected(case)
        with measure.determinism(case.deterministic, fills=False), restride.use(min_bytes=0), served():
            assert measure.is_right(case, measure.error(case, case.call(*case.args), want)), drawn


def test_a_drawn_case_is_slower_only_past_both_margins(capsys):
    times = [(13.9, 10), (14.1, 10), (1049, 1000), (1051, 1000), (None, 10)]
    cases = [
        report.Result(f"sweep.{n}.flip", None, "strided", 0, {"restride": report.Timing(a), "eager": report.Timing(b)})
        for n, (a, b) in enumerate(times)
    ]
    tables.show(report.Report("chip", {}, 3.0, None, cases))
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["all", "5", "5", "0.82x", "3", "40.0%"] in lines
    assert [line[0] for line in lines if "than" in line] == ["sweep.1.flip:", "sweep.3.flip:"]
