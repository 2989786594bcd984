"""`Grouping`: any index along any axis, as one id for each row of a matrix."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Grouping(NamedTuple):
    """The axes along which the index varies, with `dim` last, become the rows. A fiber's groups are its own."""

    ids: Tensor
    axes: tuple[int, ...]
    lengths: tuple[int, ...]
    size: int  # of a fiber's groups

    @staticmethod
    def of(x: Tensor, index: Tensor, dim: int, size: int) -> "Grouping":
        """The index has the rank of `x`, and each of its axes the same length or 1."""
        batch = [a for a in range(x.dim()) if a != dim and index.shape[a] != 1 and index.stride(a)]
        axes, lengths = (*batch, dim), tuple(x.shape[axis] for axis in (*batch, dim))
        taken: Any = tuple(slice(None if axis in axes else 1) for axis in range(x.dim()))
        if 0 in index.shape:
            return Grouping(index.new_zeros(prod(lengths)), axes, lengths, size)
        ids = index[taken].movedim(axes, tuple(range(len(axes))))
        ids = ids.reshape(ids.shape[: len(axes)]).expand(lengths)
        if batch:  # a bad id must not pass for one of the next fiber's
            firsts = torch.arange(prod(lengths[:-1]), device=ids.device).view(*lengths[:-1], 1) * size
            ids = (ids + firsts).masked_fill((ids < 0) | (ids >= size), -1)
        return Grouping(ids.reshape(-1), axes, lengths, size)

    @property
    def total(self) -> int:
        return prod(self.lengths[:-1]) * self.size

    def rows(self, x: Tensor) -> Tensor:
        """Of a tensor with entries or with groups along `dim`."""
        if self.axes == (0,):
            return x
        return x.movedim(self.axes, tuple(range(len(self.axes)))).flatten(0, len(self.axes) - 1)

    def as_entries(self, rows: Tensor) -> Tensor:
        return self._unflattened(rows, self.lengths)

    def as_groups(self, rows: Tensor) -> Tensor:
        return self._unflattened(rows, (*self.lengths[:-1], self.size)).contiguous()

    def as_positions(self, entries: Tensor) -> Tensor:
        """Along `dim`. An entry below 0 becomes that axis's length."""
        length = self.lengths[-1]
        return self.as_groups(
            (entries % max(length, 1) if len(self.axes) > 1 else entries).masked_fill(entries < 0, length)
        )

    def _unflattened(self, rows: Tensor, lengths: tuple[int, ...]) -> Tensor:
        if self.axes == (0,):
            return rows
        return rows.reshape(*lengths, *rows.shape[1:]).movedim(tuple(range(len(self.axes))), self.axes)
