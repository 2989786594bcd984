"""segment_reduce and its gradient. A call by lengths, or with batches, is adapted to one list of offsets."""

from collections.abc import Sequence
from math import inf, nan, prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from restride.ir.dtypes import INT32, accumulator
from restride.ir.nodes import Fill
from restride.ir.reduction import EXTREMES, Update
from restride.ir.terms import RowNumber, Term, apply
from restride.ops import scalars
from restride.ops.entries import Entries, partitioned, require_floats, require_some, worth
from restride.ops.operand import Layout, Lowering, Operand, require, result_of, wrap_axis
from restride.ops.scatter import REDUCTIONS
from restride.ops.update import weight

KEYWORDS = ("lengths", None), ("indices", None), ("offsets", None), ("axis", 0), ("unsafe", False), ("initial", None)
BACKWARD_KEYWORDS = ("lengths", None), ("offsets", None), ("axis", 0), ("initial", None)
OF_NOTHING = {"sum": 0, "mean": nan, "prod": 1, "amax": -inf, "amin": inf}

WARP_COLUMNS = 32
FULL_WARP_DISCOUNT = 4  # on rows that fill a warp with 32-bit elements, PyTorch is at the floor unless they are skewed
BACKWARD_WEIGHT = 32  # it fills the gradient with zeros first
LENGTHS_WEIGHT = 16  # its own checks and sums of them take about as long as our way through Python


def segment_reduce(
    out: None,
    data: Operand,
    reduce: str,
    lengths: Operand | None,
    indices: Operand | None,
    offsets: Operand | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> Lowering:
    offsets = _checked(data, reduce, lengths or indices, offsets, axis)
    reduction, count = REDUCTIONS[reduce], offsets.shape[0] - 1
    lowering = Lowering(result_of(None, (count, *data.shape[1:]), data.dtype))
    entries = partitioned(lowering, data.shape, offsets, count, covers=False, keys=False)
    target = lowering.result.array()
    output = entries.output(target, term := entries.read(data, "entry"), reduction)
    if bits := scalars.element(OF_NOTHING[reduction] if initial is None else initial, data.dtype, as_bits=True)[0]:
        cell = lowering.scratch(target.dtype, 1, (1,))
        lowering.nodes.append(Fill((1,), cell, int(bits)))
        output = output._replace(base=(cell := cell.strided((0,) * data.rank)))
        if reduction == "mean" and initial is not None:  # which is added in, but not counted
            wide, is_first = accumulator(target.dtype), apply("equal", INT32, RowNumber("entry"), _offset(entries, 0))
            output = output._replace(
                term=apply("add", wide, term, apply("where", wide, is_first, entries.read(cell, "key"), 0))
            )
    lowering.nodes.append(entries.reduced(output._replace(update=Update(reduction, include_self=reduction != "mean"))))
    return lowering


def segment_bytes(
    data: Layout, reduce: str, lengths: Layout | None, indices: object, offsets: Layout | None, *_: Any
) -> float:
    fills_warps = data.dtype.itemsize >= 4 and prod(data.shape[1:]) >= WARP_COLUMNS
    nbytes = data.nbytes // (FULL_WARP_DISCOUNT if fills_warps else 1)
    return weight(0, _worth(nbytes, data, lengths, offsets), data.dtype, reduce)


def needs_adapting(
    data: Layout, reduce: str, lengths: Layout | None, indices: object, offsets: Layout | None, *_: Any
) -> bool:
    return lengths is not None if offsets is None else lengths is None and len(offsets.shape) > 1


def segment_arguments(
    data: Tensor,
    reduce: str,
    lengths: Tensor | None,
    indices: Any,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> tuple[Any, ...]:
    """Unless they are `unsafe`, lengths are checked, which waits for the device once. PyTorch waits twice."""
    offsets = _as_offsets(data, lengths, offsets, axis)
    if not (lengths is None or unsafe or lengths.is_meta):
        require((lengths.min() >= 0) & (offsets[..., -1] == data.shape[axis]).all(), "the lengths do not fit the data")
    return (
        data.flatten(0, offsets.dim() - 1),
        reduce,
        None,
        indices,
        _end_to_end(offsets, data.shape[axis]),
        0,
        unsafe,
        initial,
    )


def segment_result(made: Tensor, given: Sequence[Any], *_: Any) -> Tensor:
    data, axis = given[0], given[5] % given[0].dim()
    if not axis:
        return made
    batches: Tensor = made.unflatten(0, (*data.shape[:axis], -1))
    return batches.narrow(axis, 0, batches.shape[axis] - 1).clone(memory_format=torch.contiguous_format)


def segment_backward(
    out: None,
    grad: Operand,
    reduced: Operand,
    data: Operand,
    reduce: str,
    lengths: Operand | None,
    offsets: Operand | None,
    axis: int,
    initial: float | None,
) -> Lowering:
    offsets = _checked(data, reduce, lengths, offsets, axis)
    require_floats(data, grad, reduced)
    reduction, count = REDUCTIONS[reduce], offsets.shape[0] - 1
    require(grad.shape == reduced.shape == (count, *data.shape[1:]), "the gradient does not match the segments")
    lowering, wide = Lowering(result_of(None, data.shape, data.dtype)), accumulator(data.array().dtype)
    entries = partitioned(lowering, data.shape, offsets, count, covers=False)

    def wins() -> Term:
        """As NaN always does."""
        value = entries.read(data, "entry")
        is_extreme = apply("equal", wide, value, entries.read(reduced, "key"))
        return apply("where", wide, apply("equal", wide, value, value), is_extreme, 1)

    if reduction in EXTREMES:
        ties = entries.by_key(lowering, INT32)
        lowering.nodes.append(entries.reduced(entries.output(ties, wins(), "sum")))
    term, own, start, end = entries.read(grad, "key"), RowNumber("entry"), _offset(entries, 0), _offset(entries, 1)
    if reduction == "mean":
        term = apply("div", wide, term, apply("sub", INT32, end, start))
    elif reduction in EXTREMES:  # PyTorch shares out only a gradient that is positive
        shared = apply("div", wide, term, entries.read(ties, "key"))
        term = apply("where", wide, wins(), apply("where", wide, apply("less", wide, 0, term), shared, term), 0)
    is_inside = apply("sub", INT32, apply("less", INT32, own, end), apply("less", INT32, own, start))
    lowering.nodes.append(entries.mapped(lowering.result, apply("where", wide, is_inside, term, 0)))
    return lowering


def backward_bytes(
    grad: Layout, reduced: Layout, data: Layout, reduce: str, lengths: Layout | None, offsets: Layout | None, *_: Any
) -> int:
    return _worth(BACKWARD_WEIGHT * data.nbytes, data, lengths, offsets)


def backward_refusal(grad: Layout, reduced: Layout, data: Layout, reduce: str, *_: Any) -> str | None:
    return "a product" if reduce == "prod" else None


def backward_needs_adapting(
    grad: Layout, reduced: Layout, data: Layout, reduce: str, lengths: Layout | None, offsets: Layout | None, *_: Any
) -> bool:
    return needs_adapting(data, reduce, lengths, None, offsets)


def backward_arguments(
    grad: Tensor,
    reduced: Tensor,
    data: Tensor,
    reduce: str,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    initial: float | None,
) -> tuple[Any, ...]:
    offsets = _as_offsets(data, lengths, offsets, axis)
    require(grad.dim() == reduced.dim() == data.dim(), "the gradient does not match the segments")
    if last := offsets.dim() - 1:
        grad, reduced = (
            pad(one, (0, 0) * (data.dim() - 1 - last) + (0, 1)).flatten(0, last) for one in (grad, reduced)
        )
    return grad, reduced, data.flatten(0, last), reduce, None, _end_to_end(offsets, data.shape[axis]), 0, initial


def backward_result(made: Tensor, given: Sequence[Any], *_: Any) -> Tensor:
    return made.view(given[2].shape)


def _offset(entries: Entries, later: int) -> Term:
    """Of an entry's segment, or of a later one."""
    assert entries.segments
    return entries.read(entries.segments.offsets.advanced(later).strided((1,)), "key")


def _worth(nbytes: int, data: Layout, lengths: Layout | None, offsets: Layout | None) -> int:
    given = lengths if offsets is None else offsets
    size = 0 if given is None else worth(nbytes, prod(data.shape[: len(given.shape)]), given.numel())
    return size * (LENGTHS_WEIGHT if offsets is None else 1)


def _checked(data: Operand, reduce: str, unwanted: Operand | None, offsets: Operand | None, axis: int) -> Operand:
    require(offsets and offsets.numel() and not unwanted, "the segments are given in no way, or in several")
    assert offsets
    require(reduce in REDUCTIONS, "there is no such reduction")
    require(data.rank and offsets.rank == 1 and wrap_axis(axis, data.rank) == 0, "the axis is not the offsets' last")
    require_floats(data)
    return offsets


def _as_offsets(data: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int) -> Tensor:
    given = lengths if offsets is None else offsets
    assert given is not None
    require(
        given.dtype in (torch.int32, torch.int64) and given.device == data.device, "the segments are not integers here"
    )
    require(data.dim() and wrap_axis(axis, data.dim()) == given.dim() - 1, "the axis is not the offsets' last")
    require(given.shape[:-1] == data.shape[: given.dim() - 1], "the batches differ")
    require_some(given.numel(), data.numel())
    if offsets is None:
        offsets = given.new_zeros(*given.shape[:-1], given.shape[-1] + 1, dtype=torch.int64)
        torch.cumsum(given, -1, dtype=torch.int64, out=offsets[..., 1:])
    return offsets


def _end_to_end(offsets: Tensor, length: int) -> Tensor:
    """All batches in one list. Each gets one more segment, which holds what lies before the next one's first."""
    if offsets.dim() == 1:
        return offsets
    batches = offsets.flatten(0, -2)
    moved = batches + length * torch.arange(len(batches), device=offsets.device)[:, None]
    return torch.cat(
        [
            moved.masked_fill((batches < 0) | (batches > length), -1).flatten(),
            moved.new_full([1], length * len(batches)),
        ]
    )
