"""`Backend`: all that restride knows about a kind of device. The defaults assume as little of it as they can."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from math import ceil, sqrt
from typing import Any, NamedTuple, Protocol, cast

import torch

from restride.backends.extension import Kernel, Work
from restride.ir.arithmetic import is_power

KIB, MIB = 1 << 10, 1 << 20
ATOMIC_TYPES = frozenset({"float32", "float64", "int32", "int64"})  # shorter ones are added as these


class Tile(NamedTuple):
    """How much work one program takes."""

    warps: int
    depth: int  # independent accesses that each thread keeps in flight


class RowTiles(NamedTuple):
    """Tiles of a few rows by many columns."""

    rows: int
    doubled_from: int  # a call with so many rows takes twice as many at a time
    columns: int  # at most
    warps: int


class Driver(Hashable, Protocol):
    """The vendor's own, with which kernels are loaded and launched without Triton. Devices are given by number."""

    @property
    def functions(self) -> Sequence[Any]:
        """The C functions that `Driver` in job.h lists."""

    def target(self, device: int) -> tuple[str, int, int]:
        """The fields of Triton's `GPUTarget`."""

    def load(self, binary: bytes, name: str, shared_bytes: int, device: int) -> int:
        """Gives the function's handle, which is valid for good."""

    def launch(self, function: int, grid: tuple[int, int, int], device: int, arguments: Sequence[int]) -> None:
        """On the current stream. `grid` is the programs, and each one's threads and shared bytes."""


class Hardware(NamedTuple):
    """What the rules take for granted about the chip, beside its public limits."""

    processors: int = 132  # the multiprocessors that the other numbers are for
    busy_programs: int = 512  # enough to occupy them all
    cache_partitions: int = 1  # of `cache_bytes` each; each keeps its own copy of what all processors read
    line_bytes: int = 128
    sector_bytes: int = 32  # the least that moves to or from memory
    vector_atomic_types: frozenset[str] = frozenset()
    shared_bytes: int = 64 * KIB  # of each processor


class Toolchain(NamedTuple):
    """The vendor's Triton and driver."""

    driver: Driver | None = None
    compile_environment: Mapping[str, str] = {}  # variables that its Triton must see
    chained_loops: bool = False  # a tile may go straight from one `while` into the next, on which Triton 3.0 aborts
    inline_ptx: bool = False  # see Note [Inline PTX]


class Tiles(NamedTuple):
    """The tile rules that `restride tune` leaves alone, by the schedule that follows each."""

    scatters: Tile = Tile(warps=4, depth=4)  # flat stores and atomics, whose addresses take more registers
    batched_concat: Tile = Tile(warps=2, depth=16)  # deep, since each program must first search a table
    interleaved_concat: Tile = Tile(warps=4, depth=16)  # the same
    unaligned: Tile = Tile(warps=2, depth=32)  # `warps` is the most
    unaligned_columns: int = 8  # that each thread takes
    compact: Tile = Tile(warps=2, depth=16)  # few warps, since the scan of the mask crosses them
    mask_count: Tile = Tile(warps=4, depth=64)  # fewer than 2**15 elements
    mask_scan: Tile = Tile(warps=16, depth=8)  # large, since its one program works alone
    segmented_scan: Tile = Tile(warps=4, depth=16)  # `warps` is the least; a long fiber takes more
    block_sort: Tile = Tile(warps=2, depth=8)  # the same
    radix: Tile = Tile(warps=4, depth=8)  # Triton 3.0 takes minutes to compile a sort that is four times as deep
    counting: Tile = Tile(warps=8, depth=16)  # a radix sort with counters in shared memory
    gathered: Tile = Tile(warps=2, depth=4)  # a segmented reduce whose entries look their rows up
    index_scan: Tile = Tile(warps=4, depth=4)  # `depth` is the duplicates that a lane loads at once
    chunk_length: int = 32  # entries of one segment that a program combines before others must help; at least so many
    chunk_depth: int = 8  # a chunk is never ragged, so its loop can run deeper than a segment's
    max_digit_bits: int = 11  # per pass of the radix sort
    samples: int = 1024  # entries that are drawn to find the target's hot lines
    table_depth: int = 8  # entries that a lane loads before it adds them to a table
    max_streams: int = 256  # stretches of a scatter that are worked on at once


class Thresholds(NamedTuple):
    """Where one schedule overtakes another, or PyTorch."""

    # Where `min_bytes` and its kin are the fast path's, these are for the calls that Python has to serve.
    min_python_bytes: int = 0
    min_python_bytes_per_input: int = 0
    max_unaligned_bytes: int = 2  # wider elements leave time to work out each one's address
    min_stack_bytes: int = 8 * MIB  # a smaller stack of single columns does not repay a kernel for its own width
    max_index_scan_entries: int = 2048  # an index that every program can afford to read whole
    max_index_scan_programs: int = 4096  # past this, all those readings take longer than a sort
    max_pairwise_length: int = 8  # comparing every pair of entries on the axis is quadratic
    max_pairs: int = 2**24  # a call with fewer may have a longer axis
    max_rank_sort_entries: int = 8192  # a rank sort is quadratic, but takes one launch
    max_sorted_fiber: int = 4096  # entries that one program can sort
    block_sort_length: int = 512  # of a longer fiber; more would take longer to sort than they save
    min_block_sort_entries: int = 2**19  # a smaller call does not repay the seconds that such a kernel takes to compile
    min_merged_fiber: int = 8192  # but a sum along so long a fiber does, since its ids may all be one
    max_table_bytes: int = 32 * KIB  # of a warp's own bins, in shared memory
    min_table_fiber: int = 128  # entries that repay a program of their own
    min_padded_reuse: int = 6  # times that a row of odd width is gathered, from which an aligned copy pays
    min_queue_length: int = 4096  # fewer accesses to one cache line are over before they could be spread
    max_queued_lines: int = 512  # more lines keep every slice of the cache busy, whatever the ids are
    min_sorted_row_bytes: int = 256  # narrower rows cost less to add atomically than to sort
    min_sorted_bytes: int = 128 * MIB  # and so do smaller calls; from here the sort's launches are hidden


class Preferences(NamedTuple):
    """Other ways to cut the work, for the chips that prefer them."""

    row_block: int = 0  # a program for each row that is gathered, which loops over blocks of at most so many elements
    gather_tiles: Tile | None = None  # other gathers in tiles of rows by ids
    atomic_tiles: RowTiles | None = None  # rows are added atomically, however large the call
    persistent_block: int = 0  # a flat move is cut into `busy_programs` blocks, of at most so many elements


GROUPS = ("hardware", "toolchain", "tiles", "thresholds", "preferences")


def torch_guard(device: torch.device) -> AbstractContextManager[Any]:
    return cast(AbstractContextManager[Any], torch.get_device_module(device).device(device))


def triton_stream(device: int) -> int:
    from triton.runtime import driver

    return cast(int, driver.active.get_current_stream(device))


# Compared by identity, which makes one a cheap part of every plan's key.
@dataclass(frozen=True, eq=False, kw_only=True)
class Backend:
    name: str

    # The device.
    is_present: Callable[[], bool] = lambda: False  # must not start the driver
    fit: Callable[["Backend", torch.device], "Backend | None"] = lambda backend, _: backend  # None: not one of ours
    device_type: str = "cuda"
    dispatch_key: str = "CUDA"
    guard: Callable[[torch.device], AbstractContextManager[Any]] = torch_guard
    stream: Callable[[int], int] | None = None  # the current one's handle; without it, Triton's ordinary launch is used

    # Limits.
    warp_size: int = 32
    max_warps: int = 4
    max_programs: int = 65_535  # per launch; past it, each program loops over several tiles
    max_tile: int = 16_384  # elements
    max_pointer_inputs: int = 8  # of a concat, to one launch; each costs an element a compare and a select
    cache_bytes: int = 4 * MIB  # what stays in the last-level cache while other data streams past it

    # Abilities.
    atomic_types: frozenset[str] = frozenset()  # that can be added atomically; the integers also have a maximum
    float64: bool = False  # arithmetic on it; any back end moves it
    gather_bytes: int = 0  # what a program may hold on chip for `tl.gather`; 0 without it
    pointer_tables: bool = False  # a kernel may follow addresses that it loads from memory
    device_asserts: bool = False  # without them the host checks each index, and waits to do so

    # What `restride tune` finds. Tiles are for warps of 32; docs/backends.md says where the defaults come from.
    vectors: Tile = Tile(warps=4, depth=2)  # flat moves in 16-byte accesses
    scalars: Tile = Tile(warps=4, depth=8)  # flat moves an element at a time
    gathers: Tile = Tile(warps=8, depth=4)  # the same, where each has an id of its own
    rows: Tile = Tile(warps=4, depth=2)  # as for `vectors`
    transposing: Tile = Tile(warps=8, depth=8)  # so large that both sides are whole lines
    staged: Tile = Tile(warps=4, depth=16)  # through shared memory; `warps` is the least, and a long row takes more
    segments: Tile = Tile(warps=2, depth=2)  # deeper, and 16-bit rows run short of registers
    min_bytes: int = 32 * MIB  # moves in about the time that the host spends on a served call
    min_bytes_per_input: int = 8 * MIB  # the same for each input of a concat

    # Kernels of the back end's own.
    schedules: Mapping[str, Callable[[Work], Kernel | None]] = field(default_factory=dict)  # asked first, in order
    operators: Mapping[str, Callable[..., object]] = field(default_factory=dict)  # in place of restride's kernels

    # All above is public. These groups may change.
    hardware: Hardware = Hardware()
    toolchain: Toolchain = Toolchain()
    tiles: Tiles = Tiles()
    thresholds: Thresholds = Thresholds()
    preferences: Preferences = Preferences()

    def __post_init__(self) -> None:
        if not self.name.isidentifier() or self.name != self.name.lower():
            raise ValueError(f"a back end's name must be one lower-case word, not {self.name!r}")
        powers = {name: getattr(self, name) for name in ("warp_size", "max_warps", "max_tile")}
        powers |= {name: getattr(self.preferences, name) or 1 for name in ("row_block", "persistent_block")}
        for name, tile in self.tile_rules.items():
            powers |= {f"{name}.warps": tile.warps, f"{name}.depth": tile.depth}
        for name, value in powers.items():
            if not is_power(value):
                raise ValueError(f"{name} must be a power of two, not {value}")
        for name in ("max_programs", "max_pointer_inputs", "cache_bytes"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be 1 or more, not {getattr(self, name)}")
        if unknown := self.atomic_types - ATOMIC_TYPES:
            raise ValueError(f"atomic_types may hold {', '.join(sorted(ATOMIC_TYPES))}, not {min(unknown)!r}")

    @property
    def tile_rules(self) -> dict[str, Tile]:
        fields = vars(self) | self.tiles._asdict() | self.preferences._asdict()
        return {name: value for name, value in fields.items() if isinstance(value, Tile)}

    @property
    def is_interpreted(self) -> bool:
        return self.device_type == "cpu"

    def updated(self, **fields: Any) -> "Backend":
        """`dataclasses.replace`, which also takes the fields of the groups by their own names."""
        for name in GROUPS:
            group = getattr(self, name)
            if own := {key: fields.pop(key) for key in group._fields if key in fields}:
                fields[name] = group._replace(**own)
        return replace(self, **fields)

    def with_warp_size(self, size: int) -> "Backend":
        """Warps of another size, with as many threads to a program as before."""

        def warps(count: int) -> int:
            return max(count * self.warp_size // size, 1)

        tiles = {name: tile._replace(warps=warps(tile.warps)) for name, tile in self.tile_rules.items()}
        return self.updated(warp_size=size, max_warps=warps(self.max_warps), **tiles)

    def with_processors(self, count: int) -> "Backend":
        """A chip with fewer is busy sooner, and can afford less of the work that only saves launches."""
        share, thresholds = count / self.hardware.processors, self.thresholds
        return self.updated(
            processors=count,
            busy_programs=ceil(self.hardware.busy_programs * share),
            max_index_scan_programs=ceil(thresholds.max_index_scan_programs * share),
            max_pairs=ceil(thresholds.max_pairs * share),
            max_rank_sort_entries=ceil(thresholds.max_rank_sort_entries * sqrt(share)),
        )


def on_chip(backend: Backend, device: torch.device) -> Backend:
    """The profile with this chip's own warp, multiprocessors and cache, as far as torch reports them."""
    chip = torch.get_device_module(device).get_device_properties(device)
    backend = backend.with_warp_size(getattr(chip, "warp_size", 0) or backend.warp_size)
    backend = backend.with_processors(getattr(chip, "multi_processor_count", 0) or backend.hardware.processors)
    return replace(backend, cache_bytes=getattr(chip, "L2_cache_size", 0) or backend.cache_bytes)


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return "CPU, under Triton's interpreter"
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(name(device)) if name else device.type
