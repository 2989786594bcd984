"""AMD GPUs under ROCm. CDNA has warps of 64, and RDNA of 32."""

import torch

from restride.backends.nvidia import has_cuda_device
from restride.backends.profile import (
    ATOMIC_TYPES,
    KIB,
    Backend,
    Hardware,
    Tile,
    Tiles,
    Toolchain,
    on_chip,
    triton_stream,
)

PROFILE = Backend(
    name="amd",
    is_present=lambda: torch.version.hip is not None and has_cuda_device(),
    fit=on_chip,
    stream=triton_stream,
    max_warps=32,  # 1,024 threads
    max_programs=2**22 - 1,  # a launch counts its threads in 32 bits
    max_tile=2**20,
    atomic_types=ATOMIC_TYPES,
    float64=True,
    gather_bytes=32 * KIB,  # half of a workgroup's 64, since changes of layout need room too
    pointer_tables=True,
    device_asserts=True,
    hardware=Hardware(sector_bytes=64),
    toolchain=Toolchain(chained_loops=True),
    tiles=Tiles(radix=Tile(warps=4, depth=32)),
).with_warp_size(64)
