"""The networks of the training workloads. None of them knows of restride."""

import importlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

Layer = Callable[[int, int], nn.Module]  # from its widths in and out


def geometric(package: str = "nn") -> Any:
    return importlib.import_module(f"torch_geometric.{package}")


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """With no activation after the last layer."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def convolution(kind: str, heads: int = 0, **options: bool) -> Layer:
    """One of PyTorch Geometric's."""

    def layer(inputs: int, outputs: int) -> Any:
        widths = (inputs, outputs // heads, heads) if heads else (inputs, outputs)
        return getattr(geometric(), kind)(*widths, **options)

    return layer


class PlainConvolution(nn.Module):
    """Message passing with no graph library."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, x: Tensor, edges: Tensor, weight: Tensor) -> Tensor:
        x = self.linear(x)
        return torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]] * weight[:, None].to(x.dtype))


class NodeClassifier(nn.Module):
    """Given the sizes of a sample's `hops`, each layer sees only those that still reach a seed."""

    def __init__(self, layer: Layer, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(*pair) for pair in pairwise(widths))

    def forward(self, x: Tensor, edges: Tensor, *weights: Tensor, hops: Sequence[list[int]] = ()) -> Tensor:
        for depth, layer in enumerate(self.layers):
            if hops:
                x, edges, _ = geometric("utils").trim_to_layer(depth, *hops, x, edges)
            x = layer(x.relu() if depth else x, edges, *weights)
        return x


def gine(width: int) -> Any:
    return geometric().GINEConv(perceptron(width, 2 * width, width))


def pna(width: int) -> Any:
    reductions, scalers = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    atoms_by_degree = torch.tensor([0, 20, 50, 28, 2])
    return geometric().PNAConv(width, width, reductions, scalers, atoms_by_degree, edge_dim=width, towers=4)


class MoleculeRegressor(nn.Module):
    """An atom has nine categorical features, and a bond three."""

    def __init__(self, layer: Callable[[int], nn.Module], width: int, depth: int, molecules: int) -> None:
        super().__init__()
        self.atom_tables = nn.ModuleList(nn.Embedding(119, width) for _ in range(9))
        self.bond_tables = nn.ModuleList(nn.Embedding(6, width) for _ in range(3))
        self.layers = nn.ModuleList(layer(width) for _ in range(depth))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(depth))
        self.head, self.molecules = nn.Linear(width, 1), molecules

    def forward(self, atoms: Tensor, edges: Tensor, bonds: Tensor, molecule: Tensor) -> Any:
        x = sum(table(atoms[:, column]) for column, table in enumerate(self.atom_tables))
        bond = sum(table(bonds[:, column]) for column, table in enumerate(self.bond_tables))
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = norm(layer(x, edges, bond)).relu()
        return self.head(geometric().global_mean_pool(x, molecule, self.molecules)).squeeze(1)


class SchNet(nn.Module):
    """The energy of atoms, from the distances to their neighbours."""

    centres: Tensor

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0, 6, 50))
        self.elements, self.head = nn.Embedding(100, width), perceptron(width, width, 1, activation=nn.SiLU)
        self.filters = nn.ModuleList(perceptron(50, width, width, activation=nn.SiLU) for _ in range(depth))
        self.senders = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.updates = nn.ModuleList(perceptron(width, width, width, activation=nn.SiLU) for _ in range(depth))

    def forward(self, elements: Tensor, positions: Tensor, source: Tensor, target: Tensor) -> Any:
        distance = (positions[source] - positions[target]).norm(dim=1, keepdim=True)
        basis, cutoff = torch.exp(-10 * (distance - self.centres) ** 2), torch.cos(0.3 * distance) + 1
        x = self.elements(elements)
        for weigh, send, update in zip(self.filters, self.senders, self.updates, strict=True):
            messages = send(x)[source] * (weigh(basis) * cutoff)
            x = x + update(torch.zeros_like(x).index_add_(0, target, messages) / 100)
        return self.head(x).sum()


class BagRecommender(nn.Module):
    """DLRM, whose features are bags of ids with their offsets."""

    def __init__(self, rows: list[int], width: int, mode: str, sparse: bool) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(count, width, mode=mode, sparse=sparse) for count in rows)
        self.bottom = perceptron(13, 512, 256, width)
        self.top = perceptron(width + (len(rows) + 1) ** 2, 1024, 512, 256, 1)

    def forward(self, dense: Tensor, bags: list[tuple[Tensor, Tensor]]) -> Any:
        own = self.bottom(dense)
        features = torch.stack([own, *(table(*bag) for table, bag in zip(self.tables, bags, strict=True))], 1)
        return self.top(torch.cat([own, (features @ features.mT).flatten(1) / 1000], 1)).squeeze(1)


class Pillars(nn.Module):
    """Pools each sweep's lidar points into the cells of an image that is `side` wide."""

    def __init__(self, width: int, side: int, sweeps: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU()) for inputs in (7, 2 * width)
        )
        self.head, self.side, self.sweeps = nn.Conv2d(width, 8, 3, 2), side, sweeps

    def forward(self, points: Tensor, sweep: Tensor) -> Any:
        in_view, side = (points[:, :2].abs() < 1).all(1), self.side
        points, sweep = points[in_view], sweep[in_view]
        # In float32 whatever the points are, so that a float64 run finds the same cells.
        row, column = ((points[:, :2].float() + 1) * (side / 2)).long().clamp_(max=side - 1).unbind(1)
        cells, cell = torch.unique((sweep * side + row) * side + column, return_inverse=True)

        def pooled(x: Tensor, reduce: str) -> Tensor:
            empty = x.new_zeros(len(cells), x.shape[1])
            return empty.scatter_reduce(0, cell[:, None].expand_as(x), x, reduce, include_self=False)

        x = self.first(torch.cat([points, points[:, :3] - pooled(points[:, :3], "mean")[cell]], 1))
        x = self.second(torch.cat([x, pooled(x, "amax")[cell]], 1))
        image = x.new_zeros(self.sweeps * side * side, x.shape[1])
        image[cells] = pooled(x, "amax")
        return self.head(image.view(self.sweeps, side, side, -1).permute(0, 3, 1, 2).contiguous())
