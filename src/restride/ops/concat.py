"""cat, which vstack, hstack and stack arrive as."""

from collections.abc import Sequence
from functools import reduce
from math import prod

import torch

from restride.errors import Invalid, Unsupported
from restride.ir.nodes import Concat, Fill, Node
from restride.ir.views import Span, View
from restride.ops.layouts import channels_last_order, looks_channels_last
from restride.ops.operand import Layout, Lowering, Operand, parts, require, result_of, wrap_axis
from restride.ops.scalars import CONVERTIBLE

NARROW_BYTES = 32  # a sector


def cat(out: Operand | None, inputs: Sequence[Operand], dim: int = 0) -> Lowering:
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

    # Real inputs fill only the real half of a complex result, so they are a concat of their own.
    groups: dict[int, list[tuple[View, Span]]] = {}
    start = 0
    for source in sources:
        if length := source.shape[axis]:
            groups.setdefault(parts(source.dtype), []).append((source.view(), Span(start, length)))
        start += length
    nodes: list[Node] = [Fill((*shape, 2), result.view())] if dtype.is_complex and 1 in groups else []
    for halves, members in groups.items():
        views, spans = zip(*members, strict=True)
        nodes.append(Concat((*shape, halves), axis, result.view(), views, spans))
    return Lowering(result, nodes)


def cat_bytes(inputs: Sequence[Layout], dim: int = 0) -> int:
    """Inputs that share the result's sectors count double: PyTorch then writes each sector once for each of them."""
    is_narrow = prod(inputs[0].shape[dim:]) * inputs[0].dtype.itemsize < NARROW_BYTES
    return sum([source.nbytes for source in inputs]) * (2 if is_narrow else 1)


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
