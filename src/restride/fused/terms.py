"""The two operators that the fuser emits, which only ever run beneath autograd. `ops/fused.py` has their arguments.

Where no kernel can take a call, as when it is empty, PyTorch's own operators do. A record runs those beside it too.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from restride.errors import Unsupported
from restride.fused import reference, steps
from restride.integrations import serving
from restride.integrations.graph_operators import SERVED, define_opaque
from restride.ir.notation import parsed
from restride.ir.terms import Apply, Read, Real, Term
from restride.ops import FUSED, SORT, Operator
from restride.ops.contract import sort_length
from restride.ops.fused import result_shape
from restride.runtime import settings
from restride.runtime.request import Request

DIRECT: dict[Any, Callable[..., Tensor]] = {}  # each operator, for plain tensors that need no dispatcher
IN_PYTORCH: dict[str, Callable[..., Tensor]] = {
    "cast": lambda x: x,
    "equal": torch.eq,
    "less": torch.lt,
    "at_most": torch.le,
    "where": lambda condition, chosen, other: torch.where(condition != 0, chosen, other),
}


def in_pytorch(
    kept: Tensor,
    neighbours: Tensor | None,
    wraps: bool,
    further: Sequence[Tensor],
    operands: Sequence[Tensor],
    rows: str,
    term: str,
    base: Tensor | None,
    reduce: str,
    include_self: bool,
    sizes: Sequence[int],
    dim: int,
    dtype: torch.dtype,
) -> Tensor:
    """With nothing but float64, as when a record wants the exact result, the arithmetic is in that too."""
    (count, *features), keys = sizes, kept[: sizes[0]].long()
    is_exact = {dtype, *(one.dtype for one in operands if one.is_floating_point())} == {torch.float64}
    ids = {"key": keys, "neighbour": neighbours, **{str(n): one[:count] for n, one in enumerate(further)}}

    def read(operand: Tensor, row: str) -> Tensor:
        if (own := ids.get(row)) is None:
            return operand
        return operand[own] if wraps and row == "neighbour" else operand.index_select(0, own)

    looked_up = [read(*pair) for pair in zip(operands, rows.split(), strict=True)]
    terms = _value(parsed(term, len(operands)), looked_up, is_exact, kept.device)
    terms = terms.to(torch.promote_types(dtype, torch.float32)).expand(*sizes)
    if reduce == "dot":
        total = terms.reshape(*sizes[: dim + 1], math.prod(features[dim:])).sum(-1)
        return total.new_empty(total.shape, dtype=dtype).copy_(total)
    shape = kept.shape[0] - sort_length(count, 0), *features
    if reduce == "logsumexp":
        top, _ = reference.statistics_of(keys, shape[0], [terms], reduce)
        shifted = (terms - top[keys]).masked_fill(terms == top[keys], 0)  # see `joined_logsumexp`
        total = torch.stack([top, torch.zeros_like(top).index_add_(0, keys, shifted.exp())]).movedim(1, 1 + dim)
    else:
        total = terms.new_zeros(shape) if base is None else terms.new_empty(shape).copy_(base)
        expanded = keys.view(count, *[1] * len(features)).expand(*sizes)
        total = total.scatter_reduce_(0, expanded, terms, reduce, include_self=include_self).movedim(0, dim)
    return total.new_empty(total.shape, dtype=dtype).copy_(total)


def _value(term: Term, sources: Sequence[Tensor], is_exact: bool, device: torch.device) -> Tensor:
    """No recursive closure: that is a cycle, which would keep the messages until the next garbage collection."""
    if isinstance(term, Read):
        return sources[term.source]
    assert isinstance(term, (Real, Apply))
    own = torch.float64 if is_exact and term.dtype.size > 2 else getattr(torch, term.dtype.name)
    if isinstance(term, Real):
        return torch.tensor(float(term.text), dtype=own, device=device)
    function = IN_PYTORCH.get(term.operation) or getattr(torch, term.operation)
    return function(*(_value(operand, sources, is_exact, device).to(own) for operand in term.operands)).to(own)


def _by_python(operator: Operator, pytorch: Callable[..., Tensor], args: tuple[Any, ...]) -> Any:
    if steps.has_kernels(args[0].device):
        try:
            return serving.serve(Request(operator, operator.name, args, {}, settings.forced()), pytorch)
        except Unsupported as refusal:
            serving.note_handed_back(operator.name, refusal)
    return pytorch(*args)


def _fused_traced(kept: Tensor, *args: Any) -> Tensor:
    *_, reduce, _, sizes, dim, dtype = args
    return kept.new_empty(result_shape(kept.shape[0] - sort_length(sizes[0], 0), sizes, reduce, dim), dtype=dtype)


def _define(schema: str, operator: Operator, pytorch: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    def run(*args: Any) -> Any:
        return serving.by_force(operator.name, args, partial(_by_python, operator, pytorch, args))

    define_opaque(f"{operator.name}{schema} -> Tensor", run, fake, tags=[torch.Tag.flexible_layout])
    SERVED[f"restride::{operator.name}"] = operator, operator.name
    DIRECT[defined := getattr(torch.ops.restride, operator.name).default] = run
    return defined


sort = _define("(Tensor index, SymInt[] sizes, bool wraps)", SORT, reference.sort, steps.sort_traced)
fused = _define(
    "(Tensor kept, Tensor? neighbours, bool wraps, Tensor[] further, Tensor[] operands, str rows, str term, "
    "Tensor? base, str reduce, bool include_self, SymInt[] sizes, int dim, ScalarType dtype)",
    FUSED,
    in_pytorch,
    _fused_traced,
)
