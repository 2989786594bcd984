"""Integer arithmetic on sizes, which may be symbols."""

from collections.abc import Iterable, Sequence
from typing import cast

from restride.symbolic.tracer import apply, largest

INT32_LIMIT = 2**31


def ceil_div(dividend: int, divisor: int) -> int:
    return cast(int, apply("ceil_div", dividend, divisor))


def is_power(value: int) -> bool:
    return value >= 1 and not value & (value - 1)


def power_above(value: int) -> int:
    """The smallest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


def power_below(value: int) -> int:
    """The largest power of two that is at most `value`, and 1 for anything smaller."""
    return 1 << largest(value.bit_length() - 1, 0)


def signed(value: int, bits: int) -> int:
    """The two's-complement reading of the low `bits` bits."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


def division_constants(divisor: int) -> tuple[int, int]:
    """(magic, shift) with `n // divisor == ((n * magic >> 32) + n) >> shift` for every n below 2**31.

    GPUs have no integer divider; this is Granlund and Montgomery's replacement. The magic number
    is unsigned, and is returned as the int32 with the same bits.
    """
    shift = (divisor - 1).bit_length()
    return apply("magic", divisor, shift), shift


def power_dividing(most: int, *values: int) -> int:
    """The largest power of two, up to `most`, that divides all the values."""
    bits = most
    for value in values:
        bits |= value
    return bits & -bits


def dense_strides(shape: Sequence[int], axes: Iterable[int]) -> tuple[int, ...]:
    """Strides that number the points of `axes` in order, and ignore the other axes."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(list(axes)):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
