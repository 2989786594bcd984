"""Cases drawn from a seed, so that no rule can be fitted to them. Each is timed by the wall clock, beside eager."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from restride.bench.case import Case
from restride.bench.inputs import BF16, F16, F32, U8, device, ids, rand, zipf
from restride.bench.workloads import concat, on

CASES = 400  # so that one is a quarter of a percent
LEAST_BYTES, MOST_BYTES, MOST_WIDTH = 1 << 16, 1 << 31, 8192
ID_BYTES = 8
# Each stretch of so many skewed ids has a hub of its own, or eager would take minutes over the longest runs.
SKEWED_STRETCH = 1 << 20

DTYPES = {"uint8": U8, "fp16": F16, "bf16": BF16, "fp32": F32, "int64": torch.int64, "fp64": torch.float64}
DTYPE_WEIGHTS = (1, 1, 2, 3, 0.5, 0.5)  # roughly as models use them
LAYOUTS: dict[str, Callable[[Callable[..., Tensor], int, int], Tensor]] = {
    "contiguous": lambda make, rows, width: make(rows, width),
    "transposed": lambda make, rows, width: make(width, rows).T,
    "sliced": lambda make, rows, width: make(rows, width + 8)[:, :width],
    "shifted": lambda make, rows, width: make(rows * width + 1)[1:].view(rows, width),
}
LAYOUT_WEIGHTS = (3, 1, 1, 1)  # half are contiguous
SKEWS = ("uniform", "zipf", "sorted")
PLACES_PER_ID = (1 / 256, 1 / 16, 1 / 4, 1, 4, 16)  # from a histogram to a sparse scatter
PARTS = (2, 3, 4, 8, 24)  # the last is more than one launch of a concat takes
DETERMINISTIC_SHARE = 0.15  # of the scatters


class Draw(NamedTuple):
    """The largest tensor of the call has about `rows` by `width` elements."""

    operator: str
    dtype: str
    rows: int
    width: int
    dim: int
    layout: str  # of the data that is read
    skew: str
    places_per_id: float
    parts: int  # inputs of a concat, copies of a repeat, or the amount of a shift
    in_place: bool
    deterministic: bool

    def __str__(self) -> str:
        words = [self.operator + "_" * self.in_place, self.dtype, f"{self.rows}x{self.width}", f"dim{self.dim}"]
        words += [self.layout, self.skew if self.operator in INDEXED else f"by{self.parts}"]
        return ".".join(words + ["deterministic"] * self.deterministic)

    @property
    def table(self) -> tuple[int, int]:
        """The shape of the tensor that is indexed."""
        return self._scaled(min(self.places_per_id, 1))

    @property
    def entries(self) -> tuple[int, int]:
        """The shape of what is read from it, or written to it."""
        return self._scaled(min(1 / self.places_per_id, 1))

    def data(self, rows: int, width: int) -> Tensor:
        return LAYOUTS[self.layout](partial(rand, dtype=DTYPES[self.dtype]), rows, width)

    def piece(self) -> Tensor:
        return self.data(max(self.rows // self.parts, 1), self.width)

    def ids(self, per_element: bool = False) -> Tensor:
        bound, count = self.table[self.dim], self.entries[self.dim]
        shape = self.entries if per_element else (count,)
        if self.skew == "uniform":
            return ids(bound, *shape)
        if self.skew == "sorted":
            ascending = torch.arange(count, device=device()) * bound // count
            return self.spread(ascending).contiguous() if per_element else ascending
        stretch = zipf(bound, min(prod(shape), SKEWED_STRETCH))
        shifts = ids(bound, -(-prod(shape) // len(stretch)), 1)
        return ((stretch + shifts) % bound).flatten()[: prod(shape)].view(shape)

    def spread(self, index: Tensor) -> Tensor:
        return index.unsqueeze(1 - self.dim).expand(self.entries)

    def _scaled(self, share: float) -> tuple[int, int]:
        shape = [self.rows, self.width]
        shape[self.dim] = max(round(shape[self.dim] * share), 1)
        return shape[0], shape[1]


def _read(call: Callable[[Tensor, int, Tensor], Tensor], per_element: bool, draw: Draw) -> Case:
    return on(lambda x, index: call(x, draw.dim, index), draw.data(*draw.table), draw.ids(per_element))


def _update(method: str, per_element: bool, draw: Draw) -> Case:
    dtype, dim, index = DTYPES[draw.dtype], draw.dim, draw.ids(per_element)
    base, source = rand(*draw.table, dtype=dtype), draw.data(*draw.entries)
    if method in ("index_copy", "scatter"):  # entries that collide are equal, so that any may win
        source.copy_(rand(*draw.table, dtype=dtype).gather(dim, index if per_element else draw.spread(index)))

    def call(base: Tensor, index: Tensor, source: Tensor) -> Tensor:
        update: Callable[..., Tensor] = getattr(base, method + "_" * draw.in_place)
        if method == "index_put":
            return update((index,), source, accumulate=True)
        if method == "scatter_reduce":
            return update(dim, draw.spread(index), source, "amax", include_self=False)
        return update(dim, index, source)

    sums = dtype.is_floating_point and method in ("index_add", "scatter_add", "index_put")
    return Case(call, (base, index, source), None, draw.deterministic, sums, draw.in_place)


def _embedding_backward(draw: Draw) -> Case:
    rows = draw.table[0]

    def call(grad: Tensor, index: Tensor) -> Tensor:
        return cast(Tensor, torch.ops.aten.embedding_dense_backward(grad, index, rows, -1, False))

    return Case(call, (draw.data(*draw.entries), draw.ids()), sums=True)


def _contiguous(draw: Draw) -> Case:
    """Two neighbouring axes of three change places."""
    middle = min(draw.parts**2, draw.rows)
    x = draw.data(draw.rows // middle * middle, draw.width).unflatten(0, (-1, middle))
    return on(lambda x: x.clone(memory_format=torch.contiguous_format), x.transpose(draw.dim, draw.dim + 1))


INDEXED: dict[str, Callable[[Draw], Case]] = {
    "gather": partial(_read, torch.gather, True),
    "index_select": partial(_read, torch.index_select, False),
    "index": partial(_read, lambda x, dim, index: x[:, index] if dim else x[index], False),
    "index_add": partial(_update, "index_add", False),
    "index_copy": partial(_update, "index_copy", False),
    "index_put": partial(_update, "index_put", False),
    "scatter": partial(_update, "scatter", True),
    "scatter_add": partial(_update, "scatter_add", True),
    "scatter_reduce": partial(_update, "scatter_reduce", False),
    "embedding_backward": _embedding_backward,
}
OPERATORS: dict[str, Callable[[Draw], Case]] = INDEXED | {
    "masked_select": lambda d: on(torch.masked_select, d.data(d.rows, d.width), ids(d.parts, d.rows, d.width) == 0),
    "cat": lambda d: concat(torch.cat, [d.piece() for _ in range(d.parts)], d.dim),
    "stack": lambda d: concat(torch.stack, [d.piece() for _ in range(d.parts)], 1 + d.dim),
    "repeat": lambda d: on(lambda x: x.repeat((1, d.parts) if d.dim else (d.parts, 1)), d.piece()),
    "repeat_interleave": lambda d: on(lambda x: x.repeat_interleave(d.parts, d.dim), d.piece()),
    "flip": lambda d: on(lambda x: x.flip(d.dim), d.data(d.rows, d.width)),
    "roll": lambda d: on(lambda x: x.roll(d.parts, d.dim), d.data(d.rows, d.width)),
    "pad": lambda d: on(lambda x: F.pad(x, (0, 0, 1, d.parts)[2 * d.dim :]), d.data(d.rows, d.width)),
    "contiguous": _contiguous,
}
SCATTERS = ("index_add", "index_copy", "index_put", "scatter", "scatter_add", "scatter_reduce")
BY_ROWS = ("index_put", "embedding_backward")


def draw(generator: random.Random) -> Draw:
    """Sizes and widths are even on a log scale. Half of the widths are rounded up to a multiple of 8."""
    operator = generator.choice(list(OPERATORS))
    dtype = generator.choices(list(DTYPES), DTYPE_WEIGHTS)[0]
    dtype = "fp32" if operator == "embedding_backward" and not DTYPES[dtype].is_floating_point else dtype
    size = LEAST_BYTES * (MOST_BYTES / LEAST_BYTES) ** generator.random()
    width = int((MOST_WIDTH + 1) ** generator.random())
    width += -width % generator.choice((1, 8))
    layout = generator.choices(list(LAYOUTS), LAYOUT_WEIGHTS)[0]
    per_element = operator in ("gather", "scatter", "scatter_add", "masked_select")
    held = width + 8 * (layout == "sliced" or operator == "pad")
    row_bytes = max(held * max(DTYPES[dtype].itemsize, ID_BYTES * per_element), ID_BYTES * (operator in INDEXED))
    return Draw(
        operator,
        dtype,
        max(int(size / row_bytes), 1),
        width,
        generator.randrange(2) * (operator not in BY_ROWS),
        layout,
        generator.choice(SKEWS),
        generator.choice(PLACES_PER_ID),
        generator.choice(PARTS),
        operator in SCATTERS and generator.random() < 0.5,
        operator in SCATTERS and generator.random() < DETERMINISTIC_SHARE,
    )


def build(drawn: Draw) -> Case:
    return replace(OPERATORS[drawn.operator](drawn), peers=("eager",))


def cases(seed: int, count: int = CASES) -> dict[str, Callable[[], Case]]:
    generator = random.Random(seed)
    draws = (draw(generator) for _ in range(count))
    return {f"sweep.{number}.{drawn}": partial(build, drawn) for number, drawn in enumerate(draws)}
