"""The two steps of the functions over groups: statistics of each group, and a formula of them for each entry.

Both take a kept sort; see Note [Kept sorts].
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from restride.ir.dtypes import INT32, accumulator
from restride.ir.reduction import Reduction
from restride.ir.terms import Maths, RowNumber, Term, Whole, product
from restride.ops.contract import kept_entries
from restride.ops.operand import Lowering, Operand, result_like, result_of


def _softmax(m: Any, x: Any, top: Any, total: Any) -> Any:
    """As in `torch.softmax`, an infinite maximum makes its whole group NaN."""
    return m.div(m.exp(m.sub(x, top)), m.add(total, m.sub(top, top)))


def _log_softmax(m: Any, x: Any, top: Any, total: Any) -> Any:
    return m.sub(m.sub(x, top), m.log(m.add(total, m.sub(top, top))))


# Each takes `torch` or a `Maths`, then the tensors with a row for each entry, and then those for each group.
FORMULAS: dict[str, Callable[..., Any]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "softmax_backward": lambda m, y, grad, dot: m.mul(y, m.sub(grad, dot)),
    "log_softmax_backward": lambda m, y, grad, total: m.sub(grad, m.mul(m.exp(y), total)),
    "logsumexp_backward": lambda m, x, top, scale: m.mul(m.exp(m.sub(x, top)), scale),
    "squares_backward": lambda m, x, mean, scale: m.mul(m.sub(x, mean), scale),
}


def statistics_types(dtype: torch.dtype, kind: str) -> tuple[torch.dtype, torch.dtype]:
    wide = torch.promote_types(dtype, torch.float32)
    return (dtype, torch.int64) if kind in ("argmax", "argmin") else (wide, wide)


def statistics(out: None, kept: Operand, factors: Sequence[Operand], kind: str) -> Lowering:
    """Of the factors' product, the first two totals of a joint reduction. Beside a "sum", the second is empty."""
    entries, (first, second) = kept_entries(kept, factors[0].shape), statistics_types(factors[0].dtype, kind)
    lowering = Lowering(result_of(None, (entries.keys.lengths[0], *entries.shape[1:]), first))
    other = lowering.another((0,) if kind == "sum" else lowering.result.shape, second)
    value = product(accumulator(factors[0].array().dtype), [entries.read(factor, "entry") for factor in factors])
    seconds: dict[str, Term] = {"logsumexp": Whole(1), "moments": Whole(0)}
    parts = [(lowering.result.array(), value), (other.array(), seconds.get(kind, RowNumber("entry")))]
    parts = [*parts, (entries.by_key(None, INT32), Whole(1))][: {"sum": 1, "moments": 3}.get(kind, 2)]
    lowering.nodes.append(entries.reduced(*(entries.output(*part, cast(Reduction, kind)) for part in parts)))
    return lowering


def formula(out: None, kept: Operand, own: Sequence[Operand], shared: Sequence[Operand], name: str) -> Lowering:
    """The result is laid out as the first of the entries' `own` tensors. Entries are taken as they lie, unsorted."""
    result, entries = result_like(None, own[0]), kept_entries(kept, own[0].shape)
    assert entries.segments
    entries.segments = entries.segments.unsorted(kept.array())
    maths = Maths(accumulator(result.array().dtype))
    reads = [*(entries.read(one, "entry") for one in own), *(entries.read(one, "key") for one in shared)]
    return Lowering(result, [entries.mapped(result, FORMULAS[name](maths, *reads))])
