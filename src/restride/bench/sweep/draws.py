"""`Draw`: what is chosen at random of a case, and the tensors that follow from it."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from restride.bench.inputs import BF16, F16, F32, U8, device, ids, rand, zipf

# Each stretch of so many skewed ids has a hub of its own, or eager would take minutes over the longest runs.
SKEWED_STRETCH = 1 << 20

DTYPES = {"uint8": U8, "fp16": F16, "bf16": BF16, "fp32": F32, "int64": torch.int64, "fp64": torch.float64}
LAYOUTS: dict[str, Callable[[Callable[..., Tensor], int, int], Tensor]] = {
    "contiguous": lambda make, rows, width: make(rows, width),
    "transposed": lambda make, rows, width: make(width, rows).T,
    "sliced": lambda make, rows, width: make(rows, width + 8)[:, :width],
    "shifted": lambda make, rows, width: make(rows * width + 1)[1:].view(rows, width),
}


class Draw(NamedTuple):
    """The largest tensor of the call has about `rows` by `width` elements."""

    operator: str
    dtype: str
    rows: int
    width: int
    dim: int
    layout: str  # of the data that is read
    skew: str
    places_per_id: float
    parts: int  # a small count: of a concat's inputs, a repeat's copies, a shift's places, a window's elements
    in_place: bool
    deterministic: bool

    @property
    def table(self) -> tuple[int, int]:
        """The shape of the tensor that is indexed."""
        return self._scaled(min(self.places_per_id, 1))

    @property
    def entries(self) -> tuple[int, int]:
        """The shape of what is read from it, or written to it."""
        return self._scaled(min(1 / self.places_per_id, 1))

    def data(self, rows: int, width: int) -> Tensor:
        return LAYOUTS[self.layout](partial(rand, dtype=DTYPES[self.dtype]), rows, width)

    def piece(self) -> Tensor:
        return self.data(max(self.rows // self.parts, 1), self.width)

    def ids(self, per_element: bool = False) -> Tensor:
        bound, count = self.table[self.dim], self.entries[self.dim]
        shape = self.entries if per_element else (count,)
        if self.skew == "uniform":
            return ids(bound, *shape)
        if self.skew == "sorted":
            ascending = torch.arange(count, device=device()) * bound // count
            return self.spread(ascending).contiguous() if per_element else ascending
        stretch = zipf(bound, min(prod(shape), SKEWED_STRETCH))
        shifts = ids(bound, -(-prod(shape) // len(stretch)), 1)
        return ((stretch + shifts) % bound).flatten()[: prod(shape)].view(shape)

    def spread(self, index: Tensor) -> Tensor:
        return index.unsqueeze(1 - self.dim).expand(self.entries)

    def _scaled(self, share: float) -> tuple[int, int]:
        shape = [self.rows, self.width]
        shape[self.dim] = max(round(shape[self.dim] * share), 1)
        return shape[0], shape[1]
