"""The ways in which a scatter combines the entries that go to one place."""

from math import inf
from typing import Literal, NamedTuple

from restride.ir.dtypes import DType

Reduction = Literal["write", "sum", "mean", "prod", "amax", "amin", "argmax", "argmin", "logsumexp", "moments"]
EXTREMES = ("amax", "amin")

# A joint reduction is one of all a node's outputs together. These are its totals of nothing. An entry's terms are the
# totals of that entry alone.
JOINT: dict[str, tuple[float, ...]] = {
    "argmax": (0, -1, -1),  # a value, its entry, and any label of that. The first of equals wins, and NaN beats all.
    "argmin": (0, -1, -1),
    "logsumexp": (-inf, 0),  # the maximum, and the sum of exp(x - maximum)
    "moments": (0, 0, 0),  # the mean, the sum of squared distances from it, and the count
}


class Update(NamedTuple):
    """How the entries that an index sends to one place are combined there."""

    reduction: Reduction
    include_self: bool = True  # and with what the place held
    repeatable: bool = False  # bit for bit, even outside deterministic mode


WRITE = Update("write", include_self=False)
SUM = Update("sum")


def identity(reduction: Reduction, dtype: DType) -> float:
    """The value that changes nothing, in an accumulator's type."""
    if reduction not in EXTREMES:
        return int(reduction == "prod")
    half = 2 ** (8 * dtype.size - 1)
    lowest, highest = (-inf, inf) if dtype.is_float else (-half, half - 1)
    return lowest if reduction == "amax" else highest


def identity_bits(reduction: Reduction, dtype: DType) -> int:
    """The same as an integer's bits, for integers and for sums. That of floats is -0.0: adding 0.0 would change it."""
    return -(2 ** (8 * dtype.size - 1)) if dtype.is_float else int(identity(reduction, dtype))
