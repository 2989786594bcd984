"""Train a graph network written in plain PyTorch, without restride and then with it.

Without a GPU it runs a small graph under Triton's interpreter, which shows the results and not the speed.
"""

import os
import time

import torch
from torch import Tensor, nn

import restride

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
DEVICE, NODES, EDGES, WIDTH, STEPS = ("cuda", 170_000, 2_300_000, 256, 10) if ON_GPU else ("cpu", 50, 300, 16, 3)


def train(features: Tensor, edges: Tensor, labels: Tensor) -> tuple[float, float]:
    """The last loss, and the seconds that the last step took."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2)).to(DEVICE)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
    senders, receivers = edges
    degrees = receivers.bincount(minlength=NODES).clamp(min=1)[:, None]
    for _ in range(STEPS):
        start, x = time.perf_counter(), features
        for layer in layers:
            messages = layer(x).index_select(0, senders)
            x = (x + torch.zeros_like(x).index_add_(0, receivers, messages) / degrees).relu()
        loss = nn.functional.cross_entropy(x, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        last = loss.item()
    return last, time.perf_counter() - start


features = torch.randn(NODES, WIDTH, device=DEVICE)
data = features, torch.randint(NODES, (2, EDGES), device=DEVICE), features[:, :8].argmax(1)
stock_loss, stock_seconds = train(*data)

restride.enable()
with restride.record() as calls:
    loss, seconds = train(*data)

print(calls)
print(f"\nloss: {stock_loss:.5f} with PyTorch, {loss:.5f} with restride")
if ON_GPU:
    print(f"step: {stock_seconds * 1e3:.1f} ms with PyTorch, {seconds * 1e3:.1f} ms with restride")
