"""Turning the drop-in on and off: `enable`, `disable` and `use`."""

import contextlib
import difflib
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Literal

import torch

from restride.backends import detect
from restride.backends.detect import Choice
from restride.fuser import inductor
from restride.geometric import patching
from restride.integrations import registration
from restride.ops import OPERATORS
from restride.runtime import settings
from restride.runtime.settings import BY_DEFAULT, Settings

Names = str | Iterable[str] | None
Check = Literal["assert", "raise"]

KNOWN_NAMES = {name: {operator.name} for operator in OPERATORS.values() for name in (operator.name, *operator.aliases)}
KNOWN_NAMES["default"] = set(BY_DEFAULT)

# The process's own setting, then each open `use` block's. The last is in force on every thread,
# because autograd runs the backward pass on threads of its own.
_scopes: dict[object, Settings | None] = {"process": None}


def enable(
    *,
    include: Names = None,
    exclude: Names = None,
    min_bytes: int | None = None,
    check: Check = "assert",
    backend: Choice = None,
    fuse: bool = True,
) -> None:
    """Serve PyTorch's data-movement operators with restride's kernels, in the whole process.

    Args:
        include: the operators to serve; by default all but "copy_". The name "default" stands for that set.
        exclude: operators to leave to PyTorch.
        min_bytes: smaller calls may go to PyTorch, and 0 sends every call to restride. By default
            the back end decides. 16-bit sums, and scatters in deterministic mode, are served at any size.
        check: "raise" looks at every index before its call starts, and raises `IndexError` for a bad one. That waits
            for the device. With "assert" a bad index fails on the device, as in PyTorch.
        backend: the profile to plan with, by name, whatever the device. By default RESTRIDE_BACKEND, or the device's.
        fuse: whether to fuse message passing: in PyTorch Geometric's layers, and in what torch.compile compiles next.
    """
    _set_innermost(_settings(include, exclude, min_bytes, check, backend, fuse))


def disable() -> None:
    """Give every operator back to PyTorch. Inside a `use` block, this lasts until the block ends."""
    _set_innermost(None)


@contextlib.contextmanager
def use(
    *,
    include: Names = None,
    exclude: Names = None,
    min_bytes: int | None = None,
    check: Check = "assert",
    backend: Choice = None,
    fuse: bool = True,
) -> Iterator[None]:
    """`enable` for the length of a block. The setting before it comes back however the block ends."""
    wanted, scope = _settings(include, exclude, min_bytes, check, backend, fuse), object()
    try:
        with registration.lock:
            _scopes[scope] = wanted
            _apply()
        yield
    finally:
        with registration.lock:
            del _scopes[scope]
            _apply()


def _set_innermost(wanted: Settings | None) -> None:
    with registration.lock:
        _scopes[next(reversed(_scopes))] = wanted
        _apply()


def _apply() -> None:
    wanted = next(reversed(_scopes.values()))
    if wanted != settings.active:
        registration.install(wanted)
        patching.switch(bool(wanted and wanted.fuses))


def _settings(
    include: Names, exclude: Names, min_bytes: int | None, check: Check, choice: Choice, fuse: bool
) -> Settings | None:
    operators = (BY_DEFAULT if include is None else _operators(include)) - _operators(exclude or ())
    if min_bytes is not None and (isinstance(min_bytes, bool) or not isinstance(min_bytes, int)):
        raise TypeError(f"min_bytes must be an int, not {min_bytes!r}")
    if min_bytes is not None and min_bytes < 0:
        raise ValueError(f"min_bytes must be 0 or more, not {min_bytes}")
    if check not in ("assert", "raise"):
        raise ValueError(f"check must be 'assert' or 'raise', not {check!r}")
    if not isinstance(choice, Choice):
        raise TypeError(f"backend must be a name or a restride.backends.Backend, not {choice!r}")
    if not isinstance(fuse, bool):
        raise TypeError(f"fuse must be True or False, not {fuse!r}")
    if settings.is_disabled():
        return None
    if detect.for_process(choice) is None:
        _warn_once(f"{detect.NO_BACKEND} PyTorch's own operators stay in place.")
        return None
    if not settings.can_override():
        raise RuntimeError(f"restride's drop-in needs torch 2.9, and this is {torch.__version__}; direct calls work")
    inductor.install()
    return Settings(operators, min_bytes, check == "raise", choice, fuses=fuse)


def _operators(names: str | Iterable[str]) -> frozenset[str]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"operators are given by name, such as 'gather', not as {name!r}")
        if name not in KNOWN_NAMES:
            [nearest] = difflib.get_close_matches(name.lower(), KNOWN_NAMES, n=1, cutoff=0)
            raise ValueError(
                f"unknown operator {name!r}; did you mean {nearest!r}? There are: {', '.join(KNOWN_NAMES)}"
            )
    return frozenset().union(*(KNOWN_NAMES[name] for name in names))


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)
