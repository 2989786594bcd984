"""What all operators that write through an index share. In their in-place forms the result is the base."""

import math
from dataclasses import replace

import torch

from restride.errors import Unsupported
from restride.ir.reduction import EXTREMES, WRITE, Update
from restride.ir.transfer import Transfer
from restride.ops import scalars
from restride.ops.operand import Lowering, Operand, parts, require, require_something_to_index
from restride.ops.walk import Walk

ENTRY_BYTES = 64  # the least that an entry costs: a sector, read and written back


def weight(entries: int, size: int, dtype: torch.dtype, reduce: str | None) -> float:
    """A call's size for routing. It is ours at any size where PyTorch would round at every step, or where
    deterministic mode makes PyTorch sort or refuse."""
    rounds = dtype in scalars.LOW_PRECISION and reduce not in (None, "amax", "amin", "max", "min")
    if rounds or torch.are_deterministic_algorithms_enabled():
        return math.inf
    return max(size, entries * ENTRY_BYTES)


def lower_update(
    result: Operand, base: Operand, walk: Walk, source: Operand | complex, update: Update, alpha: complex | None = None
) -> Lowering:
    """Combine `source`, a number or a tensor with a stride for each axis of the walk, into a copy of `base`."""
    dtype = base.dtype
    require(not isinstance(source, Operand) or source.dtype == dtype, "the dtypes differ")
    _require_reducible(dtype, update)
    values = None if isinstance(source, Operand) else scalars.element(source, dtype, as_bits=update == WRITE)
    real, imaginary = (None, 0.0) if alpha is None else scalars.checked(alpha, dtype)
    scale = alpha if imaginary else real
    target, base = result.at_least_1d(), base.at_least_1d()
    copies = [] if base.slot == target.slot else [Transfer((*base.shape, parts(dtype)), target.view(), (base.view(),))]
    for ids in walk.ids:
        require_something_to_index(math.prod(base.shape[a] for a in ids.axes), ids.tensor, math.prod(walk.shape))
    if 0 in walk.shape:
        return Lowering(result, copies)

    (view, indices), (base_view, base_indices) = walk.numbering(target), walk.numbering(base)
    sources = (source.view(),) if isinstance(source, Operand) else ()
    first = Transfer((*walk.shape, parts(dtype)), view, sources, walk.special_axis, indices, update, scale)
    covers_base = math.prod(first.target_shape) == base.numel * parts(dtype) and not first.has_gaps
    if copies and covers_base and (base_indices == indices or not base_view.strides[walk.special_axis]):
        first, copies = replace(first, base=base_view), []

    transfers = [replace(first.half(n), scalar=value) for n, value in enumerate(values)] if values else [first]
    return Lowering(result, copies + transfers)


def _require_reducible(dtype: torch.dtype, update: Update) -> None:
    reduction = update.reduction
    require(update == WRITE or dtype in scalars.ARITHMETIC, "the dtype has no arithmetic")
    require(not (dtype.is_complex and reduction in EXTREMES), "complex numbers have no order")
    require(not (dtype == torch.bool and reduction == "mean"), "booleans have no mean")
    if dtype.is_complex and reduction == "prod":
        raise Unsupported("products of complex numbers are not served")
