"""Repeatable totals of narrow rows with no sort, since integers add up the same in any order.

Each element of the target has an int64 cell in each of a few planes of scratch. A term becomes an integer, which an
atomic adds to one of those cells, and a last pass decodes them. `exact_scatter` and `log_scatter` differ only in
their encodings.
"""

from dataclasses import replace
from math import prod

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Ids, Reducer, Step, Terms, kernel
from restride.ir.arithmetic import ceil_div
from restride.ir.dtypes import FLOAT32, INT64, accumulator
from restride.ir.nodes import Fill, Output, ScatterReduce
from restride.ir.reduction import SUM
from restride.ir.terms import Read
from restride.ir.views import View
from restride.schedules.moves import plan_move
from restride.schedules.plan import Plan
from restride.schedules.scatter.encodings import Encoding, as_integers, as_logarithms, encoding_of
from restride.schedules.scatter.entries import entry_axes, feature_axes, from_totals, max_collisions, numbering
from restride.schedules.scatter.hot_lines import around_private_bins, private_length, private_place
from restride.schedules.scatter.unordered import in_streams
from restride.schedules.tiles import flat_scalars

CELL_BYTES_PER_ENTRY = 48  # with more, clearing and reading them takes longer than a sort
MAX_CACHED_SECTORS = 2  # the cache takes atomics a sector at a time, so wider rows take less time to sort
ROUNDED_DEPTH = 2  # elements to a thread, each of which has all its planes in flight


def encoding_for(node: ScatterReduce, backend: Backend) -> Encoding | None:
    """Where one exists, and beats a sort."""
    if not node.update.include_self or accumulator(node.target.dtype) != FLOAT32 or node.has_gaps:
        return None
    if not (backend.float64 and INT64.name in backend.atomic_types):
        return None
    if not (encoding := encoding_of(node.update.reduction, max_collisions(node))):
        return None
    plane = prod(node.target_shape) * INT64.size
    sectors = ceil_div(node.count(feature_axes(node)) * INT64.size, backend.hardware.sector_bytes)  # of an entry
    if sectors > (MAX_CACHED_SECTORS if plane <= backend.cache_bytes else 1):
        return None
    return (
        encoding if encoding.planes * plane * sectors <= CELL_BYTES_PER_ENTRY * node.count(entry_axes(node)) else None
    )


def plan_integer_scatter(plan: Plan, node: ScatterReduce, encoding: Encoding) -> None:
    backend, planes, strides = plan.backend, encoding.planes, numbering(node, range(node.rank))
    tiling = flat_scalars(node.rank, backend, backend.tiles.scatters)
    # Each plane ends with its private copies; see Note [Hot lines].
    private = private_length(_summed(node, node.target._replace(dtype=INT64, strides=strides)), tiling, backend)
    line = backend.hardware.line_bytes // INT64.size
    elements = ceil_div(prod(node.target_shape), line) * line
    plane = elements + private
    cells = plan.scratch(INT64, planes * plane)
    first, layout = cells.strided(strides), {"plane": plane, **encoding.constants}
    plan_move(plan, Fill((planes * plane,), cells.strided((1,))))
    as_floats = node.with_outputs(target=first._replace(dtype=FLOAT32), base=None)  # for the terms and the offsets
    atomics = Step(integer_scatter, as_floats, tiling, alias=encoding.schedule, reach=planes * plane)
    steps: tuple[Step, ...] = (in_streams(_summed(node, first), atomics.given(cells=cells, **layout), backend),)
    if private:
        main = steps[0].given(private_start=elements)
        steps = around_private_bins(plan, _summed(node, first), main, cells.advanced(elements), planes, plane)
    result, rule = from_totals(node, first), backend.scalars._replace(depth=ROUNDED_DEPTH)
    rounding = Step(encoding.rounding, result, flat_scalars(result.rank, backend, rule), reach=planes * plane)
    plan.steps += *steps, rounding.given(**layout)


def _summed(node: ScatterReduce, cells: View) -> ScatterReduce:
    """The scatter as its atomics see it."""
    return replace(node, outputs=(Output(cells, Read(0), SUM),), scalars=())


@kernel
def integer_scatter(
    tile: Coordinates,
    target: Array,
    index: Ids,
    terms: Terms,
    reducer: Reducer,
    cells: tl.tensor,
    plane: tl.tensor,
    STEP: tl.constexpr,
    LEVELS: tl.constexpr,
    FRACTION: tl.constexpr,
    flags: tl.tensor | None,
    drawn: tl.tensor,
    copies: tl.tensor,
    private_start: tl.tensor,
    SAMPLES: tl.constexpr,
    LINE: tl.constexpr,
    COPY: tl.constexpr,
    FLAG_WORDS: tl.constexpr,
) -> None:
    """The arguments from `flags` on come with samples; see Note [Hot lines]."""
    row = tile.rows(scattered=True)
    inside = tile.has_row(row)
    if flags is not None:
        alarms = tl.load(flags + tl.arange(0, FLAG_WORDS))
    ids, valid = index.load(row)
    values = terms.load(row, None, inside)
    level, amount = as_integers(values, STEP, LEVELS) if reducer.reduction == "sum" else as_logarithms(values, FRACTION)
    place, live = target.at(ids).offset(row), inside & valid
    if flags is not None and tl.max(alarms) > 0:
        entry = None if tile.axis == tile.rank - 1 else tile.coordinate(tile.axis, row)
        moved, diverted = private_place(place, live, row, entry, drawn, copies, SAMPLES, LINE, COPY)
        place = tl.where(diverted, private_start + moved, place)
    tl.atomic_add(cells + (level.to(tile.offset_type) * plane + place), amount, mask=live, sem="relaxed")
