"""A term: what one entry brings to a reduction, as a small typed expression over a node's sources and scalars.

`alpha * source` in fp32 is `Apply("mul", FLOAT32, (Read(0), Scalar(0)))`. A term holds no size and no argument,
so it is part of a kernel's structure.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import nan
from typing import Literal, cast

from restride.ir.dtypes import DType

Unary = Literal["cast", "abs", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf"]
Binary = Literal["add", "sub", "mul", "div", "maximum", "minimum", "equal", "less", "at_most"]
Operation = Unary | Binary | Literal["where"]

# What a source's coordinate on the indexed axis is, for an entry that is visited in sorted order.
Row = Literal["entry", "position", "key", "neighbour"]


@dataclass(frozen=True)
class Read:
    """A source's element, in its own type."""

    source: int


@dataclass(frozen=True)
class ReadTimesI:
    """The same half of i times a complex source, whose real halves lie at even offsets."""

    source: int


@dataclass(frozen=True)
class Scalar:
    """One of the node's scalars, in the type of its first accumulator."""

    number: int


@dataclass(frozen=True)
class Whole:
    """A small integer."""

    value: int


@dataclass(frozen=True)
class Real:
    """A constant, as `repr` writes it: floats would take -0.0 for 0.0, and no NaN for itself."""

    text: str
    dtype: DType


@dataclass(frozen=True)
class RowNumber:
    """An entry's own number, or its neighbour's, as an int32."""

    row: Row


@dataclass(frozen=True)
class IsPadding:
    """1 if an entry's neighbour is the one that the node ignores, and otherwise 0."""


@dataclass(frozen=True)
class Apply:
    """The operands are converted to `dtype`, which is also the result's type. A comparison gives 0 or 1."""

    operation: Operation
    dtype: DType
    operands: tuple["Term", ...]


Term = Read | ReadTimesI | Scalar | Whole | Real | RowNumber | IsPadding | Apply


def apply(operation: Operation, dtype: DType, *operands: Term | int) -> Term:
    return Apply(operation, dtype, tuple(Whole(one) if isinstance(one, int) else one for one in operands))


class Maths:
    """Each `Operation` is a method, which takes terms and numbers."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype

    def __getattr__(self, operation: str) -> Callable[..., Term]:
        return lambda *operands: Apply(cast(Operation, operation), self._dtype, tuple(map(self.term, operands)))

    def term(self, operand: Term | float) -> Term:
        return Real(repr(float(operand)), self._dtype) if isinstance(operand, (int, float)) else operand


def product(dtype: DType, factors: Sequence[Term]) -> Term:
    return reduce(lambda left, right: Apply("mul", dtype, (left, right)), factors)


def value_of(term: Term, sources: Sequence[float]) -> float:
    """For these elements of the sources. NaN if it depends on anything else."""
    match term:
        case Read(source):
            return sources[source]
        case Apply("cast", _, (operand,)):
            return value_of(operand, sources)
        case Apply("add" | "mul" | "equal" as operation, _, operands):
            left, right = (value_of(operand, sources) for operand in operands)
            equal = float(left == right) if left == left and right == right else left + right
            return {"add": left + right, "mul": left * right, "equal": equal}[operation]
    return nan
