"""`Backend`: all that the engine knows about a kind of device."""

from dataclasses import dataclass
from typing import NamedTuple


class Tile(NamedTuple):
    """How much work one program takes."""

    warps: int
    depth: int  # independent accesses that each thread keeps in flight


class Driver(NamedTuple):
    """The library and the name of two C functions, with which the gate launches kernels by itself."""

    launch: tuple[str, str]  # takes what `Driver` in replay.h says
    current_stream: tuple[str, str]


@dataclass(frozen=True)
class Backend:
    name: str
    device_type: str
    dispatch_key: str
    driver: Driver | None

    # Limits.
    warp_size: int
    max_warps: int
    max_programs: int  # per launch; past it, each program loops over several tiles
    busy_programs: int  # enough to occupy every multiprocessor
    max_pointer_inputs: int  # inputs of a join that one launch takes as arguments
    cache_bytes: int  # what stays in the last-level cache while other data streams past it
    line_bytes: int
    sector_bytes: int  # the least that moves to or from memory
    stage_bytes: int  # what a program may hold on chip to look up or scan; 0 without `tl.gather`

    # Abilities.
    pointer_tables: bool  # a kernel may follow addresses that it loads from memory
    atomic_types: frozenset[str]  # that can be added atomically; the integers among them also have a maximum
    vector_atomic_types: frozenset[str]

    # Tile rules.
    vectors: Tile  # flat walks in 16-byte accesses
    scalars: Tile  # flat walks an element at a time
    gathers: Tile  # the same, where each has an id of its own
    table_scalars: Tile  # or where each program must first search a table
    rows: Tile
    transposing: Tile
    staged: Tile  # `warps` is the least; a long row takes more
    unaligned: Tile  # `warps` is the most
    unaligned_columns: int  # that each thread takes
    interleaved: Tile
    masked: Tile
    tally: Tile  # fewer than 2**15 elements
    totals: Tile
    scanned: Tile  # as for `staged`
    lines: Tile  # the same
    radix: Tile  # `depth` is the most; a short index takes less
    segments: Tile
    owners: Tile
    chunk_length: int  # entries of one target that a program combines before others must help; at least so many
    chunk_depth: int
    max_digit_bits: int  # per pass of the radix sort
    samples: int  # entries that are drawn to find the target's busy places
    max_streams: int  # stretches of a walk that are worked on at once

    # Where one schedule overtakes another.
    max_unaligned_bytes: int  # wider elements leave time to work out each one's address
    max_join_launches: int  # more than this, and a table is cheaper
    max_owner_entries: int  # an index that every program can afford to read whole
    max_owner_programs: int
    max_pairwise_length: int  # comparing every pair of entries on the axis is quadratic
    max_pairs: int  # a call with fewer may have a longer axis
    max_counted_entries: int  # sorting by counting is quadratic, but takes one launch
    max_sorted_line: int  # entries that one program can sort
    piece_length: int  # of a longer line; more would take longer to sort than they save
    min_line_entries: int  # a smaller call does not repay the seconds that such a program takes to compile
    min_queue_length: int  # fewer accesses to one line of memory are over before they could be spread
    max_queued_lines: int  # more lines keep every slice of the cache busy, whatever the ids are
    min_sorted_row_bytes: int  # narrower rows cost less to add atomically than to sort
    min_sorted_bytes: int  # and so do smaller calls

    # Calls that the drop-in leaves to PyTorch, which spends less host time on them.
    min_bytes: int
    min_bytes_per_input: int
