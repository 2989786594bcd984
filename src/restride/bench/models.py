"""Models with random weights and synthetic data. They need the `models` extra.

A step has no optimizer and no dropout, so it repeats. A `tiny` one is small enough for the interpreter.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import restride
from restride.bench.inputs import BF16, device, ids, rand, zipf
from restride.bench.networks import perceptron

PACKAGES = ("transformers", "torch_geometric")

Switch = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass
class Step:
    model: nn.Module
    forward: Callable[..., Tensor]  # takes the inputs, and gives a loss, or logits if the model is not in training
    inputs: tuple[Tensor, ...] = ()  # the floats among them, which a float64 run must cast
    deterministic: bool = False
    rewritten: Switch | None = None  # changes the model to call restride; the drop-in then stays off

    def __call__(self) -> Tensor:
        if not self.model.training:
            with torch.no_grad():
                return self.forward(*self.inputs)
        self.model.zero_grad(set_to_none=True)
        loss = self.forward(*self.inputs)
        loss.backward()
        return loss.detach()


def graph_network(kind: str, dtype: torch.dtype, tiny: bool, **options: int) -> Step:
    """Full-batch node classification on a graph like ogbn-arxiv: symmetric, unsorted, with hubs."""
    nodes, pairs, hidden = (60, 150, 8) if tiny else (169_343, 1_166_243, 256)
    edges = zipf(nodes, 2 * pairs, 0.65).view(2, pairs)
    edges, labels = torch.cat([edges, edges.flip(0)], dim=1), ids(40, nodes)
    with torch.device(device()):
        network = getattr(importlib.import_module("torch_geometric.nn.models"), kind)
        model = network(128, hidden, num_layers=3, out_channels=40, **options).to(device(), dtype)
    return Step(model, lambda x: _loss(model(x, edges), labels), (rand(nodes, 128, dtype=dtype),))


def fused_gcn(cached: bool, tiny: bool) -> Step:
    """The same GCN, whose layers propagate with `gather_reduce`. `cached` ones keep their graph and its sorts."""
    step = graph_network("GCN", torch.float32, tiny, cached=cached)
    layers: Any = step.model.convs
    sorted_once = cache(lambda edges, nodes: [restride.Segments(ids, nodes) for ids in edges])

    def propagate(edges: Tensor, x: Tensor, edge_weight: Tensor) -> Tensor:
        source, target = sorted_once(edges, len(x)) if cached else edges
        return restride.gather_reduce(x, source, target, len(x), edge_weight)

    @contextlib.contextmanager
    def rewritten() -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            for layer in layers:
                patches.enter_context(mock.patch.object(layer, "propagate", propagate))
            yield

    return replace(step, rewritten=rewritten)


def qwen3_moe(tiny: bool) -> Step:
    """Two layers of Qwen3-30B-A3B, with a vocabulary short enough that the head does not dominate."""
    batch, length, words = (2, 8, 64) if tiny else (4, 2048, 32_000)
    hidden, head, experts, chosen, width = (64, 8, 4, 2, 32) if tiny else (2048, 128, 128, 8, 768)
    shape = {"hidden_size": hidden, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": head}
    routing = {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": width}
    habits = {"norm_topk_prob": True, "use_cache": False, "experts_implementation": "eager"}
    model = _transformer("CausalLM", "qwen3_moe", vocab_size=words, num_hidden_layers=2, **shape, **routing, **habits)
    tokens = _tokens(words, batch, length)
    return Step(model, lambda: model(input_ids=tokens, labels=tokens).loss)


def llama_decode(batch: int, context: int, tiny: bool) -> Step:
    """Four layers of Llama-3-8B decode 16 given tokens."""
    words, hidden, width, steps = (64, 128, 128, 2) if tiny else (32_000, 4096, 14_336, 16)
    batch, context = (min(batch, 2), 4) if tiny else (batch, context)
    shape = {"hidden_size": hidden, "intermediate_size": width, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = _transformer(
        "CausalLM", "llama", vocab_size=words, num_hidden_layers=4, max_position_embeddings=4096, **shape
    )
    # cuDNN's attention would plan anew for each length of the cache.
    attention = partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    with torch.no_grad(), attention():
        cache = model.eval()(input_ids=_tokens(words, batch, context), use_cache=True, logits_to_keep=1).past_key_values
    prefilled, tokens = [(layer.keys, layer.values) for layer in cache.layers], _tokens(words, steps, batch, 1)

    def decode() -> Any:
        for layer, held in zip(cache.layers, prefilled, strict=True):
            layer.keys, layer.values = held
        with attention():
            return [model(input_ids=token, past_key_values=cache, use_cache=True).logits for token in tokens][-1]

    return Step(model, decode)


def swin_t(tiny: bool) -> Step:
    batch, side = (1, 56) if tiny else (64, 224)
    shape = {"embed_dim": 12, "depths": [2, 2], "num_heads": [3, 6]} if tiny else {}
    model = _transformer("ImageClassification", "swin", image_size=side, num_labels=1000, drop_path_rate=0.0, **shape)
    labels = ids(1000, batch)
    return Step(model, lambda x: _loss(model(pixel_values=x).logits, labels), (rand(batch, 3, side, side, dtype=BF16),))


def deberta_v2(tiny: bool) -> Step:
    """Four layers of deberta-v3-base, fine-tuned to classify."""
    batch, length, words, hidden = (1, 16, 64, 48) if tiny else (16, 512, 128_100, 768)
    shape = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "pooler_hidden_size": hidden}
    model = _transformer(
        "SequenceClassification",
        "deberta-v2",
        vocab_size=words,
        num_hidden_layers=4,
        num_attention_heads=12,
        relative_attention=True,
        position_buckets=length // 2,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        **shape,
    )
    tokens, labels = _tokens(words, batch, length), ids(2, batch)
    mask = torch.ones_like(tokens)

    def loss() -> Tensor:
        # Or its scripted helpers would be compiled in mid-run.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return _loss(model(input_ids=tokens, attention_mask=mask).logits, labels)

    return Step(model, loss)


class Recommender(nn.Module):
    """DLRM: embedding tables with dense gradients, their pairwise dot products, and two perceptrons."""

    def __init__(self, rows: list[int], width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(torch.randn(n, width) / width**0.5, False) for n in rows
        )
        self.pairs = torch.tril_indices(len(rows) + 1, len(rows) + 1, offset=-1)
        self.bottom = perceptron(13, 512, 256, width).append(nn.ReLU())
        self.top = perceptron(width + self.pairs.shape[1], 1024, 1024, 512, 256, 1)

    def forward(self, dense: Tensor, sparse: list[Tensor]) -> Any:
        own = self.bottom(dense)
        features = torch.stack([own, *(table(i) for table, i in zip(self.tables, sparse, strict=True))], dim=1)
        dots = torch.bmm(features, features.transpose(1, 2))
        return self.top(torch.cat([own, dots[:, self.pairs[0], self.pairs[1]]], dim=1)).squeeze(1)


def dlrm(tiny: bool) -> Step:
    """26 tables of 4 to a million rows, much as Criteo's, in fp32."""
    batch, width, most, tables = (16, 8, 100, 4) if tiny else (16_384, 128, 1_000_000, 26)
    rows = [round(4 * (most / 4) ** (place / (tables - 1))) for place in range(tables)]
    with torch.device(device()):
        model = Recommender(rows, width)
    sparse = [zipf(n, batch, 1.05) for n in rows]
    inputs = rand(batch, 13), ids(2, batch).float()
    return Step(model, lambda dense, clicks: binary_cross_entropy_with_logits(model(dense, sparse), clicks), inputs)


def _transformer(head: str, kind: str, **config: object) -> Any:
    transformers = importlib.import_module("transformers")
    with torch.device(device()):
        factory = getattr(transformers, f"AutoModelFor{head}")
        return factory.from_config(transformers.AutoConfig.for_model(kind, **config), dtype=BF16).train()


def _tokens(words: int, *shape: int) -> Tensor:
    return zipf(words, torch.Size(shape).numel(), 1.0).view(shape)


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels)


MODELS: dict[str, Callable[[bool], Step]] = {
    "gcn": partial(graph_network, "GCN", torch.float32),
    "sage_bf16": partial(graph_network, "GraphSAGE", BF16),
    "gat": partial(graph_network, "GAT", torch.float32, heads=4),
    "gcn_deterministic": lambda tiny: replace(graph_network("GCN", torch.float32, tiny), deterministic=True),
    "gcn_fused": partial(fused_gcn, False),
    "gcn_fused_cached": partial(fused_gcn, True),
    "dlrm": dlrm,
    "deberta_v2": deberta_v2,
    "swin_t": swin_t,
    "qwen3_moe": qwen3_moe,
    "llama_decode_b32": partial(llama_decode, 32, 2048),
    "llama_decode_b1": partial(llama_decode, 1, 128),
}
