"""How PyTorch reads a tensor's strides when it lays out a result."""

from collections.abc import Sequence

from restride.ir.transfer import dense_strides


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill a stretch of memory, in any order, with no gap and no overlap."""
    expected = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True


def clone_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """A dense tensor's own. Otherwise its axes keep their order, in which an expanded axis keeps its place."""
    if is_dense(shape, strides):
        return tuple(strides)
    order = list(reversed(range(len(shape))))  # fastest first
    for last in range(1, len(order)):
        moving = last
        for place in reversed(range(last)):
            own, other = order[moving], order[place]
            if not strides[own] or not strides[other]:
                continue
            if strides[other] < strides[own]:
                break
            if (strides[other], shape[other]) > (strides[own], shape[own]):
                order[place], order[moving], moving = own, other, place
    return dense_strides(shape, reversed(order))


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
