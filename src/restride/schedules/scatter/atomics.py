"""`atomic_scatter`: one relaxed atomic for each entry, in any order.

What atomics cannot do in the target they do in scratch, which `finalize` writes back. A bf16 mean of [1, 3] into one
bin adds 4.0 in an fp32 cell and 2 in a count, and `finalize` divides and rounds once.
"""

from dataclasses import replace
from math import prod

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Ids, Reducer, Step, Terms, kernel
from restride.codegen.helpers import as_bits, from_ordered, load_per_row
from restride.ir.arithmetic import INT32_LIMIT, power_dividing
from restride.ir.dtypes import INT32, INT64, DType, accumulator, word
from restride.ir.nodes import Fill, Output, ScatterReduce
from restride.ir.reduction import EXTREMES, SUM, Update, identity_bits
from restride.ir.simplify import lanes
from restride.ir.terms import Scalar
from restride.ir.views import VECTOR_BYTES, View
from restride.schedules.moves import plan_move
from restride.schedules.plan import Plan
from restride.schedules.scatter.block_sort import block_sort_step
from restride.schedules.scatter.entries import (
    entry_axes,
    from_totals,
    in_place,
    max_collisions,
    numbering,
    streams_source,
)
from restride.schedules.scatter.hot_lines import private_place, with_private_bins
from restride.schedules.scatter.tiled_atomics import tiled_atomics_step
from restride.schedules.scatter.unordered import in_streams, unordered_tiling
from restride.schedules.sort.bitonic import MAX_ENTRIES
from restride.schedules.sort.blocks import plan_block_sort
from restride.schedules.tiles import MIN_REUSE, flat

MIN_DEALT_TARGET = 4  # caches; more of a smaller one is found there than sorting would cost
MIN_DEALT_SECTORS = 2  # that memory gives at a time
DEALT = 16  # ids of each group in turn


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
    result = from_totals(node, *sources)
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
    size, has_vectors = node.target.dtype.size, node.target.dtype.name in backend.hardware.vector_atomic_types
    vector = min(lanes(node) * size, VECTOR_BYTES) if has_vectors else size  # bytes of one atomic
    outgrows = _outgrows_cache(node, backend)
    node, tiling = unordered_tiling(node, backend, vector // size)
    step = Step(atomic_scatter, node, tiling).given(STREAMING=streams_source(node, backend), VECTOR=vector)
    if outgrows:
        arrays, padded = plan_block_sort(plan, node, DEALT)
        step = replace(step, rows=padded * node.count(tiling.rows[1:])).given(**arrays)
    plan.steps += with_private_bins(plan, node, in_streams(node, step, backend))


def _outgrows_cache(node: ScatterReduce, backend: Backend) -> bool:
    """Whether rows would each go to memory and back, and are long enough to be read in any order."""
    if node.rank != 2 or entry_axes(node) != (0,) or node.leaves_entries_out or not node.sources:
        return False
    (source,), (count, width) = node.sources, node.shape
    if source.strides[1] != 1 or width * source.dtype.size < MIN_DEALT_SECTORS * backend.hardware.sector_bytes:
        return False
    is_large = node.bound * width * node.target.dtype.size >= MIN_DEALT_TARGET * backend.cache_bytes
    return is_large and MIN_REUSE * node.bound <= count < MAX_ENTRIES


@kernel
def atomic_scatter(
    tile: Coordinates,
    target: Array,
    index: Ids,
    terms: Terms,
    reducer: Reducer,
    keys: tl.tensor,
    order: tl.tensor | None,
    STREAMING: tl.constexpr,
    VECTOR: tl.constexpr,
    flags: tl.tensor | None,
    drawn: tl.tensor,
    copies: tl.tensor,
    private: tl.tensor,
    SAMPLES: tl.constexpr,
    LINE: tl.constexpr,
    COPY: tl.constexpr,
    FLAG_WORDS: tl.constexpr,
) -> None:
    """An `order` is that of `block_sort_ids`. The arguments from `flags` on come with samples; see Note [Hot lines]."""
    row, column = tile.rows(scattered=True), tile.columns(singly=target.dtype.size == VECTOR)
    inside = tile.has_row(row)
    if flags is not None:
        alarms = tl.load(flags + tl.arange(0, FLAG_WORDS))
    if order is None:
        entry = None
        ids, valid = index.load(row, column)
    else:
        entry = load_per_row(order + tile.coordinate(0, row), inside).to(tile.offset_type)
        ids, valid = load_per_row(keys + tile.coordinate(0, row), inside).to(tile.offset_type), entry < tile.length(0)
    live = inside & valid
    wanted = tile.within(live if index.has_part or order is not None else inside, column)
    values = terms.load(row, column, wanted, at=entry, streaming=STREAMING)
    place = target.at(ids).offset(row)
    pointers = target + place
    if flags is not None and tl.max(alarms) > 0:
        entry_number = None if tile.axis == tile.rank - 1 else tile.coordinate(tile.axis, row)
        moved, diverted = private_place(place, live, row, entry_number, drawn, copies, SAMPLES, LINE, COPY)
        pointers = tl.where(diverted, private + moved, pointers)
    if column is not None:
        pointers = tl.multiple_of(pointers + column, [VECTOR, VECTOR])
    reducer.atomic(pointers, values, tile.within(live, column))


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
