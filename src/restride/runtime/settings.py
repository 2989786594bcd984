"""What the user has asked of the drop-in."""

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from restride.backends import detect
from restride.backends.profile import Backend
from restride.ops import OPERATORS

BY_DEFAULT = frozenset(name for name, operator in OPERATORS.items() if not operator.opt_in)


class Settings(NamedTuple):
    operators: frozenset[str] = BY_DEFAULT
    min_bytes: int | None = None  # by default, each device's own
    checks: bool = False
    choice: detect.Choice = None
    forced: bool = False  # of a direct call
    fuses: bool = True  # compiled graphs, and PyG's layers


active: Settings | None = None  # what the dispatcher follows now
_is_waiting = False

_FORCED = [Settings(min_bytes=0, checks=checks, forced=True) for checks in (False, True)]


def forced() -> Settings:
    return _FORCED[active is not None and active.checks]


def least_bytes(backend: Backend, min_bytes: int | None) -> int | None:
    """What replaces the fusers' own rules, if anything. The interpreter is there to run kernels, not to be quick."""
    return 0 if min_bytes is None and backend.is_interpreted else min_bytes


def can_override() -> bool:
    """The drop-in has to fetch PyTorch's kernels, which torch can from 2.9."""
    return hasattr(torch.library, "get_kernel")


def waits() -> bool:
    """Whether every call is to wait for its kernels, and for the fast path."""
    return _is_waiting or detect.is_set("RESTRIDE_WAIT")


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """For a command that times or checks the kernels. Unlike the variable, it leaves other processes alone."""
    global _is_waiting
    before, _is_waiting = _is_waiting, True
    try:
        yield
    finally:
        _is_waiting = before


def is_disabled() -> bool:
    """Once Python is finalizing, it imports nothing, and so compiles nothing."""
    return detect.is_set("RESTRIDE_DISABLE") or sys.is_finalizing()
