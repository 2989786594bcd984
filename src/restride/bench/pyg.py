"""What PyTorch Geometric can do for the same models without restride: other forms of the edges, and torch.compile."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from restride.bench import steps, trainer
from restride.bench.inputs import device
from restride.bench.models import MODELS, Step, Switch
from restride.bench.report import ModelResult
from restride.bench.trainings import TRAININGS

WORKLOADS = ("gcn", "sage_bf16", "gat", "graph.gatv2", "graph.transformer")


def ordered(x: Tensor, edges: Tensor) -> Any:
    """With both of its orders kept."""
    index = import_module("torch_geometric").EdgeIndex(edges, sparse_size=(len(x), len(x)))
    return index.sort_by("col")[0].fill_cache_()


def adj_t(x: Tensor, edges: Tensor) -> Tensor:
    """Repeated edges stay apart."""
    source, target = edges[:, (edges[1] * len(x) + edges[0]).argsort()]
    offsets = torch.searchsorted(target, torch.arange(len(x) + 1, device=x.device))
    return torch.sparse_csr_tensor(offsets, source, x.new_ones(len(source)), (len(x), len(x)), check_invariants=False)


def _with_edges(convert: Callable[[Tensor, Tensor], Any], model: nn.Module) -> Switch:
    """They are converted once, which is not timed."""
    converted = cache(convert)

    @contextlib.contextmanager
    def switch() -> Iterator[None]:
        with model.register_forward_pre_hook(lambda _, args: (args[0], converted(*args))):
            yield

    return switch


def _compiled(model: nn.Module) -> Switch:
    torch.compiler.reset()
    return partial(mock.patch.object, model, "forward", torch.compile(copy.copy(model).forward))


WAYS: dict[str, Callable[[nn.Module], Switch]] = {
    "adj_t": partial(_with_edges, adj_t),
    "sorted": partial(_with_edges, ordered),
    "compiled": _compiled,
}
NAMES = [f"pyg.{workload}.{way}" for workload in WORKLOADS for way in WAYS]


def build(name: str, tiny: bool) -> Step:
    workload, _, way = name.removeprefix("pyg.").rpartition(".")
    if workload in MODELS:
        step = MODELS[workload](tiny)
    else:
        training = TRAININGS[workload](tiny)
        model, (x, *rest) = training.model.to(device()), training.batch()
        step = Step(model, lambda x: training.loss(model, x, *rest), (x,))
    return replace(step, rewritten=WAYS[way](step.model))


def compare(name: str, tiny: bool = False) -> ModelResult:
    """Its distance from the plain model is shown, and is no fault: a sparse matrix gets other self-loops."""
    with trainer.tf32() if name.startswith("pyg.graph.") else contextlib.nullcontext():  # as in training
        return replace(steps.compare(name, partial(build, name), None, tiny), problem=None)
