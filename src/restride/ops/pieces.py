"""A concat's inputs in a few numbers, however many they are. `csrc/pieces.h` is the twin of this file.

Note [Pieces]
A formula has a fixed number of sizes, and a branch for each input would make 2**n of them. So each input is seen as a
matrix of bytes, a *piece*, with a row for each point of the axes before the joined one. Take fp32 inputs of (5, 3) and
(5, 1), the second cut from a (5, 8), and join them along axis 1. They are 12 and 4 bytes wide, their rows lie 12 and 32
bytes apart, which is their *pitch*, and they start at bytes 0 and 12 of the result's rows.

A formula gets a `Summary` of all the pieces, and the starts and pitches of the first few. A kernel that needs more
gets a table.
"""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from restride.ir.nodes import LISTED_PIECES
from restride.ir.views import VECTOR_BYTES
from restride.ops.layouts import channels_last_order, looks_channels_last
from restride.ops.operand import Operand

UNKNOWN = -1  # the excess of a first input that stands for all

MIXED, STRIDED, MATRICES = range(3)  # inputs that differ in more than a length; that do not; that are all pieces too


class Summary(NamedTuple):
    inputs: int
    nbytes: int
    kind: int = MIXED  # if so, the rest is 0
    length: int = 0  # along the joined axis, of all together
    channels_last: int = 0
    excess: int = 0  # has each bit below a vector's that any address, width or pitch has
    max_pitch: int = 0
    min_width: int = 0


class Piece(NamedTuple):
    width: int
    pitch: int
    is_matrix: bool


def summarize(inputs: Sequence[Operand], dim: int, listed: int = LISTED_PIECES) -> list[int]:
    """A `Summary`, and then so many starts, and as many pitches."""
    summary = Summary(len(inputs), sum([source.nbytes for source in inputs]))
    if not _are_alike(inputs, dim):
        return [*summary, *[0] * (2 * listed)]
    axis, (pieces, channels_last), excess = dim % inputs[0].rank, _pieces(inputs, dim), 0
    for source, piece in zip(inputs, pieces, strict=True):
        excess |= (source.excess | piece.width | piece.pitch) if piece.width else 0
    summary = summary._replace(
        kind=MATRICES if all(piece.is_matrix for piece in pieces) else STRIDED,
        length=sum(source.shape[axis] for source in inputs),
        channels_last=int(channels_last),
        excess=excess % VECTOR_BYTES,
        max_pitch=max(piece.pitch for piece in pieces),
        min_width=min(piece.width for piece in pieces),
    )
    widths, pitches, _ = zip(*(pieces + [Piece(0, 0, True)] * listed)[:listed], strict=True)
    return [*summary, 0, *accumulate(widths[:-1]), *pitches]


def parsed(numbers: Sequence[int]) -> tuple[Summary, tuple[int, ...], tuple[int, ...]]:
    """What `summarize` gave: the summary, the starts and the pitches."""
    fields = len(Summary._fields)
    middle = (fields + len(numbers)) // 2
    return Summary(*numbers[:fields]), tuple(numbers[fields:middle]), tuple(numbers[middle:])


def table(columns: int, inputs: Sequence[Operand], dim: int = 0) -> list[int]:
    """The columns after the addresses: starts, pitches, and each axis's strides in bytes. Each has a row to spare."""
    widths, pitches, _ = zip(*_pieces(inputs, dim)[0], strict=True)
    strides = ([source.strides[axis] * source.dtype.itemsize for source in inputs] for axis in range(columns - 3))
    return [0, *accumulate(widths), *chain.from_iterable((*column, 0) for column in (pitches, *strides))]


def memory_order(rank: int, channels_last: bool) -> Sequence[int]:
    return channels_last_order(rank) if channels_last else range(rank)


def _are_alike(inputs: Sequence[Operand], dim: int) -> bool:
    if not -inputs[0].rank <= dim < inputs[0].rank:
        return False
    axis = dim % inputs[0].rank
    return len({(one.dtype, one.device, one.rank, one.shape[:axis], one.shape[axis + 1 :]) for one in inputs}) == 1


def _pieces(inputs: Sequence[Operand], dim: int) -> tuple[list[Piece], bool]:
    rank, channels_last = inputs[0].rank, all(looks_channels_last(one.shape, one.strides) for one in inputs)
    order = memory_order(rank, channels_last)
    place = order.index(dim % rank)
    return [_piece(source, order[:place][::-1], order[place:][::-1]) for source in inputs], channels_last


def _piece(source: Operand, outer: Sequence[int], inner: Sequence[int]) -> Piece:
    """The axes come fastest first."""
    shape, strides, is_matrix = source.shape, source.strides, True
    if 0 in shape:
        return Piece(0, 0, True)
    width, rows, pitch = 1, 1, 0
    for axis in inner:
        is_matrix &= shape[axis] == 1 or strides[axis] == width
        width *= shape[axis]
    for axis in outer:
        pitch = strides[axis] if rows == 1 and shape[axis] > 1 else pitch
        is_matrix &= shape[axis] == 1 or strides[axis] == rows * pitch
        rows *= shape[axis]
    return Piece(width * source.dtype.itemsize, pitch * source.dtype.itemsize, is_matrix)
