"""Element types."""

import array
from typing import NamedTuple

from restride.ir.arithmetic import signed


class DType(NamedTuple):
    """An element type, by torch's name. Complex numbers arrive as pairs of reals."""

    name: str
    size: int

    @property
    def is_float(self) -> bool:
        return "float" in self.name


def word(size: int) -> DType:
    """The integer type that carries `size` bytes."""
    return DType(f"int{8 * size}", size)


INT32, INT64, FLOAT32, FLOAT64 = word(4), word(8), DType("float32", 4), DType("float64", 8)
FLOATS = {one.name: one for one in (DType("float16", 2), DType("bfloat16", 2), FLOAT32, FLOAT64)}


def accumulator(dtype: DType) -> DType:
    """The type in which elements of `dtype` are combined."""
    if dtype.size >= 4:
        return dtype
    return FLOAT32 if dtype.is_float else INT32


def bits_of(value: float, dtype: DType) -> int:
    """As a signed integer, in an accumulator's type. A float that is too large for it becomes infinite."""
    if dtype.is_float:
        value = int.from_bytes(array.array("d" if dtype.size == 8 else "f", [value]), "little")
    return signed(int(value), 8 * dtype.size)
