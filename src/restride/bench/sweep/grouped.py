"""Drawn cases of bags, segments, sparse tensors, counting, inlays and sliding windows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from restride.bench import inlays
from restride.bench.case import Case
from restride.bench.grouped import added, boundaries, coalesced, pooled, product, random_matrix, segments, trained
from restride.bench.inputs import ids, rand
from restride.bench.sweep.draws import DTYPES, Draw
from restride.bench.workloads import on

LONGER = 8  # times, are the segments of half of the cases


def _members(draw: Draw, entries: int) -> tuple[Tensor, int]:
    """Each entry's segment, and how many there are. Sorted ids make equal ones, which are PyTorch's best case."""
    members = draw._replace(rows=entries, dim=0, places_per_id=1 / (draw.parts * LONGER**draw.dim))
    return members.ids(), members.table[0]


def _lookups(draw: Draw) -> tuple[Tensor, Tensor]:
    """A table, and ids that are never sorted."""
    by_rows = draw._replace(dim=0, skew="zipf" if draw.skew == "zipf" else "uniform")
    return draw.data(*by_rows.table), by_rows.ids()


def _bag(mode: str, draw: Draw) -> Case:
    lacks_gradient = (mode, draw.dtype) == ("max", "bf16")  # in PyTorch
    table, index = _lookups(draw._replace(dtype="fp16") if lacks_gradient else draw)
    return pooled(mode, table, index, boundaries(*_members(draw, len(index)))[:-1])


def _segment(reduce: str, draw: Draw) -> Case:
    return segments(reduce, draw.data(draw.rows, draw.width), *_members(draw, draw.rows))


def _coalesce(draw: Draw) -> Case:
    values = draw.data(*draw.entries)
    return coalesced(draw.ids()[None], values, *draw.table)


def _sparse_add(draw: Draw) -> Case:
    return added(rand(*draw.table, dtype=DTYPES[draw.dtype]), draw.ids()[None], draw.data(*draw.entries))


def _product(layout: str, draw: Draw) -> Case:
    """In fp32, since PyTorch has no 16-bit product for some layouts."""
    x, columns = _lookups(draw._replace(dtype="fp32"))
    rows, height = _members(draw, len(columns))
    return product(random_matrix(layout, torch.stack([rows.sort().values, columns]), height, len(x)), x)


def _counted(call: Callable[[Tensor], Tensor], draw: Draw) -> Case:
    count = draw.rows * draw.width * DTYPES[draw.dtype].itemsize // torch.int64.itemsize
    return on(call, draw._replace(rows=max(count, 1)).ids())


def _inlay(build: Callable[..., Case], view: str, draw: Draw) -> Case:
    """A slice drops a part of its axis, and an `unfold` has half its windows' length as its step."""
    whole = rand(draw.rows, draw.width, dtype=DTYPES[draw.dtype])
    length = whole.shape[draw.dim]
    taps = min(draw.parts, length)
    options = {
        "slice": (length // draw.parts, length, 1),
        "select": (length // 2,),
        "unfold": (taps, max(taps // 2, 1)),
    }
    return build(view, whole, draw.dim, *options[view])


def _unfolded(draw: Draw) -> Case:
    """A batch of square images, under 3 x 3 windows."""
    side = max(round(draw.width**0.5) * 2, 3)
    channels = max(draw.rows * draw.width // (draw.parts * 9 * side * side), 1)
    return inlays.unfolded(DTYPES[draw.dtype], draw.parts, channels, side, side, kernel_size=3, padding=draw.dim)


def _trained(build: Callable[[Draw], Case], draw: Draw) -> Case:
    """On one thread: the time that autograd's own takes to wake varies by more than a small call takes."""
    case = trained(build(draw))

    def call(*args: Tensor) -> Tensor:
        with torch.autograd.set_multithreading_enabled(False):
            return case.call(*args)

    return replace(case, call=call)


POOLED: dict[str, Callable[[Draw], Case]] = {
    **{f"bag_{mode}": partial(_bag, mode) for mode in ("sum", "mean", "max")},
    **{f"segment_{reduce}": partial(_segment, reduce) for reduce in ("sum", "max")},
}
POOLED |= {f"{name}_trained": partial(_trained, build) for name, build in POOLED.items()}
POOLED |= {f"{layout}_product": partial(_product, layout) for layout in ("coo", "csr")}
BY_ROWS: dict[str, Callable[[Draw], Case]] = {
    "coalesce": _coalesce,
    "sparse_add": _sparse_add,
    "bincount": partial(_counted, torch.bincount),
    "unique": partial(_counted, lambda index: index.unique(return_inverse=True)[1]),
}
INDEXED = POOLED | BY_ROWS
OPERATORS: dict[str, Callable[[Draw], Case]] = INDEXED | {
    "nonzero": lambda d: on(torch.nonzero, ids(d.parts, max(d.rows // 4, 1), d.width) == 0),
    "tril": lambda d: on(lambda x: x.tril(d.parts), d.data(d.rows, d.width)),
    "slice_scatter": partial(_inlay, inlays.scattered, "slice"),
    **{f"{view}_backward": partial(_inlay, inlays.gradient, view) for view in ("slice", "select", "unfold")},
    "unfold": _unfolded,
    "fold": lambda d: inlays.folded(_unfolded(d)),
}
