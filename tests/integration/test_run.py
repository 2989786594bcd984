"""`restride run`, and the examples."""

import json
import re

import pytest
from harness import ROOT, needs_geometric, python

from restride.cli import main

PROGRAM = """
import atexit, os, sys, torch, harness, neighbour
atexit.register(lambda: harness.rand(4).flip(0))
harness.rand(64).repeat(4), harness.rand(2).repeat(2)
print(__name__, os.path.basename(sys.argv[0]), sys.argv[1:], sys.modules["__main__"].__dict__ is globals())
print("the program's own", file=sys.stderr)
os.chdir("/"), os.stat(__file__)
"""
ARGUMENTS = ["--verify", "-m", "a b", "--", "-h", ""]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "neighbour.py").touch()
    return tmp_path


@pytest.mark.parametrize("as_module", [False, True])
def test_it_keeps_arguments_output_and_status_and_ends_with_the_table(folder, as_module):
    (folder / "app" / "program.py").write_text(f"{PROGRAM}sys.exit(7)")
    target, cwd = (["-m", "program"], folder / "app") if as_module else (["app/program.py"], folder)
    options = ["--min-bytes", "512", "--exclude", "cat,roll", "--verify", "--compare", "--json", "calls.json"]
    done = python("-m", "restride", "run", *options, *target, *ARGUMENTS, cwd=cwd)
    assert (done.returncode, done.stdout) == (7, f"__main__ program.py {ARGUMENTS} True\n"), done.stderr
    own, table = done.stderr.split("\nrestride\n")
    assert own == "the program's own\n"
    assert re.search(r"repeat +1 +1.3 kB +1 +\S+ ms +1 flat_move +1 below min_bytes", table), table
    assert "No difference in 1 call" in table
    saved = json.loads((cwd / "calls.json").read_text())
    assert saved["operators"]["repeat"]["served"] == 1 and saved["operators"]["flip"]["handed_back"]


def test_a_failure_has_the_programs_own_traceback_and_still_a_table(folder):
    (folder / "app" / "program.py").write_text(f"{PROGRAM}harness.rand(3)[harness.ids(1, 2) + 3]")
    done = python("-m", "restride", "run", "--check", "raise", "app/program.py", cwd=folder)
    assert done.returncode == 1
    assert re.search(r'Traceback .*\n  File "\S*program.py", line 8', done.stderr), done.stderr
    assert "index(): index 3 at position [0] is out of bounds for a size of 3\n\nrestride\noperator" in done.stderr


def test_a_forked_child_prints_no_table_and_restride_disable_is_said(folder):
    (folder / "program.py").write_text("import os, sys\nif os.fork(): os.wait()\nsys.exit('leaving')")
    done = python("-m", "restride", "run", "program.py", cwd=folder, RESTRIDE_DISABLE=1)
    assert done.returncode == 1 and done.stderr.endswith("leaving\nleaving\n\nrestride\nRESTRIDE_DISABLE is set.\n")


@pytest.mark.gpu
def test_the_program_can_still_choose_its_devices(folder):
    (folder / "program.py").write_text(
        "import os, torch\nos.environ['CUDA_VISIBLE_DEVICES'] = ''\nprint(torch.cuda.is_available())"
    )
    assert python("-m", "restride", "run", "program.py", cwd=folder).stdout == "False\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a script"),
        (["-m"], "needs a script"),
        (["nothing.py"], "cannot run nothing.py: there is no such file"),
        (["--include", "gahter", "kept"], "did you mean 'gather'"),
        (["--min-bytes", "-1", "kept"], "0 or more"),
        (["--json", "kept", "kept"], "kept exists; --force"),
        (["--json", "no/folder", "kept"], "in a folder that exists"),
    ],
)
def test_bad_usage_is_refused_before_the_program_starts(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept").write_text("print('started')")
    assert main(["run", *arguments]) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out and (tmp_path / "kept").read_text() == "print('started')"


def example(name):
    done = python(ROOT / "examples" / name, TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_graph_network_example():
    output = example("graph_network.py")
    stock, ours = map(float, re.search(r"loss: (\S+) with PyTorch, (\S+) with", output).groups())
    assert ours == pytest.approx(stock, rel=1e-4) and re.search(r"index_add +[1-9]", output)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the library's own
def test_the_karate_club_example():
    needs_geometric()
    output = example("karate_club.py")
    stock, ours = (tuple(map(float, found)) for found in re.findall(r"loss (\S+), accuracy (\S+)%", output))
    assert ours == pytest.approx(stock, abs=1e-3) and ours[1] > 60
    assert len(re.findall(r"Conv#1\.\w+ +\d+ fused", output)) == 3


def test_the_experts_example():
    output = example("experts.py")
    ours, stock = map(float, re.findall(r"(\S+)% from float64", output))
    assert ours <= stock and ours < 0.4 and "index 32 at position [5]" in output


def test_the_recommender_example():
    output = example("recommender.py")
    stock, ours = map(float, re.findall(r"loss (\S+),", output))
    assert ours == pytest.approx(stock, rel=1e-3)
    assert all(re.search(rf"^{name} +[1-9]", output, re.M) for name in ("embedding_bag", "coalesce", "sparse_add"))


def test_the_message_passing_example():
    needs_geometric()
    assert re.findall(r"(\d) gradients match", example("message_passing.py")) == ["4", "3", "2"]
