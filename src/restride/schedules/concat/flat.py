"""`flat_concat`: a few pieces, each passed as a pointer, a start and a pitch.

The result is counted flat, and each unit of it comes from the last piece that starts at or before its column, so cache
lines are written whole. With the starts [0, 3, 4], column 3 is the second piece's column 0.
"""

from collections.abc import Iterator
from dataclasses import replace

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Coordinates, Step, Tiling, kernel
from restride.ir.arithmetic import INT32_LIMIT, power_below
from restride.ir.dtypes import word
from restride.ir.nodes import LISTED_PIECES, Concat, Node
from restride.ir.simplify import WIDEST_WORD
from restride.ir.views import VECTOR_BYTES, View
from restride.schedules.copy.persistent import persistent_tiling
from restride.schedules.plan import Plan
from restride.schedules.tiles import threads
from restride.symbolic.tracer import largest, smallest

SHORT_WORD = 4  # bytes; narrower units leave too few instructions for each


def most_arguments(backend: Backend) -> int:
    return min(backend.max_pointer_inputs, LISTED_PIECES)


def wants_table(node: Concat, backend: Backend) -> bool:
    """Choosing among arguments costs the same for any unit, so a large call of small ones affords half as many."""
    is_dear = _is_large(node, backend) and unit_of(node, SHORT_WORD) < SHORT_WORD
    return backend.pointer_tables and node.inputs > most_arguments(backend) // (2 if is_dear else 1)


def unit_of(node: Concat, *wider: int) -> int:
    """The bytes that move together: the first of these that all pieces are multiples of, or else an element."""
    least = min(node.shape[-1] * node.target.dtype.size, WIDEST_WORD)
    return next((size for size in wider if size > least and node.alignment >= size), least)


def is_large_stack(node: Concat, unit: int, backend: Backend) -> bool:
    """Of pieces that are one unit wide. Nothing in it is ragged, and it repays a kernel of its own."""
    return _is_large(node, backend) and node.min_width == unit and node.width == unit * node.inputs


def _is_large(node: Concat, backend: Backend) -> bool:
    return node.rows * node.width >= backend.thresholds.min_stack_bytes


def in_words(view: View, unit: int) -> View:
    return View(view.slot, word(min(unit, WIDEST_WORD)), (), unit, view.offset)


def with_table(step: Step, plan: Plan, node: Concat, unit: int, strides: int = 0) -> Step:
    """With what a kernel needs to search a table for its pieces."""
    table = plan.table(node.inputs, strides)
    return step.given(table=table, count=node.inputs, first_step=power_below(node.inputs), rows=node.rows, UNIT=unit)


def flat_steps(node: Concat, backend: Backend) -> Iterator[Step]:
    """One, unless there are more pieces than arguments."""
    unit, most = unit_of(node, VECTOR_BYTES, SHORT_WORD), most_arguments(backend)
    target, width = in_words(node.target, unit), node.width // unit
    lanes, rule = unit // target.dtype.size, backend.vectors if unit == VECTOR_BYTES else backend.scalars
    tiling = Tiling((0, 1), (2,), threads(backend, rule) * rule.depth, lanes, rule.warps, peeled=lanes == 1)
    reach = node.rows * largest(node.width, node.max_pitch) // target.dtype.size
    starts = [start // unit for start in node.starts] + [width] * most  # a piece to spare starts past the end
    pitches = [pitch // unit for pitch in node.pitches] + [0] * most
    is_whole = node.inputs <= most
    for first in (0,) if is_whole else range(0, node.inputs, most):
        end = width if is_whole else starts[first + most]
        if end == starts[first]:
            continue
        space = Node((node.rows, end - starts[first], lanes))
        step = Step(flat_concat, space, tiling, reach=reach).given(
            target=target,
            pieces=tuple(target._replace(slot=1 + first + n, offset=0) for n in range(most)),
            starts=tuple(start - starts[first] for start in starts[first : first + most]),
            pitches=tuple(pitches[first : first + most]),
            count=smallest(node.inputs - first, most),
            ALIGNMENT=unit,
            **({} if is_whole else {"first": starts[first], "width": width}),
        )
        persistent = persistent_tiling(step, backend)
        yield replace(persistent, reach=largest(reach, INT32_LIMIT)) if persistent else step  # 64-bit offsets


@kernel
def flat_concat(
    tile: Coordinates,
    target: tl.tensor,
    pieces: tuple[tl.tensor, ...],
    starts: tuple[tl.tensor, ...],
    pitches: tuple[tl.tensor, ...],
    count: tl.tensor,
    first: tl.tensor | None,
    width: tl.tensor,
    ALIGNMENT: tl.constexpr,
) -> None:
    """With `first`, these pieces are only some, from that column of the result's `width`."""
    unit, lane = tile.rows(), tile.columns()
    inside = tile.has_row(unit)
    row, column = tile.coordinate(0, unit).to(tile.offset_type), tile.coordinate(1, unit)
    # Choosing a piece's corner and pitch takes fewer instructions than working out an address in each piece.
    corner, pitch = tl.broadcast_to(pieces[0], (tile.height, 1)), tl.broadcast_to(pitches[0], (tile.height, 1))
    for n in tl.static_range(1, len(pieces)):
        if n < (count if n > 1 else 2):  # without a branch, the second spares each unit a copy of the first
            is_later = column >= starts[n]
            corner = tl.where(is_later, pieces[n] - starts[n].to(tile.offset_type) * tile.width, corner)
            pitch = tl.where(is_later, pitches[n], pitch)
    pointers = corner + (row * pitch + column) * tile.width
    values = tl.load(tl.multiple_of(pointers + lane, [ALIGNMENT, ALIGNMENT]), mask=inside)
    place = unit.to(tile.offset_type) if first is None else row * width + first + column
    tl.store(target + (place * tile.width + lane), values, mask=inside)
