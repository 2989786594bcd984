"""Train PyTorch Geometric's own layers on Zachary's karate club, without restride and then with it.

The graph is from W. W. Zachary, "An Information Flow Model for Conflict and Fission in Small Groups" (1977), and ships
with PyTorch Geometric. Its 156 edges are far too few to gain, so `min_bytes=0` asks for fusion. This shows the results.
"""

import os

import torch
from torch import Tensor, nn

import restride

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before PyTorch Geometric imports Triton

from torch_geometric.datasets import KarateClub
from torch_geometric.nn import GATv2Conv, GCNConv

DEVICE, STEPS = ("cuda", 100) if torch.cuda.is_available() else ("cpu", 6)
club = KarateClub()[0].to(DEVICE)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GCNConv(34, 16), GATv2Conv(16, 4)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        return self.second(self.first(x, edges).tanh(), edges)


def train() -> tuple[float, float]:
    """On one labelled member of each of four communities. Gives the last loss, and the accuracy on all 34."""
    torch.manual_seed(0)
    model = Network().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(STEPS):
        logits = model(club.x, club.edge_index)
        loss = nn.functional.cross_entropy(logits[club.train_mask], club.y[club.train_mask])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item(), (logits.argmax(1) == club.y).float().mean().item()


stock = train()

restride.enable(min_bytes=0)
with restride.record() as calls:
    fused = train()

print(calls, end="\n\n")
for name, (loss, accuracy) in {"PyTorch": stock, "restride": fused}.items():
    print(f"with {name}: loss {loss:.5f}, accuracy {accuracy:.1%}")
