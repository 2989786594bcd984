"""Awkward calls beside their aligned neighbours, named `pair.call.dtype.kind`.

`odd` takes one off each length of the `aligned` case, and `shifted` starts its input one element late.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from restride.bench.case import Case
from restride.bench.inputs import perm, rand
from restride.bench.workloads import concat, on, rows_by_brackets

DTYPES = {"uint8": torch.uint8, "fp16": torch.float16, "fp32": torch.float32}
KINDS = ("aligned", "odd", "shifted")
BYTES = 1 << 27  # well past any cache


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def constant_pad(x: Tensor) -> Case:
    amount = 1 if x.shape[-1] % 2 else 16
    return on(lambda x: F.pad(x, (amount,) * 4), x)


def roll(x: Tensor) -> Case:
    shift = 3 if x.shape[-1] % 2 else 16
    return on(lambda x: x.roll((shift, shift), (1, 2)), x)


# The lengths after the first, which makes up the bytes; and the case, given its input.
CALLS: dict[str, tuple[tuple[int, ...], Callable[[Tensor], Case]]] = {
    "transpose": ((8192,), partial(on, lambda x: x.T.contiguous())),
    "short_transpose": ((208, 400), partial(on, lambda x: x.mT.contiguous())),
    "channels_last": ((64, 56, 56), partial(on, channels_last)),
    "heads": ((256, 16, 64), partial(on, lambda x: x.transpose(1, 2).contiguous())),
    "crop": ((512, 512), partial(on, lambda x: x[:, 16:-16, 16:-16].contiguous())),
    "flip": ((512, 512), partial(on, lambda x: x.flip(-1))),
    "roll": ((512, 512), roll),
    "pad": ((224, 224), constant_pad),
    "cat": ((2, 96), lambda x: concat(torch.cat, [x[:, 1], x[:, 0]], 1)),
    "narrow_rows": ((48,), lambda x: rows_by_brackets(x, perm(len(x)))),
    "rows": ((512,), lambda x: rows_by_brackets(x, perm(len(x)))),
}


def build(call: str, dtype: str, kind: str) -> Case:
    inner, make = CALLS[call]
    shape = [BYTES // (prod(inner) * DTYPES[dtype].itemsize), *inner]
    shape = [length - (kind == "odd" and length > 2) for length in shape]
    late = kind == "shifted"
    case = make(rand(prod(shape) + late, dtype=DTYPES[dtype])[late:].view(shape))
    moved = 2 * case.call(*case.args).nbytes if call == "crop" else case.moved
    return replace(case, moved=moved, peers=("eager",))


PAIRS: dict[str, Callable[[], Case]] = {
    f"pair.{call}.{dtype}.{kind}": partial(build, call, dtype, kind)
    for call in CALLS
    for dtype in DTYPES
    for kind in KINDS
}
