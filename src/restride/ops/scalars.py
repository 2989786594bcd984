"""Python numbers as elements of a dtype, under PyTorch's rules for what fits."""

import math

import torch

from restride.errors import Invalid
from restride.ops.operand import parts, require
from restride.symbolic.tracer import settled

LOW_PRECISION = frozenset({torch.float16, torch.bfloat16, torch.complex32})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
ARITHMETIC = LOW_PRECISION | INTEGERS | {torch.bool, torch.float32, torch.float64, torch.complex64, torch.complex128}
CONVERTIBLE = ARITHMETIC | {torch.uint16, torch.uint32, torch.uint64}


def checked(number: complex, dtype: torch.dtype) -> tuple[float, float]:
    """The real and imaginary parts of a number that must fit `dtype`. They are not yet rounded to it."""
    number = settled(number)
    if dtype == torch.bool:
        return bool(number), 0
    require(dtype in ARITHMETIC, "the dtype takes no scalar")
    require(dtype.is_complex or number.imag == 0, "the scalar is complex")
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        wraps = limits.min == 0 and isinstance(number, int)  # PyTorch lets a negative integer wrap into uint8
        require((-limits.max if wraps else limits.min) <= number.real <= limits.max, "the scalar overflows the dtype")
        return int(number.real), 0
    largest = torch.finfo(dtype.to_real()).max
    for part in (number.real, number.imag):
        require(abs(part) <= largest or not math.isfinite(part), "the scalar overflows the dtype")
    return float(number.real), float(number.imag)


def element(number: complex, dtype: torch.dtype, as_bits: bool) -> list[float]:
    """A number rounded to `dtype`: its one or two parts, or their bits."""
    if dtype in ARITHMETIC:
        checked(number, dtype)
    try:
        rounded = torch.full((1,), settled(number), dtype=dtype, device="cpu")
    except RuntimeError:
        raise Invalid("the scalar does not fit the dtype") from None
    bits = getattr(torch, f"int{8 * dtype.itemsize // parts(dtype)}")
    return rounded.view(bits if as_bits else dtype.to_real()).tolist()
