"""`window_sum`: the gradient of padding. Each element fetches the copies that were made of it, so it needs no atomics.

Reflecting [a, b, c] by one gives [b, a, b, c, b]. So b's gradient adds places 2, 0 and 4, in that order, and a's only
place 1. Most elements have one copy, so most loads are masked.
"""

import itertools
from math import prod

import triton
import triton.language as tl

from restride.codegen import Array, Coordinates, Step, WindowAxis, kernel
from restride.codegen.helpers import is_below
from restride.ir.arithmetic import power_above
from restride.ir.dtypes import DType, accumulator
from restride.ir.nodes import WindowSum
from restride.ir.simplify import simplify
from restride.schedules.copy.transpose import transposing_tiling
from restride.schedules.copy.unaligned import unaligned_tiling
from restride.schedules.plan import Plan
from restride.schedules.tiles import flat

TERMS_PER_THREAD = 64  # each holds a register until the sum, and more would spill


def plan_window_sum(plan: Plan, node: WindowSum) -> None:
    """On the tile of the copy that it transposes, with enough warps for the terms."""
    node, backend = simplify(node), plan.backend
    if not (tiling := transposing_tiling(node, backend) or unaligned_tiling(node, backend)):
        node, tiling = flat(node, backend, peeled=True)
    counts = tuple(window.copies(n) for n, window in zip(node.shape, node.windows, strict=True) if window)
    warps = power_above(prod(counts)) * tiling.height * tiling.width // (TERMS_PER_THREAD * backend.warp_size)
    height = max(tiling.height // max(warps // backend.max_warps, 1), 1)
    tiling = tiling._replace(height=height, warps=min(max(warps, tiling.warps), backend.max_warps), vector_rows="last")
    choices = tuple(itertools.product(*map(range, counts)))
    step = Step(window_sum, node, tiling).given(COUNTS=counts, CHOICES=choices, TOTAL=accumulator(node.target.dtype))
    plan.steps.append(step)


@kernel
def window_sum(
    tile: Coordinates,
    target: Array,
    source: Array,
    windows: tuple[WindowAxis, ...],
    COUNTS: tl.constexpr,
    CHOICES: tl.constexpr,
    TOTAL: DType,
) -> None:
    """An element has up to COUNTS copies along each window. CHOICES has every way to take one along each."""
    row, column = tile.rows(), tile.columns()
    mask = tile.mask(row, column)
    total = tl.zeros((tile.height, tile.width), tile.type_of(TOTAL))
    for choice in CHOICES:
        copies, exists = source, mask
        for window in windows:
            own, length = tile.coordinate(window.axis, row, column), tile.length(window.axis)
            position, holds = copy_of(
                own, length, window.start, window.length, window.mode, choice[window.number], COUNTS[window.number]
            )
            copies, exists = copies.at(position, window.axis), exists & holds
        total += tile.convert(copies.load(row, column, exists, 0), source.dtype, TOTAL)
    target.store(row, column, total, mask, of=TOTAL)


@triton.jit
def copy_of(
    own: tl.tensor,
    length: tl.tensor,
    start: tl.tensor,
    padded_length: tl.tensor,
    MODE: tl.constexpr,
    NUMBER: tl.constexpr,
    COUNT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where an element's copy with this NUMBER lies on the padded axis, and whether it has one."""
    if MODE == "replicate":
        position = tl.where(own == 0, 0, tl.maximum(own + start, 0)) + NUMBER
        holds = position < tl.where(own == length - 1, padded_length, tl.minimum(own + start + 1, padded_length))
    else:
        if MODE == "reflect":
            before = tl.where(own > 0, start - own, -1)
            after = tl.where(own < length - 1, start + 2 * (length - 1) - own, -1)
        else:
            before, after = own + start - length, own + start + length
        if NUMBER == 0:
            position = own + start
        elif COUNT == 2:  # the borders do not meet, so it lies in one at most
            position = tl.where(before >= 0, before, after)
        else:
            position = before if NUMBER == 1 else after
        holds = is_below(position, padded_length)
    return position, holds
