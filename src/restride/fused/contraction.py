"""`gather_reduce` and all of its derivatives, as one kind of sum.

Note [Contractions]
Each tensor has a row for each source, each target or each edge: that is its side. A contraction multiplies its
factors' rows for every edge, and adds the terms up on the result's side. Its gradient for a factor is the same
contraction with that factor and the result swapped, so no derivative of any order holds a row for each edge unless
its own tensor does. Near a given input, a mean or an extreme is a sum with constants among its factors.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from restride.fused import steps
from restride.integrations.derivatives import is_tracked, is_transformed
from restride.ir.reduction import EXTREMES
from restride.ops.contract import segment_lengths
from restride.runtime import private

Side = Literal["source", "target", "edge"]

SIDES: dict[str, Side] = {"entry": "edge", "key": "target", "neighbour": "source"}


class Graph(NamedTuple):
    target: Tensor  # sorted; see Note [Kept sorts]
    source: Tensor | None
    source_is_sorted: bool
    edges: int


class Factor(NamedTuple):
    side: Side
    tensor: Tensor


class Form(NamedTuple):
    side: Side
    shape: Sequence[int]
    dtype: torch.dtype


@dataclass(frozen=True)
class _Options:
    """All of a contraction but its tensors. Not a tuple, which `torch.func` would take apart."""

    source_is_sorted: bool
    edges: int
    result: Form
    sides: tuple[Side, ...]
    factor_count: int  # the others are tests
    reduce: str

    def parts(self, target: Tensor, source: Tensor | None, *tensors: Any) -> tuple[Graph, list[Factor], list[Factor]]:
        given, graph = list(map(Factor, self.sides, tensors)), Graph(target, source, self.source_is_sorted, self.edges)
        return graph, given[: self.factor_count], given[self.factor_count :]


def contract(
    graph: Graph, result: Form, factors: Sequence[Factor], tests: Sequence[Factor] = (), reduce: str = "sum"
) -> Tensor:
    """With `tests`, a term counts only where the product of the others among them equals the last."""
    if result.side == "source" and not graph.source_is_sorted:
        graph = graph._replace(source=steps.sort(cast(Tensor, graph.source), result.shape[0]), source_is_sorted=True)
    sides, tensors = zip(*factors, *tests, strict=True)
    transforming = private.may_be_transforming()
    if not (is_tracked(tensors) or (transforming and is_transformed(ids for ids in graph[:2] if ids is not None))):
        return _launch(graph, result, sides, tensors, len(tests), reduce)
    options = _Options(graph.source_is_sorted, graph.edges, result, sides, len(factors), reduce)
    function = _Contraction if transforming else _Untransformed
    return cast(Tensor, function.apply(options, graph.target, graph.source, *tensors))


def _of_operator(*args: Any) -> Tensor:
    """The contraction that `restride::contract` stands for, with these arguments."""
    target, source, source_is_sorted, tensors, rows, tested, (edges, *shape), dtype, reduce = args
    given = [Factor(SIDES[row], tensor) for row, tensor in zip(rows.split(), tensors, strict=True)]
    graph, result = Graph(target, source, source_is_sorted, edges), Form("target" if reduce else "edge", shape, dtype)
    return contract(graph, result, given[: len(given) - tested], given[len(given) - tested :], reduce or "sum")


def _launch(
    graph: Graph, result: Form, sides: tuple[Side, ...], tensors: Sequence[Tensor], tested: int, reduce: str
) -> Tensor:
    (kept, far, far_is_sorted, edges), (side, shape, dtype) = graph, result
    if side == "source":
        kept, far, far_is_sorted = cast(Tensor, far), kept, True
    rows, into = _rows(sides, side), None if side == "edge" else reduce
    far = far if "neighbour" in rows else None
    return steps.contract(kept, far, far_is_sorted, list(tensors), rows, tested, [edges, *shape], dtype, into)


@cache
def _rows(sides: tuple[Side, ...], result: Side) -> str:
    near = "source" if result == "source" else "target"
    return " ".join("entry" if side == "edge" else "key" if side == near else "neighbour" for side in sides)


class _Contraction(torch.autograd.Function):
    """Takes the options, the graph's two tensors, the factors and the tests."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        options, target, source, *tensors = inputs
        tested = len(tensors) - options.factor_count
        graph = Graph(target, source, options.source_is_sorted, options.edges)
        return _launch(graph, options.result, options.sides, tensors, tested, options.reduce)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.options, target, source, *tensors = inputs
        ctx.set_materialize_grads(False)
        count, compares = ctx.options.factor_count, ctx.options.reduce in EXTREMES
        ctx.forms = [
            Form(side, one.shape, one.dtype) for side, one in zip(ctx.options.sides[:count], tensors, strict=False)
        ]
        shared, wanted = (output if compares else None, target, source), ctx.needs_input_grad[3 : 3 + count]
        # A factor is kept only for the gradients of others: with fixed weights, a layer's input can be freed.
        kept = [
            one if compares or n >= count or any(wanted[:n] + wanted[n + 1 :]) else None
            for n, one in enumerate(tensors)
        ]
        ctx.save_for_backward(*shared, *kept)
        ctx.save_for_forward(*shared, *tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if grads[0] is None:
            return tuple(found)
        graph, factors, tests, divisor = _as_sum(ctx)
        if divisor is not None and ctx.options.reduce in EXTREMES:  # as a factor, it would double what every edge reads
            swapped = [Factor("target", grads[0] / divisor)]
        else:
            swapped = [Factor(ctx.options.result.side, grads[0]), *_shares(divisor)]
        for n, form in enumerate(ctx.forms):
            if ctx.needs_input_grad[3 + n]:
                found[3 + n] = contract(graph, form, [*swapped, *factors[:n], *factors[n + 1 :]], tests)
        return tuple(found)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        graph, factors, tests, divisor = _as_sum(ctx)
        result, shares = ctx.options.result, _shares(divisor)
        parts = [
            contract(graph, result, [Factor(form.side, tangent), *factors[:n], *factors[n + 1 :], *shares], tests)
            for n, (form, tangent) in enumerate(zip(ctx.forms, tangents[3:], strict=False))
            if tangent is not None
        ]
        return sum(parts[1:], parts[0])

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Tensor, int]:
        """The batch becomes the first axis of the features, unless each sample has a graph of its own."""
        (options, *tensors), dims, size = inputs, in_dims[1:], info.batch_size

        def run(result: Form, tensors: Sequence[Any]) -> Tensor:
            graph, factors, tests = options.parts(*tensors)
            return contract(graph, result, factors, tests, options.reduce)

        def batched(tensor: Tensor, dim: int | None) -> Tensor:
            if dim is None:
                return tensor.unsqueeze(1).expand(-1, size, *tensor.shape[1:]) if tensor.dim() > 1 else tensor
            return tensor.movedim(dim, 1)

        if dims[:2] != (None, None):
            samples = (
                [t if d is None else t.select(d, n) for t, d in zip(tensors, dims, strict=True)] for n in range(size)
            )
            return torch.stack([run(options.result, sample) for sample in samples]), 0
        rows, *features = options.result.shape
        return run(
            options.result._replace(shape=(rows, size, *features)), [*tensors[:2], *map(batched, tensors[2:], dims[2:])]
        ), 1


class _Untransformed(_Contraction):
    """The same in the form that `torch.func` does not take, for which `apply` need not bind its arguments."""

    setup_context = torch.autograd.Function.setup_context

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        result = _Contraction.forward(*inputs)
        _Contraction.setup_context(ctx, inputs, result)
        return result


def _as_sum(ctx: Any) -> tuple[Graph, list[Factor], list[Factor], Tensor | None]:
    """A recorded call's graph and factors, and the tests and each target's divisor that make it a sum."""
    options, (result, *tensors) = ctx.options, ctx.saved_tensors
    graph, factors, tests = options.parts(*tensors)
    if options.reduce == "sum":
        return graph, factors, tests, None
    counts = segment_lengths(graph.target, graph.edges)
    accumulator = torch.promote_types(options.result.dtype, torch.float32)
    if options.reduce == "mean":
        return graph, factors, tests, counts.clamp(min=1).to(accumulator)
    tests = [Factor(side, tensor.detach()) for side, tensor in (*factors, Factor("target", result))]
    ties = contract(graph, options.result._replace(dtype=accumulator), (), tests)
    if torch.is_grad_enabled():  # no edge reads a target that has none, but a second derivative would divide by 0
        ties = ties + (counts == 0).view(counts.shape[0], *[1] * (ties.dim() - 1))
    return graph, factors, tests, ties


def _shares(divisor: Tensor | None) -> list[Factor]:
    return [] if divisor is None else [Factor("target", divisor.reciprocal())]


steps.define_contract(_of_operator)
# Or `apply` works it out in every call.
cast(Any, _Contraction.forward).__signature__ = inspect.signature(_Contraction.forward)
