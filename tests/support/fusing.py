"""The fuser on graphs that then run as they are, since Inductor takes seconds over each one's code."""

from functools import cache

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from harness import DEVICE, exact
from torch._dynamo.backends.common import aot_autograd

import restride
from restride.backends import detect
from restride.fuser import graph_pass
from restride.runtime.settings import BY_DEFAULT


@cache
def inductors_decompositions():
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


class Fused:
    """`function` after the pass, with the last graph's verdicts and the graphs that run."""

    def __init__(self, function, decomposed=True, min_bytes=0, operators=BY_DEFAULT, backend=None, **options):
        self.verdicts, self.graphs, self.compiles = [], [], 0
        self._settings = backend or detect.current(), operators, min_bytes
        backend = aot_autograd(
            fw_compiler=self._kept,
            inference_compiler=lambda module, inputs: self._kept(self._fused(module), inputs),
            partition_fn=lambda module, *a, **k: min_cut_rematerialization_partition(self._fused(module), *a, **k),
            decompositions=inductors_decompositions() if decomposed else None,
            keep_inference_input_mutations=True,
        )
        torch.compiler.reset()
        self._call = torch.compile(function, backend=backend, **{"fullgraph": True, "dynamic": False} | options)

    def __call__(self, *args):
        return self._call(*args)

    @property
    def outcomes(self):
        return [verdict.outcome for verdict in self.verdicts]

    @property
    def details(self):
        return [verdict.detail for verdict in self.verdicts]

    def shapes(self):
        """Of all that the graphs work out."""
        calls = [node for graph in self.graphs for node in graph.nodes if node.op == "call_function"]
        made = [node.meta.get("val") for node in calls if not getattr(node.target, "is_view", False)]
        return [tuple(value.shape) for value in made if isinstance(value, torch.Tensor)]

    def _fused(self, module):
        self.verdicts, self.compiles = graph_pass.fuse(module.graph, *self._settings), self.compiles + 1
        module.graph.lint()
        module.recompile()
        return module

    def _kept(self, module, inputs):
        self.graphs.append(module.graph)
        return make_boxed_func(module)


def results(function, *args):
    """Its results, and then the gradients of a fixed weighting of them."""
    args = [arg.detach().requires_grad_(arg.requires_grad) if isinstance(arg, torch.Tensor) else arg for arg in args]
    found = function(*args)
    found = [found] if isinstance(found, torch.Tensor) else list(found)
    tracked = [one for one in found if one.requires_grad]
    if not tracked:
        return found
    weights = [(torch.arange(one.numel()) % 7 - 2.5).view(one.shape).to(one) for one in tracked]
    wanted = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    return [*found, *torch.autograd.grad(tracked, wanted, weights, materialize_grads=True)]


def exact_results(function, *args):
    """In eager float64."""
    wide = [
        exact(arg.detach()).to(DEVICE).requires_grad_(arg.requires_grad) if torch.is_tensor(arg) else arg
        for arg in args
    ]
    return results(function, *wide)


def assert_near(got, want, roundings=64):
    """To within so many of its own type's, at the largest value."""
    for one, other in zip(got, want, strict=True):
        scale = max(float(other.detach().abs().nan_to_num(0, 0, 0).max()), 1) if other.numel() else 1
        error = torch.finfo(one.dtype).eps * (roundings if one.itemsize > 2 else roundings / 32) * scale
        torch.testing.assert_close(one.double(), other.double(), rtol=0, atol=error, equal_nan=True)


def check(function, *args, compiled=None, roundings=64, **options):
    """It gives eager's dtypes and float64's values, in both passes. Returns it compiled, and its calls' record."""
    compiled, want = compiled or Fused(function, **options), exact_results(function, *args)
    with restride.record() as calls:
        got = results(compiled, *args)
    assert [one.dtype for one in got] == [one.dtype for one in results(function, *args)]
    assert_near(got, want, roundings)
    return compiled, calls
