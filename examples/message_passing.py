"""`gather_reduce` in a PyTorch Geometric layer and in an experts' combine, each checked against the original.

It needs torch_geometric. Without a GPU it runs small sizes under Triton's interpreter.
"""

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import restride

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
DEVICE, NODES, EDGES, TOKENS, WIDTH = ("cuda", 50_000, 700_000, 8192, 256) if ON_GPU else ("cpu", 12, 40, 6, 8)
EXPERTS, CHOSEN = 32, 4

from torch_geometric.nn import GCNConv  # noqa: E402, since it imports Triton, which reads that variable once


class FusedGCNConv(GCNConv):
    """With `cached=True` the graph never changes, so it is sorted once for each pass."""

    ends: Sequence[restride.Segments] = ()

    def propagate(self, edge_index: Tensor, x: Tensor, edge_weight: Tensor | None) -> Tensor:
        if self.cached and not self.ends:
            self.ends = [restride.Segments(ids, len(x)) for ids in edge_index]
        source, target = self.ends or edge_index
        return restride.gather_reduce(x, source, target, len(x), edge_weight)


def combine(outputs: Tensor, gates: Tensor, owners: Tensor) -> Tensor:
    """Each token gets its experts' outputs, which are grouped by expert, weighted by the router."""
    return outputs.new_zeros(TOKENS, WIDTH).index_add_(0, owners, outputs * gates[:, None])


def fused_combine(outputs: Tensor, gates: Tensor, owners: Tensor) -> Tensor:
    return restride.gather_reduce(outputs, None, owners, TOKENS, gates)


def compare(name: str, original: Callable[..., Tensor], fused: Callable[..., Tensor], *inputs: Tensor) -> None:
    def outcome(function: Callable[..., Tensor]) -> list[Tensor]:
        result = function(*inputs)
        parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
        wanted = [tensor for tensor in (*inputs, *parameters) if tensor.requires_grad]
        return [result.detach(), *torch.autograd.grad(result.square().sum(), wanted)]

    distances = [
        float((got - want).norm() / want.norm()) for got, want in zip(*map(outcome, (fused, original)), strict=True)
    ]
    assert max(distances) < 1e-5, distances
    print(f"{name}: the output and {len(distances) - 1} gradients match, to {max(distances):.0e}")


features = torch.randn(NODES, WIDTH, device=DEVICE, requires_grad=True)
graph, strengths = torch.randint(NODES, (2, EDGES), device=DEVICE), torch.rand(EDGES, device=DEVICE)
for cached in (False, True):
    layers = [kind(WIDTH, WIDTH, cached=cached).to(DEVICE) for kind in (GCNConv, FusedGCNConv)]
    layers[1].load_state_dict(layers[0].state_dict())
    compare(f"GCNConv(cached={cached})", *layers, features, graph, strengths.clone().requires_grad_(not cached))

gates, experts = torch.rand(TOKENS, EXPERTS, device=DEVICE).softmax(1).topk(CHOSEN)
order = experts.flatten().argsort()
outputs = torch.randn(TOKENS * CHOSEN, WIDTH, device=DEVICE, requires_grad=True)
compare("experts' combine", combine, fused_combine, outputs, gates.flatten()[order].requires_grad_(), order // CHOSEN)
