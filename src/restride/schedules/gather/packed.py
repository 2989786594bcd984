"""`packed_gather`: rows that fit no vectors share their ids along the contiguous axis, as in `x[:, ids]`.

A program loops over its rows' columns twice: to put them into shared memory, and to pick from there. So a length of
4,097 costs no more registers or idle lanes than one of 4,096. The 1- or 2-byte elements of several rows share a word.
"""

import triton.language as tl

from restride.backends.profile import KIB
from restride.codegen import Array, Coordinates, Ids, Step, Tiling, kernel
from restride.codegen.ptx import load_shared, reserve, store_shared
from restride.ir.arithmetic import ceil_div, power_above
from restride.ir.nodes import Gather
from restride.ir.views import VECTOR_BYTES
from restride.schedules.plan import Plan
from restride.schedules.tiles import threads

WORD_BYTES = 4
MIN_LENGTH = 128  # a column for each thread
MAX_ROWS = 8  # which share each id that is loaded
STAGED_BYTES = 16 * KIB  # unless one word for each column takes more, and then as many more warps


def plan_packed_gather(plan: Plan, node: Gather) -> Step | None:
    backend, rule, size = plan.backend, plan.backend.staged, node.target.dtype.size
    if not backend.toolchain.inline_ptx or (node.rank, node.axis) != (2, 1) or node.index_varies(0):
        return None
    if size >= WORD_BYTES or not MIN_LENGTH <= node.bound <= backend.thresholds.max_table_bytes // WORD_BYTES:
        return None
    if all(
        view.alignment == VECTOR_BYTES and not view.strides[0] * size % VECTOR_BYTES
        for view in (node.target, node.source)
    ):
        return None
    span, packed = power_above(node.bound), WORD_BYTES // size
    height = max(min(STAGED_BYTES // (span * size), MAX_ROWS), packed)
    if node.shape[0] < height * backend.hardware.busy_programs:
        return None
    rule = rule._replace(warps=rule.warps * ceil_div(height * span * size, STAGED_BYTES))
    width = threads(backend, rule) * max(min(rule.depth // height, span // (4 * threads(backend, rule))), 1)
    tiling = Tiling((0,), (1,), height, width, rule.warps, loops_over_columns=True, vector_rows="none")
    return Step(packed_gather, node, tiling).given(**plan.shared_memory(height * span * size), SPAN=span, PACKED=packed)


@kernel
def packed_gather(
    tile: Coordinates,
    target: Array,
    source: Array,
    index: Ids,
    stand_in: tl.tensor | None,
    BYTES: tl.constexpr,
    SPAN: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    BITS: tl.constexpr = 8 * source.dtype.size
    staged, word = reserve(stand_in, BYTES), tl.arange(0, tile.height // PACKED)[:, None]
    first, done = tile.row_tile() * tile.height + word * PACKED, tl.cast(0, tl.int32)
    while done < index.bound:
        position = done + tile.columns(singly=True)
        words = tl.zeros((tile.height // PACKED, tile.width), tl.int32)
        for part in tl.static_range(PACKED):
            row = first + part
            own = source.at(position).load(row, position, (row < tile.row_count) & (position < index.bound))
            words |= (own.to(tl.int32) & ((1 << BITS) - 1)) << part * BITS
        store_shared(staged, word * SPAN + position, words, position < index.bound)
        done += tile.width
    tl.debug_barrier()
    start = tl.cast(0, tile.counter_type)
    while start < tile.column_count:
        column = start + tile.columns(singly=True)
        ids, _ = index.load(first, column, column < tile.column_count, tl.int32)
        picked = load_shared(staged, word * SPAN + ids, tl.int32)
        for part in tl.static_range(PACKED):
            row = first + part
            mask = (row < tile.row_count) & (column < tile.column_count)
            target.store(row, column, (picked >> part * BITS).to(target.type), mask)
        start += tile.width
    tl.debug_barrier()  # a program may go on to another tile
