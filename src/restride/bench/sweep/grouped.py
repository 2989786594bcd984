"""Drawn cases of bags, segments, sparse tensors, counting, inlays and sliding windows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from restride.bench import inlays
from restride.bench.case import Case
from restride.bench.grouped import boundaries, coo, trained
from restride.bench.inputs import ids, rand
from restride.bench.sweep.draws import DTYPES, Draw
from restride.bench.workloads import on

LONGER = 8  # times, are the segments of half of the cases


def _offsets(draw: Draw, entries: int) -> Tensor:
    """Sorted ids make segments of equal length, which are PyTorch's best case."""
    members = draw._replace(rows=entries, dim=0, places_per_id=1 / (draw.parts * LONGER**draw.dim))
    return boundaries(members.ids(), members.table[0])


def _lookups(draw: Draw) -> tuple[Tensor, Tensor]:
    """A table, and ids that are never sorted."""
    by_rows = draw._replace(dim=0, skew="zipf" if draw.skew == "zipf" else "uniform")
    return draw.data(*by_rows.table), by_rows.ids()


def _bag(mode: str, draw: Draw) -> Case:
    def pooled(table: Tensor, index: Tensor, starts: Tensor) -> Tensor:
        return F.embedding_bag(index, table, starts, mode=mode)

    lacks_gradient = (mode, draw.dtype) == ("max", "bf16")  # in PyTorch
    table, index = _lookups(draw._replace(dtype="fp16") if lacks_gradient else draw)
    return Case(pooled, (table, index, _offsets(draw, len(index))[:-1]), sums=mode != "max")


def _segment(reduce: str, draw: Draw) -> Case:
    def reduced(x: Tensor, offsets: Tensor) -> Tensor:
        return torch.segment_reduce(x, reduce, offsets=offsets, initial=0)

    return Case(reduced, (draw.data(draw.rows, draw.width), _offsets(draw, draw.rows)), sums=reduce != "max")


def _coalesce(draw: Draw) -> Case:
    def call(values: Tensor, index: Tensor) -> Tensor:
        return coo(values, index, *draw.table).coalesce().values()

    return Case(call, (draw.data(*draw.entries), draw.ids()[None]), sums=True)


def _sparse_add(draw: Draw) -> Case:
    def call(table: Tensor, index: Tensor, values: Tensor) -> Tensor:
        return table.add_(coo(values, index, *draw.table))

    table = rand(*draw.table, dtype=DTYPES[draw.dtype])
    return Case(call, (table, draw.ids()[None], draw.data(*draw.entries)), sums=True, in_place=True)


def _product(layout: torch.layout, draw: Draw) -> Case:
    """In fp32, since PyTorch has no 16-bit product for some layouts."""
    x, columns = _lookups(draw._replace(dtype="fp32"))
    lengths = _offsets(draw, len(columns)).diff()
    index = torch.stack([torch.repeat_interleave(lengths), columns])
    matrix = coo(rand(len(columns)), index, len(lengths), len(x)).coalesce().to_sparse(layout=layout)
    forms = {form.dtype: form for form in (matrix, matrix.double())}
    return Case(lambda x: torch.sparse.mm(forms[x.dtype], x), (x,), sums=True)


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
POOLED |= {"coo_product": partial(_product, torch.sparse_coo), "csr_product": partial(_product, torch.sparse_csr)}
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
