"""Tilings that several schedules share."""

from restride.backends.profile import Backend, Tile
from restride.ir.arithmetic import ceil_div, power_above
from restride.ir.simplify import lanes, split_lanes
from restride.ir.transfer import Transfer
from restride.planner.plan import Tiling

LEAST_FILL = 0.85  # of a tile's columns, below which a narrower tile is tried


def threads(backend: Backend, tile: Tile) -> int:
    return tile.warps * backend.warp_size


def flat(transfer: Transfer, backend: Backend, scalars: Tile | None = None) -> tuple[Transfer, Tiling]:
    """Walk all axes as one, a vector to a row: no lane idles, whatever the lengths are."""
    count, tile = lanes(transfer), backend.vectors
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


def fill(length: int, width: int) -> float:
    """The share of lanes that have work when tiles of `width` cover `length`."""
    return length / (ceil_div(length, width) * width)


def covering_width(length: int, least: int, most: int) -> int:
    """The widest tile, up to `most`, that wastes few lanes on `length`; it narrows no further than `least`."""
    width = min(power_above(length), most)
    while width > least and fill(length, width) < LEAST_FILL:
        width //= 2
    return width


def staging_capacity(backend: Backend, tile: Tile, size: int) -> int:
    """The most elements of `size` bytes that one program can hold."""
    return min(backend.stage_bytes // size, backend.max_warps * backend.warp_size * tile.depth)


def staging_warps(backend: Backend, tile: Tile, elements: int) -> int:
    """Warps for a tile whose size the data dictates."""
    return min(max(elements // (tile.depth * backend.warp_size), tile.warps), backend.max_warps)


def fastest_axis(strides: tuple[int, ...]) -> int:
    """The axis along which neighbours lie closest in memory; the last one wins a tie."""
    moving = [axis for axis, stride in enumerate(strides) if stride]
    return min(reversed(moving), key=strides.__getitem__, default=len(strides) - 1)
