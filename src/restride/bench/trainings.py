"""Training workloads: a network, a stream of synthetic batches, a loss and an optimizer.

All but those on a whole graph have new shapes at every step. A `tiny` one is small enough for the interpreter.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from restride.bench import by_hand, language, models, networks
from restride.bench.inputs import device, ids, rand, zipf
from restride.bench.networks import Layer, convolution

PACKAGES = ("torch_geometric",)

Batch = tuple[Any, ...]
Forward = Callable[..., Tensor]


@dataclass
class Training:
    model: nn.Module
    batch: Callable[[], Batch]
    loss: Callable[..., Tensor]  # takes the model, perhaps compiled, and then the batch
    autocast: bool = False  # to bf16
    compile_options: dict[str, Any] | None = None
    table_optimizer: Callable[..., torch.optim.Optimizer] | None = None  # for `model.tables`; the rest has Adam
    rewritten: Callable[[nn.Module], Forward] | None = None  # what restride's contender compiles instead of the model


def sampled(trimmed: bool, tiny: bool) -> Training:
    """GraphSAGE on neighbourhoods of a graph like ogbn-products: 1,024 seeds, and fan-outs of 15, 10 and 5."""
    population, seeds, width = (500, 4, 16) if tiny else (2_449_029, 1024, 256)
    ranges = [(8, 16), (16, 32), (32, 64)] if tiny else [(13_000, 15_000), (115_000, 135_000), (480_000, 560_000)]
    features, hop_sizes = rand(population, 100), [_sizes(*span) for span in ranges]

    def batch() -> Batch:
        edge_counts, node_counts, hops = [next(sizes) for sizes in hop_sizes], [seeds], []
        for count, new_share in zip(edge_counts, (0.97, 0.85, 0.6), strict=True):
            known, frontier, new = sum(node_counts), node_counts[-1], int(count * new_share)
            source = torch.where(_uniform(count) < new_share, known + _spread(new, count), _skewed(known + new, count))
            hops.append(torch.stack([source, known - frontier + _spread(frontier, count)]))
            node_counts.append(new)
        nodes = ids(population, sum(node_counts))
        return features, nodes, torch.cat(hops, 1), (node_counts, edge_counts) if trimmed else (), ids(48, seeds)

    def loss(model: Forward, features: Tensor, nodes: Tensor, edges: Tensor, hops: Any, labels: Tensor) -> Tensor:
        return cross_entropy(model(features[nodes], edges, hops=hops)[:seeds], labels)

    return Training(networks.NodeClassifier(convolution("SAGEConv"), 100, width, width, 48), batch, loss)


def whole_graph(layer: Layer, width: int, tiny: bool, weighted: bool = False, hub: bool = False) -> Training:
    """One graph of ogbn-arxiv's size, at every step. A `hub` is the target of half of its edges."""
    nodes, count, width = (40, 150, 16) if tiny else (169_343, 2_315_598, width)
    edges, weights = _skewed(nodes, 2 * count).view(2, count), [_uniform(count) / 14] if weighted else []
    if hub:
        edges[1, ::2] = 0
    batch = rand(nodes, 128), edges, *weights, ids(40, nodes)
    model = networks.NodeClassifier(layer, 128, width, width, 40)
    return Training(model, lambda: batch, partial(_supervised, cross_entropy))


def molecules(layer: Callable[[int], nn.Module], width: int, depth: int, tiny: bool) -> Training:
    """256 to a batch. Every call is small, so the step waits for the host."""
    count, width, depth = (4, 16, 1) if tiny else (256, width, depth)
    atom_counts, bond_counts = (_sizes(20, 60), _sizes(20, 60)) if tiny else (_sizes(5900, 7100), _sizes(6400, 7600))

    def batch() -> Batch:
        atoms, bonds = next(atom_counts), next(bond_counts)
        first = _spread(atoms, bonds)
        pairs = torch.stack([first, (first + 1 + ids(4, bonds)).clamp_(max=atoms - 1)])
        atom_kinds, bond_kinds = _skewed(12, 9 * atoms, 3).view(-1, 9), _skewed(5, 6 * bonds, 3).view(-1, 3)
        return atom_kinds, torch.cat([pairs, pairs.flip(0)], 1), bond_kinds, _spread(count, atoms), rand(count)

    return Training(networks.MoleculeRegressor(layer, width, depth, count), batch, partial(_supervised, mse_loss))


def forces(tiny: bool) -> Training:
    """32 structures of about 80 atoms. Forces are the energy's gradient, so the step has a double backward."""
    width, depth, neighbours, reach = (8, 1, 3, 5) if tiny else (128, 6, 50, 79)
    atom_counts = _sizes(8, 30) if tiny else _sizes(70 * 32, 90 * 32)

    def batch() -> Batch:
        atoms = next(atom_counts)
        target = _spread(atoms, atoms * neighbours - int(torch.randint(atoms, ())))
        source = (target + 1 + ids(reach, len(target))) % atoms
        return ids(80, atoms), 2 * rand(atoms, 3), source, target, rand(atoms, 3)

    def loss(model: Forward, elements: Tensor, positions: Tensor, source: Tensor, target: Tensor, want: Tensor) -> Any:
        positions = positions.detach().requires_grad_()
        [slopes] = torch.autograd.grad(model(elements, positions, source, target), positions, create_graph=True)
        return mse_loss(slopes, want)

    return Training(networks.SchNet(width, depth), batch, loss)


def lidar(tiny: bool) -> Training:
    """Four sweeps, whose points crowd around the sensor."""
    sweeps, point_counts = 4, _sizes(40, 90) if tiny else _sizes(680_000, 760_000)

    def batch() -> Batch:
        count = next(point_counts)
        radius, angle = torch.empty(count, device=device()).exponential_(7), _uniform(count) * math.tau
        points = torch.stack([radius * angle.cos(), radius * angle.sin(), rand(count), rand(count)], 1)
        return points, _spread(sweeps, count)

    model = networks.Pillars(8, 8, sweeps) if tiny else networks.Pillars(64, 468, sweeps)
    return Training(model, batch, lambda model, *batch: model(*batch).square().mean())


def bags(mode: str, optimizer: Callable[..., torch.optim.Optimizer], tiny: bool, sparse: bool = False) -> Training:
    """Tables of up to a million rows, and ragged bags of 2 to 100 ids on average."""
    samples, width = (8, 8) if tiny else (8192, 128)
    rows = [101, 11] if tiny else [1_000_003, 1_000_003, 200_003, 200_003, 50_021, 10_007, 1009, 101]
    lengths = (100, 27, 12, 10, 8, 6, 3, 2)[-len(rows) :]
    id_counts = [_sizes(samples * length - samples // 4, samples * length + samples // 4) for length in lengths]

    def feature(high: int, count: int) -> tuple[Tensor, Tensor]:
        offsets = torch.searchsorted(ids(samples, count).sort().values, _spread(samples, samples))
        return _skewed(high, count, 4), offsets

    def batch() -> Batch:
        return rand(samples, 13), list(map(feature, rows, map(next, id_counts))), rand(samples)

    with torch.device(device()):
        model = networks.BagRecommender(rows, width, mode, sparse)
    return Training(model, batch, partial(_supervised, mse_loss), table_optimizer=optimizer)


def next_words(experts: int, tiny: bool) -> Training:
    words, width, depth, shape = (50, 16, 1, (2, 8)) if tiny else (32_000, 1024, 2, (16, 1024))

    def batch() -> Batch:
        tokens = zipf(words, math.prod(shape), 1.0)
        return tokens.view(shape), tokens.roll(-1)

    return Training(language.model(words, width, depth, experts), batch, partial(_supervised, cross_entropy))


def clicks(tiny: bool) -> Training:
    """DLRM, with eight tables of ten to a million rows."""
    samples, width, rows = (
        (16, 8, [4, 100]) if tiny else (16_384, 128, [round(10 * 10 ** (5 * n / 7)) for n in range(8)])
    )
    with torch.device(device()):
        model = models.Recommender(rows, width)

    def batch() -> Batch:
        return rand(samples, 13), [zipf(count, samples, 1.05) for count in rows], rand(samples)

    return Training(model, batch, partial(_supervised, mse_loss), table_optimizer=torch.optim.SGD)


def _supervised(criterion: Forward, model: Forward, *batch: Any) -> Tensor:
    return criterion(model(*batch[:-1]), batch[-1])


def _sizes(low: int, high: int) -> Iterator[int]:
    """None comes twice until all have come."""
    while True:
        yield from (low + torch.randperm(high - low)).tolist()


def _uniform(count: int) -> Tensor:
    return torch.rand(count, device=device())


def _skewed(high: int, count: int, power: int = 2) -> Tensor:
    """A few ids are common. A prime spreads those over the range."""
    return (_uniform(count) ** power * high).long().clamp_(max=high - 1) * 7919 % high


def _spread(high: int, count: int) -> Tensor:
    """Ascending ids that cover the range evenly."""
    return torch.arange(count, device=device()) * high // count


def _bf16(build: Callable[[bool], Training]) -> Callable[[bool], Training]:
    return lambda tiny: replace(build(tiny), autocast=True)


def _compiled(build: Callable[[bool], Training], **options: bool) -> Callable[[bool], Training]:
    return lambda tiny: replace(build(tiny), compile_options=options)


def _by_hand(build: Callable[[bool], Training], layer: by_hand.Layer) -> Callable[[bool], Training]:
    return lambda tiny: replace(build(tiny), rewritten=partial(by_hand.classifier, layer))


TRAININGS: dict[str, Callable[[bool], Training]] = {
    "batches.sage": partial(sampled, False),
    "batches.sage_trimmed_bf16": _bf16(partial(sampled, True)),
    "batches.gine_bf16": _bf16(partial(molecules, networks.gine, 300, 5)),
    "batches.pna_bf16": _bf16(partial(molecules, networks.pna, 80, 4)),
    "batches.schnet_forces": forces,
    "batches.lidar": lidar,
    "bags.dense": partial(bags, "sum", torch.optim.SGD),
    "bags.sparse_adagrad": partial(bags, "mean", torch.optim.Adagrad, sparse=True),
    "graph.gatv2": partial(whole_graph, convolution("GATv2Conv", heads=4), 128),
    "graph.gatv2_hub": partial(whole_graph, convolution("GATv2Conv", heads=4), 128, hub=True),
    "graph.transformer": partial(whole_graph, convolution("TransformerConv", heads=4), 128),
    "compiled.gcn": _compiled(partial(whole_graph, convolution("GCNConv", normalize=False), 256, weighted=True)),
    "compiled.gat": _compiled(partial(whole_graph, convolution("GATConv", heads=4, add_self_loops=False), 256)),
    "compiled.plain_bf16": _compiled(_bf16(partial(whole_graph, networks.PlainConvolution, 256, weighted=True))),
    "compiled.sage_batches": _compiled(_bf16(partial(sampled, False)), dynamic=True),
    "compiled.transformer": _compiled(_bf16(partial(next_words, 0))),
    "compiled.experts": _compiled(_bf16(partial(next_words, 8))),
    "compiled.recommender": _compiled(_bf16(clicks)),
}
BY_HAND: dict[str, by_hand.Layer] = {
    "gcn": by_hand.gcn,
    "gat": by_hand.gat,
    "plain_bf16": by_hand.plain,
    "sage_batches": by_hand.sage,
}
TRAININGS |= {f"by_hand.{name}": _by_hand(TRAININGS[f"compiled.{name}"], layer) for name, layer in BY_HAND.items()}
