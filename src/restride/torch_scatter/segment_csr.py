"""Reductions between offsets on the last axis of `indptr`, and the gather that is their transpose."""

import torch
from torch import Tensor

from restride.torch_scatter import operators  # noqa: F401, which registers them
from restride.torch_scatter.utils import known, written


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    return _reduced(src, indptr, out, known(reduce, False))[0]


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return _reduced(src, indptr, out, "sum")[0]


def segment_add_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return _reduced(src, indptr, out, "add")[0]


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return _reduced(src, indptr, out, "mean")[0]


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _reduced(src, indptr, out, "min")


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _reduced(src, indptr, out, "max")


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return written(out, torch.ops.restride.gather_by_offsets(src, indptr, out))


def _reduced(src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str) -> tuple[Tensor, Tensor]:
    values, positions = torch.ops.restride.reduce_by_offsets(src, indptr, reduce)
    return written(out, values), positions
