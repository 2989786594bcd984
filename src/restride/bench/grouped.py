"""Bags, segments, groups, counting and sparse tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import restride
from restride.bench.case import Case, stored
from restride.bench.inputs import BF16, F32, ids, perm, rand, zipf
from restride.bench.workloads import EDGES, NODES

BAGS, LOOKUPS, TABLE = 65_536, 2_000_000, 1_000_000
PEERS = ("eager", "compile")


def boundaries(members: Tensor, count: int) -> Tensor:
    return F.pad(members.bincount(minlength=count).cumsum(0), (1, 0))


def graph_ids(count: int = EDGES) -> Tensor:
    return zipf(NODES, count, 0.65)


def trained(case: Case) -> Case:
    """With the gradient of the first argument, which is then the result."""

    def stepped(call: Callable[..., Tensor], x: Tensor, *rest: Tensor) -> Tensor:
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(call(leaf, *rest[:-1]), leaf, rest[-1])[0]

    grad = torch.randn_like(case.call(*case.args))
    moved = (case.moved or stored([case.args, grad])) + stored([case.args, grad])
    own: dict[str, Callable[..., Tensor]] = {name: partial(stepped, call) for name, call in case.own.items()}
    return replace(case, call=partial(stepped, case.call), args=(*case.args, grad), moved=moved, sums=True, own=own)


def pooled(mode: str, *args: Tensor) -> Case:
    def call(table: Tensor, index: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
        return F.embedding_bag(index, table, starts, mode=mode, per_sample_weights=weights)

    return Case(call, args, sums=mode != "max", peers=PEERS)


def bag(mode: str, dtype: torch.dtype = F32, skew: float = 0, scale: int = 1) -> Case:
    """At a `scale`, there are so many times the rows, bags and ids. The rows are as much narrower, and weighted."""
    table, index = rand(scale * TABLE, 128 // scale, dtype=dtype), zipf(scale * TABLE, scale * LOOKUPS, 1.05)
    starts = boundaries(zipf(scale * BAGS, len(index), skew), scale * BAGS)[:-1]
    weights = [rand(len(index), dtype=dtype)] if scale > 1 else []
    moved = (len(index.unique()) + len(starts)) * stored(table[0]) + stored([index, starts, *weights])
    return replace(pooled(mode, table, index, starts, *weights), moved=moved)


def segments(reduce: str, x: Tensor, members: Tensor, count: int = NODES) -> Case:
    def reduced(x: Tensor, offsets: Tensor) -> Tensor:
        return torch.segment_reduce(x, reduce, offsets=offsets, initial=0)

    return Case(reduced, (x, boundaries(members, count)), sums=reduce != "max", peers=PEERS)


def unfused_softmax(x: Tensor, index: Tensor, size: int = NODES) -> Tensor:
    spread, zeros = index[:, None].expand(x.shape), x.new_zeros(size, x.shape[1])
    weights = (x - zeros.scatter_reduce(0, spread, x.detach(), "amax", include_self=False).index_select(0, index)).exp()
    return weights / zeros.index_add(0, index, weights).index_select(0, index)


def softmax(width: int, index: Tensor) -> Case:
    ours: Callable[..., Tensor] = partial(restride.scatter_softmax, dim=0, size=NODES)
    return Case(unfused_softmax, (rand(len(index), width), index), sums=True, peers=PEERS, own={"restride": ours})


def counted(call: Callable[[Tensor], Tensor], x: Tensor) -> Case:
    return Case(call, (x,), peers=PEERS)


def coo(values: Tensor, index: Tensor, *shape: int) -> Tensor:
    return torch.sparse_coo_tensor(index, values, shape, check_invariants=False)


def coalesced(index: Tensor, values: Tensor, *shape: int) -> Case:
    def call(values: Tensor, index: Tensor) -> Tensor:
        return coo(values, index, *shape).coalesce().values()

    return Case(call, (values, index), sums=True, peers=("eager",))


def added(table: Tensor, index: Tensor, values: Tensor, alpha: float = 1) -> Case:
    def call(table: Tensor, index: Tensor, values: Tensor) -> Tensor:
        return table.add_(coo(values, index, *table.shape), alpha=alpha)

    return Case(call, (table, index, values), sums=True, in_place=True, peers=("eager",))


def updated(count: int) -> Case:
    table, index, values = rand(TABLE, 128), zipf(TABLE, count, 1.05)[None], rand(count, 128)
    moved = stored([index, values]) + 2 * len(index.unique()) * stored(table[0])
    return replace(added(table, index, values, -0.5), moved=moved)


def random_matrix(layout: str, index: Tensor, *shape: int) -> Tensor:
    return coo(rand(index.shape[1]), index, *shape).coalesce().to_sparse(layout=getattr(torch, f"sparse_{layout}"))


def product(matrix: Tensor, x: Tensor) -> Case:
    forms = {form.dtype: form for form in (matrix, matrix.double())}
    return Case(lambda x: torch.sparse.mm(forms[x.dtype], x), (x,), sums=True, peers=("eager",))


def multiplied(layout: str, width: int, skew: float = 0.65) -> Case:
    index = torch.stack([zipf(NODES, EDGES, skew), ids(NODES, EDGES)])
    matrix, x = random_matrix(layout, index, NODES, NODES), rand(NODES, width)
    moved = 2 * stored(x) + stored(matrix.values()) + stored(index) // (1 if layout == "coo" else 2)
    return replace(product(matrix, x), moved=moved)


GROUPED: dict[str, Callable[[], Case]] = {
    "bag.sum": partial(bag, "sum"),
    "bag.mean_bf16": partial(bag, "mean", BF16),
    "bag.max": partial(bag, "max"),
    "bag.weighted_narrow": partial(bag, "sum", scale=4),
    "bag.long_tail": partial(bag, "sum", skew=0.8),
    "bag.sum_trained": lambda: trained(bag("sum")),
    "bag.mean_bf16_trained": lambda: trained(bag("mean", BF16)),
    "bag.max_trained": lambda: trained(bag("max")),
    "segment.sum": lambda: segments("sum", rand(EDGES, 128), graph_ids()),
    "segment.max_bf16": lambda: segments("max", rand(EDGES, 128, dtype=BF16), graph_ids()),
    "segment.narrow": lambda: segments("mean", rand(8 * EDGES, 4), graph_ids(8 * EDGES)),
    "segment.few_long": lambda: segments("mean", rand(2_000_000, 64), ids(32, 2_000_000), 32),
    "segment.sum_trained": lambda: trained(GROUPED["segment.sum"]()),
    "softmax.heads": lambda: softmax(8, graph_ids(4 * EDGES)),
    "softmax.heads_sorted": lambda: softmax(8, graph_ids(4 * EDGES).sort().values),
    "softmax.wide": lambda: softmax(64, graph_ids()),
    "softmax.heads_trained": lambda: trained(GROUPED["softmax.heads"]()),
    "count.bincount": lambda: counted(torch.bincount, graph_ids(8 * EDGES)),
    "count.bincount_hot": lambda: counted(torch.bincount, zipf(NODES, 8 * EDGES, 1.2)),
    "count.unique": lambda: counted(lambda index: index.unique(return_inverse=True)[1], ids(4_000_000, 8 * EDGES)),
    "segment.even": lambda: segments("sum", rand(16 * NODES, 128), perm(16 * NODES) // 16),
    "count.bincount_classes": lambda: counted(torch.bincount, ids(21, 8 * EDGES)),
    "count.unique_wide": lambda: counted(lambda index: index.unique(return_inverse=True)[1], ids(2**30, 8 * EDGES)),
    "count.nonzero": lambda: counted(torch.nonzero, ids(2, 128, 512, 512) > 0),
    "count.nonzero_flat": lambda: counted(torch.nonzero, ids(2, 32_000_000) > 0),
    "count.nonzero_few": lambda: counted(torch.nonzero, ids(100, 8192, 8192) == 0),
    "sparse.coalesce_rows": lambda: coalesced(zipf(TABLE, 800_000, 1.05)[None], rand(800_000, 128), TABLE, 128),
    "sparse.coalesce_edges": lambda: coalesced(ids(NODES, 2, EDGES), rand(EDGES), NODES, NODES),
    "sparse.mm_csr_even": partial(multiplied, "csr", 128, 0),
    "sparse.add": partial(updated, 800_000),
    **{f"sparse.mm_{layout}_{n}": partial(multiplied, layout, n) for layout in ("coo", "csr") for n in (32, 256)},
    **{f"sparse.mm_{own}_trained": lambda own=own: trained(multiplied(own, 256)) for own in ("coo", "csr")},
}
