"""Python's side of the fast path, whose source is in `csrc/`.

Note [The fast path]
Merely entering Python costs a call several microseconds, and in a real model, whose other work has emptied the
processor's caches, several times that. So a kernel in C++ stands in front of each override, and does again what Python
did with the last call of the same layouts and options: it goes straight to PyTorch, or allocates and makes the same
launches. Every rule stays in Python. Without a C++ compiler the drop-in does the same, more slowly.
"""

import contextlib
import ctypes
import itertools
import struct
from collections.abc import Container, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from restride.backends.profile import Backend, Driver
from restride.runtime import building, launcher, private

Place = tuple[str, str]  # an overload and a dispatch key

# Triton appends pointers to scratch of its own: two so far, and null where unused. The driver ignores any beyond those.
SPARE_ARGUMENTS = (0,) * 4
UNCOUNTED = 1  # the number of a verdict that no record asks for


class Verdict(NamedTuple):
    operator: str
    served: bool
    detail: str  # the schedule, or why the call was handed back


_numbers: dict[tuple[str, bool, str], int] = {}
_fresh_numbers = itertools.count(UNCOUNTED + 1)
_library: ctypes.PyDLL | None = None
_places: list[Place | None] = []  # in the order that they were put up; None where a newer one lies above
_owners: dict[int, object] = private.immortal({})  # of every kernel that it may launch


def open_once() -> bool:
    """Load the library, if that has yet to be done and can be. True on the call that does it."""
    global _library
    if _library:
        return False
    _library = building.load()
    return _library is not None


@contextlib.contextmanager
def around(places: Sequence[Place]) -> Iterator[bool]:
    """Put a passage beneath the kernel that the block registers at each place, and the idle fast path in front.

    The passage is a kernel that leads to whatever lies beneath it at the time of the call.
    """
    if not _library:
        yield False
        return
    _places[:] = [None if place in places else place for place in _places]
    for overload, key in places:
        name, _, form = overload.partition(".")
        _library.add_route(f"aten::{name}".encode(), form.encode(), key.encode())
        _places.append((overload, key))
    _library.open_passages()
    try:
        yield True
    finally:
        _library.put_up()


def may_be_covered(places: Container[Place]) -> bool:
    """A quick look at whether another library has registered over one of these."""
    return not _library or bool(_library.is_any_covered(_flags(places)))


@contextlib.contextmanager
def switching(places: Container[Place], seed: int) -> Iterator[None]:
    """The block changes Python's settings to those that `seed` stands for. At other places the fast path is idle."""
    if _library:
        _library.begin_switch()
    try:
        yield
    finally:
        if _library:
            _library.end_switch(_flags(places), ctypes.c_uint64(seed))


def take_down() -> None:
    if _library:
        _library.take_down()
        _places.clear()


def declined(operator: str, reason: str) -> None:
    """This thread's call goes to PyTorch for its layouts and options alone."""
    if _library:
        _library.declined(_number((operator, False, reason)))


def passed_on() -> None:
    """The same, but the call is not counted."""
    if _library:
        _library.declined(UNCOUNTED)


def served(operator: str, ran: launcher.Launcher) -> None:
    """This thread's call is these launches, on the call's own tensors in their order, and nothing else."""
    job = ran.job
    if not _library or job.measure or not _has_driver(ran.backend):
        return
    words = [_number((operator, True, job.schedule)), job.least_bytes, job.scratch_bytes, len(job.launches)]
    for kernel, launch in zip(ran.kernels or (), job.launches, strict=True):
        if launch.inputs or not kernel.handle:
            return
        function, threads, shared_bytes, _owners[function] = kernel.handle
        scalars = (*launch.scalars, *SPARE_ARGUMENTS)
        words += (function, launch.programs, threads, shared_bytes, len(launch.pointers), len(scalars))
        words += (*itertools.chain(*launch.pointers), *scalars)
    _library.served(struct.pack(f"{len(words)}q", *words), len(words))


def forget() -> None:
    if _library:
        _library.forget()


def counts() -> dict[Verdict, tuple[int, int]]:
    """The calls that the fast path has ever dealt with by itself, and their bytes."""
    if not _library:
        return {}
    return {Verdict(*key): (_library.call_count(n), _library.byte_count(n)) for key, n in _numbers.copy().items()}


def launch_count() -> int:
    """Of all kernels in this process, by Python and by the fast path."""
    return launcher.launch_count + (int(_library.launch_count()) if _library else 0)


def _flags(places: Container[Place]) -> bytes:
    return bytes(map(places.__contains__, _places))


def _number(verdict: tuple[str, bool, str]) -> int:
    return _numbers.get(verdict) or _numbers.setdefault(verdict, next(_fresh_numbers))


def _has_driver(backend: Backend) -> bool:
    return backend.toolchain.driver is not None and _set_driver(backend.toolchain.driver)


@cache
def _set_driver(driver: Driver) -> bool:
    assert _library is not None
    try:
        _library.set_driver(*(getattr(ctypes.CDLL(library), function) for library, function in driver))
    except (OSError, AttributeError):
        return False
    return True
