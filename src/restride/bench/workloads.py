"""The workloads, named `family.case`. The family `small` is timed by the wall clock."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from restride.bench.case import Case, stored
from restride.bench.inputs import BF16, F16, F32, device, ids, perm, rand, selected, zipf

NODES, EDGES = 169_343, 2_315_598  # the size of ogbn-arxiv, both directions


def select(x: Tensor, dim: int, index: Tensor) -> Case:
    return Case(lambda x, i: x.index_select(dim, i), (x, index), selected(x, dim, index))


def gather(x: Tensor, dim: int, index: Tensor) -> Case:
    return Case(lambda x, i: x.gather(dim, i), (x, index))


def add(x: Tensor, dim: int, index: Tensor, deterministic: bool = False) -> Case:
    shape = list(x.shape)
    shape[dim] = len(index)
    args = (x, index, rand(*shape, dtype=x.dtype))
    return Case(lambda x, i, s: x.index_add(dim, i, s), args, None, deterministic, sums=True)


def aggregate(x: Tensor, index: Tensor, how: str, deterministic: bool = False) -> Case:
    """Graph message passing: a 1-D index broadcast over the feature axis."""

    def call(x: Tensor, i: Tensor, s: Tensor) -> Tensor:
        wide = i[:, None].expand_as(s)
        if how == "sum":
            return x.scatter_add(0, wide, s)
        return x.scatter_reduce(0, wide, s, how, include_self=False)

    args = (x, index, rand(len(index), x.shape[1], dtype=x.dtype))
    return Case(call, args, None, deterministic, sums=how in ("sum", "mean"))


def scatter_add(x: Tensor, dim: int, index: Tensor) -> Case:
    args = (x, index, rand(*index.shape, dtype=x.dtype))
    return Case(lambda x, i, s: x.scatter_add(dim, i, s), args, sums=True)


def accumulate(x: Tensor, index: Tensor) -> Case:
    args = (x, index, rand(len(index), *x.shape[1:], dtype=x.dtype))
    return Case(lambda x, i, s: x.index_put((i,), s, accumulate=True), args, sums=True)


def embedding_grad(rows: int, width: int, index: Tensor, dtype: torch.dtype) -> Case:
    backward = torch.ops.aten.embedding_dense_backward
    args = (rand(len(index), width, dtype=dtype), index)
    return Case(lambda g, i: backward(g, i, rows, -1, False), args, sums=True)


def put_rows(x: Tensor, index: Tensor) -> Case:
    src = rand(len(index), *x.shape[1:], dtype=x.dtype)
    return Case(lambda x, i, s: x.index_put_((i,), s), (x, index, src), 2 * stored(src) + stored(index), in_place=True)


def rows_by_brackets(x: Tensor, index: Tensor) -> Case:
    return Case(lambda x, i: x[i], (x, index), selected(x, 0, index))


def repeat(x: Tensor, *times: int) -> Case:
    return Case(lambda x: x.repeat(*times), (x,))


def concat(op: Callable[..., Tensor], parts: list[Tensor], *dim: int) -> Case:
    return Case(lambda parts: op(parts, *dim), (parts,))


def on(fn: Callable[..., Tensor], *args: Tensor) -> Case:
    return Case(fn, args)


def relative_positions(n: int) -> Tensor:
    at = torch.arange(n, device=device())
    return (at[:, None] - at[None, :] + n // 2).clamp(0, n - 1)


def ragged(count: int, most: int, width: int) -> list[Tensor]:
    return [rand(n, width) for n in (ids(most, count) + 1).tolist()]


WORKLOADS: dict[str, Callable[[], Case]] = {
    "gather.last_axis": lambda: gather(rand(8192, 4096), 1, ids(4096, 8192, 4096)),
    "gather.first_axis": lambda: gather(rand(4096, 8192), 0, ids(4096, 4096, 8192)),
    "gather.rank4_middle": lambda: gather(rand(32, 16, 256, 256, dtype=F16), 2, ids(256, 32, 16, 256, 256)),
    "gather.relative_attention": lambda: gather(
        rand(384, 512, 512, dtype=BF16), 2, relative_positions(512).expand(384, -1, -1)
    ),
    "gather.graph_rows": lambda: gather(rand(NODES, 256), 0, ids(NODES, EDGES, 1).expand(-1, 256)),
    "gather.token_shuffle": lambda: gather(
        rand(256, 196, 1024, dtype=BF16), 1, rand(256, 196).argsort(1)[..., None].expand(-1, -1, 1024)
    ),
    "index_select.embedding": lambda: select(rand(128_256, 4096, dtype=BF16), 0, ids(128_256, 32_768)),
    "index_select.graph_rows": lambda: select(rand(NODES, 256), 0, ids(NODES, EDGES)),
    "index_select.narrow_rows": lambda: select(rand(2_000_000, 16), 0, ids(2_000_000, 4_000_000)),
    "index_select.odd_rows": lambda: select(rand(NODES, 47), 0, ids(NODES, EDGES)),
    "index_select.last_axis": lambda: select(rand(8192, 8192, dtype=BF16), 1, perm(8192)),
    "index_select.kv_evict": lambda: select(rand(32, 8, 4096, 128, dtype=BF16), 2, perm(4096)[:2048].sort().values),
    "index_select.beam_reorder": lambda: select(rand(64, 8, 2048, 128, dtype=BF16), 0, perm(64)),
    "index_add.graph_uniform": lambda: add(rand(NODES, 256), 0, ids(NODES, EDGES)),
    "index_add.graph_skewed": lambda: add(rand(NODES, 256), 0, zipf(NODES, EDGES)),
    "index_add.graph_skewed_bf16": lambda: add(rand(NODES, 256, dtype=BF16), 0, zipf(NODES, EDGES)),
    "index_add.graph_deterministic": lambda: add(rand(NODES, 256), 0, zipf(NODES, EDGES), True),
    "index_add.moe_combine": lambda: add(rand(8192, 4096, dtype=BF16), 0, perm(32_768) % 8192),
    "index_add.narrow_rows": lambda: add(rand(500_000, 16), 0, ids(500_000, 4_000_000)),
    "index_add.last_axis": lambda: add(rand(8192, 4096), 1, ids(4096, 4096)),
    "index_add.middle_axis": lambda: add(rand(64, 2048, 256, dtype=F16), 1, ids(2048, 4096)),
    "repeat.matrix": lambda: repeat(rand(4096, 1024), 4, 4),
    "repeat.row": lambda: repeat(rand(1, 4096, dtype=BF16), 32_768, 1),
    "repeat.kv_heads": lambda: repeat(rand(16, 8, 1, 2048, 128, dtype=BF16), 1, 1, 4, 1, 1),
    "repeat.points": lambda: repeat(rand(2_000_000, 3), 1, 8),
    "repeat.mask": lambda: repeat(rand(32, 1, 512, 512) > 0, 1, 32, 1, 1),
    "cat.vstack_large": lambda: concat(torch.vstack, [rand(4096, 4096) for _ in range(4)]),
    "cat.vstack_ragged": lambda: concat(torch.vstack, ragged(512, 1000, 127)),
    "cat.vstack_transposed": lambda: concat(torch.vstack, [rand(4096, 4096, dtype=F16).T for _ in range(4)]),
    "cat.kv_append": lambda: concat(
        torch.cat, [rand(32, 8, 4095, 128, dtype=BF16), rand(32, 8, 1, 128, dtype=BF16)], 2
    ),
    "cat.rotate_half": lambda: concat(torch.cat, list(rand(8, 32, 2048, 128, dtype=BF16).chunk(2, -1))[::-1], -1),
    "cat.odd_features": lambda: concat(torch.cat, [rand(500_000, n) for n in (13, 64, 3, 47)], 1),
    "cat.stack_last": lambda: concat(torch.stack, [rand(4096, 8192, dtype=BF16) for _ in range(2)], -1),
    "scatter.graph_sum": lambda: aggregate(rand(NODES, 256), zipf(NODES, EDGES, 0.7), "sum"),
    "scatter.graph_sum_bf16": lambda: aggregate(rand(NODES, 256, dtype=BF16), zipf(NODES, EDGES, 0.7), "sum"),
    "scatter.graph_sum_deterministic": lambda: aggregate(rand(NODES, 256), zipf(NODES, EDGES, 0.7), "sum", True),
    "scatter.graph_max": lambda: aggregate(rand(NODES, 256), zipf(NODES, EDGES, 0.7), "amax"),
    "scatter.graph_mean": lambda: aggregate(rand(NODES, 256), zipf(NODES, EDGES, 0.7), "mean"),
    "scatter.gather_backward": lambda: scatter_add(rand(8192, 4096), 1, ids(4096, 8192, 4096)),
    "scatter.relative_attention_backward": lambda: scatter_add(
        rand(384, 512, 512, dtype=BF16), 2, relative_positions(512).expand(384, -1, -1)
    ),
    "scatter.few_bins": lambda: scatter_add(rand(64), 0, ids(64, 16_000_000)),
    "scatter.unsort": lambda: on(
        lambda x, i, s: x.scatter(1, i, s), rand(8192, 4096), rand(8192, 4096).argsort(1), rand(8192, 4096)
    ),
    "index.rows": lambda: rows_by_brackets(rand(16_384, 4096, dtype=BF16), ids(16_384, 32_768)),
    "index.pairs": lambda: on(
        lambda x, i, j: x[:, i, j], rand(65_536, 27, 27), *torch.tril_indices(27, 27, -1, device=device())
    ),
    "index.put_rows": lambda: put_rows(rand(262_144, 8, 128, dtype=BF16), perm(262_144)[:65_536]),
    "index.accumulate_uniform": lambda: accumulate(rand(NODES, 128), ids(NODES, EDGES)),
    "index.accumulate_skewed": lambda: accumulate(rand(NODES, 128), zipf(NODES, EDGES)),
    "index.embedding_backward": lambda: embedding_grad(50_257, 2048, zipf(50_257, 65_536), BF16),
    "index.embedding_backward_narrow": lambda: embedding_grad(1_000_000, 64, zipf(1_000_000, 1_000_000), F32),
    "layout.transpose": lambda: on(lambda x: x.T.contiguous(), rand(8192, 8192, dtype=BF16)),
    "layout.channels_last": lambda: on(
        lambda x: x.contiguous(memory_format=torch.channels_last), rand(128, 256, 56, 56, dtype=F16)
    ),
    "layout.attention_heads": lambda: on(lambda x: x.transpose(1, 2).contiguous(), rand(8, 4096, 32, 128, dtype=BF16)),
    "layout.interleave_heads": lambda: on(lambda x: x.repeat_interleave(4, 1), rand(16, 8, 2048, 128, dtype=BF16)),
    "layout.flip": lambda: on(lambda x: x.flip(-1), rand(64, 3, 1024, 1024, dtype=F16)),
    "layout.roll": lambda: on(lambda x: x.roll((-3, -3), (1, 2)), rand(256, 56, 56, 96, dtype=BF16)),
    "layout.pad": lambda: on(lambda x: F.pad(x, (1, 1, 1, 1)), rand(64, 128, 112, 112, dtype=F16)),
    "small.gather": lambda: gather(rand(32, 1000), 1, ids(1000, 32, 1)),
    "small.index_select": lambda: select(rand(1000, 256), 0, ids(1000, 32)),
    "small.index_add": lambda: add(rand(100, 64), 0, ids(100, 200)),
    "small.repeat": lambda: repeat(rand(8, 64), 4, 2),
    "small.vstack": lambda: concat(torch.vstack, [rand(4, 64) for _ in range(3)]),
    "small.vstack_many": lambda: concat(torch.vstack, [rand(1, 64) for _ in range(1000)]),
    "small.contiguous": lambda: on(lambda x: x.T.contiguous(), rand(32, 64)),
}
