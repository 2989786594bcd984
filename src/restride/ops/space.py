"""How index tensors lay an iteration space over the tensor that they read or write."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from restride.ir.views import Index, View
from restride.ops.operand import Layout, Operand, broadcast_shape, expanded_strides, require, require_index
from restride.symbolic.tracer import gcd, largest


class Ids(NamedTuple):
    tensor: Operand
    strides: tuple[int, ...]  # over the space
    axes: tuple[int, ...]  # of the indexed tensor, which its values count over


class Space(NamedTuple):
    shape: tuple[int, ...]
    follows: tuple[int | None, ...]  # the tensor's axis that each axis runs along; None where the indices decide
    ids: Sequence[Ids]
    wraps: bool = False
    ignored: int | None = None

    @classmethod
    def along(cls, axis: int, shape: tuple[int, ...], index: Operand, strides: tuple[int, ...]) -> "Space":
        """The tensor's own axes, of which one is indexed."""
        follows = tuple(None if other == axis else other for other in range(len(shape)))
        return cls(shape, follows, [Ids(index, strides, (axis,))])

    @classmethod
    def flat(cls, tensor: Operand, index: Operand) -> "Space":
        """Ids that count all of the tensor's elements."""
        require(index.dtype == torch.int64, "the index is not int64")
        require(tensor.numel() or not index.numel(), "the tensor is empty")
        index = index.at_least_1d()
        ids = Ids(index, index.strides, tuple(range(max(tensor.rank, 1))))
        return cls(index.shape, (None,) * index.rank, [ids], wraps=True)

    @classmethod
    def advanced(cls, tensor: Operand, indices: Sequence[Operand | None]) -> "Space":
        """The indices' common shape replaces the indexed axes if those are neighbours, and otherwise comes first."""
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        require(given and len(indices) <= tensor.rank, "there are no indices, or too many")
        common = broadcast_shape(*(index.shape for index in given.values()))
        others = [axis for axis in range(tensor.rank) if axis not in given]
        place = min(given) if max(given) - min(given) + 1 == len(given) else 0
        before, after = others[:place], others[place:]
        ids = []
        for axis, index in given.items():
            require_index(index)
            require(tensor.shape[axis] or 0 in common, "the indexed axis is empty")
            strides = (*(0,) * len(before), *expanded_strides(index, common), *(0,) * len(after))
            ids.append(Ids(index, strides, (axis,)))
        shape = (*(tensor.shape[axis] for axis in before), *common, *(tensor.shape[axis] for axis in after))
        return cls(shape, (*before, *(None,) * len(common), *after), ids, wraps=True)

    def with_indexed_axis(self) -> "Space":
        """If every index is 0-d, one more axis, of length 1, stands for them."""
        if None in self.follows:
            return self
        ids = [one._replace(strides=(*one.strides, 0)) for one in self.ids]
        return self._replace(shape=(*self.shape, 1), follows=(*self.follows, None), ids=ids)

    @property
    def indexed_axis(self) -> int:
        return max(axis for axis, followed in enumerate(self.follows) if followed is None)

    def numbering(self, tensor: Operand) -> tuple[View, tuple[Index, ...]]:
        """The tensor's view, and the indices that lead along its indexed axis."""
        strides = {a: tensor.strides[a] for ids in self.ids for a in ids.axes if tensor.shape[a] > 1}
        unit, indexed = gcd(*strides.values()), self.indexed_axis
        own = [unit * (axis == indexed) if a is None else tensor.strides[a] for axis, a in enumerate(self.follows)]
        steps = {axis: stride // (unit or 1) for axis, stride in strides.items()}
        return tensor.view(own), tuple(self._index(ids, tensor.shape, steps) for ids in self.ids)

    def _index(self, ids: Ids, shape: tuple[int, ...], steps: dict[int, int]) -> Index:
        """Neighbouring axes that memory lays out as one become one digit."""
        digits: list[tuple[int, int]] = []
        for axis in ids.axes:
            if axis in steps:
                merges = digits and digits[-1][1] == steps[axis] * shape[axis]
                digits.append((shape[axis] * (digits.pop()[0] if merges else 1), steps[axis]))
        lengths, own_steps = zip(*digits or [(1, 1)], strict=True)
        return Index(ids.tensor.index_view(ids.strides), lengths, own_steps, self.wraps, ignored=self.ignored)


def needs_ids(tensor: Layout, indices: Sequence[Layout | None]) -> bool:
    """Whether `as_ids` has anything to do."""
    return any(index is not None and (index.dtype == torch.bool or index.device != tensor.device) for index in indices)


def as_ids(tensor: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Masks become ids, and ids on the CPU are copied over. Both wait for the device, as they do in PyTorch."""
    ids: list[Tensor | None] = []
    for index in indices:
        ids += _chosen(tensor, len(ids), index) if index is not None and index.dtype == torch.bool else [index]
    return [one.to(tensor.device) if one is not None and one.is_cpu else one for one in ids]


def _chosen(tensor: Tensor, axis: int, mask: Tensor) -> Sequence[Tensor]:
    matches = mask.dim() and mask.shape == tensor.shape[axis : axis + mask.dim()]
    require(matches and not mask.is_meta, "the mask does not match the tensor")
    # With `out` it is PyTorch's own, so that a record and `explain` see one call.
    return torch.nonzero(mask, out=mask.new_empty(0, dtype=torch.int64)).unbind(1)


def selected_bytes(tensor: Layout, indices: Sequence[Layout | None]) -> tuple[int, int] | None:
    """The number of ids and the bytes that each stands for; None under a mask. Quick, and right for valid calls."""
    each, common = tensor.nbytes, [1]
    for length, index in zip(tensor.shape, indices, strict=False):
        if index is None:
            continue
        if index.dtype == torch.bool:
            return None
        each //= length or 1
        common = [largest(*pair) for pair in zip_longest(common, reversed(index.shape), fillvalue=1)]
    return math.prod(common), each
