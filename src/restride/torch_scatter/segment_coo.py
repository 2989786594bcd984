"""Reductions along the last axis of an ascending index, and the gather that is their transpose."""

import torch
from torch import Tensor

from restride.torch_scatter import operators  # noqa: F401, which registers them
from restride.torch_scatter.utils import known, written


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    return _reduced(src, index, out, dim_size, known(reduce, False))[0]


def segment_sum_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    return _reduced(src, index, out, dim_size, "sum")[0]


def segment_add_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    return _reduced(src, index, out, dim_size, "add")[0]


def segment_mean_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    return _reduced(src, index, out, dim_size, "mean")[0]


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _reduced(src, index, out, dim_size, "min")


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _reduced(src, index, out, dim_size, "max")


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    return written(out, torch.ops.restride.gather_by_ids(src, index))


def _reduced(
    src: Tensor, index: Tensor, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    values, positions = torch.ops.restride.reduce_by_ids(src, index, index.dim() - 1, out, dim_size, reduce)
    return written(out, values), positions
