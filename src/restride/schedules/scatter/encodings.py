"""The terms of a sum or a product as integers to add up, and those totals as floats again. See `integers.py`.

`exact_scatter`: a float is an integer times a power of two. There is a plane for every 16 powers, and a term goes to
the one that holds it exactly: 1.5 is 3 * 2**36 in the plane whose unit is 2**-37. One more counts infinities, and
another +0.0.

`log_scatter`: no atomic multiplies, and a loop of compare-and-swap has a cliff under skew. So a factor adds its
logarithm in fixed point, and its sign to the top bit: -8 is 3 * 2**30 + 2**63. That is finer than a multiplication in
fp32, and a product that fp32 can hold comes out exactly. A second plane counts zeros and infinities.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from restride.codegen import Array, Coordinates, Reducer, kernel
from restride.codegen.specializer import KernelSource
from restride.ir.arithmetic import ceil_div
from restride.ir.reduction import Reduction

POWERS, SPARE_BITS = 254, 40  # that a finite fp32 can have; what a cell has left for them and for the count of terms
STEPS = 16, 12  # powers to a plane
SPARE_LOG_BITS = 54  # what a cell has left for a logarithm's fraction and for the count of factors
FRACTIONS = 30, 28  # bits; with fewer, the errors of 15 odd factors could add up to half of fp32's last place


class Encoding(NamedTuple):
    schedule: str
    rounding: KernelSource
    planes: int
    constants: dict[str, int]


def encoding_of(reduction: Reduction, terms: int) -> Encoding | None:
    """The best one in which no cell overflows, even if it gets all the `terms`."""
    if reduction == "sum" and (step := next((n for n in STEPS if terms <= 1 << (SPARE_BITS - n)), 0)):
        levels = ceil_div(POWERS, step)
        return Encoding("exact_scatter", round_exact, levels + 2, {"STEP": step, "LEVELS": levels})
    if reduction == "prod" and (fraction := next((n for n in FRACTIONS if terms <= 1 << (SPARE_LOG_BITS - n)), 0)):
        return Encoding("log_scatter", round_product, 2, {"FRACTION": fraction})
    return None


@triton.jit
def as_integers(floats: tl.tensor, STEP: tl.constexpr, LEVELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each one's plane, and what it adds there. NaN counts as both infinities, and -0.0 as nothing."""
    bits = floats.to(tl.int32, bitcast=True)
    exponent, fraction = (bits >> 23) & 0xFF, bits & 0x7FFFFF
    power, whole = tl.maximum(exponent - 1, 0), tl.where(exponent > 0, fraction | 0x800000, fraction)
    amount = tl.where(bits < 0, -whole, whole).to(tl.int64) << (power % STEP).to(tl.int64)
    infinite = tl.where(fraction != 0, (1 << 32) + 1, tl.where(bits < 0, 1 << 32, 1))
    level = tl.where(exponent == 0xFF, LEVELS, tl.where(bits == 0, LEVELS + 1, power // STEP))
    return level, tl.where(exponent == 0xFF, infinite, tl.where(bits == 0, 1, amount))


@kernel
def round_exact(
    tile: Coordinates, source: Array, reducer: Reducer, plane: tl.tensor, STEP: tl.constexpr, LEVELS: tl.constexpr
) -> None:
    row = tile.rows(scattered=True)
    inside = tile.has_row(row)
    cell, apart = source.pointers(row), plane.to(tile.offset_type)
    held = reducer.start(row, None, inside)
    total, found = tl.zeros((tile.height, 1), tl.float64), tl.load(cell + (LEVELS + 1) * apart, mask=inside)
    for level in tl.static_range(LEVELS - 1, -1, -1):
        amount = tl.load(cell + level * apart, mask=inside)
        total += amount.to(tl.float64) * power_of_two(level * STEP - 149)
        found |= amount
    infinities = tl.load(cell + LEVELS * apart, mask=inside)
    above, below = infinities % (1 << 32) != 0, infinities >> 32 != 0
    total = tl.where(above, tl.where(below, float("nan"), float("inf")), tl.where(below, float("-inf"), total))
    touched = (found | infinities) != 0
    result = tl.where(touched, (held.to(tl.float64) + total).to(tl.float32), held)
    reducer.store(row, None, result, None, inside if reducer.has_base else inside & touched)


@triton.jit
def as_logarithms(floats: tl.tensor, FRACTION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each one's plane, and what it adds there. NaN counts as both a zero and an infinity."""
    bits = floats.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    is_special = (size == 0) | (size >= 0x7F800000)
    counted = (size != 0x7F800000).to(tl.int64) + ((size != 0).to(tl.int64) << 32)
    logarithm = fixed_log2(tl.where(is_special, 1.0, size.to(tl.float32, bitcast=True)), FRACTION)
    return is_special.to(tl.int32), tl.where(is_special, counted, logarithm) ^ ((bits < 0).to(tl.int64) << 63)


@kernel
def round_product(tile: Coordinates, source: Array, reducer: Reducer, plane: tl.tensor, FRACTION: tl.constexpr) -> None:
    row = tile.rows(scattered=True)
    inside = tile.has_row(row)
    cell, held = source.pointers(row), reducer.start(row, None, inside)
    total, special = tl.load(cell, mask=inside), tl.load(cell + plane, mask=inside)
    logarithm, counts = total << 1 >> 1, special << 1 >> 1  # without the signs
    far = tl.full((1, 1), 400 << FRACTION, tl.int64)  # past fp32 from any start, but finite, so that 0 stays 0
    product = tl.exp2(tl.minimum(tl.maximum(logarithm, -far), far).to(tl.float64) * power_of_two(-FRACTION))
    zero, infinite = counts % (1 << 32) != 0, counts >> 32 != 0
    product = tl.where(infinite, tl.where(zero, float("nan"), float("inf")), tl.where(zero, 0.0, product))
    product *= tl.where((total != logarithm) ^ (special != counts), -1.0, 1.0)
    touched = (total | special) != 0
    result = tl.where(touched, (held.to(tl.float64) * product).to(tl.float32), held)
    reducer.store(row, None, result, None, inside if reducer.has_base else inside & touched)


@triton.jit
def fixed_log2(positive: tl.tensor, FRACTION: tl.constexpr) -> tl.tensor:
    """By the series of atanh, whose tail fp32 can take: many cards are slow in float64."""
    bits = positive.to(tl.float64).to(tl.int64, bitcast=True)
    power = (bits - 0x3FE6A09E667F3BCD) >> 52  # the bits of sqrt(1/2), so that what is left lies around 1
    left = (bits - (power << 52)).to(tl.float64, bitcast=True)
    ratio = (left - 1) / (left + 1)
    square = (ratio * ratio).to(tl.float32)
    tail = square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square * (1 / 9 + square * (1 / 11)))))
    fine = ((ratio + ratio * tail.to(tl.float64)) * 0x2E2A8ECA57060).to(tl.int64)  # 2 / ln 2, with 48 bits of fraction
    return ((power << 48) + fine + (1 << (47 - FRACTION))) >> (48 - FRACTION)


@triton.jit
def power_of_two(power: tl.constexpr) -> tl.tensor:
    """In float64, which a Python float would not arrive as."""
    return tl.full((1, 1), (power + 1023) << 52, tl.int64).to(tl.float64, bitcast=True)
