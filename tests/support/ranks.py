"""What each rank of `test_distributed.py` runs: a parallel step beside a plain one, with restride on for the first."""

import copy
import sys

import torch
import torch.distributed as dist
from harness import DEVICE, ids, rand
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import restride


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(12, 8), nn.Linear(16, 5)

    def forward(self, index):
        x = self.table(index)
        return self.layer(torch.cat([x, x.index_add(0, index, x)[index]], 1)).square().mean()


class GraphNetwork(Network):
    def __init__(self):
        from torch_geometric.nn import GATv2Conv

        super().__init__()
        self.layer = GATv2Conv(8, 4, 2)

    def forward(self, index):
        return self.layer(self.table.weight, index.view(2, -1)).square().mean()


def data_parallel(wrap, whole, network=Network):
    model, batches = network().to(DEVICE), [ids(12, 12) for _ in range(dist.get_world_size())]
    parallel = wrap(copy.deepcopy(model))
    for _ in range(3):
        model.zero_grad(), parallel.zero_grad()
        parallel(batches[dist.get_rank()]).backward()
        with restride.use(include=[]):
            torch.stack([model(batch) for batch in batches]).mean().backward()
        for got, want in zip(parallel.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(whole(got.grad), want.grad)


def ddp():
    data_parallel(nn.parallel.DistributedDataParallel, lambda grad: grad)


def geometric_ddp():
    data_parallel(nn.parallel.DistributedDataParallel, lambda grad: grad, GraphNetwork)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.table)
    return fully_shard(model)


def fsdp():
    data_parallel(sharded, lambda grad: grad.full_tensor())


def compiled(wrap):
    return lambda model: torch.compile(wrap(model))


def compiled_ddp():
    data_parallel(compiled(nn.parallel.DistributedDataParallel), lambda grad: grad)


def compiled_fsdp():
    data_parallel(compiled(sharded), lambda grad: grad.full_tensor())


def dtensor():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def step(x, index):
        y = torch.cat([x.index_select(0, index), x.gather(0, index[:, None].expand(6, 8))]).repeat(2, 1)
        return y, torch.cat([x, x * x]).square().sum() + y.detach().sum()

    mesh, x, index = init_device_mesh("cpu", (2,)), rand(6, 8).cpu().requires_grad_(), ids(6, 6).cpu()
    with restride.use(include=[]):
        want, loss = step(x, index)
        loss.backward()
    for placement in (Shard(0), Shard(1), Replicate()):
        spread = distribute_tensor(x.detach(), mesh, [placement]).requires_grad_()
        got, loss = step(spread, distribute_tensor(index, mesh, [Replicate()]))
        loss.backward()
        torch.testing.assert_close((got.full_tensor(), spread.grad.full_tensor()), (want, x.grad))


if __name__ == "__main__":
    torch.manual_seed(0)
    dist.init_process_group(sys.argv[1])
    for name in sys.argv[2:]:
        globals()[name]()
    dist.destroy_process_group()
