"""Reductions by an index in any order."""

import torch
from torch import Tensor

from restride.torch_scatter import operators  # noqa: F401, which registers them
from restride.torch_scatter.utils import known, written


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    return _reduced(src, index, dim, out, dim_size, known(reduce, True))[0]


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return _reduced(src, index, dim, out, dim_size, "sum")[0]


def scatter_add(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return _reduced(src, index, dim, out, dim_size, "add")[0]


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return _reduced(src, index, dim, out, dim_size, "mul")[0]


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return _reduced(src, index, dim, out, dim_size, "mean")[0]


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _reduced(src, index, dim, out, dim_size, "min")


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _reduced(src, index, dim, out, dim_size, "max")


def _reduced(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    values, positions = torch.ops.restride.reduce_by_ids(src, index, dim, out, dim_size, reduce)
    return written(out, values), positions
