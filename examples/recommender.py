"""A recommender with ragged bags of ids and sparse gradients, trained with and without restride.

Without a GPU it runs a few samples under Triton's interpreter.
"""

import os
import time

import torch
from torch import Tensor, nn

import restride

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
DEVICE, ITEMS, USERS, WIDTH, STEPS = ("cuda", 1_000_000, 8192, 128, 30) if ON_GPU else ("cpu", 40, 4, 8, 1)


def batch() -> tuple[Tensor, Tensor, Tensor]:
    """Each user's history, of up to 100 items among which a few are very popular, and whether they clicked."""
    lengths = torch.randint(1, 100 if ON_GPU else 9, (USERS,), device=DEVICE)
    items = (torch.rand(int(lengths.sum()), device=DEVICE) ** 4 * ITEMS).long()
    starts = lengths.cumsum(0) - lengths
    return items, starts, (items[starts] % 2).float()


def train() -> tuple[float, float]:
    """The last loss, and the last step's milliseconds."""
    torch.manual_seed(0)
    table, head = nn.EmbeddingBag(ITEMS, WIDTH, sparse=True, device=DEVICE), nn.Linear(WIDTH, 1, device=DEVICE)
    optimizer = torch.optim.Adagrad([{"params": part.parameters()} for part in (table, head)], 0.05, foreach=False)
    for _ in range(STEPS):
        items, starts, clicked = batch()
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(head(table(items, starts))[:, 0], clicked)
        loss.backward()
        optimizer.step()
        torch.get_device_module(DEVICE).synchronize()
    milliseconds = (time.perf_counter() - start) * 1e3
    return loss.item(), milliseconds


torch.sparse.check_sparse_tensor_invariants.disable()
print("PyTorch:  loss {:.4f}, {:.1f} ms a step".format(*train()))
# A size of 0 serves every call, and waits for its kernels, which so short a run would otherwise never meet.
with restride.use(min_bytes=0), restride.record() as calls:
    print("restride: loss {:.4f}, {:.1f} ms a step".format(*train()))
print(calls)
