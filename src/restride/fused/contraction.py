"""`gather_reduce` and all of its derivatives, as one kind of sum.

Note [Contractions]
Each tensor has a row for each source, each target or each edge: that is its side. A contraction multiplies its
factors' rows for every edge, and adds the terms up on the result's side. Its gradient for a factor is the same
contraction with that factor and the result swapped, so no derivative of any order holds a row for each edge unless
its own tensor does. Near a given input, a mean or an extreme is a sum with constants among its factors.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from restride.dispatch.tracking import is_tracked
from restride.ir.reduction import EXTREMES
from restride.ops.fused import section_length

Side = Literal["source", "target", "edge"]


class Graph(NamedTuple):
    target_runs: Tensor  # see Note [Kept sorts]
    source: Tensor | None
    source_is_runs: bool
    edges: int


class Factor(NamedTuple):
    side: Side
    tensor: Tensor

    @property
    def form(self) -> "Form":
        return Form(self.side, self.tensor.shape, self.tensor.dtype)


class Form(NamedTuple):
    side: Side
    shape: Sequence[int]
    dtype: torch.dtype


def contract(
    graph: Graph, result: Form, factors: Sequence[Factor], tests: Sequence[Factor] = (), reduce: str = "sum"
) -> Tensor:
    """With `tests`, a term counts only where the product of the others among them equals the last."""
    if result.side == "source" and not graph.source_is_runs:
        graph = graph._replace(source=torch.ops.restride.sort(graph.source, result.shape[:1]), source_is_runs=True)
    tensors = [factor.tensor for factor in factors]
    if not is_tracked(tensors):
        return _launch(graph, result, factors, tests, reduce)
    return cast(Tensor, _Tracked.apply(*tensors, (graph, result, factors, tests, reduce)))


def _launch(graph: Graph, result: Form, factors: Sequence[Factor], tests: Sequence[Factor], reduce: str) -> Tensor:
    sides, tensors = zip(*factors, *tests, strict=True)
    near, runs, far, far_is_runs = "target", graph.target_runs, graph.source, graph.source_is_runs
    if result.side == "source":
        near, runs, far, far_is_runs = "source", cast(Tensor, far), runs, True
    rows = ["entry" if side == "edge" else "key" if side == near else "far" for side in sides]
    lookup = (far if "far" in rows else None), far_is_runs
    into = [graph.edges, *result.shape], result.dtype, None if result.side == "edge" else reduce
    return cast(Tensor, torch.ops.restride.contract(runs, *lookup, tensors, " ".join(rows), len(tests), *into))


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        graph, ctx.result, factors, tests, ctx.reduce = inputs[-1]
        result = _launch(*inputs[-1])
        ctx.set_materialize_grads(False)
        ctx.forms, ctx.sides = [factor.form for factor in factors], [side for side, _ in (*factors, *tests)]
        ctx.graph, compares = graph[2:], ctx.reduce in EXTREMES
        shared = (graph.target_runs, graph.source, result if compares else None)
        tensors, wanted = [tensor for _, tensor in (*factors, *tests)], ctx.needs_input_grad
        # A factor is kept only for the gradients of others: with fixed weights, a layer's input can be freed.
        kept = [
            tensor if compares or any(wanted[:n] + wanted[n + 1 :]) else None for n, tensor in enumerate(inputs[:-1])
        ]
        ctx.save_for_backward(*shared, *kept, *tensors[len(factors) :])
        ctx.save_for_forward(*shared, *tensors)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        graph, factors, tests, divisor = _as_sum(ctx)
        if divisor is not None and ctx.reduce in EXTREMES:  # as a factor, it would double what every edge reads
            swapped = [Factor("target", grads[0] / divisor)]
        else:
            swapped = [Factor(ctx.result.side, grads[0]), *_shares(divisor)]
        found = [
            contract(graph, form, [*swapped, *factors[:n], *factors[n + 1 :]], tests) if wanted else None
            for n, (form, wanted) in enumerate(zip(ctx.forms, ctx.needs_input_grad, strict=False))
        ]
        return *found, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        graph, factors, tests, divisor = _as_sum(ctx)
        shares = _shares(divisor)
        parts = [
            contract(graph, ctx.result, [Factor(form.side, tangent), *factors[:n], *factors[n + 1 :], *shares], tests)
            for n, (form, tangent) in enumerate(zip(ctx.forms, tangents, strict=False))
            if tangent is not None
        ]
        return sum(parts[1:], parts[0])


def _as_sum(ctx: Any) -> tuple[Graph, list[Factor], list[Factor], Tensor | None]:
    """A recorded call's graph and factors, and the tests and each target's divisor that make it a sum."""
    target_runs, source, result, *tensors = ctx.saved_tensors
    graph, saved = Graph(target_runs, source, *ctx.graph), list(map(Factor, ctx.sides, tensors))
    factors, tests = saved[: len(ctx.forms)], saved[len(ctx.forms) :]
    if ctx.reduce == "sum":
        return graph, factors, tests, None
    edges = target_runs[3 * section_length(graph.edges) :]
    counts, accumulator = edges[1:] - edges[:-1], torch.promote_types(ctx.result.dtype, torch.float32)
    if ctx.reduce == "mean":
        return graph, factors, tests, counts.clamp(min=1).to(accumulator)
    tests = [Factor(side, tensor.detach()) for side, tensor in (*factors, ("target", result))]
    ties = contract(graph, ctx.result._replace(dtype=accumulator), (), tests)
    if torch.is_grad_enabled():  # no edge reads a target that has none, but a second derivative would divide by 0
        ties += (counts == 0).view(counts.shape[0], *[1] * (ties.dim() - 1))
    return graph, factors, tests, ties


def _shares(divisor: Tensor | None) -> list[Factor]:
    return [] if divisor is None else [Factor("target", divisor.reciprocal())]
