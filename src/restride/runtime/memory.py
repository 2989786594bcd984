"""Where a call's tensors lie. A signature says nothing of this, so it is looked at in every call."""

from collections.abc import Sequence
from operator import mul
from types import SimpleNamespace
from typing import Any, cast

import numpy
import torch
from torch import Tensor

from restride.compiler.arguments import tensors_in, with_tensors
from restride.errors import Invalid
from restride.ops import Operator
from restride.ops.layouts import is_dense
from restride.runtime import private

MAX_OVERLAP_WORK = 1000  # candidates; slices of one tensor take a few, and what takes more counts as an overlap


def extent(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    return 0 if 0 in shape else (sum(map(mul, shape, strides)) - sum(strides) + 1) * dtype.itemsize


def is_stored(tensor: Tensor, size: int | None = None) -> bool:
    """A program may free or shrink a tensor's storage, and leave its shape. `size` is its extent, if that is known."""
    size = _extent_of(tensor) if size is None else size
    return not size or int(tensor.storage_offset()) * tensor.itemsize + size <= tensor.untyped_storage().nbytes()


def refuse_unstored(tensor: Tensor) -> None:
    """Many of PyTorch's kernels would read what is gone. Its views have the error for it."""
    tensor.as_strided(tensor.shape, tensor.stride())


def updates_in_place(operator: Operator, first: Tensor, out: Tensor) -> bool:
    return operator.updates_first and (out is first or _place(out) == _place(first))


def overlapping(operator: Operator, tensors: Sequence[Tensor], out: Tensor) -> list[Tensor]:
    """The inputs that must be read before `out` is written. An overlap that PyTorch refuses is invalid."""
    inputs = tensors[1:] if updates_in_place(operator, tensors[0], out) else tensors
    found = [read for read in inputs if read is out or _may_share(read, out)]
    # PyTorch looks only at dense tensors, since others may interleave without touching.
    if operator.refuses_overlap and any(read is out or (_is_dense(read) and _is_dense(out)) for read in found):
        raise Invalid("the written tensor overlaps an input")
    return found


def with_copies(args: Sequence[Any], copied: Sequence[Tensor]) -> list[Any]:
    """The arguments, with copies in place of these tensors."""
    copies = {id(tensor): unexpanded(tensor.detach()).clone().expand(tensor.shape) for tensor in copied}
    return with_tensors(args, (copies.get(id(tensor), tensor) for tensor in tensors_in(args)))


def unexpanded(tensor: Tensor) -> Tensor:
    """With one position on each axis that it is expanded over."""
    strides = tensor.stride()
    return tensor.as_strided([n if step else min(n, 1) for n, step in zip(tensor.shape, strides, strict=True)], strides)


def _may_share(one: Tensor, other: Tensor) -> bool:
    start, other_start = private.read_address(one), private.read_address(other)
    lower, distance = (one, other_start - start) if start < other_start else (other, start - other_start)
    if distance >= _extent_of(lower) or one.is_meta or not (start and other_start and one.numel() and other.numel()):
        return False
    return numpy.may_share_memory(_outline(one), _outline(other), max_work=cast(Any, MAX_OVERLAP_WORK))


def _outline(tensor: Tensor) -> Any:
    """An array at the tensor's addresses, which must never be read."""
    axes = [
        (n, step * tensor.itemsize) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1 and step
    ]
    shape, strides = zip(*axes, (tensor.itemsize, 1), strict=True)
    interface = {"version": 3, "data": (private.read_address(tensor), True), "typestr": "|u1"}
    return numpy.asarray(SimpleNamespace(__array_interface__={**interface, "shape": shape, "strides": strides}))


def _extent_of(tensor: Tensor) -> int:
    return extent(tensor.shape, tensor.stride(), tensor.dtype)


def _is_dense(tensor: Tensor) -> bool:
    return is_dense(tensor.shape, tensor.stride())


def _place(tensor: Tensor) -> tuple[object, ...]:
    return private.read_address(tensor), tensor.shape, tensor.stride(), tensor.dtype
