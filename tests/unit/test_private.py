"""The private names of torch and Triton: this version has them, and restride works on one that does not."""

import ast
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_same, ids, profile, python, rand, served
from torch._subclasses import FakeTensorMode

import restride
from restride.backends import detect
from restride.runtime import loader, private


class Public:
    """An object without its private names. What is asked for, and is not there even so, goes into `lacking`."""

    def __init__(self, whole, hides=True, lacking=None):
        self.whole, self.hides, self.lacking = whole, hides, lacking

    def __getattr__(self, name):
        if self.hides and name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(self.whole, name):
            self.lacking.append(name)
        found = getattr(self.whole, name)
        return Public(found, False, self.lacking) if isinstance(found, type(sys)) and not self.hides else found


def test_no_other_module_uses_one():
    ours = {"_replace", "_make", "_asdict", "_fields", "_getframe", "_current_frames"}  # which Python documents
    paths = Path(restride.__file__).parent.rglob("*.py")
    nodes = [
        (f"{path.parent.name}/{path.name}", node) for path in paths for node in ast.walk(ast.parse(path.read_text()))
    ]
    ours |= {
        node.attr for _, node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"
    }
    ours |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    users = set()
    for name, node in nodes:
        parts = [node.attr] if isinstance(node, ast.Attribute) else []
        parts += (node.module or "").split(".") if isinstance(node, ast.ImportFrom) else []
        if any(part.startswith("_") and not part.endswith("__") and part not in ours for part in parts):
            users.add(name)
    assert users == {"runtime/private.py", "fuser/private.py", "geometric/private.py"}


def test_this_torch_has_them_all(monkeypatch):
    monkeypatch.setattr(private, "torch", Public(torch, hides=False, lacking=(lacking := [])))
    function = lambda: None  # noqa: E731
    assert private.hidden_from_dynamo(function) is function
    assert private.is_ordinary(rand(2), detect.current().dispatch_key) and not private.is_tracing()
    assert not (private.needs_dispatcher([rand(2)]) or private.has_modes()) and private.next_node_number() >= 0
    assert private.composite_kernel(torch.ops.aten.stack.default)
    assert not lacking
    assert hasattr(torch.library.Library, "_destroy") and hasattr(torch.ops.aten.flip.default, "_dispatch_cache")
    assert hasattr(torch.Tensor, "_is_zerotensor") and hasattr(torch, "_check")


def test_each_has_a_stand_in(monkeypatch):
    monkeypatch.setattr(private, "torch", Public(torch))
    tensors = torch._efficientzerotensor(3), torch.zeros(3), torch.zeros(0), torch.zeros(3, device="meta")
    monkeypatch.setattr(private, "read_address", lambda tensor: tensor.data_ptr())
    assert [private.is_lazy(Public(tensor)) for tensor in tensors] == [True, False, False, False]
    assert not private.is_tracing() and private.needs_dispatcher([rand(2)]) and private.has_modes()
    with FakeTensorMode():
        assert private.is_tracing()
    assert private.holds(torch.tensor(True)) and not private.holds(torch.tensor(False))
    assert private.hidden_from_dynamo(lambda: 7)() == 7
    assert private.composite_kernel(Public(torch.ops.aten.stack.default)) is None
    assert private.relauncher(SimpleNamespace(), lambda _: 0, 0) is private.handle(SimpleNamespace()) is None


def test_calls_gradients_and_graphs_need_none_of_torchs(monkeypatch):
    def step(gather, x):
        padded = F.pad(gather(x, 1, index), (2, 1), "circular")
        return torch.autograd.grad(padded.square().sum(), x)[0]

    x, index = rand(3, 4, 5).requires_grad_(), ids(4, 3, 2, 5)
    want = step(torch.gather, x)
    monkeypatch.setattr(private, "torch", Public(torch))
    for gather in (torch.gather, restride.gather, torch.compile(restride.gather, backend="aot_eager", fullgraph=True)):
        with restride.use(min_bytes=0), restride.record() as calls:
            torch.testing.assert_close(step(gather, x), want)
        assert calls["gather"].served and calls["pad"].handed_back
    assert "gather: " in restride.explain(torch.gather, x, 1, index)


def test_without_a_dispatch_mode_the_drop_in_still_works():
    script = """
import torch.utils._python_dispatch as modes
kept = modes.__dict__.pop("TorchDispatchMode")
import restride
modes.TorchDispatchMode = kept
import harness, torch
harness.check_move(torch.flip, harness.rand(3, 4), [1])
restride.explain(torch.flip, harness.rand(3), [0])
"""
    assert "this torch has no TorchDispatchMode" in python("-c", script).stderr.splitlines()[-1]


@pytest.mark.skipif(DEVICE != "cpu", reason="is about the interpreter")
def test_an_interpreter_whose_asserts_cannot_be_turned_on_is_not_used(monkeypatch):
    monkeypatch.delattr("triton.runtime.interpreter.interpreter_builder")
    monkeypatch.setattr(loader, "LOADED", {})
    with profile(), pytest.raises(NotImplementedError, match="interpreter_builder"):
        restride.flip(rand(3), [0])


@pytest.mark.gpu
def test_without_tritons_quick_launch_its_ordinary_one_is_used(monkeypatch):
    monkeypatch.setattr(private, "relauncher", lambda *_: None)
    monkeypatch.setattr(loader, "LOADED", {})
    source = rand(9, 40)
    with profile(driver=None), served():
        assert_same(restride.repeat(source, 2, 3), source.repeat(2, 3))
    assert [kernel.by_address for kernel in loader.LOADED.values()] == [False]
