"""`realigned_transpose`: bytes whose lines start anywhere, which would otherwise be loaded and stored one at a time.

A program copies whole words of 128 lines of the source into shared memory, and puts each word of the target together
from four bytes there. It stores whole sectors, since memory would first have to fetch the rest of a part of one. A line
may start 3 bytes into a word and 31 into a sector, so of the 128 x 128 bytes, 124 x 96 are the tile's own. The ends of
lines fill no word. They lie in a frame around the matrix, which is copied byte by byte.
"""

import triton
import triton.language as tl

from restride.codegen import Array, Coordinates, Step, Tiling, kernel
from restride.codegen.helpers import is_below
from restride.codegen.ptx import load_shared_byte, reserve, store_shared
from restride.ir.arithmetic import ceil_div
from restride.ir.nodes import Copy, Move
from restride.ir.views import View
from restride.schedules.plan import Plan

WORDS, SECTOR = 32, 32  # of a staged line; bytes
HEIGHT, WIDTH, WARPS = 4 * WORDS - 4, 4 * WORDS - SECTOR, 4  # a warp for each place in a word
STAGED_BYTES = 4 * WORDS * (WORDS + 1) * 4
LEAST_FILL = 45, 70  # percent of the tiles, below which it gains nothing; the second is for a target that takes words


def plan_realigned_transpose(plan: Plan, node: Move) -> Step | None:
    if not plan.backend.toolchain.inline_ptx or plan.backend.thresholds.max_table_bytes < STAGED_BYTES:
        return None
    if not isinstance(node, Copy) or any(map(node.window, range(node.rank))):
        return None
    source, target, last = node.source, node.target, node.rank - 1
    down = next((axis for axis in range(last) if source.strides[axis] == 1), None)
    if down is None or target.strides[last] != 1 or target.dtype.size > 1 or source.dtype != target.dtype:
        return None
    source_fits, target_fits = _fits_words(source, last), _fits_words(target, down)
    if source_fits and target_fits:
        return None
    rows, columns = node.shape[down], node.shape[last]
    covered = columns + SECTOR - 4  # a line's tiles end early by as much as it starts into a sector
    area = ceil_div(rows, HEIGHT) * HEIGHT * ceil_div(covered, WIDTH) * WIDTH
    if 100 * rows * columns < LEAST_FILL[target_fits] * area:
        return None
    tiling = Tiling((down,), (last,), HEIGHT, WIDTH, WARPS, vector_rows="none")
    step = Step(realigned_transpose, node, tiling, columns=covered)
    return step.given(**plan.shared_memory(STAGED_BYTES), DOWN=down, LAST=last)


def _fits_words(view: View, axis: int) -> bool:
    """Whether each line, at a step along `axis`, starts with a word."""
    return not (view.alignment % 4 or view.strides[axis] % 4)


@kernel
def realigned_transpose(
    tile: Coordinates,
    target: Array,
    source: Array,
    stand_in: tl.tensor | None,
    BYTES: tl.constexpr,
    DOWN: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """Line `4 * turn + phase` starts as far into a word in every turn, and four strides in bytes are one in words."""
    turn, thread = tl.arange(0, WORDS)[:, None], tl.arange(0, 4 * WORDS)[None, :]
    phase, word, staged = thread // WORDS, thread % WORDS, reserve(stand_in, BYTES)
    top, left = tile.row_tile() * HEIGHT, tile.from_first_column(0 * tile.number) - SECTOR
    rows, columns = tile.length(DOWN), tile.length(LAST)

    start = top - into(source.pointers(top, left + phase), 4)
    first = source.pointers(start, left + phase).to(tl.pointer_type(tl.int32)) + word
    whole = is_below(left + phase + 4 * turn, columns) & is_below(start + 4 * word, rows - 3)
    words = tl.load(tl.max_contiguous(first + turn * source.stride(LAST), [1, WORDS]), mask=whole)
    store_shared(staged, first_slot(phase, WORDS) + word + (WORDS + 1) * turn, words)
    tl.debug_barrier()

    start = left - into(target.pointers(top + phase, left), 4)
    words = tl.zeros((WORDS, 4 * WORDS), tl.int32)
    for part in tl.static_range(4):
        slot = first_slot(start - left + part, WORDS) + (WORDS + 1) * word
        place = 4 * slot + into(source.pointers(top, start + part), 4) + phase
        words |= load_shared_byte(staged, place + 4 * turn) << 8 * part
    first = target.pointers(top + phase, start).to(tl.pointer_type(tl.int32))
    early = (into(first, SECTOR) + 4 * turn * target.stride(DOWN)) & (SECTOR - 1)
    own = (4 * turn < HEIGHT) & is_below(4 * word - SECTOR + early, tl.cast(WIDTH, tl.int32))
    whole = is_below(top + phase - 3 + 4 * turn, rows - 6) & is_below(start + 4 * word, columns - 3)
    tl.store(tl.max_contiguous(first + word + turn * target.stride(DOWN), [1, WORDS]), words, mask=own & whole)

    if top == 0:
        row, column = both_ends(rows)[:, None], left + thread
        target.store(row, column, source.load(row, column, is_below(column, columns)), is_below(column, columns))
    if left < 0:
        line, end = top + tl.arange(0, 4 * WORDS)[:, None], both_ends(columns)[None, :]
        target.store(line, end, source.load(line, end, line < rows), line < rows)
    tl.debug_barrier()  # a program may go on to another tile


@triton.jit
def into(pointers: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """How many bytes past a multiple of `SIZE`."""
    return (pointers.to(tl.int64) & (SIZE - 1)).to(tl.int32)


@triton.jit
def first_slot(line: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """Of a staged line. A warp reads from every fourth, so those lie together, each a bank further on."""
    return ((line & 3) * WORDS + (line >> 2)) * (WORDS + 1)


@triton.jit
def both_ends(length: tl.tensor) -> tl.tensor:
    """The first four places and the last four."""
    return tl.arange(0, 8) + tl.where(tl.arange(0, 8) < 4, 0, length - 8)
