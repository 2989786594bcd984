"""Naming a bad id or offset before anything is read through it. That waits for the device, also in a compiled graph."""

from typing import cast

import torch
from torch import Tensor

from restride.backends import detect
from restride.errors import BadIndex
from restride.integrations.graph_operators import define_opaque, library
from restride.runtime import bounds, private


def checked_ids(index: Tensor, size: int) -> Tensor:
    return _checked(index, size, False)


def checked_offsets(offsets: Tensor, entries: int) -> Tensor:
    return _checked(offsets, entries, True)


def _checked(numbers: Tensor, bound: int, are_offsets: bool) -> Tensor:
    """A graph keeps only a step whose result is used, so there the check gives a copy."""
    if numbers.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"`{'indptr' if are_offsets else 'index'}` must be int32 or int64, not {numbers.dtype}")
    if not private.needs_dispatcher([numbers]):
        return _check(numbers, bound, are_offsets)
    stored = tuple(slice(None if stride else 1) for stride in numbers.stride())
    return cast(Tensor, torch.ops.restride.checked(numbers[stored], bound, are_offsets).expand(numbers.shape))


def _check(numbers: Tensor, bound: int, are_offsets: bool) -> Tensor:
    """While a graph is captured, nothing can wait. Offsets are then clamped, and the kernels check the ids."""
    if not (numbers.is_meta or detect.is_capturing(numbers.device)) and (
        problem := (bounds.bad_offset if are_offsets else bounds.bad_id)(numbers, bound)
    ):
        raise BadIndex(problem)
    return numbers


def _check_batch(info: object, in_dims: tuple[int, ...], numbers: Tensor, *rest: object) -> tuple[Tensor, int]:
    return torch.ops.restride.checked(numbers.movedim(in_dims[0], 0), *rest), 0


define_opaque(
    "checked(Tensor numbers, SymInt bound, bool are_offsets) -> Tensor",
    lambda *given: _check(*given).clone(),
    lambda numbers, *_: torch.empty_like(numbers),
)
torch.library.register_vmap("restride::checked", _check_batch, lib=library)
