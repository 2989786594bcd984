"""`exact_scatter`: a repeatable sum of single elements with no sort, since integers add up the same in any order.

A float is an integer times a power of two. Each element of the target has an int64 cell for every 16 powers, in planes
of scratch, and a term goes to the one that holds it exactly: 1.5 is 3 * 2**36 in the cell whose unit is 2**-37. One
more plane counts infinities, and another +0.0. `round_exact` adds an element's cells up, and rounds once.
"""

from dataclasses import replace
from math import prod

import triton
import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Ids, Reducer, Step, Terms, kernel
from restride.ir.arithmetic import ceil_div
from restride.ir.dtypes import FLOAT32, INT64, accumulator
from restride.ir.nodes import Fill, Output, ScatterReduce
from restride.ir.reduction import SUM
from restride.ir.terms import Read
from restride.schedules.moves import plan_move
from restride.schedules.plan import Plan
from restride.schedules.scatter.entries import entry_axes, feature_axes, from_totals, max_collisions, numbering
from restride.schedules.scatter.hot_lines import around_private_bins, private_length, private_place
from restride.schedules.scatter.unordered import in_streams
from restride.schedules.tiles import flat_scalars

POWERS, SPARE_BITS = 254, 40  # that a finite fp32 can have; what a cell has left for them and for the count of terms
STEPS = 16, 12  # powers to a cell
MAX_FEATURES = 2  # atomics on 64 bits share no sector, so wider rows take less time to sort
CELL_BYTES_PER_ENTRY = 48  # with more, clearing and reading them would too
ROUNDED_DEPTH = 2  # elements to a thread, each of which has all its planes in flight


def takes_exact_sums(node: ScatterReduce, backend: Backend) -> bool:
    if node.update[:2] != SUM[:2] or accumulator(node.target.dtype) != FLOAT32 or node.has_gaps:
        return False
    if not (backend.float64 and INT64.name in backend.atomic_types and (step := _step(node))):
        return False
    cells = prod(node.target_shape) * _planes(step) * INT64.size
    room = CELL_BYTES_PER_ENTRY * node.count(entry_axes(node))
    return node.count(feature_axes(node)) <= MAX_FEATURES and cells <= room


def plan_exact_sums(plan: Plan, node: ScatterReduce) -> None:
    backend, step, strides = plan.backend, _step(node), numbering(node, range(node.rank))
    # The first plane of `cells`, whose length depends on it: it takes no room, so `cells` must be the next scratch.
    first, planes = plan.scratch(INT64, 0, strides), _planes(step)
    summed = replace(node, outputs=(Output(first, Read(0), SUM),), scalars=())
    tiling = flat_scalars(node.rank, backend, backend.tiles.scatters)
    # Each plane ends with its private copies; see Note [Hot lines].
    line, private = backend.hardware.line_bytes // INT64.size, private_length(summed, tiling, backend)
    elements = ceil_div(prod(node.target_shape), line) * line
    plane = elements + private
    cells = plan.scratch(INT64, planes * plane)
    plan_move(plan, Fill((planes * plane,), cells.strided((1,))))
    as_floats = node.with_outputs(target=first._replace(dtype=FLOAT32), base=None)  # for the terms and the offsets
    atomics = Step(exact_scatter, as_floats, tiling, reach=planes * plane).given(cells=cells, plane=plane, STEP=step)
    steps: tuple[Step, ...] = (in_streams(summed, atomics, backend),)
    if private:
        main = steps[0].given(private_start=elements)
        steps = around_private_bins(plan, summed, main, cells.advanced(elements), planes, plane)
    result = from_totals(node, first)
    rule = backend.scalars._replace(depth=ROUNDED_DEPTH)
    rounding = Step(round_exact, result, flat_scalars(result.rank, backend, rule), reach=planes * plane)
    plan.steps += *steps, rounding.given(plane=plane, STEP=step)


def _step(node: ScatterReduce) -> int:
    """So that no cell overflows, even if it gets every term. 0 if there is none."""
    return next((step for step in STEPS if max_collisions(node) <= 1 << (SPARE_BITS - step)), 0)


def _planes(step: int) -> int:
    return ceil_div(POWERS, step) + 2


@kernel
def exact_scatter(
    tile: Coordinates,
    target: Array,
    index: Ids,
    terms: Terms,
    cells: tl.tensor,
    plane: tl.tensor,
    STEP: tl.constexpr,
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
    level, amount = as_integers(terms.load(row, None, inside), STEP, (POWERS - 1) // STEP + 1)
    place, live = target.at(ids).offset(row), inside & valid
    if flags is not None and tl.max(alarms) > 0:
        entry = None if tile.axis == tile.rank - 1 else tile.coordinate(tile.axis, row)
        moved, diverted = private_place(place, live, row, entry, drawn, copies, SAMPLES, LINE, COPY)
        place = tl.where(diverted, private_start + moved, place)
    tl.atomic_add(cells + (level.to(tile.offset_type) * plane + place), amount, mask=live, sem="relaxed")


@kernel
def round_exact(tile: Coordinates, source: Array, reducer: Reducer, plane: tl.tensor, STEP: tl.constexpr) -> None:
    LEVELS: tl.constexpr = (POWERS - 1) // STEP + 1
    row = tile.rows(scattered=True)
    inside = tile.has_row(row)
    cell, apart = source.pointers(row), plane.to(tile.offset_type)
    held = reducer.start(row, None, inside)
    total, found = tl.zeros((tile.height, 1), tl.float64), tl.load(cell + (LEVELS + 1) * apart, mask=inside)
    for level in tl.static_range(LEVELS - 1, -1, -1):
        amount = tl.load(cell + level * apart, mask=inside)
        total += amount.to(tl.float64) * power_of_two(level * STEP - 149)
        found |= amount
    infinities = tl.load(cell + LEVELS * apart, mask=inside)
    above, below = infinities % (1 << 32) != 0, infinities >> 32 != 0
    total = tl.where(above, tl.where(below, float("nan"), float("inf")), tl.where(below, float("-inf"), total))
    touched = (found | infinities) != 0
    result = tl.where(touched, (held.to(tl.float64) + total).to(tl.float32), held)
    reducer.store(row, None, result, None, inside if reducer.has_base else inside & touched)


@triton.jit
def as_integers(floats: tl.tensor, STEP: tl.constexpr, LEVELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each one's plane, and what it adds there. NaN counts as both infinities, and -0.0 as nothing."""
    bits = floats.to(tl.int32, bitcast=True)
    exponent, fraction = (bits >> 23) & 0xFF, bits & 0x7FFFFF
    power, whole = tl.maximum(exponent - 1, 0), tl.where(exponent > 0, fraction | 0x800000, fraction)
    amount = tl.where(bits < 0, -whole, whole).to(tl.int64) << (power % STEP).to(tl.int64)
    infinite = tl.where(fraction != 0, (1 << 32) + 1, tl.where(bits < 0, 1 << 32, 1))
    level = tl.where(exponent == 0xFF, LEVELS, tl.where(bits == 0, LEVELS + 1, power // STEP))
    return level, tl.where(exponent == 0xFF, infinite, tl.where(bits == 0, 1, amount))


@triton.jit
def power_of_two(power: tl.constexpr) -> tl.tensor:
    """In float64, which a Python float would not arrive as."""
    return tl.full((1, 1), (power + 1023) << 52, tl.int64).to(tl.float64, bitcast=True)
