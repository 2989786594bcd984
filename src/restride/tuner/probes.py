"""What `restride tune` times. None is a benchmark workload, so a tuned rule cannot be fitted to those."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from restride.bench.case import Case
from restride.bench.inputs import BF16, F16, U8, ids, rand, zipf
from restride.integrations.force import forced
from restride.integrations.twins import twin

ROW_BYTES = 1024  # 256 fp32 features


def _direct(name: str, *args: Any, **keyword: Any) -> Case:
    reference = partial(twin(name), **keyword)
    return Case(partial(forced, name, **keyword), args, sums=name == "index_add", reference=reference)


def _contiguous(view: Tensor) -> Case:
    return _direct("clone", view, memory_format=torch.contiguous_format)


def _added(rows: int, width: int, index: Tensor, dtype: torch.dtype = torch.float32) -> Case:
    return _direct("index_add", rand(rows, width, dtype=dtype), 0, index, rand(len(index), width, dtype=dtype))


# For each tile rule, calls of the schedules that follow it. Each moves about n MiB.
TILES: dict[str, Callable[[int], list[Case]]] = {
    "vectors": lambda n: [
        _contiguous(rand(n, 224, 24, 96, dtype=BF16).transpose(1, 2)),
        _direct("cat", [rand(n * 400, width) for width in (448, 192)], 1),
        _direct("repeat", rand(n * 40, 1536), [1, 4]),
        _added(n * 1000, 24, ids(n * 1000, n * 8000)),
    ],
    "scalars": lambda n: [
        _contiguous(rand(n * 260, 1003)[:, 1:-1]),
        _direct("cat", [rand(n * 2600, width) for width in (21, 70, 9)], 1),
        _direct("index_select", rand(n * 500, 75), 0, ids(n * 500, n * 3500)),
    ],
    "gathers": lambda n: [
        _direct("take", rand(n * 20_000), ids(n * 20_000, n * 100_000)),
        _direct("gather", rand(n * 10_000, 12), 1, ids(12, n * 10_000, 9)),
        _direct("gather", rand(n * 8, 50_000, dtype=BF16), 1, ids(50_000, n * 8, 10_000)),
    ],
    "rows": lambda n: [
        _direct("index_select", rand(n * 400, 1536, dtype=BF16), 0, ids(n * 400, n * 340)),
        _direct("index_select", rand(n * 8000, 32), 0, ids(n * 8000, n * 8000)),
        _direct("index_select", rand(n * 600, 384), 0, ids(n * 600, n * 3000)),
        _direct("repeat", rand(n * 40, 2048), [3, 1]),
    ],
    "transposing": lambda n: [
        _contiguous(rand(n * 48, 5120).T),
        _contiguous(rand(n, 320, 40, 40, dtype=F16).permute(0, 2, 3, 1)),
        _contiguous(rand(n * 96 + 1, 5003, dtype=BF16).T),
        _contiguous(rand(n, 1000, 1008, dtype=U8).mT),
    ],
    "staged": lambda n: [
        _direct("gather", rand(n * 256, 1000), 1, ids(1000, n * 256, 1000)),
        _direct("index_select", rand(n * 256, 2048, dtype=BF16), 1, ids(2048, 2048)),
        _direct("gather", rand(n * 16, 128, 192, dtype=F16), 1, ids(128, n * 16, 128, 192)),
    ],
    "segments": lambda n: [
        _added(n * 3000, 96, ids(n * 3000, n * 9000)),
        _added(n * 50, 4096, zipf(n * 50, n * 250), BF16),
    ],
}

# For each threshold, calls on some rows of a table, and as many ids. Each input counts as the table's bytes.
SIZES: dict[str, list[Callable[[Tensor, Tensor], Tensor]]] = {
    "min_bytes": [
        lambda table, index: table.T.contiguous(),
        lambda table, index: table.index_select(0, index),
        lambda table, index: table.gather(0, index[:, None].expand(table.shape)),
        lambda table, index: table.index_add(0, index, table),
        lambda table, index: table[:, ::4].repeat(1, 4),
        lambda table, index: torch.cat(table.chunk(2, 1)[::-1], 1),
        lambda table, index: table.roll(3, 1),
    ],
    "min_bytes_per_input": [
        lambda table, index: torch.cat([table] * 8, 1),
        lambda table, index: torch.cat([table.T] * 8),
        lambda table, index: torch.stack([table[: len(table) // 2]] * 24, 2),  # narrow inputs count double
        lambda table, index: torch.cat([table[:, 1:]] * 24, 1),
    ],
}
