"""Tilings that several schedules share."""

from restride.backends.profile import Backend, Tile
from restride.ir.arithmetic import INT32_LIMIT, ceil_div, power_above
from restride.ir.simplify import lanes, split_lanes
from restride.ir.transfer import VECTOR_BYTES, Transfer
from restride.planner.plan import Tiling

LEAST_FILL = 0.85  # of a tile's columns, below which a narrower tile is tried
MAX_ENTRIES = INT32_LIMIT - 2**16  # of a sort: positions are int32, and a loop may overshoot the last one
# With eight, Triton 3.6 compiles `exchange` wrongly: it takes the last bit of a warp's number for the middle one.
MAX_SORTING_WARPS = 4


def threads(backend: Backend, tile: Tile) -> int:
    return tile.warps * backend.warp_size


def flat(
    transfer: Transfer, backend: Backend, scalars: Tile | None = None, max_lanes: int = VECTOR_BYTES
) -> tuple[Transfer, Tiling]:
    """Walk all axes as one, a vector to a row: no lane idles, whatever the lengths are."""
    count, tile = min(lanes(transfer), max_lanes), backend.vectors
    if count == 1:
        return flat_scalars(transfer, backend, scalars)
    height = threads(backend, tile) * tile.depth
    return split_lanes(transfer, count), Tiling(
        tuple(range(transfer.rank)), (transfer.rank,), height, count, tile.warps
    )


def flat_scalars(transfer: Transfer, backend: Backend, tile: Tile | None = None) -> tuple[Transfer, Tiling]:
    """The same, an element to a row."""
    tile = tile or backend.scalars
    return transfer, Tiling(tuple(range(transfer.rank)), (), threads(backend, tile) * tile.depth, 1, tile.warps)


def crossed(transfer: Transfer, backend: Backend) -> Tiling | None:
    """For narrow elements that fit no vectors, where working out each address would take longer than the move.

    A thread takes several rows by several columns, and works out each of those once. The columns are as many axes
    as leave enough rows, since a long side wastes no lanes.
    """
    if lanes(transfer) > 1 or transfer.target.dtype.size > backend.max_unaligned_bytes or transfer.spans:
        return None
    rule, per_warp = backend.unaligned, backend.warp_size * backend.unaligned_columns
    indexed = [axis for axis in range(transfer.rank) if transfer.index_varies(axis) or axis == transfer.axis]
    for split in range(max(indexed, default=0) + 1, transfer.rank):
        rows, columns = tuple(range(split)), tuple(range(split, transfer.rank))
        down, across = transfer.count(rows), transfer.count(columns)
        width = covering_width(across, 2 * backend.warp_size, rule.warps * per_warp)
        height = threads(backend, rule) * rule.depth // width
        if min(fill(down, height), fill(across, width)) >= LEAST_FILL and width >= backend.warp_size:
            # Moving a few elements twice is cheaper than a mask for each, unless the columns end with a vector.
            ragged = across > width and across * transfer.target.dtype.size % VECTOR_BYTES != 0
            flush = ("row",) * (down >= height) + ("column",) * ragged
            return Tiling(rows, columns, height, width, max(width // per_warp, 1), flush=flush)
    return None


def fill(length: int, width: int) -> float:
    """The share of lanes that have work when tiles of `width` cover `length`."""
    return length / (ceil_div(length, width) * width)


def covering_width(length: int, least: int, most: int, least_fill: float = LEAST_FILL) -> int:
    """The widest tile, up to `most`, that wastes few lanes on `length`; it narrows no further than `least`."""
    width = min(power_above(length), most)
    while width > least and fill(length, width) < least_fill:
        width //= 2
    return width


def staging_capacity(backend: Backend, tile: Tile, size: int) -> int:
    """The most elements of `size` bytes that one program can hold."""
    return min(backend.gather_bytes // size, backend.max_warps * backend.warp_size * tile.depth)


def staging_warps(backend: Backend, tile: Tile, elements: int) -> int:
    """Warps for a tile whose size the data dictates."""
    return min(max(elements // (tile.depth * backend.warp_size), tile.warps), backend.max_warps)


def fastest_axis(strides: tuple[int, ...]) -> int:
    """The axis along which neighbours lie closest in memory; the last one wins a tie."""
    moving = [axis for axis, stride in enumerate(strides) if stride]
    return min(reversed(moving), key=strides.__getitem__, default=len(strides) - 1)
