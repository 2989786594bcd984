"""One workload: a plain PyTorch call and its arguments."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

from torch import Tensor


@dataclass
class Case:
    call: Callable[..., Tensor]
    args: tuple[Any, ...]
    moved: int | None = None  # the least bytes it must move; by default its inputs once and its output once
    deterministic: bool = False
    sums: bool = False  # floats are added in some order: compare with float64, not bit for bit
    in_place: bool = False
    reference: Callable[..., Tensor] | None = None  # a quicker way to the same result
    peers: tuple[str, ...] | None = None  # the only ones worth timing
    own: dict[str, Callable[..., Tensor]] = field(default_factory=dict)  # for contenders that have a call of their own


def stored(value: Any) -> int:
    """Bytes that a tensor, or a list of them, really holds: a broadcast axis counts once."""
    if isinstance(value, (list, tuple)):
        return sum(map(stored, value))
    if not isinstance(value, Tensor):
        return 0
    return value.element_size() * prod(n for n, stride in zip(value.shape, value.stride(), strict=True) if stride)
