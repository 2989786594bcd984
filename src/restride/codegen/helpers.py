"""The jit functions that kernels share: dividing, loading, combining and searching."""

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
    pointers: tl.tensor,
    mask: tl.tensor,
    bound: tl.tensor,
    dtype: tl.constexpr,
    ignored: tl.tensor,
    wraps: tl.constexpr = False,
    checked: tl.constexpr = True,
    scattered: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """The ids, and which lead somewhere. Any other reads as 0, and fails the assert unless it is `ignored`.

    An assert is a branch that later loads wait behind, so a second look at the same ids is not `checked`.
    """
    ids = (load_scattered(pointers, mask, 0) if scattered else tl.load(pointers, mask=mask, other=0)).to(tl.int64)
    if wraps:
        ids += tl.where(ids < 0, bound, 0)
    valid = ids.to(tl.uint64) < bound.to(tl.uint64)  # a negative id is a huge unsigned one
    allowed = valid
    if ignored is not None:
        allowed, valid = valid | (ids == ignored), valid & (ids != ignored)
    if checked:
        tl.device_assert(allowed, "restride: index out of range")
    return tl.where(valid, ids.to(dtype), 0), valid


@triton.jit
def is_below(position: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Whether 0 <= position < length, in one comparison: a negative position is a huge unsigned one."""
    unsigned: tl.constexpr = tl.uint64 if position.dtype == tl.int64 else tl.uint32
    return position.to(unsigned) < length.to(unsigned)


@triton.jit
def flat(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tile, (tile.numel,))


@triton.jit
def load_tile(pointers: tl.tensor, mask: tl.tensor, other: tl.tensor, streaming: tl.constexpr = False) -> tl.tensor:
    """`tl.load` from an operand that may be expanded. Triton 3.0 does not broadcast pointers to their mask."""
    if mask is not None:
        pointers, mask = tl.broadcast(pointers, mask)
    return tl.load(pointers, mask=mask, other=other, eviction_policy="evict_first" if streaming else "")


@triton.jit
def load_scattered(pointers: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """A load with no contiguous axis. Flat, or Triton may lay its threads down the columns and shuffle twice."""
    tile, inside = tl.broadcast(pointers, mask)
    return tl.reshape(tl.load(flat(tile), mask=flat(inside), other=other), tile.shape)


@triton.jit
def load_down(pointers: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """The same with neighbouring threads on neighbouring rows."""
    tile, inside = tl.broadcast(pointers, mask)
    return tl.trans(load_scattered(tl.trans(tile), tl.trans(inside), other))


@triton.jit
def load_per_row(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """One number for each row. Loaded as a column, it would have a copy for each lane of a vector, as would all that
    is worked out from it, and LLVM may keep them."""
    return tl.load(flat(pointers), mask=flat(mask), other=0)[:, None]


@triton.jit
def cast_by_bits(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A cast to or from bfloat16 for the interpreter alone, which rounds it wrongly."""
    if values.dtype == tl.bfloat16:
        result = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True).to(dtype)
    else:
        single = values.to(tl.float32)
        bits = single.to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = tl.where(single == single, nearest_even, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return result


@triton.jit
def truth(values: tl.tensor) -> tl.tensor:
    """0 or 1. A bool may store True as any other byte."""
    return (values != 0).to(tl.uint8)


@triton.jit
def as_bits(values: tl.tensor) -> tl.tensor:
    """Integers, which tell -0.0 from 0.0."""
    if values.dtype == tl.float64:
        values = values.to(tl.int64, bitcast=True)
    elif values.dtype == tl.float32:
        values = values.to(tl.int32, bitcast=True)
    return values


@triton.jit
def times_i(offsets: tl.tensor, other_halves: tl.tensor) -> tl.tensor:
    """The halves of i * (x + iy) = -y + ix. Real ones lie at even offsets."""
    return tl.where((offsets & 1) == 0, -1, 1) * other_halves


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left * right


@triton.jit
def larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def smaller(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.minimum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def segmented_sum(
    left: tl.tensor, left_key: tl.tensor, right: tl.tensor, right_key: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Combines two stretches in a scan that starts afresh at each run of equal keys."""
    return tl.where(left_key == right_key, left + right, right), right_key


@triton.jit
def segmented_prod(
    left: tl.tensor, left_key: tl.tensor, right: tl.tensor, right_key: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(left_key == right_key, left * right, right), right_key


@triton.jit
def segmented_amax(
    left: tl.tensor, left_key: tl.tensor, right: tl.tensor, right_key: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(left_key == right_key, larger(left, right), right), right_key


@triton.jit
def segmented_amin(
    left: tl.tensor, left_key: tl.tensor, right: tl.tensor, right_key: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(left_key == right_key, smaller(left, right), right), right_key


@triton.jit
def average(total: tl.tensor, count: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A count of 0 leaves the total as it is. Integers follow PyTorch: both wrap to `dtype`, and it floors."""
    total, count = tl.broadcast(total, count)
    if total.dtype == tl.float32:
        result = tl.div_rn(total, tl.maximum(count, 1).to(tl.float32))
    elif total.dtype == tl.float64:
        result = total / tl.maximum(count, 1).to(tl.float64)
    else:
        dividend, divisor = total.to(dtype).to(total.dtype), count.to(dtype).to(total.dtype)
        divisor = tl.where(divisor == 0, 1, divisor)
        quotient = dividend // divisor
        result = quotient - ((quotient * divisor != dividend) & ((dividend < 0) != (divisor < 0))).to(total.dtype)
    return result


@triton.jit
def quotient_of(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Rounded to nearest, which `/` on fp32 is not."""
    dividend, divisor = tl.broadcast(dividend, divisor)
    return tl.div_rn(dividend, divisor) if dividend.dtype == tl.float32 else dividend / divisor


@triton.jit
def beats(value: tl.tensor, entry: tl.tensor, best: tl.tensor, holder: tl.tensor, is_max: tl.constexpr) -> tl.tensor:
    """An entry below 0 stands for none."""
    is_nan, was_nan = value != value, best != best
    is_better = (value > best if is_max else value < best) | (is_nan & ~was_nan)
    is_equal = (value == best) | (is_nan & was_nan)
    return (entry >= 0) & ((holder < 0) | is_better | (is_equal & (entry < holder)))


@triton.jit
def joined_logsumexp(
    top: tl.tensor, total: tl.tensor, other_top: tl.tensor, other_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The side with the lower maximum is scaled down. Equal ones are not, so that two infinities make no NaN."""
    scale = tl.where(top == other_top, 1, tl.exp(-tl.abs(top - other_top)))
    joined = tl.where(other_top > top, total * scale + other_total, total + other_total * scale)
    return larger(top, other_top), joined


@triton.jit
def joined_moments(
    mean: tl.tensor,
    squares: tl.tensor,
    count: tl.tensor,
    other_mean: tl.tensor,
    other_squares: tl.tensor,
    other_count: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """By Chan, Golub and LeVeque's update, which subtracts no two large sums."""
    distance = other_mean - mean
    shift = distance * quotient_of(other_count.to(mean.dtype), tl.maximum(count + other_count, 1).to(mean.dtype))
    return mean + shift, squares + other_squares + distance * (shift * count.to(mean.dtype)), count + other_count


@triton.jit
def to_ordered(floats: tl.tensor, nan_is_top: tl.constexpr) -> tl.tensor:
    """Integers that are ordered as the floats are, with every NaN at one end. Floats have no atomic maximum."""
    if floats.dtype == tl.float64:
        bits, top = floats.to(tl.int64, bitcast=True), tl.cast(2**63 - 1, tl.int64)
    else:
        bits, top = floats.to(tl.int32, bitcast=True), tl.cast(2**31 - 1, tl.int32)
    return tl.where(floats == floats, tl.where(bits < 0, bits ^ top, bits), top if nan_is_top else ~top)


@triton.jit
def from_ordered(ordered: tl.tensor) -> tl.tensor:
    if ordered.dtype == tl.int64:
        floats = tl.where(ordered < 0, ordered ^ (2**63 - 1), ordered).to(tl.float64, bitcast=True)
    else:
        floats = tl.where(ordered < 0, ordered ^ (2**31 - 1), ordered).to(tl.float32, bitcast=True)
    return floats


@triton.jit
def pick(tile: tl.tensor, places: tl.tensor) -> tl.tensor:
    """`tile`'s elements at row-major `places`.

    Flat on purpose: Triton then goes through shared memory. Along one axis of a 2-D tile it uses
    warp shuffles, whose number grows with the square of the length.
    """
    return tl.reshape(tl.gather(flat(tile), flat(places), 0), places.shape)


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


@triton.jit
def run_of(ends: tl.tensor, runs: tl.tensor, first_step: tl.tensor, first_row: tl.tensor, row: tl.tensor) -> tl.tensor:
    """How many runs have ended by each of a tile's rows. Each searches only the runs that the tile touches."""
    touched = count_below(ends, runs, first_step, first_row + 1 + tl.arange(0, 2) * (row.shape[0] - 1))
    first, others = tl.min(touched), tl.max(touched) - tl.min(touched)
    step = tl.full((), 1, others.dtype)
    while step <= others // 2:
        step *= 2
    return first + count_below(ends + first, others, step, row + 1)


@triton.jit
def find(ascending: tl.tensor, value: tl.tensor, length: tl.constexpr) -> tl.tensor:
    """The first place that holds `value`, if any does: a binary search, unrolled over a power of two."""
    place = tl.zeros(value.shape, tl.int32)
    for halvings in tl.static_range(1, 16):
        if length >> halvings:
            place += tl.where(tl.load(ascending + (place + (length >> halvings) - 1)) < value, length >> halvings, 0)
    return place
