"""Sparse tensors, as the dense ones that they are made of: coalesce, adding into a dense tensor, and products."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from restride.errors import Unsupported
from restride.ir.dtypes import INT32, accumulator
from restride.ir.nodes import Distinct
from restride.ir.reduction import SUM
from restride.ir.terms import apply
from restride.ir.views import Index
from restride.ops.entries import FLOATS, Entries, ids_below, partitioned, require_floats, require_some
from restride.ops.operand import Layout, Lowering, Operand, require, result_of
from restride.ops.scalars import INTEGERS
from restride.ops.space import Space
from restride.ops.update import ENTRY_BYTES, lower_update, weight
from restride.symbolic.tracer import largest

# PyTorch sorts 64-bit keys for these, in dozens of launches, and takes longer than we do in Python at almost any size.
SORTING_WEIGHT = 1024
MAX_POSITIONS = 2**62


def coalesce(out: None, values: Operand, positions: Operand, bound: int) -> Lowering:
    require(
        values.dtype in (*FLOATS, *INTEGERS) and bound < MAX_POSITIONS, "the dtype is not real, or the tensor too large"
    )
    require_some(bound, *values.shape)
    lowering, count = Lowering(result_of(None, values.shape, values.dtype)), values.shape[0]
    found, rows = lowering.another((count,), torch.int64), lowering.scratch(INT32, count)
    lowering.measured = [lowering.result.slot, found.slot]
    ids, row_bytes = Index(positions.array(), (bound,)), values.nbytes // count
    entries = Entries(values.shape, Index(rows.strided((1,)), (count,), trusted=True))
    # With no base, it writes only the rows that there are.
    output = entries.output(lowering.result, entries.read(values, "entry"), "sum")._replace(base=None)
    lowering.nodes += [
        Distinct((count,), 0, (ids,), found.array().strided(()), row_bytes, rows),
        entries.reduced(output),
    ]
    return lowering


def coalesce_overload(_: str, sparse: Tensor) -> tuple[Any, ...]:
    require(sparse.sparse_dim(), "there is no sparse axis")
    return sparse._values(), sparse._indices(), list(sparse.shape[: sparse.sparse_dim()])


def coalesce_arguments(values: Tensor, ids: Tensor, lengths: Sequence[int]) -> tuple[Any, ...]:
    """Each entry's position in row-major order."""
    positions = ids[0]
    for axis in range(1, len(lengths)):
        positions = ids[axis].add(positions, alpha=lengths[axis])
    return values, positions, prod(lengths)


def coalesce_bytes(values: Layout, ids: Layout, *_: Any) -> int:
    return SORTING_WEIGHT * largest(values.nbytes, ids.shape[-1] * ENTRY_BYTES)


def coalesced(made: Sequence[Tensor], given: Sequence[Tensor], *_: Any) -> Tensor:
    (values, positions), (sparse,), digits = made, given, []
    for length in sparse.shape[sparse.sparse_dim() - 1 : 0 : -1]:
        digits.append(positions % length)
        positions = positions // length
    ids = torch.stack([positions, *digits[::-1]]) if digits else positions[None]
    return torch.sparse_coo_tensor(ids, values, sparse.shape, is_coalesced=True, check_invariants=False)


def add(out: Operand | None, base: Operand, ids: Sequence[Operand], values: Operand, alpha: complex) -> Lowering:
    require_floats(base, values)
    space = Space.advanced(base, ids)._replace(wraps=False)
    return lower_update(result_of(out, base.shape, base.dtype), base, space, values, SUM, alpha)


def add_overload(_: str, base: Tensor, sparse: Tensor, alpha: complex = 1) -> tuple[Any, ...]:
    if base.layout is not torch.strided or not sparse.is_sparse:
        raise Unsupported("a sum into a sparse tensor")
    require(base.shape == sparse.shape and type(alpha) is not bool, "the shapes differ, or alpha is a bool")
    return base, list(sparse._indices()), sparse._values(), alpha


def add_bytes(base: Layout, ids: Sequence[Layout], values: Layout, alpha: complex) -> float:
    return weight(values.shape[0], values.nbytes, base.dtype, "sum")


def product(
    out: None, values: Operand, rows: Operand, columns: Operand, dense: Operand, height: int, layout: str
) -> Lowering:
    """Where the `layout` compresses `rows` or `columns`, they are offsets."""
    require_floats(values, dense)
    lowering, (depth, width) = Lowering(result_of(None, (height, dense.shape[1]), dense.dtype)), dense.shape
    require_some(*(shape := (values.shape[0], width)))
    if layout == "csr":
        entries = partitioned(lowering, shape, rows, height, covers=False)
    else:
        entries = Entries(shape, ids_below(rows, height))
    if layout == "csc":
        entries.neighbours = partitioned(lowering, shape, columns, depth, covers=False).keys
    else:
        entries.neighbours = ids_below(columns, depth)
    term = apply(
        "mul", accumulator(dense.array().dtype), entries.read(dense, "neighbour"), entries.read(values, "entry")
    )
    lowering.nodes.append(entries.reduced(entries.output(lowering.result, term, "sum")))
    return lowering


def product_overload(
    _: str, added: Tensor, sparse: Tensor, dense: Tensor, beta: complex, alpha: complex
) -> tuple[Any, ...]:
    """`torch.sparse.mm`, `torch.mm` and their gradients arrive as an addmm that ignores what it adds."""
    is_product = beta == 0 and alpha == 1 and added.layout is dense.layout is torch.strided
    if not (is_product and sparse.layout in PARTS and sparse.dim() == sparse.sparse_dim() == dense.dim() == 2):
        raise Unsupported("anything but one COO, CSR or CSC matrix times a dense one")
    fits = sparse.shape[1] == dense.shape[0] and added.shape == (sparse.shape[0], dense.shape[1])
    require(fits and (added.dtype, added.device) == (dense.dtype, dense.device), "the matrices do not match")
    return *PARTS[sparse.layout](sparse), dense, sparse.shape[0], str(sparse.layout)[-3:]


def product_bytes(values: Layout, rows: Layout, columns: Layout, dense: Layout, height: int, layout: str) -> int:
    row_bytes = largest(dense.shape[1] * dense.dtype.itemsize, ENTRY_BYTES)
    return values.numel() * row_bytes * (1 if layout == "csr" else SORTING_WEIGHT)


PARTS: dict[torch.layout, Callable[[Tensor], tuple[Tensor, ...]]] = {
    torch.sparse_coo: lambda matrix: (matrix._values(), *matrix._indices()),
    torch.sparse_csr: lambda matrix: (matrix.values(), matrix.crow_indices(), matrix.col_indices()),
    torch.sparse_csc: lambda matrix: (matrix.values(), matrix.row_indices(), matrix.ccol_indices()),
}
