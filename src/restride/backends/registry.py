"""The back ends by name: those that other packages add, and those that are shipped."""

import warnings
from functools import cache
from importlib.metadata import entry_points

from restride.backends import amd, generic, kunlunxin, metax, mthreads, nvidia
from restride.backends.profile import Backend
from restride.errors import BadSetting

GROUP = "restride.backends"

# In the order of detection: those that pass for CUDA come before it.
SHIPPED = {vendor.PROFILE.name: vendor.PROFILE for vendor in (kunlunxin, metax, mthreads, amd, nvidia, generic)}

# Plans the calls that no device runs: those under the interpreter, and those only explained.
REFERENCE = nvidia.PROFILE


def shipped(name: str) -> Backend:
    """One of restride's own profiles, to start another from with `dataclasses.replace`."""
    return _among(SHIPPED, name)


def named(name: str) -> Backend:
    return _among(known(), name)


@cache
def known() -> dict[str, Backend]:
    """An added one comes first, and takes the place of a shipped one with its name."""
    added = {}
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        try:
            backend = entry.load()
            if not isinstance(backend, Backend):
                raise TypeError(f"it is a {type(backend).__name__}, not a restride.backends.Backend")
        except Exception as error:  # one broken package must not take the others' devices with it
            warnings.warn(f"restride skips the back end {entry.value}: {error!r}", RuntimeWarning, stacklevel=2)
        else:
            added[backend.name] = backend
    return added | {name: backend for name, backend in SHIPPED.items() if name not in added}


def _among(backends: dict[str, Backend], name: str) -> Backend:
    if (backend := backends.get(name.strip().lower())) is None:
        raise BadSetting(f"unknown back end {name!r}; there are: {', '.join(sorted(backends))}")
    return backend
