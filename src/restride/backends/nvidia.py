"""NVIDIA GPUs. The tile rules were measured on an H100."""

from dataclasses import replace

import torch

from restride.backends.profile import Backend, Driver, Tile

KIB, MIB = 1 << 10, 1 << 20

PROFILE = Backend(
    name="nvidia",
    device_type="cuda",
    dispatch_key="CUDA",
    driver=Driver(("libcuda.so.1", "cuLaunchKernel"), ("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream")),
    warp_size=32,
    max_warps=32,
    max_programs=2**31 - 1,
    busy_programs=512,
    max_pointer_inputs=8,  # each costs every element a compare and a select
    cache_bytes=25 * MIB,
    line_bytes=128,
    sector_bytes=32,
    stage_bytes=64 * KIB,
    pointer_tables=True,
    atomic_types=frozenset({"float32", "float64", "int32", "int64"}),
    vector_atomic_types=frozenset({"float32"}),
    vectors=Tile(warps=4, depth=2),
    scalars=Tile(warps=4, depth=8),
    gathers=Tile(warps=8, depth=4),
    table_scalars=Tile(warps=2, depth=16),
    rows=Tile(warps=4, depth=2),
    transposing=Tile(warps=8, depth=8),
    staged=Tile(warps=4, depth=16),
    unaligned=Tile(warps=2, depth=32),
    unaligned_columns=8,
    interleaved=Tile(warps=4, depth=16),
    masked=Tile(warps=2, depth=16),
    tally=Tile(warps=4, depth=64),
    totals=Tile(warps=16, depth=8),
    scanned=Tile(warps=4, depth=16),
    lines=Tile(warps=2, depth=8),
    radix=Tile(warps=4, depth=32),
    segments=Tile(warps=2, depth=2),  # deeper, and 16-bit rows run short of registers
    owners=Tile(warps=4, depth=4),
    chunk_length=32,
    chunk_depth=8,
    max_digit_bits=11,
    samples=1024,
    max_streams=256,
    max_unaligned_bytes=2,
    max_join_launches=4,
    max_owner_entries=2048,
    max_owner_programs=4096,
    max_pairwise_length=8,
    max_pairs=2**24,
    max_counted_entries=8192,
    max_sorted_line=4096,
    piece_length=1024,
    min_line_entries=2**19,
    min_queue_length=4096,
    max_queued_lines=512,
    min_sorted_row_bytes=256,
    min_sorted_bytes=128 * MIB,  # here both take the device as long, and the sort's launches are hidden
    min_bytes=32 * MIB,  # moves in about the time that the host spends on a served call
    min_bytes_per_input=4 * MIB,
)


def is_present() -> bool:
    # `is_available` would start the driver, after which a program can neither choose its devices nor fork.
    return torch.version.cuda is not None and torch.cuda.device_count() > 0


def fitted(device: torch.device) -> Backend:
    """The profile, with this chip's own cache size."""
    # Data that every multiprocessor reads is held once in each half of a partitioned L2.
    return replace(PROFILE, cache_bytes=torch.cuda.get_device_properties(device).L2_cache_size // 2)
