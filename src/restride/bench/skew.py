"""Skew by width, named `skew.kind.width.ids`: one shape, with ids that pile up more and more."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from restride.bench.case import Case
from restride.bench.inputs import BF16, ids, rand, zipf
from restride.bench.workloads import accumulate, add, aggregate

WIDTHS = (1, 4, 7, 16, 64, 256, 1024, 8192)
ELEMENTS, MOST_ENTRIES = 2**27, 2**24  # with more entries, the ids would outweigh narrow rows many times
ENTRIES_PER_ROW = 16  # about the degree of a citation graph

SKEWS: dict[str, Callable[[int, int], Tensor]] = {
    "uniform": ids,
    "zipf": zipf,
    "half": lambda rows, count: ids(rows, count).where(ids(2, count) == 0, rows // 3),
    "one": lambda rows, count: ids(1, count) + rows // 3,
}


def write(x: Tensor, index: Tensor) -> Case:
    """Rows that collide are equal, so that there is one right result whichever wins."""
    return Case(lambda x, i, s: x.index_copy(0, i, s), (x, index, torch.randn_like(x)[index]))


KINDS: dict[str, Callable[[Tensor, Tensor], Case]] = {
    "sum": lambda x, index: add(x, 0, index),
    "sum_deterministic": lambda x, index: add(x, 0, index, deterministic=True),
    "sum_bf16": lambda x, index: add(x.to(BF16), 0, index),
    "amax": lambda x, index: aggregate(x, index, "amax"),
    "index_put": accumulate,
    "write": write,
}


def build(kind: str, width: int, skew: str) -> Case:
    count = min(ELEMENTS // width, MOST_ENTRIES)
    rows = count // ENTRIES_PER_ROW
    index = SKEWS[skew](rows, count)
    case = KINDS[kind](rand(rows, width), index)
    if case.sums:  # PyTorch's index_put would take minutes over the float64 reference
        case.reference = lambda x, i, s: x.index_add(0, i, s)
    # For the same reason it is timed on uniform ids only.
    return replace(case, peers=("eager",) if skew == "uniform" else ())


SKEWED: dict[str, Callable[[], Case]] = {
    f"skew.{kind}.{width}.{skew}": partial(build, kind, width, skew)
    for kind in KINDS
    for width in WIDTHS
    for skew in SKEWS
}
