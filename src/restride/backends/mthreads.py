"""Moore Threads GPUs under MUSA. Older chips have warps of 128."""

import importlib
import importlib.util

import torch

from restride.backends.profile import Backend, RowTiles, on_chip


def is_present() -> bool:
    if not hasattr(torch, "musa") and importlib.util.find_spec("torch_musa"):
        importlib.import_module("torch_musa")
    return hasattr(torch, "musa") and torch.musa.device_count() > 0


PROFILE = Backend(
    name="mthreads",
    is_present=is_present,
    fit=on_chip,
    device_type="musa",
    dispatch_key="PrivateUse1",
    max_warps=8,
    max_programs=2**31 - 1,
    max_tile=32_768,
    atomic_types=frozenset({"float32", "int32", "int64"}),
    atomic_tiles=RowTiles(rows=4, doubled_from=4096, columns=4096, warps=4),
)
