"""segment_reduce and its gradient. A call by lengths becomes one by offsets."""

from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from restride.ir.dtypes import INT32, accumulator
from restride.ir.nodes import Fill
from restride.ir.reduction import EXTREMES, Update
from restride.ir.terms import RowNumber, Term, apply
from restride.ops import scalars
from restride.ops.entries import partitioned, require_floats, worth
from restride.ops.operand import Layout, Lowering, Operand, require, result_of, wrap_axis
from restride.ops.scatter import REDUCTIONS
from restride.ops.update import weight

KEYWORDS = ("lengths", None), ("indices", None), ("offsets", None), ("axis", 0), ("unsafe", False), ("initial", None)
BACKWARD_KEYWORDS = ("lengths", None), ("offsets", None), ("axis", 0), ("initial", None)
OF_NOTHING = {"sum": 0, "mean": nan, "prod": 1, "amax": -inf, "amin": inf}
LENGTHS_WEIGHT = 16  # PyTorch's own checks and sums of them take about as long as our way through Python
BATCHED = "lengths or offsets with several axes"


def segment_reduce(
    out: None,
    data: Operand,
    reduce: str,
    lengths: None,
    indices: Operand | None,
    offsets: Operand | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> Lowering:
    offsets = _checked(data, reduce, lengths or indices, offsets, axis)
    reduction, count = REDUCTIONS[reduce], offsets.shape[0] - 1
    lowering = Lowering(result_of(None, (count, *data.shape[1:]), data.dtype))
    entries, target = partitioned(lowering, data.shape, offsets, count, covers=False), lowering.result.array()
    output = entries.output(target, entries.read(data, "entry"), reduction)
    if bits := scalars.element(OF_NOTHING[reduction] if initial is None else initial, data.dtype, as_bits=True)[0]:
        cell = lowering.scratch(target.dtype, 1, (1,))
        lowering.nodes.append(Fill((1,), cell, int(bits)))
        output = output._replace(base=cell.strided((0,) * data.rank))
    lowering.nodes.append(entries.reduced(output._replace(update=Update(reduction, include_self=reduction != "mean"))))
    return lowering


def segment_bytes(
    data: Layout, reduce: str, lengths: Layout | None, indices: object, offsets: Layout | None, *_: Any
) -> float:
    return weight(0, _worth(data, lengths, offsets), data.dtype, reduce)


def refusal(
    data: Layout, reduce: str, lengths: Layout | None, indices: object, offsets: Layout | None, *rest: Any
) -> str | None:
    if (given := lengths if offsets is None else offsets) is not None and len(given.shape) > 1:
        return BATCHED
    return "a mean with an initial value" if reduce == "mean" and rest[-1] else None


def has_lengths(data: Layout, reduce: str, lengths: Layout | None, indices: object, offsets: object, *_: Any) -> bool:
    return lengths is not None and offsets is None


def by_offsets(
    data: Tensor, reduce: str, lengths: Tensor, indices: Any, _: None, axis: int, unsafe: bool, initial: float | None
) -> tuple[Any, ...]:
    """Unless it is `unsafe`, this waits for the device once. PyTorch waits twice."""
    offsets = _offsets(lengths)
    if not (unsafe or lengths.is_meta):
        require(data.dim() and (lengths.min() >= 0) & (offsets[-1] == len(data)), "the lengths do not fit the data")
    return data, reduce, None, indices, offsets, axis, unsafe, initial


def segment_backward(
    out: None,
    grad: Operand,
    reduced: Operand,
    data: Operand,
    reduce: str,
    lengths: None,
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
        value = entries.read(data, "entry")
        return apply(
            "where",
            wide,
            apply("equal", wide, value, value),
            apply("equal", wide, value, entries.read(reduced, "key")),
            1,
        )

    if reduction in EXTREMES:
        ties = entries.by_key(lowering, INT32)
        lowering.nodes.append(entries.reduced(entries.output(ties, wins(), "sum")))
    assert entries.segments
    start, end = (entries.read(entries.segments.offsets.advanced(n).strided((1,)), "key") for n in range(2))
    term, own = entries.read(grad, "key"), RowNumber("entry")
    if reduction == "mean":
        term = apply("div", wide, term, apply("sub", INT32, end, start))
    elif reduction in EXTREMES:  # PyTorch shares out only a gradient that is positive
        shared = apply(
            "where", wide, apply("less", wide, 0, term), apply("div", wide, term, entries.read(ties, "key")), term
        )
        term = apply("where", wide, wins(), shared, 0)
    is_inside = apply("sub", INT32, apply("less", INT32, own, end), apply("less", INT32, own, start))
    lowering.nodes.append(entries.mapped(lowering.result, apply("where", wide, is_inside, term, 0)))
    return lowering


def backward_bytes(
    grad: Layout, reduced: Layout, data: Layout, reduce: str, lengths: Layout | None, offsets: Layout | None, *_: Any
) -> int:
    return _worth(data, lengths, offsets)


def backward_refusal(
    grad: Layout, reduced: Layout, data: Layout, reduce: str, lengths: Layout | None, offsets: Layout | None, *_: Any
) -> str | None:
    return "a product" if reduce == "prod" else refusal(data, reduce, lengths, None, offsets, None)


def backward_has_lengths(
    grad: Layout, reduced: Layout, data: Layout, reduce: str, lengths: object, offsets: object, *_: Any
) -> bool:
    return lengths is not None and offsets is None


def backward_by_offsets(
    grad: Tensor, reduced: Tensor, data: Tensor, reduce: str, lengths: Tensor, _: None, *rest: Any
) -> tuple[Any, ...]:
    return grad, reduced, data, reduce, None, _offsets(lengths), *rest


def _worth(data: Layout, lengths: Layout | None, offsets: Layout | None) -> int:
    given = lengths if offsets is None else offsets
    size = worth(data.nbytes, data.shape[0], given.numel()) if data.shape and given is not None else 0
    return size * (LENGTHS_WEIGHT if offsets is None else 1)


def _checked(data: Operand, reduce: str, unwanted: Operand | None, offsets: Operand | None, axis: int) -> Operand:
    require(offsets and offsets.numel() and not unwanted, "the segments are given in no way, or in several")
    assert offsets
    require(reduce in REDUCTIONS, "there is no such reduction")
    require(data.rank and offsets.rank == 1 and wrap_axis(axis, data.rank) == 0, "the axis is not the offsets' last")
    require_floats(data)
    return offsets


def _offsets(lengths: Tensor) -> Tensor:
    require(
        lengths.dim() == 1 and lengths.numel() and lengths.dtype in (torch.int32, torch.int64),
        "the lengths are not a list of integers",
    )
    offsets = lengths.new_zeros(len(lengths) + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=offsets[1:])
    return offsets
