"""Softmax and its kin."""

import torch
from torch import Tensor

from restride.torch_scatter import operators  # noqa: F401, which registers them
from restride.torch_scatter.utils import written


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    return _over_groups(src, index, dim, None, dim_size, "softmax", 0.0)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    return _over_groups(src, index, dim, None, dim_size, "log_softmax", eps)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    return _over_groups(src, index, dim, out, dim_size, "logsumexp", eps)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    return _over_groups(src, index, dim, out, dim_size, "unbiased_std" if unbiased else "std", 1e-6)


def _over_groups(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, name: str, eps: float
) -> Tensor:
    if not src.is_floating_point():
        raise ValueError("`src` must hold floats")
    if dim_size is None and out is None and torch.compiler.is_compiling():  # a softmax's result does not show it
        dim_size = torch.ops.restride.size_for(index)
    return written(out, torch.ops.restride.over_groups(src, index, dim, out, dim_size, name, eps))
