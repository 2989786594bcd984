"""What all operators that write through an index share. In their in-place forms the result is the base."""

import math
from dataclasses import replace

import torch

from restride.errors import Unsupported
from restride.ir.dtypes import accumulator
from restride.ir.nodes import Copy, Node, Output, ScatterReduce
from restride.ir.reduction import EXTREMES, WRITE, Update
from restride.ir.terms import Apply, Read, ReadTimesI, Scalar, Term, product
from restride.ops import scalars
from restride.ops.operand import Lowering, Operand, parts, require, require_something_to_index
from restride.ops.space import Space
from restride.symbolic.tracer import largest

ENTRY_BYTES = 64  # the least that an entry costs: a sector, read and written back


def weight(entries: int, size: int, dtype: torch.dtype, reduce: str | None) -> float:
    """What a scatter counts as against `min_bytes`. It is ours at any size where PyTorch would round at every step."""
    rounds = dtype in scalars.LOW_PRECISION and reduce not in (None, "amax", "amin", "max", "min")
    return math.inf if rounds else largest(size, entries * ENTRY_BYTES)


def lower_update(
    result: Operand,
    base: Operand,
    space: Space,
    source: Operand | complex,
    update: Update,
    alpha: complex | None = None,
) -> Lowering:
    """Combine `source`, a number or a tensor with a stride for each axis of the space, into a copy of `base`."""
    dtype = base.dtype
    require(not isinstance(source, Operand) or source.dtype == dtype, "the dtypes differ")
    _require_reducible(dtype, update)
    values = None if isinstance(source, Operand) else scalars.element(source, dtype, as_bits=update == WRITE)
    scale = () if alpha is None else scalars.checked(alpha, dtype)
    target, base = result.at_least_1d(), base.at_least_1d()
    copies: list[Node] = (
        [] if base.slot == target.slot else [Copy((*base.shape, parts(dtype)), target.view(), base.view())]
    )
    for ids in space.ids:
        require_something_to_index(math.prod(base.shape[a] for a in ids.axes), ids.tensor, math.prod(space.shape))
    if 0 in space.shape:
        return Lowering(result, copies)

    (view, indices), (base_view, base_indices) = space.numbering(target), space.numbering(base)
    sources = (source.view(),) if isinstance(source, Operand) else ()
    term: Term = Read(0) if sources else Scalar(0)
    if scale:
        term = product(wide := accumulator(view.dtype), [term, Scalar(0)])
        if scale[1]:  # (a + ib) * x = a * x + b * ix
            term = Apply("add", wide, (term, product(wide, [ReadTimesI(0), Scalar(1)])))
    shape, output = (*space.shape, parts(dtype)), Output(view, term, update)
    node = ScatterReduce(shape, space.indexed_axis, indices, (output,), sources, scale if any(scale[1:]) else scale[:1])
    covers_base = math.prod(node.target_shape) == base.numel() * parts(dtype) and not node.has_gaps
    if copies and covers_base and (base_indices == indices or not base_view.strides[node.axis]):
        node, copies = node.with_outputs(base=base_view), []
    nodes = [replace(node.half(n), scalars=(value,)) for n, value in enumerate(values)] if values else [node]
    return Lowering(result, [*copies, *nodes])


def _require_reducible(dtype: torch.dtype, update: Update) -> None:
    reduction = update.reduction
    require(update == WRITE or dtype in scalars.ARITHMETIC, "the dtype has no arithmetic")
    require(not (dtype.is_complex and reduction in EXTREMES), "complex numbers have no order")
    require(not (dtype == torch.bool and reduction == "mean"), "booleans have no mean")
    if dtype.is_complex and reduction == "prod":
        raise Unsupported("products of complex numbers are not served")
