"""The functions over groups of rows, each as statistics and a formula, with a gradient of the same two steps.

Only a first gradient is fused. Forward mode, `torch.func` and further derivatives take the same steps in PyTorch's own
operators, which autograd can follow.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from restride.fused import reference, steps
from restride.integrations.derivatives import is_tracked
from restride.ir.arithmetic import INT32_LIMIT
from restride.ops.contract import segment_lengths
from restride.runtime import private

Saved = Sequence[Tensor]


class Groups(NamedTuple):
    """Without a `kept` sort, the steps are PyTorch's."""

    ids: Tensor
    size: int
    kept: Tensor | None

    @staticmethod
    def of(x: Tensor, ids: Tensor, size: int, kept: Tensor | None = None, is_plain: bool = False) -> "Groups":
        """With kernels if those can take the rows `x`, unless it `is_plain`."""
        if is_plain or not (x.is_meta or steps.has_kernels(x.device)) or private.may_be_transforming():
            return Groups(ids, size, None)
        if not private.holds(size < INT32_LIMIT):
            raise ValueError(f"there are {size} groups in all, and the limit is 2**31 - 1")
        return Groups(ids, size, steps.sort(ids, size) if kept is None else kept)

    def statistics(self, kind: str, *factors: Tensor) -> tuple[Tensor, Tensor]:
        if self.kept is None:
            return reference.statistics_of(self.ids.long(), self.size, factors, kind)
        return steps.statistics(self.kept, list(factors), kind)

    def formula(self, name: str, own: list[Tensor], *shared: Tensor) -> Tensor:
        if self.kept is None:
            return reference.formula(self.ids, own, shared, name)
        return steps.formula(self.kept, own, list(shared), name)

    def counts(self, rank: int) -> Tensor:
        """Of each group's entries, with so many axes."""
        if self.kept is None:
            counts = self.ids.new_zeros(self.size).index_add(0, self.ids, torch.ones_like(self.ids))
        else:
            counts = segment_lengths(self.kept, self.ids.shape[0])
        return counts.view(self.size, *[1] * (rank - 1))


class Function(NamedTuple):
    forward: Callable[[Groups, Tensor], tuple[Tensor, Saved]]  # if it saves the input, that comes first
    backward: Callable[..., Tensor]  # takes the groups, the result's gradient, and what was saved
    saves_input: bool = True

    def __call__(self, groups: Groups, x: Tensor) -> Tensor:
        if groups.kept is None or not is_tracked([x]):
            return self.forward(groups, x)[0]
        return cast(Tensor, _Fused.apply(x, self, groups))


def _normalizing(name: str, reduced: Callable[[Tensor, Tensor], Saved]) -> Function:
    def forward(groups: Groups, x: Tensor) -> tuple[Tensor, Saved]:
        result = groups.formula(name, [x], *groups.statistics("logsumexp", x))
        return result, [result]

    def backward(groups: Groups, grad: Tensor, result: Tensor) -> Tensor:
        return groups.formula(f"{name}_backward", [result, grad], groups.statistics("sum", *reduced(result, grad))[0])

    return Function(forward, backward, saves_input=False)


def _logsumexp(groups: Groups, x: Tensor) -> tuple[Tensor, Saved]:
    top, total = groups.statistics("logsumexp", x)
    return top + total.masked_fill(total == 0, 1).log(), [x, top, total]  # an empty group's slope must not be 1 / 0


def _squares(groups: Groups, x: Tensor) -> tuple[Tensor, Saved]:
    mean, squares = groups.statistics("moments", x)
    return squares, [x, mean]


softmax = _normalizing("softmax", lambda result, grad: [result, grad])
log_softmax = _normalizing("log_softmax", lambda result, grad: [grad])
# These two are in 32 bits or more. The second sums the squared distances from each group's mean.
logsumexp = Function(
    _logsumexp,
    lambda groups, grad, x, top, total: groups.formula(
        "logsumexp_backward", [x], top, grad / total.masked_fill(total == 0, 1)
    ),
)
squares = Function(_squares, lambda groups, grad, x, mean: groups.formula("squares_backward", [x], mean, 2 * grad))


def root(squares: Tensor) -> Tensor:
    """With a slope of 0 at 0, as `torch.std` has."""
    is_zero = squares == 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def extreme(groups: Groups, x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The values, and the rows that they are in: 0 and -1 for an empty group."""
    values, rows = groups.statistics(kind, x.detach())
    if not is_tracked([x]):
        return values, rows
    if 0 in x.shape:
        return values + x.sum(0), rows
    # A row is in one group, so the gradient of this gather adds nothing up, and repeats.
    return x.gather(0, rows.clamp(min=0)).masked_fill(rows < 0, 0), rows


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Function, groups: Groups) -> Tensor:
        result, saved = function.forward(groups, x)
        ctx.function, ctx.size = function, groups.size
        ctx.save_for_backward(groups.kept, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        function, (kept, *saved) = ctx.function, ctx.saved_tensors
        groups = Groups(kept.as_strided(saved[0].shape[:1], (1,)), ctx.size, kept)  # as in `Segments`, not a slice
        if torch.is_grad_enabled() or private.may_be_transforming():
            groups = groups._replace(kept=None)
            saved = function.forward(groups, saved[0])[1] if function.saves_input else saved
        return function.backward(groups, *grads, *saved), None, None
