"""Transfers whose terms are products of rows that are looked up. See Note [Products]."""

from dataclasses import replace

from restride.backends.profile import Backend
from restride.ir.arithmetic import power_above, power_below
from restride.ir.dtypes import INT32
from restride.ir.simplify import lanes, simplify
from restride.ir.transfer import VECTOR_BYTES, Index, Row, Transfer, View, dense_strides
from restride.planner.entries import column_axes, feature_axes
from restride.planner.lookups import MAX_SLAB_LINES, MIN_REUSE
from restride.planner.moves import plan_move
from restride.planner.plan import Launch, Plan, Tiling
from restride.planner.segments import UNALIGNED_COLUMNS, plan_segments
from restride.planner.tiles import covering_width, flat_scalars, threads


def plan_product(plan: Plan, transfer: Transfer) -> None:
    transfer, backend = _with_far_ids_arranged(plan, simplify(transfer)), plan.backend
    if not transfer.update:
        plan.steps.append(_per_entry(transfer, backend))
        return
    tiling = _owner_tiling(transfer, backend)
    if tiling.slabs or tiling.outer(transfer.rank):
        transfer = _with_weights_arranged(plan, transfer)
    plan_segments(plan, transfer, True, tiling, backend.gathered.depth)


def _with_far_ids_arranged(plan: Plan, transfer: Transfer) -> Transfer:
    """Check them once, and put them in sorted order: a loop over a run then waits for one load less."""
    product, count = transfer.product, transfer.shape[0]
    assert product is not None and transfer.sorted is not None
    if not (far := product.far):
        return transfer
    arranged = plan.scratch(INT32, count)
    ids = Transfer((count,), arranged.strided((1,)), (), 0, (far,))
    plan.steps.append(Launch("arrange", "keys", *flat_scalars(ids, plan.backend), {"order": transfer.sorted.order}))
    return replace(transfer, product=product._replace(far=far._replace(view=arranged)))


def _with_weights_arranged(plan: Plan, transfer: Transfer) -> Transfer:
    """The same for narrow sources with a row for each entry, which would cost a sector in every pass over the runs."""
    product, shape = transfer.product, transfer.shape
    assert product is not None and transfer.sorted is not None
    order = Index(transfer.sorted.order.strided(dense_strides(shape, (0,))), shape[:1])
    sources: list[View] = list(transfer.sources)
    rows: list[Row] = list(product.rows)
    for number, source in enumerate(sources):
        axes = [axis for axis, stride in enumerate(source.strides) if stride]
        is_narrow = transfer.count(axes[1:]) * source.dtype.size < plan.backend.sector_bytes
        if rows[number] == "entry" and 0 in axes and is_narrow:
            arranged = plan.scratch(source.dtype, transfer.count(axes), dense_strides(shape, axes))
            plan_move(plan, Transfer(shape, arranged, (source,), 0, (order,)).along(axes))
            sources[number], rows[number] = arranged, "position"
    return replace(transfer, sources=tuple(sources), product=product._replace(rows=tuple(rows)))


def _owner_tiling(transfer: Transfer, backend: Backend) -> Tiling:
    rule, columns, count = backend.gathered, column_axes(transfer), lanes(transfer)
    length, size = transfer.count(columns), transfer.target.dtype.size
    per_warp = backend.warp_size * (count if count > 1 or not columns else UNALIGNED_COLUMNS)
    slab = _slab_bytes(transfer, backend) // size
    width = covering_width(length, per_warp, per_warp * (rule.warps if count > 1 else 1))
    width = min(width, slab or width)
    # A program runs as long as its longest run, so it has more warps only where that brings few more owners.
    warps = rule.warps if count > 1 and width >= per_warp else 1
    # Heads of less than a line are rows of their own beside each other, or a warp would use only part of each line.
    heads = [axis for axis in feature_axes(transfer) if axis not in columns and length * size < backend.line_bytes]
    return Tiling((0, *heads), columns, warps * per_warp // width, width, warps, slabs=0 < slab < length)


def _slab_bytes(transfer: Transfer, backend: Backend) -> int:
    """How much of each far row the cache can keep while all entries pass, if that pays; else 0."""
    assert transfer.product is not None
    far, line = transfer.product.far, backend.line_bytes
    if far is None or transfer.shape[0] < MIN_REUSE * far.lengths[0]:
        return 0
    fitting = power_below(backend.cache_bytes // far.lengths[0])
    # A narrow slab puts many owners in a warp, where all wait for the longest run. That costs as much as some misses.
    slab = min(fitting if fitting > line else 2 * fitting, MAX_SLAB_LINES * line)
    cached = transfer.count(feature_axes(transfer)) * transfer.target.dtype.size <= fitting
    return 0 if cached or slab < line else slab


def _per_entry(transfer: Transfer, backend: Backend) -> Launch:
    """A warp takes a row at a time, so that adding one up needs no shared memory."""
    assert transfer.sorted is not None
    rule, features = backend.rows, tuple(range(1, transfer.rank))
    summed = tuple(axis for axis in features if not transfer.target.strides[axis])
    columns = summed or features[-1:]
    per_thread = VECTOR_BYTES // min(source.dtype.size for source in transfer.sources)
    width = min(power_above(transfer.count(columns)), backend.warp_size * per_thread)
    height = threads(backend, rule) * rule.depth * per_thread // width
    tiling = Tiling(tuple(range(transfer.rank - len(columns))), columns, height, width, rule.warps)
    if summed:
        return Launch("dots", "dots", transfer, tiling, transfer.sorted._asdict())
    return Launch("products", "products", transfer, tiling, transfer.sorted._asdict())
