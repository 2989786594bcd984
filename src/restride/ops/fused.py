"""What the fuser puts in a graph: any term over sorted entries, reduced by key or over its last features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch

from restride.errors import Unsupported
from restride.ir.nodes import OverSegments
from restride.ir.notation import parsed
from restride.ir.reduction import Reduction
from restride.ir.terms import Row, Whole
from restride.ir.views import Index, View
from restride.ops.contract import kept_entries, sort_length
from restride.ops.operand import Lowering, Operand, require_something_to_index, result_of
from restride.symbolic.tracer import largest, settled


def result_shape(keys: int, sizes: Sequence[int], reduce: str, dim: int) -> tuple[int, ...]:
    count, *features = sizes
    if reduce == "dot":
        return count, *features[:dim]
    return *[2] * (reduce == "logsumexp"), *features[:dim], keys, *features[dim:]


def fused(
    out: None,
    kept: Operand,
    neighbours: Operand | None,
    wraps: bool,
    further: Sequence[Operand],
    operands: Sequence[Operand],
    rows: str,
    term: str,
    base: Operand | None,
    reduce: str,
    include_self: bool,
    sizes: Sequence[int],
    dim: int,
    dtype: torch.dtype,
) -> Lowering:
    """`sizes` is the number of entries, and then the features. The operands and the base have their rows first, and are
    broadcast. `rows` has a `Row` for each operand, or the number of the `further` kept sort whose ids it takes.

    The result is contiguous, with `dim` features before its keys; no `base` stands for zeros. For "logsumexp" it holds
    both totals. A "dot" has a row for each entry instead, which keeps `dim` features and adds the others up.
    """
    space, dim, kinds = (*sizes, 1), settled(dim), rows.split()
    result = result_of(None, result_shape(kept.numel() - sort_length(sizes[0], 0), sizes, reduce, dim), dtype)
    if 0 in space or 0 in result.shape:
        raise Unsupported("an empty tensor")

    def spread(tensor: Operand) -> View:
        return tensor.array().strided(
            0 if n == 1 else stride for n, stride in zip(tensor.shape, tensor.strides, strict=True)
        )

    entries, lengths = kept_entries(kept, space), [one.shape[0] for one in operands]
    if neighbours is not None:
        require_something_to_index(bound := lengths[kinds.index("neighbour")], neighbours, 1)
        entries.neighbours = Index(neighbours.array(), (bound,), wraps=wraps)
    for operand, kind in zip(operands, kinds, strict=True):
        entries.read(spread(operand), len(operands) + int(kind) if kind.isdigit() else cast(Row, kind))
    for ids in further:
        entries.read(ids, "entry")

    value, target = parsed(term, len(operands)), result.array()
    strides = result.strides[reduce == "logsumexp" :]
    by_key = target.strided((strides[dim], *strides[:dim], *strides[dim + 1 :]))
    node: OverSegments
    if reduce == "dot":
        node = entries.mapped(result, value)
    elif reduce == "logsumexp":
        parts = (by_key, value), (by_key.advanced(result.strides[0]), Whole(1))
        node = entries.reduced(*(entries.output(*part, "logsumexp") for part in parts))
    else:
        output = entries.output(by_key, value, cast(Reduction, reduce))
        held = entries.spread(spread(base)) if base else output.base
        node = entries.reduced(output._replace(update=output.update._replace(include_self=include_self), base=held))
    most = largest(0, *(length for length, kind in zip(lengths, kinds, strict=True) if kind.isdigit()))
    return Lowering(result, [replace(node, most_rows=most)])
