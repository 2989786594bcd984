"""The two steps of `gather_reduce`: sorting an index, and contracting rows over the sorted entries.

Note [Kept sorts]
A sort is one int32 tensor of four sections: the checked ids, the sorted keys, their order, and the segments' offsets.
Each section starts with a vector, so that the number of ids changes no kernel. The gaps hold zeros.
"""

from collections.abc import Sequence
from typing import cast

import torch

from restride.ir.dtypes import INT32, accumulator
from restride.ir.nodes import EdgeMap, Fill, Output, SegmentReduce, Sort
from restride.ir.reduction import Reduction, Update
from restride.ir.terms import Apply, Read, Row, Term, product
from restride.ir.views import VECTOR_BYTES, ZEROS, Index, Segments, View
from restride.ops.entries import Entries
from restride.ops.operand import Lowering, Operand, require_something_to_index, result_of

SECTION_UNIT = VECTOR_BYTES // INT32.size


def section_length(count: int) -> int:
    return (count + SECTION_UNIT - 1) // SECTION_UNIT * SECTION_UNIT


def sort_length(count: int, size: int) -> int:
    return 3 * section_length(count) + size + 1


def segment_lengths(kept: torch.Tensor, count: int) -> torch.Tensor:
    offsets = kept[3 * section_length(count) :]
    return offsets[1:] - offsets[:-1]


def sort(out: None, index: Operand, sizes: Sequence[int], wraps: bool = False) -> Lowering:
    (count,), (size,) = index.shape, sizes
    require_something_to_index(size, index, 1)
    kept = result_of(None, (sort_length(count, size),), torch.int32)
    if count == 0:
        return Lowering(kept, [_zeros(kept)])
    ids, section = kept.view().strided((1,)), section_length(count)
    gaps = Fill((3, SECTION_UNIT), ids.advanced(section - SECTION_UNIT).strided((section, 1)))
    sorting = Sort((count,), 0, (Index(index.array(), (size,), wraps=wraps),), ids, kept_segments(kept, count))
    return Lowering(kept, [sorting] if count == section else [gaps, sorting])


def contract(
    out: None,
    kept: Operand,
    neighbours: Operand | None,
    neighbours_are_kept: bool,
    factors: Sequence[Operand],
    rows: str,
    tested: int,
    sizes: Sequence[int],
    dtype: torch.dtype,
    reduce: str | None,
) -> Lowering:
    """Multiply the factors for each entry, and `reduce` the terms by key, or else leave each entry its own.

    `rows` has a `Row` for each factor, and `sizes` is the number of entries and then the result's shape. Each factor,
    and the result, has a leading part of the features. The last `tested` factors stand for one that is 0 or 1: whether
    the product of the others among them, rounded as the last one is, equals it.
    """
    count, *shape = sizes
    result, kinds = result_of(None, shape, dtype), cast(tuple[Row, ...], tuple(rows.split()))
    features = max((result, *factors), key=lambda tensor: tensor.rank).shape[1:]
    space = (count, *features, 1)
    if 0 in space:
        return Lowering(result, [_zeros(result)])

    def spread(tensor: Operand) -> View:
        return tensor.view((*tensor.strides, *(0,) * (1 + len(features) - tensor.rank)))

    far = None
    if neighbours is not None:
        bound = factors[kinds.index("neighbour")].shape[0]
        require_something_to_index(bound, neighbours, 1)
        far = Index(neighbours.array(), (bound,), trusted=neighbours_are_kept)
    keys = Index(
        spread(kept).strided((1, *(0,) * len(space[1:]))), (kept.numel() - sort_length(count, 0),), trusted=True
    )
    target, sources = spread(result), tuple(map(spread, factors))
    update = Update(cast(Reduction, reduce or "sum"), include_self=False)
    output = Output(target, _term(sources, tested, target), update, target._replace(slot=ZEROS) if reduce else None)
    kind, segments = SegmentReduce if reduce else EdgeMap, kept_segments(kept, count)
    return Lowering(
        result, [kind(space, 0, (keys,), (output,), sources, segments=segments, rows=kinds, neighbours=far)]
    )


def _term(sources: Sequence[View], tested: int, target: View) -> Term:
    dtype, count = accumulator(target.dtype), len(sources) - tested
    reads: list[Term] = [Read(number) for number in range(len(sources))]
    if not tested:
        return product(dtype, reads)
    rounded = Apply("cast", sources[-1].dtype, (product(dtype, reads[count:-1]),))
    return product(dtype, [Apply("equal", dtype, (rounded, reads[-1])), *reads[:count]])


def kept_segments(kept: Operand, count: int) -> Segments:
    return Segments(*(kept.view().strided(()).advanced(number * section_length(count)) for number in (1, 2, 3)))


def kept_entries(kept: Operand, shape: tuple[int, ...]) -> Entries:
    keys = Index(kept.array(), (kept.numel() - sort_length(shape[0], 0),), trusted=True)
    return Entries(shape, keys, kept_segments(kept, shape[0]))


def _zeros(result: Operand) -> Fill:
    return Fill((*result.shape, 1), result.view())
