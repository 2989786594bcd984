"""`interleaved_concat`: too many pieces for one launch's arguments, and so narrow that they share the result's lines.

Each column of a tile finds its own piece in the table, once for all of its rows, and lines are written whole. Short
rows are folded side by side, so that one tile suits every width: rows of 24 words go ten to a tile's 256 columns.
"""

import triton.language as tl

from restride.codegen import Coordinates, Step, Tiling, kernel
from restride.codegen.helpers import count_below, load_scattered, multiple_of
from restride.ir.arithmetic import ceil_div
from restride.ir.nodes import Concat, Node
from restride.ir.views import VECTOR_BYTES
from restride.schedules.concat.flat import SHORT_WORD, in_words, is_large_stack, unit_of, with_table
from restride.schedules.plan import Plan
from restride.schedules.tiles import covering_width, threads
from restride.symbolic.tracer import largest

MIN_ROWS = 8  # which share each column's search of the table


def interleaved_step(plan: Plan, node: Concat) -> Step | None:
    backend, rule, unit = plan.backend, plan.backend.tiles.interleaved_concat, unit_of(node, SHORT_WORD)
    width, elements = node.width // unit, threads(backend, rule) * rule.depth
    is_stack = is_large_stack(node, unit, backend)
    if node.rows < MIN_ROWS or node.width >= node.inputs * backend.hardware.line_bytes:
        return None
    # Pieces of one column are read down the rows, a line at a time. Wider ones are read as they are written.
    line, vector = backend.hardware.line_bytes // unit, VECTOR_BYTES // unit
    across = covering_width(width, line, max(line, backend.warp_size)) if is_stack else elements // MIN_ROWS
    height, folds = max(elements // across, 1), 1 if is_stack else largest(across // width, 1)
    blocks = ceil_div(width, across)
    space = Node((ceil_div(node.rows, folds * height) * blocks * height, across))
    reach = (node.rows + folds * height) * largest(node.width, node.max_pitch) // unit + across
    step = Step(interleaved_concat, space, Tiling((0,), (1,), height, across, rule.warps), reach=reach)
    return with_table(step, plan, node, unit).given(
        target=in_words(node.target, unit),
        width=width,
        blocks=blocks,
        **({"MULTIPLE": 1 if width % vector else vector} if is_stack else {"folds": folds}),
    )


@kernel
def interleaved_concat(
    tile: Coordinates,
    target: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    first_step: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    folds: tl.tensor | None,
    UNIT: tl.constexpr,
    MULTIPLE: tl.constexpr,
) -> None:
    """A row of the result takes so many `blocks` of a tile's width, or else a tile takes so many `folds` of rows."""
    group = tile.rows(row_tile=tile.number // blocks).to(tile.offset_type)
    place = tile.number % blocks * tile.width + tile.columns()
    starts, pitches = table + (count + 1), table + 2 * (count + 1)
    if folds is None:  # a stack, whose pieces are its columns
        span, row, number, column = multiple_of(width, MULTIPLE), group, tl.minimum(place, count - 1), 0
    else:
        span, row, column = width * folds, group * folds + place // width, place % width
        number = count_below(starts, count, first_step, column.to(tl.int64) * UNIT + 1) - 1
        column -= (tl.load(starts + number) // UNIT).to(column.dtype)
    mask = (row < rows) & (place < span)
    pitch = (tl.load(pitches + number) // UNIT).to(tile.offset_type)
    pointers = tl.load(table + number).to(target.dtype) + (row * pitch + column)
    values = tl.load(pointers, mask=mask) if folds is None else load_scattered(pointers, mask, None)
    tl.store(target + (group * span + place), values, mask=mask)
