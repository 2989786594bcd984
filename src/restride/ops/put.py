"""Updates through indices of any shape: index_put, put, and the gradient of an embedding."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from restride.ir.reduction import SUM, WRITE, Update
from restride.ir.transfer import ZEROS, Transfer
from restride.ops.operand import Lowering, Operand, require, require_index, result_like, result_of, single_value
from restride.ops.update import Ids, Walk, lower_update, weight

# PyTorch sorts for index_put's and an embedding's sums, so they repeat bit for bit in any mode, and ours must too.
# Its sort and its walk along each run of equal ids take about as long as moving this many times their bytes.
SORTED_SUM_WEIGHT = 32


def index_put(
    out: Operand | None,
    base: Operand,
    indices: Sequence[Operand | None],
    values: Operand | complex,
    accumulate: bool,
) -> Lowering:
    walk = _advanced_walk(base, indices)
    strides = _broadcast(values, walk.shape) if isinstance(values, Operand) else ()
    if None not in walk.follows:  # every index is 0-d
        ids = [one._replace(strides=(*one.strides, 0)) for one in walk.ids]
        walk, strides = walk._replace(shape=(*walk.shape, 1), follows=(*walk.follows, None), ids=ids), (*strides, 0)
    values = values._replace(strides=strides) if isinstance(values, Operand) else values
    update = Update("sum", repeatable=True) if accumulate else WRITE
    return lower_update(result_like(out, base), base, walk, values, update)


def index_put_arguments(
    base: Tensor, indices: Sequence[Tensor | None], values: Tensor | complex, accumulate: bool = False, _: bool = False
) -> tuple[Any, ...]:
    """Masks become ids, and ids on the CPU are copied over. Both wait for the device, as they do in PyTorch."""
    if isinstance(values, Tensor):
        masks = [index.dtype == torch.bool for index in indices if index is not None]
        fills_mask = masks == [True] and values.numel() == 1 and values.is_cpu and not accumulate
        require(not fills_mask, "one value under a mask is masked_fill")
        require(values.dtype == base.dtype, "the dtypes differ")
        values = single_value(values, base.device) if values.dim() == 0 else values
    ids: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            masked = base.shape[len(ids) : len(ids) + index.dim()]
            require(index.dim() and index.shape == masked and not index.is_meta, "the mask does not match the tensor")
            ids += index.nonzero().unbind(1)
        else:
            ids.append(index)
    return base, [one.to(base.device) if one is not None and one.is_cpu else one for one in ids], values, accumulate


def index_put_bytes(
    base: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> float:
    """A guess that is quick to make: the longest index, or the values, whichever stands for more."""
    entries, per_entry = 0, base.nbytes
    for length, index in zip(base.shape, indices, strict=False):
        if index is None:
            continue
        if index.dtype == torch.bool:  # how much a mask selects is not known
            entries = 0
            break
        entries, per_entry = max(entries, index.numel()), per_entry // (length or 1)
    size = max(entries * per_entry, values.nbytes)
    if accumulate:
        return SORTED_SUM_WEIGHT * weight(entries, size, base.dtype, "sum")
    return weight(entries, size, base.dtype, None)


def put(out: Operand | None, base: Operand, index: Operand, source: Operand, accumulate: bool = False) -> Lowering:
    require(index.dtype == torch.int64, "the index is not int64")
    require(base.numel or not index.numel, "the tensor is empty")
    index = index.at_least_1d()
    ids = Ids(index, index.strides, tuple(range(max(base.rank, 1))))
    walk = Walk(index.shape, (None,) * index.rank, [ids], wraps=True)
    update = SUM if accumulate else WRITE
    return lower_update(result_like(out, base), base, walk, source.at_least_1d(), update)


def put_arguments(base: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> tuple[Any, ...]:
    require(index.numel() == source.numel(), "the index and the source differ in size")
    # Reshaping a contiguous tensor copies nothing.
    if index.shape != source.shape and source.is_contiguous():
        return base, index, source.view(index.shape), accumulate
    return base, index.reshape(source.shape), source, accumulate


def put_bytes(base: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> float:
    return weight(index.numel(), index.numel() * base.element_size(), base.dtype, "sum" if accumulate else None)


def embedding_backward(
    out: Operand | None, grad: Operand, index: Operand, rows: int, padding: int, by_frequency: bool
) -> Lowering:
    require_index(index)
    require(grad.rank and grad.shape[:-1] == index.shape, "the gradient does not match the index")
    require(grad.dtype.is_floating_point and rows >= 0, "the gradient is not real, or the table's size is negative")
    width, index = grad.shape[-1], index.at_least_1d()
    grad = grad._replace(strides=_broadcast(grad, (*index.shape, width)))
    walk = Walk((*index.shape, width), (*(None,) * index.rank, 1), [Ids(index, (*index.strides, 0), (0,))])
    result = result_of(out, (rows, width), grad.dtype)
    update = Update("mean", include_self=False, repeatable=True) if by_frequency else Update("sum", repeatable=True)
    lowering = lower_update(result, Operand(ZEROS, result.shape, (0, 0), grad.dtype), walk, grad, update)
    if 0 <= padding < rows:
        lowering.transfers.append(Transfer((width, 1), result.view((1,)).advanced(padding * width), (), scalar=0))
    return lowering


def embedding_backward_arguments(grad: Tensor, index: Tensor, *options: Any) -> tuple[Any, ...]:
    if index.shape != grad.shape[:-1] and index.numel() == prod(grad.shape[:-1]):
        index = index.reshape(grad.shape[:-1])
    return grad, index, *options


def embedding_backward_bytes(grad: Tensor, index: Tensor, *options: Any) -> float:
    return SORTED_SUM_WEIGHT * weight(index.numel(), grad.nbytes, grad.dtype, "sum")


def _advanced_walk(base: Operand, indices: Sequence[Operand | None]) -> Walk:
    """The indices' common shape replaces the indexed axes if those are neighbours, and otherwise comes first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(given and len(indices) <= base.rank, "there are no indices, or too many")
    shapes = [index.shape for index in given.values()]
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    common = tuple(next((length for length in column if length != 1), 1) for column in columns)
    others = [axis for axis in range(base.rank) if axis not in given]
    place = min(given) if max(given) - min(given) + 1 == len(given) else 0
    before, after = others[:place], others[place:]
    ids = []
    for axis, index in given.items():
        require_index(index)
        require(base.shape[axis] or 0 in common, "the indexed axis is empty")
        ids.append(Ids(index, (*(0,) * len(before), *_broadcast(index, common), *(0,) * len(after)), (axis,)))
    shape = (*(base.shape[axis] for axis in before), *common, *(base.shape[axis] for axis in after))
    return Walk(shape, (*before, *(None,) * rank, *after), ids, wraps=True)


def _broadcast(tensor: Operand, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of `tensor` expanded to `shape`."""
    added = len(shape) - tensor.rank
    require(added >= 0, "the shapes do not broadcast")
    require(all(n in (1, m) for n, m in zip(tensor.shape, shape[added:], strict=True)), "the shapes do not broadcast")
    return (0,) * added + tuple(stride * (n != 1) for n, stride in zip(tensor.shape, tensor.strides, strict=True))
