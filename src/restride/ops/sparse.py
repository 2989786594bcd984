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
from restride.ops.operand import Layout, Lowering, Operand, require, result_of, stored_values
from restride.ops.scalars import INTEGERS
from restride.ops.space import Space
from restride.ops.update import ENTRY_BYTES, lower_update, weight
from restride.symbolic.tracer import smallest

# What a byte counts as. PyTorch takes a hot id's rows in turn, which costs a coalesce up to 200 times its bytes' time.
COALESCE_WEIGHT = 2
PRODUCT_DISCOUNT = 8  # the vendor's product takes one launch, and ours a dozen from Python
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
    entries = Entries(values.shape, Index(rows.strided((1,)), (smallest(count, bound),), trusted=True))
    # With no base, it writes only the rows that there are.
    output = entries.output(lowering.result, entries.read(values, "entry"), "sum")._replace(base=None)
    lowering.nodes += [
        Distinct((count,), 0, (ids,), found.array().strided(()), row_bytes, rows),
        entries.reduced(output),
    ]
    return lowering


def coalesce_arguments(sparse: Tensor) -> tuple[Any, ...]:
    """With each entry's position in row-major order."""
    require(sparse.sparse_dim(), "there is no sparse axis")
    (positions, *others), (_, *lengths) = sparse._indices(), sparse.shape[: sparse.sparse_dim()]
    for ids, length in zip(others, lengths, strict=True):
        positions = ids.add(positions, alpha=length)
    return sparse._values(), positions, sparse.shape[0] * prod(lengths)


def coalesce_bytes(sparse: Layout) -> float:
    values = stored_values(sparse)
    return COALESCE_WEIGHT * weight(values.shape[0], values.nbytes, values.dtype, None)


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


def add_arguments(base: Tensor, sparse: Tensor, alpha: complex = 1) -> tuple[Any, ...]:
    if base.layout is not torch.strided or not sparse.is_sparse:
        raise Unsupported("a sum into a sparse tensor")
    require(base.shape == sparse.shape and type(alpha) is not bool, "the shapes differ, or alpha is a bool")
    return base, list(sparse._indices()), sparse._values(), alpha


def add_bytes(base: Layout, sparse: Layout, alpha: complex = 1) -> float:
    values = stored_values(sparse)
    return weight(values.shape[0] if values.shape else 0, values.nbytes, values.dtype, "sum")


def product(
    out: None, values: Operand, rows: Operand, columns: Operand, dense: Operand, height: int, layout: str
) -> Lowering:
    """Where the `layout` compresses `rows` or `columns`, they are offsets. It is "coalesced" if the rows ascend."""
    require_floats(values, dense)
    lowering, (depth, width) = Lowering(result_of(None, (height, dense.shape[1]), dense.dtype)), dense.shape
    require_some(*(shape := (values.shape[0], width)))
    if layout == "csr":
        entries = partitioned(lowering, shape, rows, height, covers=False, keys=False)
    else:
        entries = Entries(shape, ids_below(rows, height)._replace(ascends=layout == "coalesced"))
    if layout == "csc":
        entries.neighbours = partitioned(lowering, shape, columns, depth, covers=False).keys
    else:
        entries.neighbours = ids_below(columns, depth)
    term = apply(
        "mul", accumulator(dense.array().dtype), entries.read(dense, "neighbour"), entries.read(values, "entry")
    )
    lowering.nodes.append(entries.reduced(entries.output(lowering.result, term, "sum")))
    return lowering


def product_overload(overload: str, *args: Any) -> tuple[Any, ...]:
    return (None, *args[:2]) if overload == "mm" else args


def product_arguments(
    added: Tensor | None, sparse: Tensor, dense: Tensor, beta: complex = 0, alpha: complex = 1
) -> tuple[Any, ...]:
    """`torch.sparse.mm` arrives as an addmm that ignores what it adds."""
    is_product = beta == 0 and alpha == 1 and dense.layout is torch.strided and sparse.layout in PARTS
    if not (is_product and sparse.dim() == sparse.sparse_dim() == dense.dim() == 2):
        raise Unsupported("anything but one COO, CSR or CSC matrix times a dense one")
    kind = (sparse.shape[0], dense.shape[1]), dense.dtype, dense.device, dense.layout
    fits = added is None or (added.shape, added.dtype, added.device, added.layout) == kind
    require(fits and sparse.shape[1] == dense.shape[0], "the matrices do not match")
    layout = "coalesced" if sparse.is_sparse and sparse.is_coalesced() else str(sparse.layout)[-3:]
    return *PARTS[sparse.layout](sparse), dense, sparse.shape[0], layout


def product_bytes(added: Layout | None, sparse: Layout, dense: Layout, *_: Any) -> int:
    """The vendor's product is the quicker on narrow rows."""
    dense = stored_values(dense)
    row_bytes = dense.shape[1] * dense.dtype.itemsize if len(dense.shape) == 2 else 0
    return stored_values(sparse).numel() * row_bytes // PRODUCT_DISCOUNT if row_bytes >= ENTRY_BYTES else 0


PARTS: dict[torch.layout, Callable[[Tensor], tuple[Tensor, ...]]] = {
    torch.sparse_coo: lambda matrix: (matrix._values(), *matrix._indices()),
    torch.sparse_csr: lambda matrix: (matrix.values(), matrix.crow_indices(), matrix.col_indices()),
    torch.sparse_csc: lambda matrix: (matrix.values(), matrix.row_indices(), matrix.ccol_indices()),
}
