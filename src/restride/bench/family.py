"""A workload or two for each remaining way of moving data, named `family.case` like the others."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from restride.bench.case import Case, stored
from restride.bench.inputs import BF16, F16, F32, U8, ids, perm, rand, zipf
from restride.bench.pairs import channels_last
from restride.bench.workloads import concat, on


def by_mask(x: Tensor, axes: int, percent: int) -> Case:
    mask = ids(100, *x.shape[:axes]) < percent
    # Rows that fill whole sectors need not be read unless they are chosen.
    moved = None if x[(0,) * axes].nbytes < 32 else stored(mask) + 2 * x[mask].nbytes
    return Case(lambda x, mask: x[mask], (x, mask), moved)


def unpack(x: Tensor, mask: Tensor) -> Case:
    wide = mask.expand(x.shape)
    source = rand(int(wide.count_nonzero()), dtype=x.dtype)
    moved = stored(mask) + 2 * stored(x)
    return Case(lambda x, mask, source: x.masked_scatter(mask, source), (x, wide, source), moved)


def by_counts(x: Tensor, runs: Tensor) -> Case:
    return on(
        lambda x, counts: x.repeat_interleave(counts, 0, output_size=len(runs)), x, runs.bincount(minlength=len(x))
    )


def padded(x: Tensor, amount: int, mode: str) -> Case:
    return on(lambda x: F.pad(x, (amount,) * 4, mode), x)


def pad_gradient(x: Tensor, amount: int, kind: str) -> Case:
    backward = getattr(torch.ops.aten, f"{kind}_pad2d_backward")
    grad = torch.randn_like(F.pad(x, (amount,) * 4))
    return replace(on(lambda x, grad: backward(grad, x, [amount] * 4), x, grad), moved=stored([x, grad]), sums=True)


def stacked(count: int, dtype: torch.dtype, *row: int) -> Case:
    rows = (1 << 27) // (count * dtype.itemsize * torch.Size(row).numel())
    return concat(partial(torch.cat, dim=1), [rand(rows, *row, dtype=dtype) for _ in range(count)])


def permuted(x: Tensor, *order: int) -> Case:
    return on(lambda x: x.permute(order).contiguous(), x)


FAMILY: dict[str, Callable[[], Case]] = {
    "read.take": lambda: on(torch.take, rand(2048, 2048).T, ids(2048 * 2048, 16_000_000)),
    "read.apart": lambda: on(lambda x, i, j: x[i, :, j], rand(256, 8, 512, 64, dtype=BF16), *shuffled_pairs(256, 512)),
    "mask.elements": lambda: by_mask(rand(8192, 4096), 2, 50),
    "mask.sparse": lambda: by_mask(rand(8192, 8192, dtype=F16), 2, 1),
    "mask.points": lambda: by_mask(rand(12_000_000, 3), 1, 70),
    "mask.tokens": lambda: by_mask(rand(64, 2048, 4096, dtype=BF16), 2, 60),
    "mask.scatter": lambda: unpack(rand(8192, 4096), ids(2, 8192, 4096) > 0),
    "mask.scatter_tokens": lambda: unpack(rand(8, 2048, 4096, dtype=BF16), ids(4, 8, 2048, 1) == 0),
    "join.stack_3": lambda: stacked(3, U8, 1),
    "join.stack_8": lambda: stacked(8, F16, 1),
    "join.stack_24": lambda: stacked(24, F32, 1),
    "join.fields": lambda: stacked(26, F16, 10),
    "join.columns": lambda: concat(torch.column_stack, [rand(4_000_000), rand(4_000_000, 6), rand(4_000_000)]),
    "join.channels_last": lambda: concat(
        torch.cat, [channels_last(rand(64, n, 56, 56, dtype=F16)) for n in (256, 3, 61)], 1
    ),
    "counts.rows": lambda: by_counts(rand(100_000, 64), ids(100_000, 1_000_000)),
    "counts.short": lambda: by_counts(rand(4_000_000), ids(4_000_000, 16_000_000)),
    "counts.long": lambda: by_counts(rand(16_000), ids(16_000, 16_000_000)),
    "counts.skewed": lambda: by_counts(rand(100_000), zipf(100_000, 16_000_000)),
    "reorder.rot90": lambda: on(lambda x: x.rot90(1, (2, 3)), rand(32, 3, 512, 1024)),
    "reorder.flip_pixels": lambda: on(lambda x: x.flip(2), rand(64, 720, 1280, 3, dtype=U8)),
    "reorder.pixel_shuffle": lambda: on(lambda x: F.pixel_shuffle(x, 2), rand(16, 256, 128, 128, dtype=F16)),
    "reorder.pixel_unshuffle": lambda: on(lambda x: F.pixel_unshuffle(x, 2), rand(16, 64, 256, 256, dtype=F16)),
    "reorder.channel_shuffle": lambda: on(lambda x: F.channel_shuffle(x, 2), rand(512, 116, 28, 28, dtype=F16)),
    "pad.reflect": lambda: padded(rand(16, 64, 256, 256, dtype=F16), 3, "reflect"),
    "pad.replicate": lambda: padded(rand(8, 64, 256, 256), 1, "replicate"),
    "pad.circular": lambda: padded(rand(8, 64, 256, 256), 2, "circular"),
    "pad.reflect_backward": lambda: pad_gradient(rand(16, 64, 256, 256, dtype=F16), 3, "reflection"),
    "pad.replicate_backward": lambda: pad_gradient(rand(8, 64, 256, 256), 1, "replication"),
    "pad.replicate_backward_wide": lambda: pad_gradient(rand(8, 64, 256, 256), 16, "replication"),
    "clone.to_planes": lambda: permuted(rand(64, 720, 1280, 3, dtype=U8), 0, 3, 1, 2),
    "clone.to_pixels": lambda: permuted(rand(64, 3, 720, 1280, dtype=U8), 0, 2, 3, 1),
    "clone.turn_pixels": lambda: permuted(rand(64, 720, 1280, 3, dtype=U8), 0, 2, 1, 3),
    "clone.patches": lambda: permuted(rand(256, 3, 14, 16, 14, 16, dtype=F16), 0, 2, 4, 3, 5, 1),
    "clone.short_axes": lambda: permuted(rand(*[6] * 10, dtype=F16), *reversed(range(10))),
}


def shuffled_pairs(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    pairs = perm(rows * columns)
    return pairs // columns, pairs % columns
