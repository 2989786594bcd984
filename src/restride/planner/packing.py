"""Schedules in which an element's place depends on all before it: masks, and runs of given lengths."""

from restride.backends.profile import Backend
from restride.ir.arithmetic import ceil_div, power_below
from restride.ir.dtypes import INT64, word
from restride.ir.simplify import lanes, simplify
from restride.ir.transfer import Transfer
from restride.planner.plan import Launch, Measure, Plan, Tiling
from restride.planner.tiles import covering_width, flat_scalars, threads

MAX_GROUP_TILES = 256  # whose counts one program sums; with short tiles, more would leave too few programs


def plan_mask(plan: Plan, transfer: Transfer) -> None:
    """Note [Packing]
    The rows are the points at which the mask may change, and a chosen row's place is the number of chosen rows
    before it. `tally` counts those before each tile within its group of tiles, `totals` those before each group,
    and `masked` those within the tile as it moves them. No id is ever stored, and the mask is read twice.
    """
    backend, transfer = plan.backend, _with_rows(simplify(transfer))
    assert transfer.mask is not None
    tiling, rule = _mask_tiling(transfer, backend), backend.tally
    rows = transfer.count(tiling.rows)
    tiles = ceil_div(rows, tiling.height)
    per_group = min(max(threads(backend, rule) * rule.depth // tiling.height, 1), MAX_GROUP_TILES)
    groups = ceil_div(tiles, per_group)
    # One more than the groups: the last is the number of all chosen rows.
    before_group, before_tile = plan.scratch(INT64, groups + 1), plan.scratch(word(2), groups * per_group)
    views, numbers = {"before_group": before_group, "before_tile": before_tile}, {"groups": groups}
    options = {"per_group": per_group}

    # The result may not exist yet, so these steps must not mention it.
    counted = transfer.along(tiling.rows)
    group = Tiling(tiling.rows, (), per_group * tiling.height, 1, rule.warps)
    plan.steps.append(Launch("tally", "tally", counted, group, views, options=options))
    whole = Tiling(tiling.rows, (), threads(backend, backend.totals) * backend.totals.depth, 1, backend.totals.warps)
    plan.steps.append(Launch("totals", "totals", counted, whole, views, numbers, rows=1))
    row_bytes = transfer.count(tiling.columns) * transfer.source.dtype.size
    if transfer.mask.capacity is None:
        plan.measure = Measure(before_group.advanced(groups), row_bytes)
    else:
        numbers = {**numbers, "capacity": transfer.mask.capacity // row_bytes}
    plan.steps.append(Launch("masked", "masked", transfer, tiling, views, numbers, options))


def _with_rows(transfer: Transfer) -> Transfer:
    """A mask that is the same everywhere chooses one row, of everything."""
    assert transfer.mask is not None
    if any(transfer.mask.view.strides):
        return transfer
    length = transfer.shape[0]
    return transfer.reshaped(
        (1, *transfer.shape), None, lambda view: view.strided((view.strides[0] * length, *view.strides))
    )


def _mask_tiling(transfer: Transfer, backend: Backend) -> Tiling:
    assert transfer.mask is not None
    split = 1 + max((axis for axis, stride in enumerate(transfer.mask.view.strides) if stride), default=0)
    rows, columns = tuple(range(split)), tuple(range(split, transfer.rank))
    rule, count = backend.masked, lanes(transfer)
    elements = threads(backend, rule) * rule.depth
    width = covering_width(transfer.count(columns), backend.warp_size * count, elements)
    return Tiling(rows, columns, elements // width, width, rule.warps)


def plan_runs(plan: Plan, transfer: Transfer) -> None:
    assert transfer.runs is not None
    ends, number, least = transfer.runs
    views, numbers = {"ends": ends, "least": least}, {"runs": number, "first_step": power_below(number)}
    plan.steps.append(Launch("runs", "runs", *flat_scalars(transfer, plan.backend), views, numbers))
