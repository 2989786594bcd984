"""`gather_reduce` beside the three operators that it stands for, and beside the vendor's sparse product."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import restride
from restride.bench.case import Case, stored
from restride.bench.inputs import BF16, F32, ids, perm, rand, zipf
from restride.bench.workloads import EDGES, NODES

SKEWS: dict[str, Callable[..., Tensor]] = {"uniform": ids, "zipf": partial(zipf, skew=0.65)}


def unfused(x: Tensor, source: Tensor | None, target: Tensor, size: int, weight: Tensor | None, reduce: str) -> Tensor:
    """`gather_reduce` as a model would write it without restride."""
    terms = x if source is None else x.index_select(0, source)
    if weight is not None:
        terms = terms * weight.view(*weight.shape, *[1] * (x.dim() - weight.dim()))
    zeros = terms.new_zeros(size, *x.shape[1:])
    if reduce == "sum":
        return zeros.index_add_(0, target, terms)
    spread = target.view(-1, *[1] * (x.dim() - 1)).expand_as(terms)
    return zeros.scatter_reduce_(0, spread, terms, reduce, include_self=False)


def forward(
    x: Tensor, source: Tensor | None, target: Tensor, size: int, weight: Tensor | None, reduce: Any, kept: bool
) -> Case:
    ours = restride.Segments(target, size) if kept else target
    args = (x, source, target, size, weight, reduce)
    read = x if source is None else x[: len(source.unique())]
    own = {"restride": lambda *_: restride.gather_reduce(x, source, ours, size, weight, reduce)}
    moved = stored([read, *args[1:]]) + size * stored(x[0])
    return Case(unfused, args, moved, sums=True, peers=("eager", "compile"), own=own)


def graph(
    skew: str, kept: bool = True, features: tuple[int, ...] = (256,), dtype: torch.dtype = F32, reduce: str = "sum"
) -> Case:
    source, target = SKEWS[skew](NODES, EDGES), SKEWS[skew](NODES, EDGES)
    x, weight = rand(NODES, *features, dtype=dtype), rand(EDGES, *features[:-1], dtype=dtype)
    case = forward(x, source, target, NODES, weight, reduce, kept)
    if not kept or (x.dim(), dtype, reduce) != (2, F32, "sum"):
        return case
    case.own["sparse"] = partial(_times, _as_csr(source, target, weight))
    return replace(case, peers=("eager", "compile", "sparse"))


def gradient(position: int, reduce: str = "sum") -> Case:
    """The backward pass alone, for the argument at `position`, with both sorts kept."""
    case, grad = graph("zipf", reduce=reduce), rand(NODES, 256)
    x, source, target, *rest = case.args
    kept = restride.Segments(source, NODES), restride.Segments(target, NODES)

    def backward(function: Callable[..., Tensor], *args: Any) -> Callable[..., Tensor]:
        wanted = args[position].detach().requires_grad_()
        result = function(*args[:position], wanted, *args[position + 1 :])
        return lambda *_: torch.autograd.grad(result, wanted, grad.to(result.dtype), retain_graph=True)[0]

    own = {"restride": backward(restride.gather_reduce, x, *kept, *rest)}
    # Other terms tie in float64, so an extreme's gradient is compared with eager's.
    exact = (lambda *args: backward(unfused, *args)()) if reduce == "sum" else None
    return Case(
        backward(unfused, *case.args), case.args, case.moved, sums=True, reference=exact, peers=("eager",), own=own
    )


def hub() -> Case:
    """Half of all edges go to one node."""
    x, source, target, _, weight, _ = graph("uniform", kept=False).args
    return forward(x, source, target.where(ids(2, EDGES) == 0, NODES // 3), NODES, weight, "sum", kept=True)


def small(nodes: int = 1024, edges: int = 8192) -> Case:
    case = forward(rand(nodes, 64), ids(nodes, edges), ids(nodes, edges), nodes, rand(edges), "sum", kept=True)
    return replace(case, peers=("eager",))


def experts(tokens: int = 16_384, chosen: int = 8) -> Case:
    count = tokens * chosen
    return forward(
        rand(count, 2048, dtype=BF16), None, perm(count) // chosen, tokens, rand(count, dtype=BF16), "sum", False
    )


def pooled(rows: int = 4_000_000, bags: int = 65_536, count: int = 2_000_000) -> Case:
    return forward(rand(rows, 128), zipf(rows, count, 1.05), ids(bags, count).sort().values, bags, None, "mean", False)


def _as_csr(source: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """As quick a form as the library can get: sorted within rows too, repeated edges merged, and 32-bit ids."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the layout is in beta
        matrix = torch.sparse_coo_tensor(torch.stack([target, source]), weight, (NODES, NODES)).to_sparse_csr()
        parts = matrix.crow_indices().int(), matrix.col_indices().int(), matrix.values()
        return torch.sparse_csr_tensor(*parts, matrix.shape)


def _times(matrix: Tensor, x: Tensor, *_: object) -> Tensor:
    return matrix @ x


FUSED: dict[str, Callable[[], Case]] = {
    **{f"fused.{skew}_kept": partial(graph, skew) for skew in SKEWS},
    **{f"fused.{skew}_sorting": partial(graph, skew, kept=False) for skew in SKEWS},
    "fused.hub": hub,
    "fused.bf16": partial(graph, "zipf", dtype=BF16),
    "fused.amax": partial(graph, "zipf", reduce="amax"),
    "fused.heads": partial(graph, "zipf", features=(4, 64)),
    "fused.narrow_heads": partial(graph, "zipf", features=(8, 8)),
    "fused.narrow": partial(graph, "zipf", features=(40,)),
    "fused.odd": partial(graph, "zipf", features=(47,)),
    "fused.x_gradient": partial(gradient, 0),
    "fused.weight_gradient": partial(gradient, 4),
    "fused.amax_gradient": partial(gradient, 0, "amax"),
    "fused.experts": experts,
    "fused.pooled": pooled,
    "small.fused": small,
}
