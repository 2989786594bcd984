"""What generated kernels share: dividing, checking, converting, adding and searching."""

import triton
import triton.language as tl


@triton.jit
def multiple_of(number: tl.tensor, factor: tl.constexpr) -> tl.tensor:
    """`number` itself, in a form that proves its divisibility. `tl.multiple_of` ignores arguments."""
    return number // factor * factor


@triton.jit
def divide(counter: tl.tensor, length: tl.tensor, magic: tl.tensor, shift: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder; see `division_constants`."""
    if counter.dtype == tl.int64:
        quotient = counter // length
    else:
        bits = counter.to(tl.uint32)
        quotient = ((tl.umulhi(bits, magic.to(tl.uint32)) + bits) >> shift.to(tl.uint32)).to(tl.int32)
    return quotient, counter - quotient * length


@triton.jit
def load_index(
    pointers: tl.tensor, mask: tl.tensor, bound: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The ids, and which are in range. A bad one fails the assert, and reads as 0 so that it cannot stray."""
    ids = tl.load(pointers, mask=mask, other=0)
    valid = ids.to(tl.int64).to(tl.uint64) < bound.to(tl.uint64)  # a negative id is a huge unsigned one
    tl.device_assert(valid, "restride: index out of range")
    return tl.where(valid, ids.to(dtype), 0), valid


@triton.jit
def load_scattered(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A load with no contiguous axis. Flat, or Triton may lay its threads down the columns and shuffle twice."""
    tile, inside = tl.broadcast(pointers, mask)
    flat = tl.load(tl.reshape(tile, (tile.numel,)), mask=tl.reshape(inside, (tile.numel,)))
    return tl.reshape(flat, tile.shape)


@triton.jit
def convert(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """PyTorch's cast. bfloat16 goes by its bits, because the interpreter rounds it wrongly."""
    if values.dtype == tl.bfloat16:
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    if dtype == tl.bfloat16:
        single = values.to(tl.float32)
        bits = single.to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = tl.where(single == single, nearest_even, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif dtype == tl.float16:
        result = values.to(tl.float32).to(tl.float16)
    else:
        result = values.to(dtype)
    return result


@triton.jit
def add_terms(total: tl.tensor, pointers: tl.tensor, mask: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    """Add `alpha` times the terms. Masked lanes keep their bits, even if `alpha` is not finite."""
    return tl.where(mask, total + convert(tl.load(pointers, mask=mask), total.dtype) * alpha, total)


@triton.jit
def add_within_runs(
    left: tl.tensor, left_restarts: tl.tensor, right: tl.tensor, right_restarts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Combines two stretches in a scan that starts afresh at each run."""
    return tl.where(right_restarts != 0, right, left + right), left_restarts | right_restarts


@triton.jit
def pick(tile: tl.tensor, places: tl.tensor) -> tl.tensor:
    """`tile`'s elements at row-major `places`.

    Flat on purpose: Triton then goes through shared memory. Along one axis of a 2-D tile it uses
    warp shuffles, whose number grows with the square of the length.
    """
    flat = tl.gather(tl.reshape(tile, (tile.numel,)), tl.reshape(places, (places.numel,)), 0)
    return tl.reshape(flat, places.shape)


@triton.jit
def count_below(ascending: tl.tensor, length: tl.tensor, first_step: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Binary search. `first_step` is the largest power of two that is at most `length`."""
    count = (value * 0).to(first_step.dtype)
    step = first_step
    while step > 0:
        probe = count + step
        fits = probe <= length
        count = tl.where(fits & (tl.load(ascending + (probe - 1), mask=fits, other=0) < value), probe, count)
        step = step // 2
    return count
