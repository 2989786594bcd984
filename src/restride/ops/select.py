"""Reads through an index: gather and index_select."""

from restride.ir.nodes import Gather
from restride.ir.views import Index
from restride.ops.operand import (
    Layout,
    Lowering,
    Operand,
    parts,
    require,
    require_index,
    require_something_to_index,
    result_of,
    wrap_axis,
)


def gather(out: Operand | None, source: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> Lowering:
    axis = wrap_axis(dim, source.rank)
    result = result_of(out, index.shape, source.dtype)
    if index.numel() == 0:
        return Lowering(result)
    source, index = source.at_least_1d(), index.at_least_1d()
    require_index(index)
    require_fits(index, source, axis)
    return _lookup(result, source, axis, index, index.strides)


def gather_bytes(source: Layout, dim: int, index: Layout, sparse_grad: bool = False) -> int:
    return index.numel() * source.dtype.itemsize


def index_select(out: Operand | None, source: Operand, dim: int, index: Operand) -> Lowering:
    axis = wrap_axis(dim, source.rank)
    require_index(index)
    require(index.rank <= 1, "the index has more than one axis")
    require(source.rank or index.numel() == 1, "a 0-d tensor takes exactly one index")
    shape = [index.numel() if other == axis else length for other, length in enumerate(source.shape)]
    source = source.at_least_1d()
    return _lookup(result_of(out, shape, source.dtype), source, axis, index, spread(index, axis, source.rank))


def index_select_bytes(source: Layout, dim: int, index: Layout) -> int:
    shape = source.shape
    length = shape[dim] if -len(shape) <= dim < len(shape) else 1
    return source.nbytes // (length or 1) * index.numel()


def require_fits(index: Operand, tensor: Operand, except_axis: int | None) -> None:
    require(index.rank == tensor.rank, "the index has another rank")
    pairs = enumerate(zip(index.shape, tensor.shape, strict=True))
    require(all(n <= most for axis, (n, most) in pairs if axis != except_axis), "the index is larger than the tensor")


def spread(index: Operand, axis: int, rank: int) -> tuple[int, ...]:
    """The strides of a 1-D index laid along `axis` and expanded over the other axes."""
    return tuple(index.at_least_1d().strides[0] if other == axis else 0 for other in range(rank))


def _lookup(result: Operand, source: Operand, axis: int, index: Operand, strides: tuple[int, ...]) -> Lowering:
    target, bound = result.at_least_1d(), source.shape[axis]
    require_something_to_index(bound, index, target.numel())
    shape = (*target.shape, parts(source.dtype))
    ids = Index(index.index_view(strides), (bound,))
    return Lowering(result, [Gather(shape, axis, (ids,), target.view(), source.view())])
