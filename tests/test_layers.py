"""Imports run one way, down the layers of docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

import restride

ROOT = Path(restride.__file__).parent
ORDER = ["errors", "log", "ir", "backends", "ops", "planner", "kernels", "runtime", "engine", "watch", "dispatch"]
ORDER += ["fused", "restride", "bench", "selftest", "cli", "__main__"]
# What a layer must not know, though it lies beneath it.
UNKNOWN = {
    "ir": {"torch", "triton"},
    "ops": {"backends", "triton"},
    "planner": {"ops", "torch", "triton"},
    "kernels": {"ops", "backends", "torch"},
    "runtime": {"ops"},
    **dict.fromkeys(("watch", "fused", "bench", "selftest", "cli"), frozenset({"planner", "kernels"})),
}
# A direct call's derivative is made of direct calls.
UPWARD = {("dispatch/gradients.py", "restride"), ("dispatch/reduction_gradients.py", "restride")}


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
    found = [violations(str(path.relative_to(ROOT)), path.read_text()) for path in ROOT.rglob("*.py")]
    assert set().union(*found) == UPWARD


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("ir/new.py", "from torch import Tensor"),
        ("planner/new.py", "def late():\n    import restride.runtime.gate"),
        ("watch/new.py", "from restride import dispatch"),
        ("engine/new.py", "from restride import enable"),
        ("bench/new.py", "from restride.planner.plan import Plan"),
    ],
)
def test_a_planted_import_is_found(name, source):
    assert violations(name, source)


def test_the_manual_lists_the_layers_in_this_order():
    manual = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    rows = "".join(line.split("|")[1] for line in manual.splitlines() if re.match(r"\| `\w+/`", line))
    assert re.findall(r"\w+", rows) == [layer for layer in reversed(ORDER) if (ROOT / layer).is_dir()]
