"""A device that no profile recognises, of which nothing is assumed."""

from dataclasses import replace

import torch

from restride.backends.profile import Backend

OWN_KEYS = ("cuda", "xpu", "hpu", "mtia", "mps")  # every other kind of device borrows PrivateUse1

PROFILE = Backend(name="generic")


def found() -> Backend | None:
    """The profile for whichever accelerator torch has."""
    device = torch.accelerator.current_accelerator()
    if device is None or not torch.get_device_module(device).device_count():
        return None
    key = device.type.upper() if device.type in OWN_KEYS else "PrivateUse1"
    return replace(PROFILE, device_type=device.type, dispatch_key=key)
