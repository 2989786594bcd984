"""The examples of the README and of docs/ run, their commands are ones that exist, and their links lead somewhere."""

import ast
import doctest
import inspect
import logging
import re
import shlex

import pytest
import torch
from harness import DEVICE, ROOT, ids, needs_geometric, python, rand

import restride
from restride import cli
from restride.api import groups
from restride.backends import registry, shipped, tuning

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
RELEASED = {"released": ROOT / "tests/stored/1/examples.md"}  # which must go on working
GUIDES = ("geometric.md", "compile.md", "torch_scatter.md", "embedding_bag.md")
SIGNATURES = "restride.gather(input"


def fenced(language, path):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.S | re.M)


def blocks(language):
    for name, path in (PAGES | RELEASED).items():
        texts = fenced(language, path)[name in GUIDES :]  # a guide's first has a test of its own
        for number, text in enumerate(["".join(texts)] if texts and name == "architecture.md" else texts):
            yield pytest.param(text, id=f"{name}-{number}")


def at_hand(text):
    """For the CPU, at a thousandth of the size."""
    return re.sub(r"_000\b", "", text.replace('"cuda"', '"cpu"')) if DEVICE == "cpu" else text


def given():
    """What the examples take to be at hand."""
    x = rand(6, 4, dtype=torch.bfloat16).requires_grad_()  # whose sums are served at any size
    graph = {"x": x, "source": ids(6, 9), "target": ids(5, 9), "size": 5, "weight": rand(9)}
    model = {"model": lambda batch: x.index_select(0, batch).sum(), "batch": ids(6, 9)}
    return {"torch": torch, "restride": restride, "logging": logging, **graph, **model}


@pytest.mark.parametrize("text", [block for block in blocks("python") if SIGNATURES not in block.values[0]])
def test_an_example_runs(text, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.getLogger("restride"), "setLevel", lambda level: None)
    text = at_hand(text)
    if not text.startswith(">>>"):
        exec(text, given())
        return
    test = doctest.DocTestParser().get_doctest(text.replace("\n\n", "\n<BLANKLINE>\n"), given(), "example", None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test)
    assert attempted and not failed


@pytest.mark.parametrize("name", GUIDES)
def test_a_guides_program_prints_what_the_guide_shows(name, tmp_path):
    program, shown = fenced("python", PAGES[name])[0], fenced("text", PAGES[name])[0]
    if "torch_geometric" in program:
        needs_geometric()
    (tmp_path / "program.py").write_text(at_hand(program))
    done = python(tmp_path / "program.py", RESTRIDE_WAIT=1)
    assert done.returncode == 0, done.stderr
    for line in shown.splitlines():
        pattern = " +".join(".*" if word == "..." else re.escape(word) for word in line.split())
        assert re.search(rf"^{pattern}$", done.stdout, re.M), done.stdout


@pytest.mark.parametrize("text", [block for block in blocks("python") if SIGNATURES in block.values[0]])
def test_the_direct_calls_have_the_signatures_that_are_listed(text):
    listed = dict(re.findall(r"^restride\.(\w+)(\(.*?\))(?:  #.*)?$", text, re.M))
    others = {"Segments", "gather_reduce", "enable", "disable", "use", "explain", "record", *groups.FUNCTIONS}
    assert listed.keys() == {name.removesuffix("_") for name in restride.__all__} - others
    for name in listed.keys() - {"repeat"}:  # which takes its repeats in three ways
        own = inspect.signature(getattr(restride, name))
        plain = inspect.Signature([one.replace(annotation=one.empty) for one in own.parameters.values()])
        assert ast.unparse(ast.parse(f"def f{listed[name]}: ...").body[0].args) == str(plain)[1:-1]


def commands():
    for path in (PAGES | RELEASED).values():
        for line in re.findall(r"^(?:    )?restride ((?:bench|run|info|selftest|tune) ?.*)", path.read_text(), re.M):
            line = re.sub(r"\[options\] | +#.*", "", line).replace("NAME", "generic")
            yield tuple(shlex.split(re.sub(r"\[(--.*?)\]", r"\1", line)))


@pytest.mark.parametrize("words", sorted(set(commands())), ids=" ".join)
def test_a_command_is_understood(words, monkeypatch):
    for module, function in [(cli.run, "run"), (cli.selftest, "run"), (cli.tune, "run"), (cli.info, "show")]:
        monkeypatch.setattr(module, function, lambda options: 0)
    assert cli.main([*words, *["--list"] * (words[0] == "bench")]) == 0


def test_the_make_targets_exist():
    named = {name for path in PAGES.values() for name in re.findall(r"(?:`|^)make ([\w.-]+)", path.read_text(), re.M)}
    assert {"demo", "test"} <= named <= set(re.findall(r"^([\w.-]+):", (ROOT / "Makefile").read_text(), re.M))


@pytest.mark.parametrize("text", list(blocks("ini")))
def test_the_tuning_file_loads(text, tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_TUNING_DIR", str(tmp_path))
    tuning.path_for(shipped("nvidia"), "NVIDIA H200").write_text(text)
    assert tuning.load(shipped("nvidia"), "NVIDIA H200") == {"gathers": (32, 4), "min_bytes": 2**25}


@pytest.mark.parametrize("text", list(blocks("toml")))
def test_the_entry_point_is_the_examples(text):
    assert registry.GROUP in text and text in (ROOT / "examples/backend/pyproject.toml").read_text()


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_somewhere(name):
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```|`[^`\n]*`", "x", PAGES[name].read_text()))
    assert links
    for file, anchor in links:
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], file


def test_the_schedules_are_in_the_files_that_are_named():
    rows = re.findall(r"^\| (`.*?`) \| `(\w+/\w+\.py)` \|", PAGES["architecture.md"].read_text(), re.M)
    assert len(rows) > 20
    for names, file in rows:
        opening = ast.get_docstring(ast.parse((ROOT / "src/restride/schedules" / file).read_text()))
        assert all(name in opening for name in names.split(", "))


def test_every_note_that_is_pointed_to_is_written_once():
    sources = (*(ROOT / "src").rglob("*.py"), *(ROOT / "src/restride/csrc").iterdir())
    text = "\n".join(path.read_text() for path in (*PAGES.values(), *sources))
    written = re.findall(r'^ *(?:"""|// )?Note \[(.*)\]$', text, re.M)
    assert sorted(written) == sorted(set(re.findall(r"Note \[(.*?)\]", text)) - {"Name"})
