"""`batched_concat`: any number of pieces in one launch. Each is cut into tiles of its own, so work is shared by bytes.

A piece's first tile is its number, plus the whole tiles that the bytes before it would fill. With tiles of 4 bytes,
pieces of 9, 2 and 6 start at tiles [0, 3, 4]. Program 5 searches those, finds the third, and takes its tile 1.

`strided_concat` is the same for small inputs that are no pieces: it takes an element at a time, through all strides.
"""

from dataclasses import replace

import triton
import triton.language as tl

from restride.codegen import Coordinates, Step, Tiling, kernel
from restride.codegen.specializer import KernelSource
from restride.ir.nodes import Concat, Node
from restride.ir.views import VECTOR_BYTES
from restride.schedules.concat.flat import in_words, unit_of, with_table
from restride.schedules.plan import Plan
from restride.schedules.tiles import threads
from restride.symbolic.tracer import largest

STRIDED_DEPTH = 4  # each element has a division for each axis, and a deeper kernel is slow to compile


def batched_step(plan: Plan, node: Concat) -> Step:
    unit = unit_of(node, VECTOR_BYTES)
    step = _step(batched_concat, plan, node, unit, plan.backend.tiles.batched_concat.depth, 0)
    reach = node.rows * largest(node.width, node.max_pitch) // unit * step.tiling.width
    return replace(step, reach=reach).given(target=in_words(node.target, unit), width=node.width // unit)


def strided_step(plan: Plan, node: Concat) -> Step:
    unit, (*lengths, parts) = unit_of(node), node.shape
    size = node.target.dtype.size
    step = _step(strided_concat, plan, node, max(unit, parts * size), STRIDED_DEPTH, len(lengths))
    strides = tuple(stride * size // unit for stride in node.target.strides[:-1])
    step = step.given(lengths=tuple(lengths), strides=strides, axis=node.axis, position_bytes=node.position_bytes)
    return replace(step, wide=True).given(target=in_words(node.target, unit), WORD=unit)


def _step(source: KernelSource, plan: Plan, node: Concat, unit: int, depth: int, strides: int) -> Step:
    rule = plan.backend.tiles.batched_concat
    height, lanes = threads(plan.backend, rule) * depth, unit // in_words(node.target, unit).dtype.size
    tiles = node.rows * node.width // (height * unit) + node.inputs
    step = Step(source, Node((tiles * height, lanes)), Tiling((0,), (1,), height, lanes, rule.warps))
    return with_table(step, plan, node, unit, strides)


@kernel
def batched_concat(
    tile: Coordinates,
    target: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    first_step: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    UNIT: tl.constexpr,
) -> None:
    entry, own_tile = find_piece(table, count, first_step, rows, tile.number, tile.height * UNIT)
    piece = tl.multiple_of(tl.load(entry).to(target.dtype), UNIT)
    start = (tl.load(entry + (count + 1)) // UNIT).to(tile.offset_type)
    own_width = (tl.load(entry + (count + 2)) // UNIT - start).to(tile.counter_type)
    pitch = (tl.load(entry + 2 * (count + 1)) // UNIT).to(tile.offset_type)
    unit, lane = tile.rows(row_tile=own_tile.to(tile.counter_type)), tile.columns()
    inside = unit < rows * own_width
    row = unsigned_quotient(unit, tl.maximum(own_width, 1))
    column = unit - row * own_width
    values = tl.load(piece + ((row * pitch + column) * tile.width + lane), mask=inside)
    tl.store(target + ((row.to(tile.offset_type) * width + start + column) * tile.width + lane), values, mask=inside)


@kernel
def strided_concat(
    tile: Coordinates,
    target: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    first_step: tl.tensor,
    rows: tl.tensor,
    lengths: tuple[tl.tensor, ...],
    strides: tuple[tl.tensor, ...],
    axis: tl.tensor,
    position_bytes: tl.tensor,
    UNIT: tl.constexpr,
    WORD: tl.constexpr,
) -> None:
    entry, own_tile = find_piece(table, count, first_step, rows, tile.number, tile.height * UNIT)
    start = tl.load(entry + (count + 1))
    own_width = tl.load(entry + (count + 2)) - start
    rest, lane = tile.rows(row_tile=own_tile), tile.columns()
    inside = rest < rows * own_width // UNIT
    read, written = 0 * rest, 0 * rest
    for a in tl.static_range(len(lengths) - 1, -1, -1):
        length = tl.maximum(tl.where(axis == a, own_width // position_bytes, lengths[a]), 1)
        coordinate = rest % length
        read += coordinate * (tl.load(entry + (3 + a) * (count + 1)) // WORD)
        written += (coordinate + tl.where(axis == a, start // position_bytes, 0)) * strides[a]
        rest //= length
    values = tl.load(tl.load(entry).to(target.dtype) + (read + lane), mask=inside)
    tl.store(target + (written + lane), values, mask=inside)


@triton.jit
def find_piece(
    table: tl.tensor, count: tl.tensor, first_step: tl.tensor, rows: tl.tensor, tile: tl.tensor, BYTES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The table's entry for the piece that a tile belongs to, and the tile's number within that piece."""
    number, first, step = first_step * 0, tl.cast(0, tl.int64), first_step
    while step > 0:
        later = tl.minimum(number + step, count - 1)
        begins = tl.load(table + (count + 1 + later)) * rows // BYTES + later
        number, first = tl.where(begins <= tile, later, number), tl.where(begins <= tile, begins, first)
        step = step // 2
    return table + number, tile - first


@triton.jit
def unsigned_quotient(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Of numbers that are not negative. A signed division takes twice the instructions."""
    unsigned: tl.constexpr = tl.uint64 if dividend.dtype == tl.int64 else tl.uint32
    return (dividend.to(unsigned) // divisor.to(unsigned)).to(dividend.dtype)
