"""A small language model in plain PyTorch, dense or with experts, whose shapes a compiler can hold still."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, one_hot, scaled_dot_product_attention

from restride.bench.networks import perceptron

HEADS, CHOSEN, ROOM = 8, 2, 1.25  # experts for each token; an expert's places, over its even share


class Experts(nn.Module):
    """Each has so many places, and drops the tokens beyond them."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.up = nn.Parameter(torch.randn(count, width, 2 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, 2 * width, width) / width**0.5)

    def forward(self, x: Tensor) -> Tensor:
        tokens, count = x.flatten(0, 1), len(self.up)
        places = int(ROOM * CHOSEN * len(tokens) / count)
        gates, experts = (one.flatten() for one in self.router(tokens).softmax(1).topk(CHOSEN))
        turns = one_hot(experts, count).T.cumsum(1).gather(0, experts[None])[0] - 1
        slots = (experts * places + turns).where(turns < places, count * places)  # the last takes all that are dropped
        owners = slots.new_zeros(count * places + 1).scatter(
            0, slots, torch.arange(len(slots), device=x.device) // CHOSEN
        )
        owners, gates = owners[:-1], gates.new_zeros(count * places + 1).scatter(0, slots, gates)[:-1]
        results = (gelu(tokens[owners].view(count, places, -1) @ self.up) @ self.down).flatten(0, 1)
        total = results.new_zeros(tokens.shape).index_add(0, owners, results * gates[:, None].to(results.dtype))
        return total.view_as(x)


class Block(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.before, self.after = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mixer = Experts(width, experts) if experts else perceptron(width, 4 * width, width, activation=nn.GELU)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.before(self.norms[0](x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.after(scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return cast(Tensor, x + self.mixer(self.norms[1](x)))


def model(words: int, width: int, depth: int, experts: int) -> nn.Module:
    blocks = (Block(width, experts) for _ in range(depth))
    return nn.Sequential(
        nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, words), nn.Flatten(0, 1)
    )
