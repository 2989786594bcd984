"""Updates along the contiguous axis, whose lines fit on chip. See Note [Entries, owners and features]."""

from math import prod

from restride.backends.profile import Backend
from restride.ir.arithmetic import power_above
from restride.ir.dtypes import accumulator
from restride.ir.transfer import Transfer, dense_strides
from restride.planner.entries import MANY_TO_ONE, entry_axes, feature_axes, in_place, rivals
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.sorting import plan_sort
from restride.planner.tiles import MAX_SORTING_WARPS, staging_capacity, staging_warps, threads

MIN_PIECE_TARGET = 32  # lines of memory; on fewer, even the totals of pieces queue up
# Lines of memory under each line of the target. On fewer, unsorted entries share enough sectors; a write costs less.
MIN_SORTED_SUM_TARGET, MIN_SORTED_WRITE_TARGET = 16, 32
MIN_SCANNED_LINES = 16  # lines that must share one sort before it pays


def scan_tiling(backend: Backend, transfer: Transfer) -> Tiling | None:
    last, features = transfer.rank - 1, feature_axes(transfer)
    if not _runs_along_lines(transfer) or transfer.count(features) < MIN_SCANNED_LINES:
        return None
    rule, longest = backend.scanned, power_above(max(transfer.shape[last], transfer.bound))
    if longest > staging_capacity(backend, rule, accumulator(transfer.target.dtype).size):
        return None
    height = max(threads(backend, rule) * rule.depth // longest, 1)
    return Tiling(
        features, (last,), height, power_above(transfer.bound), staging_warps(backend, rule, height * longest)
    )


def plan_scan(plan: Plan, transfer: Transfer, tiling: Tiling) -> None:
    """Lines share their index: sort it once, then put each line in key order on chip, and scan its runs."""
    runs, entries = plan_sort(plan, transfer, dense=True), entry_axes(transfer)
    line = runs.order.strided(dense_strides(transfer.shape, entries[:-1]))
    launch = Launch(
        "scanned",
        "scanned",
        transfer,
        tiling,
        views={**runs._asdict(), "line": line},
        options={"span": power_above(transfer.shape[-1])},
        columns=transfer.bound,
    )
    plan.steps.append(launch)


def line_tiling(backend: Backend, transfer: Transfer, unordered: bool, spares_scratch: bool) -> Tiling | None:
    """If entries may land in any order, a long line is quicker in pieces, and a short target with no sort at all.

    A whole line is worth more where it `spares_scratch`: a copy of the target, for atomics to work in.
    """
    span, longest = power_above(transfer.shape[-1]), backend.max_sorted_line
    if unordered and spares_scratch and transfer.bound * MANY_TO_ONE > transfer.shape[-1]:
        longest = 2 * backend.piece_length
    elif unordered:
        in_one_warp = transfer.is_arithmetic * backend.warp_size  # whose sort needs no shared memory
        longest = backend.piece_length if _scatters_widely(transfer, backend) else in_one_warp
    fits = backend.max_pairwise_length < span <= longest
    return _sorting_tiling(backend, transfer, span) if fits and transfer.rank > 1 else None


def plan_lines(plan: Plan, transfer: Transfer, tiling: Tiling, dense: bool) -> None:
    """Each line has an index of its own, and one program sorts it."""
    options = {"threads": tiling.warps * plan.backend.warp_size}
    transfer = transfer if dense else in_place(plan, transfer)
    plan.steps.append(Launch("lines", "lines", transfer, tiling, options=options))


def pieces(backend: Backend, transfer: Transfer) -> Launch | None:
    """Atomics or plain writes along longer lines. Sorted, a piece's entries share sectors, and equal ids merge."""
    if prod(transfer.target_shape) * transfer.target.dtype.size < MIN_PIECE_TARGET * backend.line_bytes:
        return None
    if not (transfer.is_arithmetic or _scatters_widely(transfer, backend)):
        return None
    if transfer.rank == 1:  # a tile needs an axis for its rows
        transfer = transfer.reshaped((1, *transfer.shape), 1, lambda view: view.strided((0, *view.strides)))
    tiling = _sorting_tiling(backend, transfer, backend.piece_length)
    if tiling is None or transfer.shape[-1] < backend.piece_length:
        return None
    return Launch("pieces", "lines", transfer, tiling, options={"threads": tiling.warps * backend.warp_size})


def _sorting_tiling(backend: Backend, transfer: Transfer, span: int) -> Tiling | None:
    last, rule = transfer.rank - 1, backend.lines
    if not _runs_along_lines(transfer) or prod(transfer.shape) < backend.min_line_entries:
        return None
    # An id and a position share a word, and padding takes the id past the last.
    if span * accumulator(transfer.target.dtype).size > backend.gather_bytes or (transfer.bound + 1) * span > 2**31:
        return None
    height = max(threads(backend, rule) * rule.depth // span, 1)
    warps = min(staging_warps(backend, rule, height * span), MAX_SORTING_WARPS)
    return Tiling(tuple(range(last)), (last,), height, span, warps)


def _scatters_widely(transfer: Transfer, backend: Backend) -> bool:
    """Whether the entries of a warp, unsorted, would each take a sector of their own."""
    lines = MIN_SORTED_SUM_TARGET if transfer.is_arithmetic else MIN_SORTED_WRITE_TARGET
    return transfer.bound * transfer.target.dtype.size >= lines * backend.line_bytes


def _runs_along_lines(transfer: Transfer) -> bool:
    along = transfer.axis == transfer.rank - 1 and rivals(transfer) == transfer.shape[-1]
    return along and not transfer.leaves_entries_out
