"""`atomic_scatter`: one relaxed atomic for each entry, in any order.

What atomics cannot do in the target they do in scratch, which `finalize` writes back. A bf16 mean of [1, 3] into one
bin adds 4.0 in an fp32 cell and 2 in a count, and `finalize` divides and rounds once.
"""

from dataclasses import replace
from math import prod

import triton.language as tl

from restride.codegen import Array, Coordinates, Ids, Reducer, Step, Terms, kernel
from restride.codegen.helpers import as_bits, find, from_ordered
from restride.ir.arithmetic import INT32_LIMIT, power_dividing
from restride.ir.dtypes import INT32, INT64, DType, accumulator, word
from restride.ir.nodes import Computed, Fill, Output, ScatterReduce
from restride.ir.reduction import EXTREMES, SUM, Update, identity_bits
from restride.ir.simplify import simplify
from restride.ir.terms import Read, Scalar
from restride.ir.views import VECTOR_BYTES, View
from restride.schedules.moves import plan_move
from restride.schedules.plan import Plan
from restride.schedules.scatter.block_sort import block_sort_step
from restride.schedules.scatter.entries import entry_axes, in_place, max_collisions, numbering, streams_source
from restride.schedules.scatter.hot_lines import in_column_blocks, in_streams, with_private_bins
from restride.schedules.scatter.tiled_atomics import tiled_atomics_step
from restride.schedules.tiles import flat


def cell_type(node: ScatterReduce) -> DType:
    """The type that atomics would work in. Floats are compared as integers."""
    dtype = accumulator(node.target.dtype)
    return word(dtype.size) if node.update.reduction in EXTREMES else dtype


def needs_scratch(node: ScatterReduce) -> bool:
    """Whether atomics cannot work in the target itself."""
    reduction, include_self, _ = node.update
    return cell_type(node) != node.target.dtype or reduction == "mean" or not include_self


def plan_atomics(plan: Plan, node: ScatterReduce) -> None:
    if not needs_scratch(node):
        _atomics(plan, in_place(plan, node))
        return
    reduction, include_self, _ = node.update
    dtype, is_extreme = cell_type(node), reduction in EXTREMES
    sources = [_in_scratch(plan, node, dtype, Update(reduction) if is_extreme else SUM)]
    # An extreme that no element can be shows by itself which bins were named. Others need a count.
    shows = is_extreme and dtype != node.target.dtype
    if reduction == "mean" or not (include_self or shows):
        axes = entry_axes(node)
        ones = replace(node.along(axes), sources=(), scalars=(1,)).with_outputs(term=Scalar(0))
        counts = _in_scratch(plan, ones, INT32 if max_collisions(node) < INT32_LIMIT else INT64, SUM)
        sources.append(counts.strided(numbering(node, axes)))
    result = simplify(Computed(node.target_shape, node.with_outputs(term=Read(0)).outputs, tuple(sources)))
    # In place only what the ids name is stored, so a vector must be named as a whole.
    together = 1 if node.rank - 1 in entry_axes(node) else power_dividing(VECTOR_BYTES, node.shape[-1])
    tiled = flat(result, plan.backend, max_lanes=VECTOR_BYTES if node.base else together, peeled=True)
    plan.steps.append(Step(finalize, *tiled).given(UNTOUCHED=identity_bits(reduction, dtype)))


def _in_scratch(plan: Plan, node: ScatterReduce, dtype: DType, update: Update) -> View:
    """Combine the entries in a new array that is shaped like the target."""
    cells = plan.scratch(dtype, prod(node.target_shape), numbering(node, range(node.rank)))
    plan_move(plan, Fill(node.target_shape, cells, identity_bits(update.reduction, dtype)))
    _atomics(plan, replace(node, outputs=(Output(cells, node.outputs[0].term, update),)))
    return cells


def _atomics(plan: Plan, node: ScatterReduce) -> None:
    backend = plan.backend
    if step := tiled_atomics_step(node, backend) or block_sort_step(node, backend):
        plan.steps.append(step)
        return
    max_lanes = VECTOR_BYTES if node.target.dtype.name in backend.hardware.vector_atomic_types else 1
    node, tiling = flat(in_column_blocks(node, backend), backend, backend.tiles.scatters, max_lanes)
    step = Step(atomic_scatter, node, tiling).given(STREAMING=streams_source(node, backend))
    plan.steps += with_private_bins(plan, node, in_streams(node, step, backend))


@kernel
def atomic_scatter(
    tile: Coordinates,
    target: Array,
    index: Ids,
    terms: Terms,
    reducer: Reducer,
    STREAMING: tl.constexpr,
    flags: tl.tensor | None,
    drawn: tl.tensor,
    copies: tl.tensor,
    private: tl.tensor,
    SAMPLES: tl.constexpr,
    LINE: tl.constexpr,
    FLAG_WORDS: tl.constexpr,
) -> None:
    """The arguments from `flags` on come with samples; see Note [Hot lines]."""
    row, column = tile.rows(scattered=True), tile.columns()
    inside = tile.has_row(row)
    if flags is not None:
        alarms = tl.load(flags + tl.arange(0, FLAG_WORDS))
    ids, valid = index.load(row, column)
    live = inside & valid
    values = terms.load(row, column, live if index.has_part else inside, streaming=STREAMING)
    place = target.at(ids).offset(row)
    if flags is not None:  # noqa: SIM102, since only the outer test is a constant
        if tl.max(alarms) > 0:
            line = place // LINE
            first = find(drawn, line, SAMPLES)
            choices = tl.load(copies + first)
            diverted = live & (tl.load(drawn + first) == line) & (choices > 0)
            # Warps take turns, and so do the rows within one, which would otherwise be replayed lane by lane.
            choice = row // 32 * 633
            if tile.axis != tile.rank - 1:
                choice += tile.coordinate(tile.axis, row) * 151
            own = first + (choice & (SAMPLES - 1)).to(tl.int32) * choices // SAMPLES
            moved = (own - line) * LINE + place
            reducer.atomic(private + (moved if column is None else moved + column), values, diverted)
            live &= ~diverted
    reducer.atomic(target + (place if column is None else place + column), values, live)


@kernel
def finalize(tile: Coordinates, sources: tuple[Array, ...], reducer: Reducer, UNTOUCHED: tl.constexpr) -> None:
    """Combines the cells, and any counts, with what the target starts as, and rounds once."""
    row, column = tile.rows(scattered=not (reducer.has_base or tile.has_columns)), tile.columns()
    inside = tile.has_row(row)
    cells = tl.load(sources[0].pointers(row, column), mask=inside)
    count = tl.load(sources[1].pointers(row, column), mask=inside, other=0) if len(sources) > 1 else None
    touched = as_bits(cells) != UNTOUCHED if count is None else count > 0
    if reducer.is_float_extreme:
        cells = from_ordered(cells)
    total = reducer.start(row, column, inside, touched, skips_touched=False)
    total = reducer.combine(total, cells, touched)
    if not reducer.has_base:
        inside &= tl.max(touched.to(tl.int32), 1, keep_dims=True) > 0  # ids name a vector as a whole
    reducer.store(row, column, total, count, inside)
