"""What an operator sees of its tensors, and what it hands to the schedules."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple, Protocol, TypeGuard, TypeVar, cast

import torch
from torch.autograd import forward_ad

from restride.errors import EmptyAxis, Invalid, Unsupported
from restride.ir.arithmetic import dense_strides, power_dividing
from restride.ir.dtypes import DType
from restride.ir.nodes import Node
from restride.ir.views import RESULT, SECOND_RESULT, VECTOR_BYTES, Scratch, View
from restride.ops.layouts import channels_last_order, clone_strides, looks_channels_last, may_overlap_itself
from restride.symbolic.tracer import largest, settled

MAX_RANK = 64  # PyTorch's own limit for most operators


class Layout(Protocol):
    """A tensor or an `Operand`. Sizing a call takes either, since describing one takes longer than a small kernel."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device | None: ...
    @property
    def nbytes(self) -> int: ...
    def numel(self) -> int: ...
    def stride(self) -> tuple[int, ...]: ...


AnyLayout = TypeVar("AnyLayout", bound=Layout)


class Operand(NamedTuple):
    """A tensor without its contents or address: all that a plan may depend on."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device | None = None
    excess: int = 0  # bytes by which its address is past a multiple of a vector

    @property
    def on_cpu(self) -> bool:
        """Where some of PyTorch's kernels lay their results out differently."""
        return self.device is not None and self.device.type == "cpu"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def numel(self) -> int:
        return prod(self.shape)

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def at_least_1d(self) -> "Operand":
        return self if self.shape else self._replace(shape=(1,), strides=(1,))

    def view(self, strides: Sequence[int] | None = None) -> View:
        """The tensor as reals, with one more axis: `parts(dtype)` long, for the two halves of a complex number."""
        halves = parts(self.dtype)
        real = self.dtype.to_real() if halves == 2 else self.dtype
        dtype = DType(str(real).removeprefix("torch."), real.itemsize)
        own = self.strides if strides is None else strides
        return View(
            self.slot, dtype, (*(stride * halves for stride in own), 1), power_dividing(VECTOR_BYTES, self.excess)
        )

    def array(self) -> View:
        """Of reals, with the tensor's own axes alone."""
        return self.view().strided(self.strides)

    def index_view(self, strides: Sequence[int]) -> View:
        """The tensor as an index, which is the same for both halves of a complex number."""
        return self.view().strided((*strides, 0))


@dataclass
class Lowering(Scratch):
    result: Operand
    nodes: list[Node] = field(default_factory=list)
    others: list[Operand] = field(default_factory=list)  # further results
    measured: list[int] = field(default_factory=list)  # the slots of the results that are made to measure

    def another(self, shape: Sequence[int], dtype: torch.dtype) -> Operand:
        self.others.append(result_of(None, shape, dtype)._replace(slot=SECOND_RESULT - len(self.others)))
        return self.others[-1]

    def least_bytes(self) -> int:
        return sum(node.least_bytes() for node in self.nodes if 0 not in node.shape)


def parts(dtype: torch.dtype) -> int:
    return 2 if dtype.is_complex else 1


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Invalid(reason)


def limit_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise Unsupported(f"a tensor has {rank} axes, and the limit is {MAX_RANK}")


def wrap_axis(dim: int, rank: int) -> int:
    dim, rank = settled(dim), max(rank, 1)
    require(-rank <= dim < rank, "dim is out of range")
    return dim % rank


def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Their common shape, if they have one; `expanded_strides` checks."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((length for length in column if length != 1), 1) for column in columns)


def expanded_strides(tensor: Operand, shape: tuple[int, ...]) -> tuple[int, ...]:
    added = len(shape) - tensor.rank
    require(added >= 0, "the shapes do not broadcast")
    require(all(n in (1, m) for n, m in zip(tensor.shape, shape[added:], strict=True)), "the shapes do not broadcast")
    return (0,) * added + tuple(stride * (n != 1) for n, stride in zip(tensor.shape, tensor.strides, strict=True))


def require_index(index: Operand) -> None:
    require(index.dtype in (torch.int32, torch.int64), "the index is neither int32 nor int64")


def require_something_to_index(bound: int, index: Operand, points: int) -> None:
    """No index can be valid on an empty axis, so that needs no look at its values."""
    if bound == 0 and index.numel():
        require(points, "the indexed axis is empty")
        raise EmptyAxis("index out of range: the indexed axis has length 0", index.slot)


def result_like(out: Operand | None, base: Operand) -> Operand:
    """`out`, or else a new tensor with the strides that a clone of `base` has."""
    if out is not None:
        return result_of(out, base.shape, base.dtype)
    return Operand(RESULT, base.shape, clone_strides(base.shape, base.strides), base.dtype)


def result_in_format(out: Operand | None, source: Operand, shape: Sequence[int], keeps_format: bool) -> Operand:
    """`out`, or else a new tensor that is contiguous or keeps the memory format of `source`."""
    kept = keeps_format and looks_channels_last(source.shape, source.strides)
    return result_of(out, shape, source.dtype, channels_last_order(source.rank) if kept else None)


def result_of(
    out: Operand | None, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
) -> Operand:
    """`out` if it has the result's shape, or else a new tensor with axes laid out in `order`."""
    shape = tuple(shape)
    limit_rank(len(shape))
    require(prod(shape) * dtype.itemsize < 2**63, "the result is too large")
    if out is not None:
        require(out.dtype == dtype, "out has another dtype")
        require(not may_overlap_itself(out.shape, out.strides), "the written tensor overlaps itself")
        if out.shape == shape:
            return out
    # An empty axis counts as 1 in contiguous strides, and as 0 in any other memory format's.
    lengths = shape if order else [largest(length, 1) for length in shape]
    return Operand(RESULT, shape, dense_strides(lengths, order or range(len(shape))), dtype)


def stored_values(tensor: AnyLayout) -> AnyLayout:
    """Of a sparse tensor, which are all that its size is judged by. Any other is itself."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout is torch.strided:
        return tensor
    return cast(AnyLayout, tensor._values() if tensor.is_sparse else tensor.values())


def is_tensor(value: object) -> TypeGuard[Layout]:
    """And not a number."""
    return isinstance(value, (torch.Tensor, Operand))


def single_value(value: torch.Tensor, device: torch.device) -> torch.Tensor | complex:
    """A 0-d tensor, which may come from the CPU. As a number it then needs no copy, and no wait for the device."""
    if not value.is_cpu or device.type == "cpu":
        return value
    tracked = value.requires_grad or forward_ad.unpack_dual(value).tangent is not None
    return value.to(device) if tracked else value.item()
