"""Load a tile and store it. Most schedules of moves are these four kernels, and differ only in the tile's shape.

`flat_move` suits any move. It counts all axes as one, so no lane idles: a (5, 7) copy in tiles of 16 takes elements
0-15, 16-31 and 32-34, and finds each one's coordinates by a multiplication that stands for a division by 7.
"""

from math import prod

import triton
import triton.language as tl

from restride.backends.profile import Backend
from restride.codegen import Array, Coordinates, Ids, Step, Tiling, WindowAxis, kernel
from restride.codegen.helpers import is_below
from restride.ir.nodes import Copy, Fill, Gather, Move, Node, Stack
from restride.schedules.tiles import flat, is_streaming


def flat_move(node: Move, backend: Backend) -> Step:
    step = move_step("flat_move", *flat(node, backend, peeled=True), backend)
    return step.given(SCATTERED=lie_apart(node, backend))


def lie_apart(node: Node, backend: Backend) -> bool:
    """Whether neighbours share no sector of a source. Each thread then does better with one than with a vector."""
    return any(view.strides[-1] * view.dtype.size >= backend.hardware.sector_bytes for view in node.views("source"))


def move_step(name: str, node: Move, tiling: Tiling, backend: Backend) -> Step:
    step = Step({Fill: fill, Copy: copy, Gather: gather, Stack: stack}[type(node)], node, tiling, alias=name)
    if isinstance(node, Gather):
        return step.given(STREAMING=is_streaming(prod(node.shape) * node.target.dtype.size, backend))
    return step


@kernel
def fill(tile: Coordinates, target: Array, scalar: tl.tensor) -> None:
    row, column = tile.rows(), tile.columns()
    target.store(row, column, scalar, tile.mask(row, column))


@kernel
def copy(
    tile: Coordinates,
    target: Array,
    source: Array,
    base: Array | None,
    windows: tuple[WindowAxis, ...],
    scalar: tl.tensor | None,
    SCATTERED: tl.constexpr,
) -> None:
    row, column = tile.rows(SCATTERED), tile.columns()
    # A mask made before the coordinates costs some transposes of bytes 13%, by how the compiler then orders them.
    readable = tile.mask(row, column) if windows else None
    for window in windows:
        position = tile.coordinate(window.axis, row, column)
        if window.mode == "reversed":
            position = window.length - 1 - position
        elif window.mode == "constant":
            position -= window.start
            readable &= is_below(position, window.length)
        else:
            position = wrapped(position - window.start, window.length, window.mode)
        source = source.at(position, window.axis)
    values = source.load(row, column, readable, None if scalar is None else scalar.to(source.type))
    if base is not None:
        values = tl.where(readable, values, base.load(row, column, tile.mask(row, column) ^ readable))
    if windows and windows[-1].per_word > 1:
        values = reverse_word(values, windows[-1].per_word, 8 * source.dtype.size // windows[-1].per_word)
    target.store(row, column, values, tile.mask(row, column), of=source.dtype)


@kernel
def gather(
    tile: Coordinates, target: Array, source: Array, index: Ids, SCATTERED: tl.constexpr, STREAMING: tl.constexpr
) -> None:
    row, column = tile.rows(SCATTERED), tile.columns()
    mask = tile.mask(row, column)
    ids, _ = index.load(row, column)
    values = source.at(ids).load(row, column, mask)
    target.store(row, column, values, mask, of=source.dtype, streaming=STREAMING)


@kernel
def stack(tile: Coordinates, target: Array, sources: tuple[Array, ...], SCATTERED: tl.constexpr) -> None:
    row, column = tile.rows(SCATTERED), tile.columns()
    mask = tile.mask(row, column)
    position, chosen = tile.coordinate(tile.axis, row, column), sources[0] + 0
    for n in tl.static_range(1, len(sources)):
        chosen = tl.where(position == n, sources[n], chosen)
    values = sources[0].load_from(chosen + sources[0].offset(row, column), mask)
    target.store(row, column, values, mask, of=sources[0].dtype)


@triton.jit
def wrapped(position: tl.tensor, length: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """The place inside the source that padding shows at `position`."""
    if MODE == "reflect":
        inside = length - 1 - tl.abs(length - 1 - tl.abs(position))
    elif MODE == "replicate":
        inside = tl.minimum(tl.maximum(position, 0), length - 1)
    else:
        inside = tl.where(position < 0, position + length, tl.where(position < length, position, position - length))
    return inside


@triton.jit
def reverse_word(words: tl.tensor, count: tl.constexpr, bits: tl.constexpr) -> tl.tensor:
    """The `count` elements of each word in the other order. The compiler makes byte permutations of it."""
    result = tl.zeros_like(words)
    for place in tl.static_range(count):
        result |= ((words >> (place * bits)) & ((1 << bits) - 1)) << ((count - 1 - place) * bits)
    return result
