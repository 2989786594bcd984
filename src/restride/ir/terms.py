"""A term: what one entry brings to a reduction, as a small typed expression over a node's sources and scalars.

`alpha * source` in fp32 is `Apply("mul", FLOAT32, (Read(0), Scalar(0)))`. A term holds no size and no value, so it is
part of a kernel's structure.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

from restride.ir.dtypes import DType

Operation = Literal["cast", "add", "mul", "equal"]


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
class Apply:
    """The operands are converted to `dtype`, which is also the result's type: "equal" gives 0 or 1."""

    operation: Operation
    dtype: DType
    operands: tuple["Term", ...]


Term = Read | ReadTimesI | Scalar | Apply


def product(dtype: DType, factors: Sequence[Term]) -> Term:
    return reduce(lambda left, right: Apply("mul", dtype, (left, right)), factors)


def value_of(term: Term, sources: Sequence[float]) -> float:
    """For these elements of the sources. NaN if it depends on anything else."""
    match term:
        case Read(source):
            return sources[source]
        case Apply("cast", _, (operand,)):
            return value_of(operand, sources)
        case Apply(operation, _, operands):
            left, right = (value_of(operand, sources) for operand in operands)
            equal = float(left == right) if left == left and right == right else left + right
            return {"add": left + right, "mul": left * right, "equal": equal}[operation]
    return float("nan")
