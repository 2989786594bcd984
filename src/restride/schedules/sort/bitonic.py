"""Sorting on chip, within one program."""

import triton
import triton.language as tl

from restride.ir.arithmetic import INT32_LIMIT

MAX_ENTRIES = INT32_LIMIT - 2**16  # of any sort: positions are int32, and a loop may overshoot the last one
# With eight, Triton 3.6 compiles `exchange` wrongly: it takes the last bit of a warp's number for the middle one.
MAX_SORTING_WARPS = 4


@triton.jit
def sort_rows(tile: tl.tensor, bits: tl.constexpr, threads: tl.constexpr) -> tl.tensor:
    """A bitonic sort of rows of 2**bits integers, which were dealt to `threads` threads in turn.

    Most exchanges are between near neighbours in the result. So those are the elements that one thread holds,
    which takes half the instructions of `tl.sort`.
    """
    turns: tl.constexpr = tile.shape[1] // threads if tile.shape[1] > threads else 1
    dealt = tl.arange(0, tile.shape[1])[None, :]
    place = dealt % threads * turns + dealt // threads
    for phase in tl.static_range(1, bits + 1):
        descending = 0 - ((place >> phase) & 1)  # complemented, such stretches ascend like the others
        tile ^= descending
        for bit in tl.static_range(phase - 1, -1, -1):
            tile = exchange(tile, (threads << bit) if (1 << bit) < turns else (1 << bit) // turns)
        tile ^= descending
    by_turn = tl.reshape(tile, (tile.shape[0], turns, tile.shape[1] // turns))
    return tl.reshape(tl.permute(by_turn, (0, 2, 1)), tile.shape)


@triton.jit
def exchange(tile: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """Put in order each two elements that lie `distance` apart.

    None of the reshaping moves data. With more than one axis beside the pairs', a sum across warps would
    lay its shared memory out so that all of a warp's accesses fall in one or two banks.
    """
    groups: tl.constexpr = tile.numel // (2 * distance)
    pairs = tl.reshape(tl.permute(tl.reshape(tile, (groups, 2, distance)), (1, 0, 2)), (2, groups * distance))
    other = tl.sum(pairs, 0, keep_dims=True) - pairs
    pairs = tl.where(tl.arange(0, 2)[:, None] == 1, tl.maximum(pairs, other), tl.minimum(pairs, other))
    return tl.reshape(tl.permute(tl.reshape(pairs, (2, groups, distance)), (1, 0, 2)), tile.shape)
