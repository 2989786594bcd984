"""Kinds of large calls at drawn shapes, named `kind.name.seed.numbers`. Rules are tuned on the first seeds alone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from random import Random

import torch
import torch.nn.functional as F

from restride.bench.case import Case
from restride.bench.inputs import ids, perm, rand, zipf
from restride.bench.sweep.draws import DTYPES
from restride.bench.workloads import add, aggregate, concat, gather, on, put_rows, ragged, repeat, scatter_add, select

TUNED_SEEDS, UNSEEN_SEEDS = range(3), range(3, 6)
LEAST_BYTES, MOST_BYTES = 100 << 20, 800 << 20  # of the largest operand, with its ids
ID_BYTES = 8
SKEWS: dict[str, Callable[[int, int], torch.Tensor]] = {
    "uniform": ids,
    "zipf": partial(zipf, skew=0.7),
    "sorted": lambda bins, count: ids(bins, count).sort().values,
}
FLOATS, SINGLE, ANY = ("fp32", "fp32", "bf16", "fp16"), ("fp32",), ("uint8", "fp16", "bf16", "fp32", "fp32")
Range = tuple[int, int]
Recipe = partial[Case]


def _between(draw: Random, least: int, most: int) -> int:
    """Even on a log scale."""
    return int(least * ((most + 1) / least) ** draw.random())


def _width(draw: Random, widths: Range, odd: bool = False) -> int:
    """Unless it is to be odd, mostly a multiple of 8, as in models."""
    width = _between(draw, *widths)
    return width | 1 if odd else width + -width % draw.choice((1, 8, 8) if width > 8 else (1,))


def _count(draw: Random, dtype: str, width: int, ids_per_row: int = 0) -> int:
    """Of such rows in an operand."""
    return _between(draw, LEAST_BYTES, MOST_BYTES) // (width * DTYPES[dtype].itemsize + ids_per_row * ID_BYTES)


def _reduced(how: str, dtype: str, entries: int, width: int, bins: int, skew: str, repeatable: bool) -> Case:
    x, index = rand(bins, width, dtype=DTYPES[dtype]), SKEWS[skew](bins, entries)
    if how == "prod":
        factors = 1 + rand(entries, width) / 100
        return Case(lambda x, i, s: x.index_reduce(0, i, s, "prod"), (x, index, factors), sums=True)
    case = add(x, 0, index, repeatable) if how == "sum" else aggregate(x, index, how)
    return replace(case, peers=()) if repeatable else case  # PyTorch takes up to minutes


def reduction(
    draw: Random,
    widths: Range,
    bins: Range | None = None,
    hows: tuple[str, ...] = ("sum",),
    dtypes: tuple[str, ...] = FLOATS,
    skews: tuple[str, ...] = ("uniform", "zipf"),
    repeatable: bool = False,
) -> Recipe:
    """Without a range of `bins`, a graph's: a few entries to each, or dozens."""
    dtype, width = draw.choice(dtypes), _width(draw, widths)
    entries = _count(draw, dtype, width, 1)
    places = _between(draw, *bins) if bins else entries // _between(draw, 4, 64)
    return partial(_reduced, draw.choice(hows), dtype, entries, width, places, draw.choice(skews), repeatable)


def _along_rows(how: str, dtype: str, rows: int, width: int, bins: int) -> Case:
    x = rand(rows, bins, dtype=DTYPES[dtype])
    if how == "unsort":
        return on(lambda x, i, s: x.scatter(1, i, s), x, rand(rows, bins).argsort(1), torch.randn_like(x))
    index = ids(bins, rows, width) if how in ("gather", "scatter_add") else ids(bins, width)
    builders: dict[str, Callable[..., Case]] = {"gather": gather, "scatter_add": scatter_add, "select": select}
    return builders.get(how, add)(x, 1, index)


def last_axis(draw: Random, hows: tuple[str, ...], bins: Range | None = None, odd: bool = False) -> Recipe:
    how, dtype, width = (
        draw.choice(hows),
        draw.choice(FLOATS),
        _width(draw, (2048, 65_536) if bins else (64, 8192), odd),
    )
    rows = _count(draw, dtype, width, 0 if how in ("select", "add") else width)
    return partial(_along_rows, how, dtype, rows, width, _width(draw, bins) if bins else width)


def _by_rows(how: str, dtype: str, count: int, width: int, rows: int) -> Case:
    table = rand(rows, width, dtype=DTYPES[dtype])
    return put_rows(table, perm(rows)[:count]) if how == "put" else select(table, 0, ids(rows, count))


def by_rows(draw: Random, how: str, widths: Range, odd: bool = False) -> Recipe:
    dtype, width = draw.choice(FLOATS), _width(draw, widths, odd)
    count = _count(draw, dtype, width, 1)
    return partial(_by_rows, how, dtype, count, width, count * _between(draw, 16, 64) // (16 if how == "put" else 128))


def _moved(how: str, dtype: str, batch: int, height: int, width: int) -> Case:
    x = rand(batch, height, width, dtype=DTYPES[dtype])
    if how == "repeat":
        return repeat(x[: -(-batch // 4)], 1, 2, 2)
    if how == "cat":
        return concat(torch.cat, [part.contiguous() for part in x.tensor_split([width // 7, width // 2], 2)], 2)
    calls: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "transpose": lambda x: x.mT.contiguous(),
        "heads": lambda x: x.transpose(0, 1).contiguous(),
        "flip": lambda x: x.flip(2),
        "roll": lambda x: x.roll((3, 3), (1, 2)),
        "pad": lambda x: F.pad(x, (1, 1, 1, 1)),
    }
    return on(calls[how], x)


def move(draw: Random, hows: tuple[str, ...], dtypes: tuple[str, ...] = ANY, odd: bool = False) -> Recipe:
    dtype, sides = draw.choice(dtypes), [_width(draw, (24, 3000), odd) for _ in range(2)]
    return partial(_moved, draw.choice(hows), dtype, _count(draw, dtype, prod(sides)), *sides)


def _joined(inputs: int, most: int, width: int) -> Case:
    return concat(torch.cat, ragged(inputs, most, width))


def many_inputs(draw: Random) -> Recipe:
    inputs, width = _between(draw, 1000, 4000), _width(draw, (3, 300))
    return partial(_joined, inputs, 2 * _count(draw, "fp32", width) // inputs, width)


# As the calls in `workloads.py`.
USUAL: dict[str, Callable[[Random], Recipe]] = {
    "lookups": partial(last_axis, hows=("gather", "select")),
    "wide_lookups": partial(by_rows, how="select", widths=(128, 4096)),
    "narrow_lookups": partial(by_rows, how="select", widths=(8, 100)),
    "puts": partial(by_rows, how="put", widths=(64, 2048)),
    "wide_sums": partial(reduction, widths=(64, 2048)),
    "wide_statistics": partial(reduction, widths=(64, 1024), hows=("amax", "mean")),
    "narrow_rows": partial(reduction, widths=(4, 48), hows=("sum", "amax")),
    "last_axis_updates": partial(last_axis, hows=("scatter_add", "add", "unsort")),
    "repeats": partial(move, hows=("repeat",)),
    "concats": partial(move, hows=("cat",)),
    "transposes": partial(move, hows=("transpose", "heads")),
    "windows": partial(move, hows=("flip", "roll", "pad")),
}
HARD: dict[str, Callable[[Random], Recipe]] = {
    "few_bins_repeatable": partial(reduction, widths=(1, 1), bins=(4, 1000), dtypes=SINGLE, repeatable=True),
    "narrow_repeatable": partial(reduction, widths=(1, 32), dtypes=SINGLE, repeatable=True),
    "hot_places": partial(reduction, widths=(1, 16), bins=(2, 500)),
    "bins_in_rows": partial(last_axis, hows=("scatter_add",), bins=(8, 1024)),
    "few_rows": partial(reduction, widths=(32, 2048), bins=(2, 64)),
    "sorted_rows": partial(reduction, widths=(64, 512), skews=("sorted",)),
    "products": partial(reduction, widths=(1, 16), hows=("prod",), dtypes=SINGLE, skews=("uniform",)),
    "odd_puts": partial(by_rows, how="put", widths=(17, 999), odd=True),
    "odd_transposes": partial(move, hows=("transpose",), dtypes=("uint8",), odd=True),
    "odd_lookups": partial(last_axis, hows=("gather", "select"), odd=True),
    "many_inputs": many_inputs,
}


def _drawn(kind: str, recipe_of: Callable[[Random], Recipe], seed: int) -> tuple[str, Recipe]:
    recipe = recipe_of(Random(f"{kind} {seed}"))
    return ".".join(map(str, ("kind", kind, seed, *(arg for arg in recipe.args if not isinstance(arg, bool))))), recipe


KINDS: dict[str, Callable[[], Case]] = dict(
    _drawn(kind, recipe_of, seed)
    for kind, recipe_of in (USUAL | HARD).items()
    for seed in (*TUNED_SEEDS, *UNSEEN_SEEDS)
)
