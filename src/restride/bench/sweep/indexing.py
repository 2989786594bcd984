"""Drawn cases of the reads, scatters and moves."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from restride.bench.case import Case
from restride.bench.inputs import ids, rand
from restride.bench.sweep.draws import DTYPES, Draw
from restride.bench.workloads import concat, on


def _read(call: Callable[[Tensor, int, Tensor], Tensor], per_element: bool, draw: Draw) -> Case:
    return on(lambda x, index: call(x, draw.dim, index), draw.data(*draw.table), draw.ids(per_element))


def _update(method: str, per_element: bool, draw: Draw) -> Case:
    dtype, dim, index = DTYPES[draw.dtype], draw.dim, draw.ids(per_element)
    base, source = rand(*draw.table, dtype=dtype), draw.data(*draw.entries)
    if method in ("index_copy", "scatter"):  # entries that collide are equal, so that any may win
        source.copy_(rand(*draw.table, dtype=dtype).gather(dim, index if per_element else draw.spread(index)))

    def call(base: Tensor, index: Tensor, source: Tensor) -> Tensor:
        update: Callable[..., Tensor] = getattr(base, method + "_" * draw.in_place)
        if method == "index_put":
            return update((index,), source, accumulate=True)
        if method == "scatter_reduce":
            return update(dim, draw.spread(index), source, "amax", include_self=False)
        return update(dim, index, source)

    sums = dtype.is_floating_point and method in ("index_add", "scatter_add", "index_put")
    return Case(call, (base, index, source), None, draw.deterministic, sums, draw.in_place)


def _embedding_backward(draw: Draw) -> Case:
    rows = draw.table[0]

    def call(grad: Tensor, index: Tensor) -> Tensor:
        return cast(Tensor, torch.ops.aten.embedding_dense_backward(grad, index, rows, -1, False))

    return Case(call, (draw.data(*draw.entries), draw.ids()), sums=True)


def _contiguous(draw: Draw) -> Case:
    """Two neighbouring axes of three change places."""
    middle = min(draw.parts**2, draw.rows)
    x = draw.data(draw.rows // middle * middle, draw.width).unflatten(0, (-1, middle))
    return on(lambda x: x.clone(memory_format=torch.contiguous_format), x.transpose(draw.dim, draw.dim + 1))


INDEXED: dict[str, Callable[[Draw], Case]] = {
    "gather": partial(_read, torch.gather, True),
    "index_select": partial(_read, torch.index_select, False),
    "index": partial(_read, lambda x, dim, index: x[:, index] if dim else x[index], False),
    "index_add": partial(_update, "index_add", False),
    "index_copy": partial(_update, "index_copy", False),
    "index_put": partial(_update, "index_put", False),
    "scatter": partial(_update, "scatter", True),
    "scatter_add": partial(_update, "scatter_add", True),
    "scatter_reduce": partial(_update, "scatter_reduce", False),
    "embedding_backward": _embedding_backward,
}
OPERATORS: dict[str, Callable[[Draw], Case]] = INDEXED | {
    "masked_select": lambda d: on(torch.masked_select, d.data(d.rows, d.width), ids(d.parts, d.rows, d.width) == 0),
    "cat": lambda d: concat(torch.cat, [d.piece() for _ in range(d.parts)], d.dim),
    "stack": lambda d: concat(torch.stack, [d.piece() for _ in range(d.parts)], 1 + d.dim),
    "repeat": lambda d: on(lambda x: x.repeat((1, d.parts) if d.dim else (d.parts, 1)), d.piece()),
    "repeat_interleave": lambda d: on(lambda x: x.repeat_interleave(d.parts, d.dim), d.piece()),
    "flip": lambda d: on(lambda x: x.flip(d.dim), d.data(d.rows, d.width)),
    "roll": lambda d: on(lambda x: x.roll(d.parts, d.dim), d.data(d.rows, d.width)),
    "pad": lambda d: on(lambda x: F.pad(x, (0, 0, 1, d.parts)[2 * d.dim :]), d.data(d.rows, d.width)),
    "contiguous": _contiguous,
}
SCATTERS = ("index_add", "index_copy", "index_put", "scatter", "scatter_add", "scatter_reduce")
BY_ROWS = ("index_put", "embedding_backward")
PER_ELEMENT = ("gather", "scatter", "scatter_add", "masked_select")
