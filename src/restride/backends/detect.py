"""Which back end serves this process, and which serves a device."""

import os
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from restride.backends import nvidia
from restride.backends.profile import Backend

# Each is a module with PROFILE, is_present() and fitted(device).
VENDORS = (nvidia,)

# Plans the calls that no device runs: those under the interpreter, and those only explained.
REFERENCE = nvidia.PROFILE

INTERPRETER = replace(
    REFERENCE,
    name="interpreter",
    device_type="cpu",
    dispatch_key="CPU",
    driver=None,
    min_bytes=0,
    min_bytes_per_input=0,
    # Each program takes milliseconds here, and these two decide how many some schedules have.
    max_owner_entries=256,
    samples=128,
)

NO_BACKEND = (
    "restride found no supported accelerator. Use an NVIDIA GPU with a CUDA build of PyTorch, or set "
    "TRITON_INTERPRET=1 before starting Python to run its kernels, slowly, on CPU tensors."
)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "on", "yes", "y")


@cache
def current() -> Backend | None:
    """The back end of this process. Creates no device context."""
    if is_set("TRITON_INTERPRET"):
        return INTERPRETER
    return next((vendor.PROFILE for vendor in VENDORS if vendor.is_present()), None)


@cache
def for_device(device: torch.device) -> Backend | None:
    """The back end that runs kernels on `device`, if there is one."""
    backend = current()
    if backend is None or backend.device_type != device.type:
        return None
    return next((vendor.fitted(device) for vendor in VENDORS if vendor.PROFILE is backend), backend)


def why_unserved(device: torch.device) -> str:
    backend = current()
    if backend is None:
        return NO_BACKEND
    return f"restride's {backend.name} back end serves {backend.device_type} tensors; move these from {device}"


@cache
def module_of(device: torch.device) -> Any:
    """Such as `torch.cuda`."""
    return torch.get_device_module(device)
