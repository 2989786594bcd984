"""Which back end serves this process, and which serves a device.

Note [Two steps of detection]
`enable` must not start a driver, so `current` knows only what torch's build shows: enough to name the dispatch key.
At a device's first call, `for_device` lets each profile that is present look at the chip, and loads its tuning.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from restride.backends import generic, nvidia, registry, tuning
from restride.backends.profile import Backend, device_name
from restride.errors import BadSetting

Choice = str | Backend | None

NO_BACKEND = (
    "restride found no accelerator. Use a build of PyTorch that sees your GPU, or set "
    "TRITON_INTERPRET=1 before starting Python to run its kernels, slowly, on CPU tensors."
)

chosen: Choice = None  # by `backend=`, which outranks the environment
epoch = 0  # what was found before the last `forget` may no longer hold


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "on", "yes", "y")


@contextlib.contextmanager
def choosing(choice: Choice) -> Iterator[None]:
    """For direct calls alone, and so on any torch."""
    global chosen
    before, chosen = chosen, choice
    try:
        yield
    finally:
        chosen = before


def current() -> Backend | None:
    """The back end of this process. See Note [Two steps of detection]."""
    return for_process(chosen)


def for_device(device: torch.device) -> Backend | None:
    """The back end that runs kernels on `device`, if there is one."""
    return _tuned(chosen, device)


def for_planning() -> Backend:
    """For tensors that no back end runs."""
    return _forced(chosen) or registry.REFERENCE


@cache
def for_process(choice: Choice) -> Backend | None:
    forced = _forced(choice)
    if is_set("TRITON_INTERPRET"):
        return _interpreted(forced or replace(registry.REFERENCE, name="interpreter"))
    return _on(_present()[0], forced) if _present() else None


def untuned(choice: Choice, device: torch.device) -> Backend | None:
    backend = for_process(choice)
    if backend is None or backend.device_type != device.type:
        return None
    if backend.is_interpreted:
        return backend
    fitted = (one.fit(one, device) for one in _present() if one.device_type == device.type)
    found, forced = next(filter(None, fitted), None), _forced(choice)
    if found is None:
        return backend if forced else _on(backend, generic.PROFILE)
    return found if forced is registry.known().get(found.name) else _on(found, forced)


def current_device() -> torch.device | None:
    """Starts the driver."""
    if (backend := current()) is None:
        return None
    kind = torch.device(backend.device_type)
    return kind if backend.is_interpreted else torch.device(kind.type, module_of(kind).current_device())


def forget() -> None:
    """Read the environment and the tuning files again."""
    global epoch
    epoch += 1
    for_process.cache_clear()
    _tuned.cache_clear()


def why_unserved(device: torch.device) -> str:
    backend = current()
    if backend is None:
        return NO_BACKEND
    return f"restride's {backend.name} back end serves {backend.device_type} tensors; move these from {device}"


@cache
def module_of(device: torch.device) -> Any:
    """Such as `torch.cuda`."""
    return torch.get_device_module(device)


def is_capturing(device: torch.device) -> bool:
    """Whether the current stream is being captured in a graph."""
    check = device.type != "meta" and getattr(module_of(device), "is_current_stream_capturing", None)
    return bool(check and check())


@cache
def _tuned(choice: Choice, device: torch.device) -> Backend | None:
    backend = untuned(choice, device)
    # A profile that is forced on another vendor's chip, or that was made from `nvidia` for one.
    if backend and backend.toolchain.inline_ptx and not (backend.is_interpreted or nvidia.is_genuine(device)):
        backend = backend.updated(inline_ptx=False)
    return backend if backend is None or isinstance(choice, Backend) else tuning.applied(backend, device_name(device))


def _forced(choice: Choice) -> Backend | None:
    if choice is not None:
        return choice if isinstance(choice, Backend) else registry.named(choice)
    name = os.environ.get("RESTRIDE_BACKEND", "").strip()
    try:
        return registry.named(name) if name else None
    except BadSetting as error:
        raise BadSetting(f"RESTRIDE_BACKEND: {error}") from None


@cache
def _present() -> list[Backend]:
    found = []
    for backend in registry.known().values():
        try:
            found += [backend] if backend.is_present() else []
        except Exception as error:  # a vendor's package may be installed without its driver
            warnings.warn(f"restride could not look for {backend.name}: {error!r}", RuntimeWarning, stacklevel=2)
    return found or list(filter(None, [generic.found()]))


def _on(host: Backend, guest: Backend | None) -> Backend:
    """A forced profile plans as it would at home, and launches on the device that is there."""
    if guest is None:
        return host
    return guest.updated(
        device_type=host.device_type,
        dispatch_key=host.dispatch_key,
        guard=host.guard,
        stream=guest.stream and host.stream,
        driver=guest.toolchain.driver and host.toolchain.driver,
        max_warps=guest.max_warps if host.name == generic.PROFILE.name else min(guest.max_warps, host.max_warps),
    )


def _interpreted(backend: Backend) -> Backend:
    return backend.updated(
        device_type="cpu",
        dispatch_key="CPU",
        stream=None,
        driver=None,
        min_bytes=0,
        min_bytes_per_input=0,
        min_python_bytes=0,
        min_python_bytes_per_input=0,
        # Each program takes milliseconds here, and these two decide how many some schedules have.
        max_index_scan_entries=min(backend.thresholds.max_index_scan_entries, 256),
        samples=min(backend.tiles.samples, 128),
    )
