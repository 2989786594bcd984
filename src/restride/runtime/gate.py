"""Python's side of the gate, whose source is in `native/`.

Note [The gate]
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
from restride.runtime import building, private
from restride.runtime.launcher import Program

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
_places: list[Place | None] = []  # in the order that their gates were put up; None where a newer one lies above
_owners: dict[int, object] = private.immortal({})  # of every kernel that the gate may launch


def open_once() -> bool:
    """Load the gate, if that has yet to be done and can be. True on the call that does it."""
    global _library
    if _library:
        return False
    _library = building.load()
    return _library is not None


@contextlib.contextmanager
def around(places: Sequence[Place]) -> Iterator[bool]:
    """Put a passage beneath the kernel that the block registers at each place, and a gate, idle at first, in front.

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
    """The block changes Python's settings to those that `seed` stands for. Gates at other places stand aside."""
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


def served(operator: str, program: Program) -> None:
    """This thread's call is the program, run on the call's own tensors in their order, and nothing else."""
    if not _library or program.measures or not _has_driver(program.backend):
        return
    verdict = _number((operator, True, program.schedule))
    words = [verdict, program.least_bytes or 0, program.scratch_bytes, len(program.steps)]
    for kernel, bound in program.steps:
        if bound.pieces or not kernel.loaded:
            return
        function, threads, shared_bytes, _owners[function] = kernel.loaded
        scalars = (*bound.scalars, *SPARE_ARGUMENTS)
        words += (function, bound.programs, threads, shared_bytes, len(bound.pointers), len(scalars))
        words += (*itertools.chain(*bound.pointers), *scalars)
    _library.served(struct.pack(f"{len(words)}q", *words), len(words))


def forget() -> None:
    if _library:
        _library.forget()


def counts() -> dict[Verdict, tuple[int, int]]:
    """The calls that the gate has ever dealt with by itself, and their bytes."""
    if not _library:
        return {}
    return {Verdict(*key): (_library.call_count(n), _library.byte_count(n)) for key, n in _numbers.copy().items()}


def _flags(places: Container[Place]) -> bytes:
    return bytes(map(places.__contains__, _places))


def _number(verdict: tuple[str, bool, str]) -> int:
    return _numbers.get(verdict) or _numbers.setdefault(verdict, next(_fresh_numbers))


def _has_driver(backend: Backend) -> bool:
    return backend.driver is not None and _set_driver(backend.driver)


@cache
def _set_driver(driver: Driver) -> bool:
    assert _library is not None
    try:
        _library.set_driver(*(getattr(ctypes.CDLL(library), function) for library, function in driver))
    except (OSError, AttributeError):
        return False
    return True
