"""Moore Threads GPUs under MUSA. Older chips have warps of 128."""

import importlib
import importlib.util

import torch

from restride.backends.profile import Backend, Preferences, RowTiles, on_chip


def is_present() -> bool:
    if not hasattr(torch, "musa") and importlib.util.find_spec("torch_musa"):
        importlib.import_module("torch_musa")
    return hasattr(torch, "musa") and torch.musa.device_count() > 0


def fit(backend: Backend, device: torch.device) -> Backend:
    """Its torch does not report the wide warps, so they are told by the capability, as its Triton does."""
    major, _ = torch.get_device_module(device).get_device_capability(device)
    backend = on_chip(backend, device)
    return backend.with_warp_size(128) if major < 3 else backend


PROFILE = Backend(
    name="mthreads",
    is_present=is_present,
    fit=fit,
    device_type="musa",
    dispatch_key="PrivateUse1",
    max_warps=8,
    max_programs=2**31 - 1,
    max_tile=32_768,
    atomic_types=frozenset({"float32", "int32", "int64"}),
    preferences=Preferences(atomic_tiles=RowTiles(rows=4, doubled_from=4096, columns=4096, warps=4)),
)
