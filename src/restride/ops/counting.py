"""Results whose length depends on values: bincount, unique and nonzero. Each waits for the device, as in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.errors import Unsupported
from restride.ir.nodes import Distinct, Nonzero
from restride.ir.reduction import SUM
from restride.ir.views import ZEROS, Index
from restride.ops.entries import require_some
from restride.ops.operand import Layout, Lowering, Operand, require, result_of
from restride.ops.scalars import INTEGERS
from restride.ops.space import Space
from restride.ops.update import lower_update

MAX_RANGE = 2**31 - 2  # of a unique's ids; wider keys take our sort longer than PyTorch's
MAX_UNSHIFTED = 2**20  # a table that starts at 0 is quicker than a pass that subtracts a lowest id below this
ID_BYTES, MASK_BYTES = 16, 2  # what an id counts as, and an element of a mask
MASK_TYPES = INTEGERS | {torch.bool, torch.float16, torch.bfloat16, torch.float32}


def bincount(out: None, ids: Operand, weights: Operand | None, size: int) -> Lowering:
    result = result_of(None, (size,), weights.dtype if weights else torch.int64)
    space = Space.along(0, ids.shape, ids, ids.strides)
    return lower_update(result, Operand(ZEROS, (size,), (0,), result.dtype), space, weights or 1, SUM)


def bincount_arguments(ids: Tensor, weights: Tensor | None = None, least: int = 0) -> tuple[Any, ...]:
    require(ids.dim() == 1 and ids.dtype in INTEGERS and least >= 0, "the ids are not a list of integers")
    require(
        weights is None or (weights.shape == ids.shape and not weights.is_complex()), "the weights do not suit the ids"
    )
    lowest, highest = _range(ids)
    require(lowest >= 0, "an id is negative")
    return (
        ids,
        weights if weights is None or weights.dtype == torch.float32 else weights.double(),
        max(highest + 1, least),
    )


def ids_bytes(ids: Layout, *_: Any) -> int:
    return ids.numel() * ID_BYTES


def unique(out: None, ids: Operand, bound: int, has_inverse: bool, has_counts: bool, shift: int) -> Lowering:
    lowering = Lowering(result_of(None, ids.shape, ids.dtype))
    inverse, counts = (
        lowering.another(ids.shape if wanted else (0,), torch.int64) for wanted in (has_inverse, has_counts)
    )
    lowering.measured = [lowering.result.slot, *[counts.slot] * has_counts]
    values, places, tallies = (one.array().strided(()) for one in (lowering.result, inverse, counts))
    extras = places if has_inverse else None, tallies if has_counts else None
    lowering.nodes.append(Distinct(ids.shape, 0, (Index(ids.array(), (bound,)),), values, ids.dtype.itemsize, *extras))
    return lowering


def unique_refusal(ids: Layout, *_: Any) -> str | None:
    return None if ids.dtype in INTEGERS else "values that are not integers"


def unique_arguments(
    ids: Tensor, _: bool = True, has_inverse: bool = False, has_counts: bool = False
) -> tuple[Any, ...]:
    lowest, highest = _range(ids)
    if highest - lowest > MAX_RANGE:
        raise Unsupported("ids that span more than 31 bits")
    flat = ids.reshape(-1)
    if 0 <= lowest < MAX_UNSHIFTED and highest <= MAX_RANGE:
        return flat, highest + 1, has_inverse, has_counts, 0
    return flat.long() - lowest, highest - lowest + 1, has_inverse, has_counts, lowest


def unique_results(made: Sequence[Tensor], given: Sequence[Any], *args: Any) -> tuple[Tensor, ...]:
    (values, inverse, counts), ids, (*_, has_inverse, _, shift) = made, given[0], args
    return (
        values.add_(shift).to(ids.dtype) if shift else values,
        inverse.view(ids.shape) if has_inverse else inverse,
        counts,
    )


def nonzero(out: None, mask: Operand) -> Lowering:
    require(mask.rank, "the tensor is 0-d")
    require_some(*mask.shape)
    result = result_of(None, (mask.numel(), mask.rank), torch.int64)
    return Lowering(result, [Nonzero(mask.shape, result.array().strided(()), mask.array())], measured=[result.slot])


def nonzero_bytes(mask: Layout) -> int:
    """With one axis, PyTorch has no coordinates to work out in a second pass, and is as fast."""
    return MASK_BYTES * mask.numel() if len(mask.shape) > 1 else 0


def nonzero_refusal(mask: Layout) -> str | None:
    return None if mask.dtype in MASK_TYPES else "complex numbers, float64, or a storage-only dtype"


def nonzero_result(made: Tensor, *_: Any) -> Tensor:
    """Each axis's coordinates lie together."""
    return made.as_strided_(made.shape, (1, len(made) if made.is_cpu else max(len(made), 1)))


def _range(ids: Tensor) -> list[int]:
    require_some(ids.numel())
    require(not ids.is_meta, "the ids have no values")
    return torch.stack(torch.aminmax(ids)).tolist()
