"""Random tensors and ids on the accelerator."""

import torch
from torch import Tensor

from restride.backends import detect
from restride.bench.case import stored

F32, BF16, F16, U8 = torch.float32, torch.bfloat16, torch.float16, torch.uint8


def device() -> str:
    return (detect.current() or detect.for_planning()).device_type


def rand(*shape: int, dtype: torch.dtype = F32) -> Tensor:
    if not dtype.is_floating_point:
        return torch.randint(256, shape, device=device(), dtype=dtype)
    return torch.randn(*shape, device=device(), dtype=dtype)


def ids(high: int, *shape: int) -> Tensor:
    return torch.randint(high, shape, device=device())


def perm(n: int) -> Tensor:
    return torch.randperm(n, device=device())


def zipf(high: int, count: int, skew: float = 1.0) -> Tensor:
    """`count` shuffled ids whose k-th most common has weight k ** -skew."""
    cdf = torch.arange(1, high + 1, device=device(), dtype=torch.float64).pow(-skew).cumsum(0)
    draws = torch.rand(count, device=device(), dtype=torch.float64) * cdf[-1]
    return perm(high)[torch.searchsorted(cdf, draws).clamp(max=high - 1)]


def selected(x: Tensor, dim: int, index: Tensor) -> int:
    """Least bytes for index_select: each distinct slice read once, each output written once."""
    per_slice = stored(x) // x.shape[dim]
    return (len(index.unique()) + index.numel()) * per_slice + stored(index)
