"""The functions of a term that `triton.language` lacks. Only some vendors have a library of them."""

import triton
import triton.language as tl


@triton.jit
def sqrt_of(x: tl.tensor) -> tl.tensor:
    """Rounded to nearest, which `tl.sqrt` on fp32 is not."""
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def expm1_of(x: tl.tensor) -> tl.tensor:
    """Near 0, dividing by the logarithm of the rounded power cancels that rounding. Both tricks are Kahan's."""
    power = tl.exp(x)
    return tl.where(tl.abs(x) < 1, tl.where(power == 1, x, (power - 1) * (x / tl.log(power))), power - 1)


@triton.jit
def log1p_of(x: tl.tensor) -> tl.tensor:
    whole = 1 + x
    return tl.where(tl.abs(x) < 1, tl.where(whole == 1, x, tl.log(whole) * (x / (whole - 1))), tl.log(whole))


@triton.jit
def tanh_of(x: tl.tensor) -> tl.tensor:
    below = expm1_of(-2 * tl.abs(x))
    return tl.where(x == 0, x, tl.where(x < 0, below, -below) / (below + 2))
