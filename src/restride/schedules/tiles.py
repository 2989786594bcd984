"""Arithmetic on tiles that several schedules share."""

from restride.backends.profile import Backend, Tile
from restride.codegen import Tiling
from restride.ir.arithmetic import ceil_div, power_above
from restride.ir.nodes import AnyNode
from restride.ir.simplify import lanes, split_lanes
from restride.ir.views import VECTOR_BYTES
from restride.symbolic.tracer import smallest

LEAST_FILL = 85  # percent of a tile's columns, below which a narrower tile is tried
MIN_STREAMING = 2  # caches; a fair part of anything smaller is still there for the next operator
MAX_BLOCK_LINES = 4  # in a block of columns that is to stay in the cache; wider ones write no faster, and crowd it
MIN_REUSE = 2  # keeping a table in the cache pays only if a row is read again


def threads(backend: Backend, tile: Tile) -> int:
    return tile.warps * backend.warp_size


def flat(
    node: AnyNode, backend: Backend, scalars: Tile | None = None, max_lanes: int = VECTOR_BYTES, peeled: bool = False
) -> tuple[AnyNode, Tiling]:
    """Count all axes as one, a vector to a row: no lane idles, whatever the lengths are."""
    count, tile = min(lanes(node), max_lanes), backend.vectors
    if count == 1:
        return node, flat_scalars(node.rank, backend, scalars, peeled)
    height = threads(backend, tile) * tile.depth
    return split_lanes(node, count), Tiling(tuple(range(node.rank)), (node.rank,), height, count, tile.warps)


def flat_scalars(rank: int, backend: Backend, tile: Tile | None = None, peeled: bool = False) -> Tiling:
    """The same, an element to a row."""
    tile = tile or backend.scalars
    return Tiling(tuple(range(rank)), (), threads(backend, tile) * tile.depth, 1, tile.warps, peeled=peeled)


def fills(length: int, width: int, percent: int = LEAST_FILL) -> bool:
    """Whether so many of the lanes have work when tiles of `width` cover `length`."""
    return 100 * length >= percent * width * ceil_div(length, width)


def covering_width(length: int, least: int, most: int, percent: int = LEAST_FILL) -> int:
    """The widest tile, up to `most`, that wastes few lanes on `length`; it narrows no further than `least`."""
    width = smallest(power_above(length), most)
    while width > least and not fills(length, width, percent):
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


def is_streaming(passing_bytes: int, backend: Backend) -> bool:
    """What passes once, and is too large for the cache anyway, should not push out what is used again."""
    return passing_bytes > MIN_STREAMING * backend.cache_bytes
