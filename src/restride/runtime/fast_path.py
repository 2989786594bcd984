"""Python's side of the fast path, whose source is in `csrc/`.

Note [The fast path]
Merely entering Python costs a call several microseconds, and working a new shape out there a hundred. So C++ keeps the
answers that `compile` has given. It finds the one whose guards a call's sizes pass, and then goes straight to PyTorch,
or does the formula's arithmetic, allocates and launches. It keeps nothing for a shape, so a new one costs what an old
one does. Every rule stays in Python. Without a C++ compiler all is the same, but slower.

Calls reach it in two ways: by a *route*, which is a kernel in front of an override, and from Python, by `run`.
A call that it has no answer for goes on to Python while it listens. Python then tells it the answer, or else makes one
`run` on the same tensors, whose answer it overhears.
"""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from restride.backends import detect
from restride.backends.profile import Backend, Driver
from restride.compiler.arguments import Result
from restride.runtime import building, encoding, launcher, loader, private, settings
from restride.runtime.bounded import BoundedCache
from restride.symbolic.formula import Formula

Place = tuple[str, str]  # an overload and a dispatch key

UNCOUNTED = 0  # the number of a verdict that no record asks for


class Verdict(NamedTuple):
    operator: str
    served: bool
    detail: str  # the schedule, or why the call was handed back


_numbers: dict[tuple[str, bool, str], int] = {}
_fresh_numbers = itertools.count(UNCOUNTED + 1)
_seeds: BoundedCache[int] = BoundedCache(capacity=4096)
_fresh_seeds = itertools.count(1)
_library: ctypes.PyDLL | None = None
_run: Callable[[int, Sequence[Any], Callable[[], Result], bool], Result] | None = None
_driver: Driver | None = None
_places: list[Place | None] = []  # in the order that they were put up; None where a newer one lies above
_owners: dict[int, object] = private.immortal({})  # of every kernel that it may launch


def is_open(tries_again: bool = False) -> bool:
    """Whether the library is loaded. The first call starts its build, and a later one finds that done."""
    global _library, _run
    if not _library and settings.can_override() and (library := building.load(tries_again)):
        library.call_count.restype = library.byte_count.restype = library.launch_count.restype = ctypes.c_uint64
        library.start.restype = ctypes.py_object
        if offset := private.tensor_offset():
            types = map(ctypes.py_object, (Tensor, torch.nn.Parameter, torch.dtype, torch.memory_format))
            _run = library.start(*types, offset)
        _library = library
    return _library is not None


def launches_for(backend: Backend) -> bool:
    global _driver
    if not ((driver := loader.driver_of(backend)) and is_open() and _library and _run):
        return False
    if driver is not _driver:
        _library.set_driver(*driver.functions)
        _driver = driver
    return True


def run(key: Hashable, args: Sequence[Any], function: Callable[[], Result], is_outermost: bool = False) -> Result:
    """What `function` does. It is a call on `args`, and depends on nothing else but `key`.

    One that `is_outermost` has yet to pass autograd and any modes, and is left to `function` wherever those have a say.
    """
    return _run(_seed(key), args, function, is_outermost) if _run else function()


def is_listening() -> bool:
    """For the answer to this thread's call."""
    return bool(_library and _library.is_listening())


def stop_listening() -> None:
    """Python has a part in this thread's call that no answer holds."""
    if _library:
        _library.stop_listening()


def declined(verdict: Verdict | None, formula: Formula, sizes: Sequence[int]) -> None:
    """This thread's call goes to PyTorch, as do all that pass these guards. Without a verdict, they are not counted."""
    _tell(encoding.answer(sizes, _number(verdict) if verdict else UNCOUNTED, False, formula), None)


def served(ran: launcher.Launcher, result: Result) -> None:
    """This thread's call was this job, on the call's own tensors, and nothing else."""
    (formula, job), signature = ran.executable, ran.signature
    handles = [kernel.handle for kernel in ran.kernels or () if kernel.handle]
    if len(handles) == len(job.launches):
        _owners.update({handle.function: handle.owner for handle in handles})
        written = encoding.FIRST if signature.in_place else encoding.LAST if signature.out else encoding.NEW
        verdict, words = _number(Verdict(signature.name, True, job.schedule)), encoding.job(job, written, handles)
        _tell(encoding.answer(ran.sizes, verdict, ran.has_each_piece, formula, words), result)


def put_up(place: Place) -> None:
    """A route in front of the override that is on top there. It passes every call to that until the next switch."""
    name, _, form = place[0].partition(".")
    cast(ctypes.PyDLL, _library).put_up(f"aten::{name}".encode(), form.encode(), place[1].encode())
    _places[:] = [*(None if other == place else other for other in _places), place]


class Passage:
    """Leads through a route to whatever lies beneath its override at the time of the call."""

    def __init__(self, route: Any) -> None:
        self._route, self._set_passing = route, cast(ctypes.PyDLL, _library).set_passing

    def call_boxed(self, *args: Any, **kwargs: Any) -> Tensor:
        self._set_passing(True)
        try:
            result: Tensor = self._route.call_boxed(*args, **kwargs)
            return result
        finally:
            self._set_passing(False)


def may_be_covered(places: Container[Place]) -> bool:
    """A quick look at whether another library has registered over one of the routes at these."""
    return not _library or bool(_library.is_any_covered(_flags(places)))


@contextlib.contextmanager
def switching(places: Container[Place], key: Hashable) -> Iterator[None]:
    """The block changes Python's settings to those that `key` stands for. At other places the routes are idle."""
    if library := _library:
        library.begin_switch()
    try:
        yield
    finally:
        if library:
            library.end_switch(_flags(places), ctypes.c_uint64(_seed(key)))


def take_down() -> None:
    if _library:
        _library.take_down()
        _places.clear()


def forget() -> None:
    _seeds.clear()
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


def _tell(words: bytes, result: Result | None) -> None:
    cast(ctypes.PyDLL, _library).tell(words, len(words) // 8, ctypes.py_object(result))


def _flags(places: Container[Place]) -> bytes:
    return bytes(map(places.__contains__, _places))


def _number(verdict: Verdict) -> int:
    return _numbers.get(verdict) or _numbers.setdefault(verdict, next(_fresh_numbers))


def _seed(key: Hashable) -> int:
    """A number that no other key has had."""
    if not (seed := _seeds.get(key := (key, detect.chosen, detect.epoch))):
        _seeds.put(key, seed := next(_fresh_seeds))
    return seed
