"""The two steps of `gather_reduce`: sorting an index, and contracting rows over the sorted entries.

Note [Kept sorts]
A sort is one int32 tensor of four sections: the checked ids, the sorted keys, their order, and the edges of the runs.
Each section starts with a vector, so that the number of ids changes no kernel. The gaps hold zeros.
"""

from collections.abc import Sequence
from typing import cast

import torch

from restride.ir.dtypes import INT32
from restride.ir.reduction import SUM, Reduction, Update
from restride.ir.transfer import VECTOR_BYTES, ZEROS, Index, Product, Row, Sorted, Transfer, View
from restride.ops.operand import Lowering, Operand, require_something_to_index, result_of

SECTION_UNIT = VECTOR_BYTES // INT32.size


def section_length(count: int) -> int:
    return (count + SECTION_UNIT - 1) // SECTION_UNIT * SECTION_UNIT


def runs_length(count: int, size: int) -> int:
    return 3 * section_length(count) + size + 1


def sort(out: None, index: Operand, sizes: Sequence[int]) -> Lowering:
    (count,), (size,) = index.shape, sizes
    require_something_to_index(size, index, 1)
    runs = result_of(None, (runs_length(count, size),), torch.int32)
    if count == 0:
        return Lowering(runs, [_zeros(runs)])
    ids, section = runs.view().strided((1,)), section_length(count)
    gaps = Transfer((3, SECTION_UNIT), ids.advanced(section - SECTION_UNIT).strided((section, 1)), (), scalar=0)
    given = Index(index.view().strided(index.strides), (size,))
    sorting = Transfer((count,), ids, (), 0, (given,), SUM, sorted=_sorted(runs, count))
    return Lowering(runs, [sorting] if count == section else [gaps, sorting])


def contract(
    out: None,
    runs: Operand,
    far: Operand | None,
    far_is_runs: bool,
    factors: Sequence[Operand],
    rows: str,
    tested: int,
    sizes: Sequence[int],
    dtype: torch.dtype,
    reduce: str | None,
) -> Lowering:
    """Multiply the factors for each entry, and `reduce` the terms by key, or else leave each entry its own.

    `rows` has a word for each factor, and `sizes` is the number of entries and then the result's shape. Each factor,
    and the result, has a leading part of the features. See Note [Products].
    """
    count, *shape = sizes
    result, words = result_of(None, shape, dtype), cast(tuple[Row, ...], tuple(rows.split()))
    features = max((result, *factors), key=lambda tensor: tensor.rank).shape[1:]
    walk = (count, *features, 1)
    if 0 in walk:
        return Lowering(result, [_zeros(result)])

    def spread(tensor: Operand) -> View:
        return tensor.view((*tensor.strides, *(0,) * (1 + len(features) - tensor.rank)))

    lookup = None
    if far is not None:
        bound = factors[words.index("far")].shape[0]
        require_something_to_index(bound, far, 1)
        lookup = Index(far.view().strided(far.strides), (bound,), trusted=far_is_runs)
    keys = Index(spread(runs).strided((1, *(0,) * len(walk[1:]))), (runs.numel - runs_length(count, 0),), trusted=True)
    target, product = spread(result), Product(words, tested, lookup)
    update = Update(cast(Reduction, reduce), include_self=False) if reduce else None
    base = target._replace(slot=ZEROS) if reduce else None
    sources, kept = tuple(map(spread, factors)), _sorted(runs, count)
    return Lowering(
        result, [Transfer(walk, target, sources, 0, (keys,), update, base=base, sorted=kept, product=product)]
    )


def _sorted(runs: Operand, count: int) -> Sorted:
    return Sorted(*(runs.view().strided(()).advanced(number * section_length(count)) for number in (1, 2, 3)))


def _zeros(result: Operand) -> Transfer:
    return Transfer((*result.shape, 1), result.view(), (), scalar=0)
