"""PyTorch's own operators, by name."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

# Only ATen's index and index_put take None for an axis, and only its pad is the same in deterministic mode.
IN_ATEN = {"index": "index.Tensor", "index_put": "index_put", "index_put_": "index_put_", "pad": "pad"}


@cache
def twin(name: str) -> Callable[..., Tensor]:
    """The function that takes the arguments of the direct call `name`."""
    found = name not in IN_ATEN and (getattr(torch, name, None) or getattr(Tensor, name, None))
    return cast(Callable[..., Tensor], found or aten_overload(IN_ATEN.get(name, name)))


def aten_overload(overload: str, namespace: str = "aten") -> Any:
    name, _, form = overload.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), form or "default")
