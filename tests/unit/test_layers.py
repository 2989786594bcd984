"""Imports run one way, down the layers of docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
from harness import ROOT

import restride

PACKAGE = Path(restride.__file__).parent
ORDER = ["errors", "log", "symbolic", "ir", "backends", "ops", "codegen", "schedules", "compiler", "runtime"]
ORDER += [
    "diagnostics",
    "integrations",
    "fused",
    "fuser",
    "geometric",
    "api",
    "torch_scatter",
    "restride",
    "bench",
    "tuner",
    "selftest",
    "cli",
    "__main__",
]
# What a layer must not know, though it lies beneath it.
UNKNOWN = {
    **dict.fromkeys(("symbolic", "ir"), frozenset({"torch", "triton"})),
    "ops": {"backends", "triton"},
    **dict.fromkeys(("codegen", "schedules"), frozenset({"ops", "torch"})),
    "runtime": {"schedules"},
    **dict.fromkeys(ORDER[ORDER.index("diagnostics") :], frozenset({"schedules", "codegen"})),
    "api": {"schedules"},
}


def imported(source):
    """The layers and the packages that it imports, anywhere."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{'.' * node.level}{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
            for first, second, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                assert first, "a relative import"
                yield second if first == "restride" and second in ORDER else first


def violations(name, source):
    layer = name.partition("/")[0].removesuffix(".py").replace("__init__", "restride")
    forbidden = {*ORDER[ORDER.index(layer) + 1 :], *UNKNOWN.get(layer, ())}
    return {(name, other) for other in imported(source) if other in forbidden}


def test_no_module_imports_from_above():
    found = [violations(str(path.relative_to(PACKAGE)), path.read_text()) for path in PACKAGE.rglob("*.py")]
    assert len(found) > 100 and not set().union(*found)


def test_no_modules_import_each_other():
    names = {path: ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in PACKAGE.rglob("*.py")}
    names = {path: name.removesuffix(".__init__") for path, name in names.items()}
    graph = {name: set() for name in names.values()}
    for path, name in names.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                module = getattr(node, "module", alias.name)
                graph[name].add(whole if (whole := f"{module}.{alias.name}") in graph else module)
    assert "restride.integrations.force" in graph["restride.api.direct"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("ir/new.py", "from torch import Tensor"),
        ("schedules/new.py", "def late():\n    import restride.runtime.fast_path"),
        ("diagnostics/new.py", "from restride import integrations"),
        ("runtime/new.py", "from restride import enable"),
        ("bench/new.py", "from restride.schedules.plan import Plan"),
    ],
)
def test_a_planted_import_is_found(name, source):
    assert violations(name, source)


def test_the_manual_lists_the_layers_in_this_order():
    manual = (ROOT / "docs/architecture.md").read_text()
    rows = "".join(line.split("|")[1] for line in manual.splitlines() if re.match(r"\| `\w+/`", line))
    assert re.findall(r"\w+", rows) == [layer for layer in reversed(ORDER) if (PACKAGE / layer).is_dir()]
