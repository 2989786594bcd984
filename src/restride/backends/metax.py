"""MetaX GPUs under MACA, whose Triton may be as old as 3.0."""

import shutil

import torch

from restride.backends.nvidia import has_cuda_device, is_imitation
from restride.backends.profile import ATOMIC_TYPES, Backend, Preferences, Tile, on_chip


def is_own_torch() -> bool:
    return "metax" in str(torch.__version__).lower()


PROFILE = Backend(
    name="metax",
    is_present=lambda: (is_own_torch() or shutil.which("mx-smi") is not None) and has_cuda_device(),
    fit=lambda backend, device: on_chip(backend, device) if is_own_torch() or is_imitation(device) else None,
    max_warps=16,  # eight of 64
    max_programs=65_536,
    atomic_types=ATOMIC_TYPES,
    float64=True,
    preferences=Preferences(row_block=4096, gather_tiles=Tile(warps=8, depth=8)),
).with_warp_size(64)
