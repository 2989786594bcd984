"""Scatters along the contiguous axis, with an index for each fiber: sort on chip, and scan the runs of equal ids.

The ids [2, 0, 2, 0] with the terms [a, b, c, d] become [0, 0, 2, 2] and [b, b + d, a, a + c], and the last of each run
holds its total. In `fiber_sort_scatter` a program has whole fibers, and so has their bins to itself. In
`block_sort_scatter` it has a block of a longer one, and its totals land in any order; equal ids have still merged, and
neighbours share sectors.
"""

from math import prod

import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Ids, Reducer, Step, Terms, Tiling, kernel
from restride.codegen.helpers import flat, load_scattered, multiple_of, pick, segmented_sum
from restride.ir.arithmetic import power_above
from restride.ir.dtypes import accumulator
from restride.ir.nodes import ScatterReduce
from restride.schedules.plan import Plan
from restride.schedules.scatter.entries import MANY_TO_ONE, has_contiguous_fibers, in_place
from restride.schedules.sort.bitonic import MAX_SORTING_WARPS, sort_rows
from restride.schedules.tiles import staging_warps, threads

MIN_TARGET_LINES = 32  # on fewer cache lines, even the totals of blocks queue up
MAX_CROWDED_BLOCKS = 64  # but not of so few
# Cache lines under each fiber of the target. On fewer, unsorted entries share enough sectors; a write costs less.
MIN_SUM_LINES, MIN_WRITE_LINES = 16, 32
PROBES = 8  # ids that tell most unsorted fibers apart


def fiber_tiling(node: ScatterReduce, backend: Backend, unordered: bool, spares_scratch: bool) -> Tiling | None:
    """If entries may land in any order, a long fiber is quicker in blocks, and a short target with no sort at all.

    A whole fiber is worth more where it `spares_scratch`: a copy of the target, for atomics to work in.
    """
    span, thresholds = power_above(node.shape[-1]), backend.thresholds
    longest = thresholds.max_sorted_fiber
    if unordered and spares_scratch and node.bound * MANY_TO_ONE > node.shape[-1]:
        longest = 2 * thresholds.block_sort_length
    elif unordered:
        in_one_warp = node.is_arithmetic * backend.warp_size  # whose sort needs no shared memory
        longest = thresholds.block_sort_length if _scatters_widely(node, backend) else in_one_warp
    is_large = node.rank > 1 and prod(node.shape) >= thresholds.min_block_sort_entries
    return _tiling(node, backend, span) if is_large and thresholds.max_pairwise_length < span <= longest else None


def plan_fiber_sort(plan: Plan, node: ScatterReduce, tiling: Tiling, copies_base: bool) -> None:
    node, tiling = node if copies_base else in_place(plan, node), tiling._replace(loads_whole_axis=True)
    step = Step(block_sort_scatter, node, tiling, alias="fiber_sort_scatter")
    plan.steps.append(step.given(THREADS=tiling.warps * plan.backend.warp_size))


def block_sort_step(node: ScatterReduce, backend: Backend) -> Step | None:
    """In place of one atomic or one store for each entry."""
    length = backend.thresholds.block_sort_length
    # A small sum along a long fiber could queue up too, and samples would take it two more launches.
    entries, thresholds = prod(node.shape), backend.thresholds
    is_spared = node.is_arithmetic and node.shape[-1] >= thresholds.min_merged_fiber
    is_crowded = prod(node.target_shape) * node.target.dtype.size < MIN_TARGET_LINES * backend.hardware.line_bytes
    if is_crowded and not (is_spared and entries <= length * MAX_CROWDED_BLOCKS):
        return None
    if not is_spared and entries < thresholds.min_block_sort_entries:
        return None
    if not (node.is_arithmetic or _scatters_widely(node, backend)):
        return None
    if node.rank == 1:  # a tile needs an axis for its rows
        node = node.reshaped((1, *node.shape), 1, lambda view: view.strided((0, *view.strides)))
    if (tiling := _tiling(node, backend, length)) is None or node.shape[-1] < length:
        return None
    return Step(block_sort_scatter, node, tiling).given(
        THREADS=tiling.warps * backend.warp_size, ATOMIC=node.is_arithmetic
    )


def _tiling(node: ScatterReduce, backend: Backend, span: int) -> Tiling | None:
    last, rule = node.rank - 1, backend.tiles.block_sort
    if not has_contiguous_fibers(node):
        return None
    # An id and a position share a word, and padding takes the id past the last.
    if span * accumulator(node.target.dtype).size > backend.gather_bytes or (node.bound + 1) * span > 2**31:
        return None
    height = max(threads(backend, rule) * rule.depth // span, 1)
    warps = min(staging_warps(backend, rule, height * span), MAX_SORTING_WARPS)
    return Tiling(tuple(range(last)), (last,), height, span, warps)


def _scatters_widely(node: ScatterReduce, backend: Backend) -> bool:
    """Whether the entries of a warp, unsorted, would each take a sector of their own."""
    lines = MIN_SUM_LINES if node.is_arithmetic else MIN_WRITE_LINES
    return node.bound * node.target.dtype.size >= lines * backend.hardware.line_bytes


@kernel
def block_sort_scatter(
    tile: Coordinates,
    target: Array,
    base: Array | None,
    source: Array | None,
    index: Ids,
    terms: Terms,
    reducer: Reducer,
    THREADS: tl.constexpr,
    ATOMIC: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = tile.width
    BITS: tl.constexpr = WIDTH.bit_length() - 1
    row, column = tile.rows(), tile.columns()
    inside = tile.has_row(row)
    if base is not None:
        copied = tl.cast(0, tile.offset_type)
        while copied < index.bound:
            at = multiple_of(copied, WIDTH) + tl.arange(0, WIDTH)[None, :]
            copying = inside & (at < index.bound)
            target.at(at).store(row, column, 0 if base.is_zeros else base.at(at).load(row, column, copying), copying)
            copied += WIDTH
        tl.debug_barrier()

    place = tl.max_contiguous(tl.arange(0, WIDTH), 1)[None, :]
    entry = tile.from_first_column(place)
    live = inside & (entry < tile.column_count)
    probe = tile.from_first_column(tl.arange(0, PROBES)[None, :])
    probed = inside & (probe + 1 < tile.column_count)
    before, _ = index.at(probe).load(row, column, probed, tl.int32, checked=False)
    after, _ = index.at(probe + 1).load(row, column, probed, tl.int32, checked=False)
    ids, _ = index.at(entry).load(row, column, live, tl.int32, scattered=True)
    packed = (tl.where(live, ids, index.bound.to(tl.int32)) << BITS) | place
    first = tl.arange(0, tile.height)[:, None] * WIDTH
    following = first + tl.minimum(place + 1, WIDTH - 1)
    descents = tl.max((before > after).to(tl.int32))  # ids that ascend already need no sort
    if descents == 0:
        descents = tl.max((packed > pick(packed, following)).to(tl.int32))
    if descents > 0:
        packed = sort_rows(packed, BITS, THREADS)
    keys = packed >> BITS

    if source is None:
        totals = tl.full(keys.shape, 1, reducer.type) * terms.of()
    else:
        values = tl.broadcast_to(source.load(row, column, tile.within(inside, column)), keys.shape)
        totals = terms.of(pick(values, first + (packed & (WIDTH - 1))))
    if reducer.reduction != "write":
        totals = reducer.scan(totals, keys)
    count = None
    if reducer.reduction == "mean":
        count = tl.associative_scan((tl.full(keys.shape, 1, tl.int32), keys), 1, segmented_sum)[0]
    ends_run = live & ((keys != pick(keys, following)) | (place == WIDTH - 1))
    pointers = target.at(keys).pointers(row, column)
    if ATOMIC:
        reducer.atomic(flat(pointers), flat(totals), flat(ends_run))
    else:
        held = reducer.widen(load_scattered(pointers, ends_run, None)) if reducer.include_self else reducer.fresh()
        totals = reducer.combine(held, totals)
        tl.store(flat(pointers), flat(reducer.finish(totals, count)), mask=flat(ends_run))
