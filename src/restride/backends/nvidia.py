"""NVIDIA GPUs. The profile's default tile rules were measured on an H100 or an H200."""

import re
from typing import Any

import torch

from restride.backends.cuda import CudaDriver
from restride.backends.profile import (
    ATOMIC_TYPES,
    KIB,
    MIB,
    Backend,
    Hardware,
    Thresholds,
    Tile,
    Tiles,
    Toolchain,
    device_name,
    triton_stream,
)
from restride.ir.arithmetic import power_below

BRANDS = re.compile("nvidia|tesla|quadro|geforce|titan|grid", re.IGNORECASE)


def has_cuda_device() -> bool:
    # `is_available` would start the driver, after which a program can neither choose its devices nor fork.
    return torch.cuda.device_count() > 0


def is_genuine(device: torch.device) -> bool:
    """Several vendors' builds of torch call their devices "cuda"."""
    return bool(BRANDS.search(device_name(device)))


def is_imitation(device: torch.device) -> bool:
    """For a vendor that was guessed from a tool, which may also lie on a machine with another's card."""
    return not (is_genuine(device) or torch.version.hip)


def fit(backend: Backend, device: torch.device) -> Backend | None:
    if not is_genuine(device):
        return None
    return on_card(backend, torch.cuda.get_device_properties(device))


def on_card(backend: Backend, card: Any) -> Backend:
    """`card` is as torch describes one."""
    partitions = 2 if (card.major, card.minor) == (8, 0) or card.major in (9, 10) else 1  # the A100 and its heirs
    shared_bytes = getattr(card, "shared_memory_per_block_optin", 64 * KIB)
    # Where a multiprocessor holds 1,536 threads, programs of 1,024 would leave a third of it idle.
    halves = getattr(card, "max_threads_per_multi_processor", 0) % (backend.gathers.warps * backend.warp_size) > 0
    return backend.with_processors(card.multi_processor_count).updated(
        cache_bytes=card.L2_cache_size // partitions,
        cache_partitions=partitions,
        shared_bytes=shared_bytes,
        vector_atomic_types=backend.hardware.vector_atomic_types if card.major >= 9 else frozenset(),
        gather_bytes=min(backend.gather_bytes, power_below(shared_bytes // 2)),  # changes of layout need room too
        gathers=backend.gathers._replace(warps=backend.gathers.warps // 2) if halves else backend.gathers,
    )


PROFILE = Backend(
    name="nvidia",
    is_present=lambda: torch.version.cuda is not None and has_cuda_device(),
    fit=fit,
    stream=triton_stream,
    max_warps=32,
    max_programs=2**31 - 1,
    max_tile=2**20,
    cache_bytes=25 * MIB,
    atomic_types=ATOMIC_TYPES,
    float64=True,
    gather_bytes=64 * KIB,
    pointer_tables=True,
    device_asserts=True,
    gathers=Tile(warps=32, depth=4),  # a large tile finds more of a long axis in its own L1
    min_bytes=MIB,
    min_bytes_per_input=0,
    hardware=Hardware(cache_partitions=2, vector_atomic_types=frozenset({"float32"}), shared_bytes=227 * KIB),
    toolchain=Toolchain(CudaDriver(), chained_loops=True, inline_ptx=True),
    tiles=Tiles(radix=Tile(warps=4, depth=32)),
    thresholds=Thresholds(min_python_bytes=32 * MIB, min_python_bytes_per_input=8 * MIB),
)
