"""Schedules that only a back end that asks for them gets: simple cuts of the work, and kernels of its own."""

from restride.backends.extension import Array, Work
from restride.backends.profile import Backend
from restride.errors import BadSetting
from restride.ir.arithmetic import ceil_div, power_above
from restride.ir.dtypes import accumulator
from restride.ir.reduction import SUM
from restride.ir.transfer import VECTOR_BYTES, Transfer
from restride.planner.plan import Launch, Tiling
from restride.planner.tiles import covering_width, flat, threads
from restride.planner.transposes import transposing

MIN_TILED_COLUMNS = 16  # a few shorter rows would not give one warp its work


def whole_rows(transfer: Transfer, backend: Backend) -> Launch | None:
    """A program for each row that is looked up."""
    last = transfer.rank - 1
    if not (backend.row_block and transfer.indices) or not _has_rows(transfer) or transfer.source.strides[last] != 1:
        return None
    width = min(power_above(transfer.shape[last]), backend.row_block)
    warps = max(width * transfer.target.dtype.size // (VECTOR_BYTES * backend.warp_size), 1)
    return Launch("whole_rows", "whole_rows", transfer, Tiling(tuple(range(last)), (last,), 1, width, warps))


def lookup_tiles(transfer: Transfer, backend: Backend) -> Launch | None:
    rule, last = backend.lookup_tiles, transfer.rank - 1
    if not (rule and transfer.indices and last):
        return None
    elements = threads(backend, rule) * rule.depth
    width = covering_width(transfer.shape[last], backend.warp_size, threads(backend, rule))
    tiling = Tiling(tuple(range(last)), (last,), elements // width, width, rule.warps)
    return Launch("tiles", "move", transfer, tiling, options={"scattered": transfer.index_varies(last)})


def wants_atomic_tiles(transfer: Transfer, backend: Backend) -> bool:
    return backend.atomic_tiles is not None and _has_rows(transfer) and transfer.shape[-1] >= MIN_TILED_COLUMNS


def atomic_tiles(transfer: Transfer, backend: Backend) -> Launch | None:
    """Atomic, since a tile's rows may have the same id as each other, or as another tile's."""
    rule, last = backend.atomic_tiles, transfer.rank - 1
    if not rule or not wants_atomic_tiles(transfer, backend):
        return None
    rows = tuple(range(last))
    height = rule.rows * (2 if transfer.count(rows) >= rule.doubled_from else 1)
    width = min(power_above(transfer.shape[last]), rule.columns)
    return Launch("atomic_tiles", "atomic_tiles", transfer, Tiling(rows, (last,), height, width, rule.warps))


def fat(transfer: Transfer, backend: Backend) -> Launch | None:
    """One block for each of a few processors. Past the largest block, they loop."""
    if not backend.fat_block or transfer.indices or transposing(transfer, backend):
        return None
    transfer, tiling = flat(transfer, backend)
    share = power_above(ceil_div(transfer.count(tiling.rows) * tiling.width, backend.busy_programs))
    block = min(max(share, backend.warp_size, tiling.width), backend.fat_block)
    warps = min(max(block // (backend.warp_size * tiling.width), 1), backend.max_warps)
    tiling = tiling._replace(height=max(block // tiling.width, 1), warps=warps)
    return Launch("fat", "move", transfer, tiling, wide=bool(transfer.spans))


def own_kernel(transfer: Transfer, backend: Backend) -> Launch | None:
    if not backend.schedules or (work := _as_work(transfer)) is None:
        return None
    for name, schedule in backend.schedules.items():
        if (kernel := schedule(work)) is None:
            continue
        if not (1 <= kernel.programs <= backend.max_programs and 1 <= kernel.warps <= backend.max_warps):
            asked = f"{kernel.programs:,} programs of {kernel.warps} warps"
            raise BadSetting(f"the schedule {name!r} asks for {asked}, which is outside {backend.name}'s limits")
        return Launch(name, "", transfer, Tiling((), (), 1, 1, kernel.warps), kernel=kernel)
    return None


def _as_work(transfer: Transfer) -> Work | None:
    """Only what a `Work` says in full, so that no schedule is handed a feature that it has never heard of."""
    if len(transfer.sources) != 1 or transfer.spans or transfer.windows or transfer.mask or transfer.runs:
        return None
    dtype = transfer.target.dtype
    if transfer.source.dtype != dtype or [index.steps for index in transfer.indices] not in ([], [(1,)]):
        return None
    if transfer.update and (transfer.update != SUM or transfer.scalar not in (None, 1) or accumulator(dtype) != dtype):
        return None
    target, source, *index = (Array(view.dtype.name, view.strides, view.alignment) for view, _ in transfer.extents)
    if not index:
        return Work("copy", transfer.shape, target, source)
    lookup = index[0], transfer.axis, transfer.bound, transfer.indices[0].wraps
    return Work("sum" if transfer.update else "lookup", transfer.shape, target, source, *lookup)


def _has_rows(transfer: Transfer) -> bool:
    """Whether one id stands for all of the last axis."""
    last = transfer.rank - 1
    return last != transfer.axis and not transfer.index_varies(last) and not transfer.is_pooled(last)
