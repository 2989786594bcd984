"""How PyTorch reads a tensor's strides when it lays out a result."""

from collections.abc import Sequence

from restride.ir.arithmetic import dense_strides


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill a stretch of memory, in any order, with no gap and no overlap."""
    expected = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """False if each axis steps past all that the faster ones reach, as in any slice or permutation."""
    if 0 in shape:
        return False
    reach = 0
    for stride, length in sorted((stride, n) for stride, n in zip(strides, shape, strict=True) if n > 1):
        if stride <= reach:
            return True
        reach += stride * (length - 1)
    return False


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    triples = zip(shape, strides, dense_strides(shape, range(len(shape))), strict=True)
    return 0 in shape or all(length == 1 or own == dense for length, own, dense in triples)


def clone_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """A dense tensor's own. Otherwise its axes keep their order."""
    return tuple(strides) if is_dense(shape, strides) else dense_strides(shape, _memory_order(shape, [strides]))


def iterator_strides(shape: Sequence[int], *operands: Sequence[int]) -> tuple[int, ...]:
    """Those of a result that is computed point by point from operands with these strides."""
    order = _memory_order(shape, operands)
    return dense_strides([max(length, 1) for length in shape] if order == sorted(order) else shape, order)


def expand_strides(old_shape: Sequence[int], old_strides: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """After `expand`. A new axis of length 1 continues the axis after it."""
    pairs, strides, next_stride = list(zip(old_shape, old_strides, strict=True)), [], 0
    for length in reversed(shape):
        old_length, stride = pairs.pop() if pairs else (1, next_stride)
        strides.append(stride * (old_length == length))
        next_stride = strides[-1] * length
    return tuple(reversed(strides))


def view_strides(shape: Sequence[int], old_shape: Sequence[int], old_strides: Sequence[int]) -> tuple[int, ...]:
    """After a reshape that only adds axes of length 1. Those continue the axis after them."""
    if 0 in shape:
        return tuple(old_strides) if shape == old_shape else iterator_strides(shape)
    kept = [stride for stride, length in zip(old_strides, old_shape, strict=True) if length > 1]
    strides, next_stride = [], old_strides[-1] if old_strides else 1
    for length in reversed(shape):
        strides.append(kept.pop() if length > 1 else next_stride)
        next_stride = strides[-1] * length
    return tuple(reversed(strides))


def _memory_order(shape: Sequence[int], operands: Sequence[Sequence[int]]) -> list[int]:
    """Slowest first. The first operand that can tell two axes apart decides; if none can, they keep their places."""

    def is_slower(axis: int, other: int) -> bool | None:
        for strides in operands:
            if strides[axis] and strides[other] and (strides[axis] != strides[other] or shape[axis] > shape[other]):
                return strides[axis] >= strides[other]
        return None

    order = list(reversed(range(len(shape))))
    for last in range(1, len(order)):
        moving = last
        for place in reversed(range(last)):
            if (slower := is_slower(order[place], order[moving])) is False:
                break
            if slower:
                order[place], order[moving], moving = order[moving], order[place], place
    return order[::-1]


def channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def looks_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """PyTorch's guess at a tensor's memory format, which holds for slices of channels-last tensors too."""
    if len(shape) not in (4, 5) or 0 in shape or strides[1] == 0:
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        stride = strides[axis]
        # Where only the batch is longer than 1, either format would do, and contiguous wins.
        if stride < least or (axis == 0 and least == strides[1]):
            return False
        least = stride * shape[axis]
    return True
