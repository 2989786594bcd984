"""cat, which vstack, hstack and stack arrive as.

Beside a `summary`, the first of the `inputs` may stand for all; see Note [Pieces].
"""

from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from math import prod
from typing import Any

import torch

from restride.errors import Invalid, Unsupported
from restride.ir.arithmetic import dense_strides, power_dividing
from restride.ir.nodes import LISTED_PIECES, Concat, Copy, Fill, Node, Stack
from restride.ir.views import VECTOR_BYTES
from restride.ops import pieces
from restride.ops.layouts import channels_last_order, is_contiguous, looks_channels_last
from restride.ops.operand import Layout, Lowering, Operand, parts, require, result_of, wrap_axis
from restride.ops.scalars import CONVERTIBLE
from restride.symbolic.tracer import largest

NARROW_BYTES = 32  # a sector
MIN_COPY_BYTES = 2 << 20  # an input that is no piece repays a launch of its own from here
INPUTS_PER_TABLE = 16  # at so many the two take as long
MAX_COPIES = 16384  # so many take seconds to plan


def cat(
    out: Operand | None, inputs: Sequence[Operand], dim: int = 0, summary: Sequence[int] = (), tables: bool = False
) -> Lowering:
    return (summary and _whole(out, inputs[0], dim, summary, tables)) or _one_by_one(out, inputs, dim)


def summarized(out: Operand | None, tables: bool, inputs: list[Operand], dim: int = 0) -> list[Any]:
    """`cat`'s arguments. Without `tables`, every piece is listed."""
    summary = pieces.summarize(inputs, dim, LISTED_PIECES if tables else max(len(inputs), LISTED_PIECES))
    if _result(out, inputs[0], dim, pieces.parsed(summary)[0], tables):
        inputs = [inputs[0]._replace(excess=pieces.UNKNOWN)]
    return [inputs, dim, summary, tables]


def cat_bytes(inputs: Sequence[Layout], dim: int = 0, summary: Sequence[int] = (), _: bool = False) -> int:
    """Inputs that share the result's sectors count double: PyTorch then writes each sector once for each of them."""
    is_narrow = prod(inputs[0].shape[dim:]) * inputs[0].dtype.itemsize < NARROW_BYTES
    size = pieces.parsed(summary)[0].nbytes if summary else sum([source.nbytes for source in inputs])
    return size * (2 if is_narrow else 1)


def input_count(inputs: Sequence[Layout], dim: int = 0, summary: Sequence[int] = (), _: bool = False) -> int:
    return pieces.parsed(summary)[0].inputs if summary else len(inputs)


def discount(*args: Any) -> int:
    """PyTorch takes twice our time on the host for each input, which soon outweighs the copy of a table."""
    groups = largest(input_count(*args) // INPUTS_PER_TABLE, 1)
    return groups * groups


def is_irregular(inputs: Sequence[Layout], dim: int = 0, summary: Sequence[int] = (), _: bool = False) -> bool:
    """Inputs that are no pieces are planned one by one, and so again whenever their number changes."""
    return bool(summary) and pieces.parsed(summary)[0].kind != pieces.MATRICES


def _result(
    out: Operand | None, first: Operand, dim: int, summary: pieces.Summary, tables: bool
) -> tuple[tuple[int, ...], Sequence[int], bool] | None:
    """If the summary is enough: the shape, its axes in memory's order, and whether all is a matter of pieces."""
    if summary.kind == pieces.MIXED or (out and out.dtype != first.dtype):
        return None
    axis, order = wrap_axis(dim, first.rank), pieces.memory_order(first.rank, bool(summary.channels_last))
    shape = (*first.shape[:axis], summary.length, *first.shape[axis + 1 :])
    in_order = (
        not out or out.shape != shape or is_contiguous(*([own[a] for a in order] for own in (shape, out.strides)))
    )
    if in_order and summary.kind == pieces.MATRICES:
        return shape, order, True
    return (shape, order, False) if tables and summary.nbytes < MIN_COPY_BYTES * summary.inputs else None


def _whole(out: Operand | None, first: Operand, dim: int, numbers: Sequence[int], tables: bool) -> Lowering | None:
    summary, starts, pitches = pieces.parsed(numbers)
    if not (found := _result(out, first, dim, summary, tables)):
        return None
    (shape, order, are_matrices), axis = found, wrap_axis(dim, first.rank)
    result = result_of(out, shape, first.dtype, order if summary.channels_last else None)
    node = Concat(
        (*shape, parts(first.dtype)),
        axis,
        result.view(),
        summary.inputs,
        dense_strides(shape, order)[axis] * first.dtype.itemsize,
        are_matrices,
        power_dividing(VECTOR_BYTES, summary.excess, result.excess),
        summary.max_pitch,
        summary.min_width,
        starts,
        pitches,
    )
    return Lowering(result, [node])


def _one_by_one(out: Operand | None, inputs: Sequence[Operand], dim: int) -> Lowering:
    if len(inputs) > MAX_COPIES:
        raise Unsupported(f"the call copies {len(inputs):,} inputs one by one, and the limit is {MAX_COPIES:,}")
    require(all(source.rank for source in inputs), "an input is 0-d")
    dtype = _result_type({source.dtype for source in inputs}, out)
    # Inputs of shape (0,) count for the dtype and the memory format, and are otherwise skipped.
    sources = [source for source in inputs if source.shape != (0,)]
    if not sources:
        return Lowering(result_of(out, (0,), dtype))
    first = sources[0].shape
    axis = wrap_axis(dim, len(first))
    before, after = first[:axis], first[axis + 1 :]
    matching = (
        len(shape) == len(first) and (shape[:axis], shape[axis + 1 :]) == (before, after) for _, shape, *_ in sources
    )
    require(all(matching), "the shapes differ off the concatenated axis")
    shape = (*before, sum(source.shape[axis] for source in sources), *after)
    order = channels_last_order(len(shape)) if all(looks_channels_last(p.shape, p.strides) for p in inputs) else None
    result = result_of(out, shape, dtype, order)

    # Real inputs fill only the real half of a complex result.
    has_reals = dtype.is_complex and not all(source.dtype.is_complex for source in sources)
    nodes: list[Node] = [Fill((*shape, 2), result.view())] if has_reals else []
    target, step = result.view(), result.view().strides[axis]
    for _, run in groupby(sources, key=lambda source: source[1:]):  # neighbours of one layout share a launch
        source, *others = alike = list(run)
        own, length = (*source.shape, parts(source.dtype)), source.shape[axis]
        if others:
            views = tuple(one.view().strided((0, *one.view().strides)) for one in alike)
            nodes.append(Stack((len(alike), *own), 0, target.strided((length * step, *target.strides)), views))
        else:
            nodes.append(Copy(own, target, source.view()))
        target = target.advanced(len(alike) * length * step)
    return Lowering(result, nodes)


def _result_type(dtypes: set[torch.dtype], out: Operand | None) -> torch.dtype:
    try:
        dtype = reduce(torch.promote_types, sorted(dtypes, key=lambda dtype: not dtype.is_floating_point))
    except RuntimeError:
        raise Invalid("the dtypes cannot be promoted") from None
    if out is not None:
        require(torch.can_cast(dtype, out.dtype), "the result cannot be cast to out's dtype")
        dtype = out.dtype
    if dtypes != {dtype} and not dtypes | {dtype} <= CONVERTIBLE:
        raise Unsupported(f"there is no conversion between {', '.join(sorted(map(str, dtypes | {dtype})))}")
    return dtype
