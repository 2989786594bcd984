"""The compiled graph networks with `gather_reduce` written in, on the same weights: what fusing has to match."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import leaky_relu

import restride
from restride import Segments, gather_reduce

Layer = Callable[..., Tensor]  # takes the module, its input, the edges, both of their ends sorted, and any weights


def classifier(layer: Layer, model: nn.Module) -> Callable[..., Tensor]:
    modules: Any = model.layers

    def forward(x: Tensor, edges: Tensor, *weights: Tensor, hops: object = ()) -> Tensor:
        ends = Segments(edges[0], x.shape[0]), Segments(edges[1], x.shape[0])
        for depth, module in enumerate(modules):
            x = layer(module, x.relu() if depth else x, edges, *ends, *weights)
        return x

    return forward


def gcn(module: Any, x: Tensor, edges: Tensor, source: Segments, target: Segments, weight: Tensor) -> Any:
    return gather_reduce(module.lin(x), source, target, weight=weight) + module.bias


def plain(module: Any, x: Tensor, edges: Tensor, source: Segments, target: Segments, weight: Tensor) -> Any:
    return gather_reduce(module.linear(x), source, target, weight=weight)


def sage(module: Any, x: Tensor, edges: Tensor, source: Segments, target: Segments) -> Any:
    return module.lin_l(gather_reduce(x, source, target, reduce="mean")) + module.lin_r(x)


def gat(module: Any, x: Tensor, edges: Tensor, source: Segments, target: Segments) -> Any:
    x = module.lin(x).unflatten(1, (module.heads, -1))
    scores = leaky_relu((x * module.att_src).sum(2)[edges[0]] + (x * module.att_dst).sum(2)[edges[1]], 0.2)
    weights = restride.scatter_softmax(scores, target, 0)
    return gather_reduce(x, source, target, weight=weights).flatten(1) + module.bias
