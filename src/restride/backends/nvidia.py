"""NVIDIA GPUs. The profile's default tile rules were measured on an H100."""

import re
from dataclasses import replace

import torch

from restride.backends.profile import ATOMIC_TYPES, KIB, MIB, Backend, Driver, Tile, device_name, triton_stream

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
    # Data that every multiprocessor reads is held once in each half of a partitioned L2.
    return replace(backend, cache_bytes=torch.cuda.get_device_properties(device).L2_cache_size // 2)


PROFILE = Backend(
    name="nvidia",
    is_present=lambda: torch.version.cuda is not None and has_cuda_device(),
    fit=fit,
    stream=triton_stream,
    driver=Driver(("libcuda.so.1", "cuLaunchKernel"), ("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream")),
    max_warps=32,
    max_programs=2**31 - 1,
    max_tile=2**20,
    cache_bytes=25 * MIB,
    atomic_types=ATOMIC_TYPES,
    vector_atomic_types=frozenset({"float32"}),
    float64=True,
    gather_bytes=64 * KIB,
    pointer_tables=True,
    device_asserts=True,
    chained_loops=True,
    gathers=Tile(warps=32, depth=4),  # a large tile finds more of a long axis in its own L1
    radix=Tile(warps=4, depth=32),
)
