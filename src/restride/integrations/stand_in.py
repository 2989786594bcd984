"""PyTorch takes a call whose kernels are still being compiled, wherever its result keeps every guarantee.

No guarantee may depend on timing. So a result that must repeat bit for bit waits for its kernels, since PyTorch's bits
are not ours. And a 16-bit sum is handed over in fp32, and rounded once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor

from restride.backends import detect
from restride.compiler.arguments import Result, tensors_in
from restride.compiler.pipeline import Config
from restride.diagnostics import record
from restride.integrations.derivatives import wide
from restride.runtime import settings
from restride.runtime.request import Request

MAX_WIDENED_BYTES = 1 << 30  # of 16-bit operands, whose copies take twice that


@dataclass
class Taken:
    """PyTorch's own result, which needs no assembling."""

    value: Result


def _by_slices(base: Tensor, total: Tensor, dim: int, index: Tensor, *_: Any) -> Tensor:
    return base.index_copy_(dim, index.long(), total.index_select(dim, index))


def _by_elements(base: Tensor, total: Tensor, dim: int, index: Tensor, *_: Any) -> Tensor:
    return base.scatter_(dim, index, total.gather(dim, index))


def _by_flat_ids(base: Tensor, total: Tensor, index: Tensor, *_: Any) -> Tensor:
    return base.put_(index, total.take(index))


# A scatter in place stores only to the places that its ids name.
WRITING_BACK: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("index_add", "index_reduce"), _by_slices),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _by_elements),
    "put": _by_flat_ids,
}


def may_take(request: Request, config: Config) -> bool:
    """Not where the user has asked for our kernels, nor in a graph, which would keep PyTorch's for good."""
    operator, args = request.operator, request.arguments()
    tensors = tensors_in(args)
    if request.settings.min_bytes == 0 or settings.waits() or detect.is_capturing(tensors[0].device):
        return False
    if operator.must_repeat(*args) or (config.deterministic and operator.is_unordered(*args)):
        return False
    if not _rounds(request):
        return True
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    is_plain = len(floats) == 2 and request.out is None  # with one, it sends a number
    is_plain &= operator.is_direct
    return is_plain and sum(tensor.nbytes for tensor in floats) <= MAX_WIDENED_BYTES


def result(request: Request, pytorch: Callable[..., Tensor]) -> Tensor | None:
    """None, with nothing written, if PyTorch lacks the kernel or the memory."""
    operator, _, args, kwargs, _ = request
    try:
        if not _rounds(request):
            return pytorch(*args, **kwargs)
        with record.bypass():
            total = pytorch(*map(wide, args), **kwargs).to(args[0].dtype)
            if request.written is None:
                return total
            WRITING_BACK[operator.name](args[0].view(torch.int16), total.view(torch.int16), *args[1:])
            return request.written
    except RuntimeError:
        return None


def _rounds(request: Request) -> bool:
    """Such a call is ours at any size, because PyTorch would round it at every step."""
    return request.operator.size(*request.arguments()) == inf
