"""Whether a served call's result is PyTorch's, allowing only for what PyTorch itself leaves open."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from restride.compiler.arguments import Result, results_in
from restride.diagnostics.rerun import Rerun
from restride.ir.nodes import Computed, OverlapSum, WindowSum
from restride.ir.reduction import EXTREMES, WRITE
from restride.ops import FUSED
from restride.runtime.bounds import first_true
from restride.runtime.call import Call

ROUNDINGS = 64  # of the largest term or total, in the accumulator's type, which any order of summing may be off by
SCATTER = 4  # and times what PyTorch's own sum is off by, which grows with the number of terms

# For each write through an index, the sum that counts the entries sent to each place.
COUNTS: dict[str, Callable[..., Tensor]] = {
    "scatter": lambda zeros, one, dim, index, *_: zeros.scatter_add_(dim, index, one.expand(index.shape)),
    "index_copy": lambda zeros, one, dim, index, source: zeros.index_add_(dim, index, one.expand(source.shape)),
    "index_put": lambda zeros, one, indices, *_: torch.ops.aten.index_put_(zeros, indices, one, True),
    "put": lambda zeros, one, index, *_: zeros.put_(index, one.expand(index.shape), True),
}


class Expectation:
    """Made before the call runs, since that may overwrite what PyTorch needs. Raises what PyTorch raises."""

    def __init__(self, call: Call, rerun: Rerun) -> None:
        self._call = call
        self._wanted, *self._others = _compared(call, rerun.prepared(rerun.pytorch)())
        nodes = call.lowering().nodes
        reductions = {
            output.update.reduction for node in nodes if isinstance(node, Computed) for output in node.outputs
        }
        reductions |= {"sum" for node in nodes if isinstance(node, (WindowSum, OverlapSum))}
        self._writes = WRITE.reduction in reductions and call.operator.name in COUNTS
        self._reduces = bool(reductions - {WRITE.reduction})
        inexact = self._wanted.is_floating_point() or self._wanted.is_complex()
        rounds = reductions - {WRITE.reduction, *EXTREMES} or call.operator is FUSED  # whose terms may hold anything
        self._bounds = self._rounding(rerun) if inexact and rounds else None

    def problem(self, result: Result) -> str | None:
        (got, *others), want = _compared(self._call, result), self._wanted
        for number, pair in enumerate(zip(others, self._others, strict=True), 2):
            if not torch.equal(*pair):
                return f"result {number} is another"
        for name, ours, theirs in (("shape", got.shape, want.shape), ("dtype", got.dtype, want.dtype)):
            if ours != theirs:
                return f"the {name} is {ours}, not {theirs}"
        strides = zip(got.shape, got.stride(), want.stride(), strict=True)
        if got.numel() and self._call.out is None and any(n > 1 and ours != theirs for n, ours, theirs in strides):
            return f"the strides are {got.stride()}, not {want.stride()}"
        wrong = self._wrong(got)
        if not (count := int(wrong.count_nonzero())):
            return None
        first = first_true(wrong)
        values = f"{got[first].item()}, not {want[first].item()}"
        return f"{count:,} of {got.numel():,} elements, first at {list(first)}: {values}"

    def _wrong(self, got: Tensor) -> Tensor:
        want = self._wanted
        if self._reduces or got.dtype == torch.bool:  # which NaN, which zero or which byte for True is open
            wrong = (got != want) & ~(got.isnan() & want.isnan())
        else:
            wrong = (_bytes(got) != _bytes(want)).any(-1)
        if self._bounds:
            exact, noise = self._bounds
            near = (got - exact).abs() <= torch.finfo(got.dtype).eps * exact.abs() + noise
            wrong &= ~near & (got != exact.to(got.dtype))
        if self._writes and wrong.any():  # and so is which of several writes wins
            zeros, (_, *args) = torch.zeros(got.shape, dtype=torch.int32, device=got.device), self._call.args
            wrong &= COUNTS[self._call.operator.name](zeros, zeros.new_ones(()), *args) < 2
        return wrong

    def _rounding(self, rerun: Rerun) -> tuple[Tensor, Any]:
        """The float64 result, and how far a sum in our accumulator's type may be from it."""
        exact = _compared(self._call, rerun.prepared(rerun.pytorch, torch.float64)())[0]
        accumulator = torch.promote_types(self._wanted.dtype.to_real(), torch.float32)
        rounded = self._wanted
        if accumulator != rounded.dtype:
            rounded = _compared(self._call, rerun.prepared(rerun.pytorch, accumulator)())[0]
        terms = [tensor for tensor in self._call.tensors if tensor.is_floating_point() or tensor.is_complex()]
        scale = max(map(_largest, (exact, *terms)))
        return exact, ROUNDINGS * torch.finfo(accumulator).eps * scale + SCATTER * _largest(rounded - exact)


def _compared(call: Call, result: Result) -> list[Tensor]:
    """The values, and then any ids. PyTorch leaves much of a bag's further results unwritten."""
    first, *others = (tensor.detach() for tensor in results_in(result))
    if first.is_sparse:
        return [first.values(), first.indices()]
    ids = [one for one in others if one.numel() and not one.is_floating_point()]
    return [first] if call.operator.name == "embedding_bag" else [first, *ids]


def _largest(tensor: Tensor) -> float:
    return float(tensor.detach().abs().nan_to_num_(0, 0, 0).max()) if tensor.numel() else 0.0


def _bytes(tensor: Tensor) -> Tensor:
    """With one more axis, over each element's bytes."""
    return tensor.as_strided((*tensor.shape, 1), (*tensor.stride(), 1)).view(torch.uint8)
