"""Choosing a scatter's schedule, without a look at the index's values: that would wait for the device."""

from math import prod

from restride.backends.profile import Backend
from restride.ir.dtypes import accumulator
from restride.ir.nodes import ScatterReduce
from restride.ir.simplify import simplify
from restride.schedules.own import own_kernel
from restride.schedules.plan import Plan
from restride.schedules.scatter.atomics import cell_type, needs_scratch, plan_atomics
from restride.schedules.scatter.block_sort import fiber_tiling, plan_fiber_sort
from restride.schedules.scatter.entries import (
    bin_count,
    colliding_axes,
    entry_axes,
    feature_axes,
    in_place,
    max_collisions,
)
from restride.schedules.scatter.index_scan import index_scan_tiling, plan_index_scan
from restride.schedules.scatter.integers import encoding_for, plan_integer_scatter
from restride.schedules.scatter.pairwise import plan_pairwise
from restride.schedules.scatter.store import plan_stores
from restride.schedules.scatter.tables import plan_tables, tables_for
from restride.schedules.scatter.tiled_atomics import wants_atomic_tiles
from restride.schedules.segment.reduce import plan_sorted_scatter
from restride.schedules.segment.scan import plan_segmented_scan, scan_tiling

# Visiting every bin saves a copy of a wide base, but past this many bins per entry most have nothing to do.
MAX_BINS_PER_ENTRY = 4
SCRATCH_PER_ENTRY = 32  # bytes; about what a sort takes
SMALL_CALL_LENIENCE = 4  # past this, one thread's pass along the fiber takes longer than further launches
RANK_SORT_GAIN = 4  # how much cheaper a rank sort is than a radix sort


def plan_scatter(plan: Plan, node: ScatterReduce, deterministic: bool) -> None:
    node, backend = simplify(node), plan.backend
    if not deterministic and backend.schedules and (own := own_kernel(node.with_outputs(base=None), backend)):
        in_place(plan, node)
        plan.steps.append(own)
        return
    entries, bins = node.count(entry_axes(node)), bin_count(node)
    crowded = bins <= MAX_BINS_PER_ENTRY * entries and not node.has_gaps
    row_bytes = node.count(feature_axes(node)) * node.target.dtype.size
    dense = crowded and ((node.base is not None and row_bytes >= backend.hardware.line_bytes) or bins <= entries)
    if len(node.outputs) > 1 or len(node.sources) > 1:  # which share one sort, and one pass over the entries
        plan_sorted_scatter(plan, node, dense)
        return
    scan = scan_tiling(node, backend) if crowded else None
    small = _is_small(node, backend)
    in_scratch = node.is_arithmetic and needs_scratch(node)
    short_writes = not node.is_arithmetic and node.shape[-1] <= backend.thresholds.max_pairwise_length  # share sectors
    unordered = may_be_unordered(node, backend, deterministic) and (small or short_writes or not scan)
    atomics_win = unordered and (small or wants_atomic_tiles(node, backend) or _is_narrow(node, backend))

    if crowded and not scan and (tables := tables_for(node, backend, unordered)):
        plan_tables(plan, node, tables)
    elif not scan and (tiling := fiber_tiling(node, backend, unordered, in_scratch)):
        plan_fiber_sort(plan, node, tiling, crowded)
    elif unordered and not node.is_arithmetic:
        plan_stores(plan, node)
    elif atomics_win and not in_scratch:
        plan_atomics(plan, node)
    elif tiling := index_scan_tiling(node, backend):
        plan_index_scan(plan, node, tiling)
    elif _has_few_pairs(node, backend) and (small or not scan):
        plan_pairwise(plan, node)
    elif atomics_win and _affords_scratch(node, small or crowded):
        plan_atomics(plan, node)
    elif scan:
        plan_segmented_scan(plan, node, scan)
    elif encoding := encoding_for(node, backend):
        plan_integer_scatter(plan, node, encoding)
    else:
        plan_sorted_scatter(plan, node, dense)


def may_be_unordered(node: ScatterReduce, backend: Backend, deterministic: bool) -> bool:
    """Whether entries may land in any order: the caller allows it, or it cannot show."""
    reduction, _, repeatable = node.update
    allowed = not (deterministic or repeatable)
    if reduction == "write":
        return allowed or not any(source.strides[axis] for source in node.sources for axis in colliding_axes(node))
    dtype = cell_type(node)
    return reduction != "prod" and dtype.name in backend.atomic_types and (allowed or not dtype.is_float)


def _affords_scratch(node: ScatterReduce, soon_rewritten: bool) -> bool:
    """Atomics in scratch take a copy of the whole target, and then read all of it."""
    scratch, entries = prod(node.target_shape) * cell_type(node).size, node.count(entry_axes(node))
    affords = soon_rewritten if node.target.dtype.is_float else scratch <= SCRATCH_PER_ENTRY * entries
    return affords and not node.has_gaps


def _is_narrow(node: ScatterReduce, backend: Backend) -> bool:
    """Whether an entry brings too few contiguous bytes to repay sorting it."""
    contiguous = node.rank - 1 not in entry_axes(node) and all(source.strides[-1] <= 1 for source in node.sources)
    size = accumulator(node.target.dtype).size
    # Atomics take about twice as long on a target that outgrows the cache.
    cached = prod(node.target_shape) * size <= backend.hardware.cache_partitions * backend.cache_bytes
    return not contiguous or node.shape[-1] * size < backend.thresholds.min_sorted_row_bytes // (1 if cached else 2)


def _is_small(node: ScatterReduce, backend: Backend) -> bool:
    """Whether atomics would be done before a sort's launches are."""
    rewritten = 2 * prod(node.target_shape) if node.is_arithmetic and needs_scratch(node) else 0
    ranked = node.count(entry_axes(node)) <= backend.thresholds.max_rank_sort_entries
    limit = backend.thresholds.min_sorted_bytes // (RANK_SORT_GAIN if ranked else 1)
    return (prod(node.shape) + rewritten) * accumulator(node.target.dtype).size < limit


def _has_few_pairs(node: ScatterReduce, backend: Backend) -> bool:
    """Whether comparing each entry with its whole fiber keeps up with the memory, or else is soon over."""
    length, thresholds = node.shape[node.axis], backend.thresholds
    soon_over = prod(node.shape) * length <= thresholds.max_pairs
    return max_collisions(node) == length <= thresholds.max_pairwise_length * (SMALL_CALL_LENIENCE if soon_over else 1)
