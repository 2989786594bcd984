"""Our entries in PyTorch's dispatcher.

Note [Entries stay]
An entry is never taken out. Another thread may be in it, since the dispatcher has no lock against readers. Another
library may have fetched it to fall back on. And Python goes on calling operators after its exit handlers have run.
So an entry does not depend on the settings: it reads `settings.active` at each call, and passes the call on if
that leaves it out. Switching on and off then changes a few flags.
"""

import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from restride.backends import detect
from restride.errors import Unsupported
from restride.integrations.above_autograd import above_autograd
from restride.integrations.overrides import override
from restride.ops import OPERATORS, Operator
from restride.runtime import fast_path, private, settings
from restride.runtime.fast_path import Place
from restride.runtime.locks import Lock
from restride.runtime.settings import Settings

lock = Lock()


class Entry:
    """Our Python kernel at one place. Calling the entry calls the kernel beneath it."""

    def __init__(self, place: Place, operator: Operator) -> None:
        self.place, self.operator = place, operator
        self.beneath = _fetched(place)
        self.is_missing = self.beneath is None
        self.is_retired = False  # a newer entry lies above it
        self.route: Any = None  # the fast path's kernel in front of it
        self._has_caught_up = self.is_missing
        self.top = ""  # how PyTorch describes the place's kernel until another library covers it

    def catch_up(self) -> None:
        """Put the fast path up if it has been built by now, which is safe beside other threads' calls."""
        if not self._has_caught_up and fast_path.is_open():
            with lock:
                self._has_caught_up = True
                _put_up()
                _switch(settings.active, enters=False)

    def register(self) -> None:
        kernel = (above_autograd if self.place[1].startswith("Autograd") else override)(self)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self.unregister = private.register(*self.place, kernel)

    def is_covered(self) -> bool:
        return private.top_kernel(*self.place) != self.top

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if (beneath := self.beneath) is None:
            raise Unsupported(f"PyTorch has no aten::{self.place[0]} for this device")
        try:
            result: Tensor = beneath.call_boxed(*args, **kwargs)  # with no global name, which may be gone at exit
            return result
        except RuntimeError as error:
            if "has been invalidated" not in str(error):
                raise
        with lock:
            if self.beneath is beneath:
                self._fetch_again()
        return self(*args, **kwargs)

    def _fetch_again(self) -> None:
        """The kernel beneath was another library's, and is gone. Python can fetch only the top one."""
        if self.route:
            self.beneath = fast_path.Passage(self.route)
            return
        if self.is_covered():
            raise RuntimeError(
                f"another library has moved its aten::{self.place[0]} from beneath restride's to above it, and only "
                "restride's fast path can follow that. Install a C++20 compiler, or enable restride after that library."
            )
        self.unregister()
        self.beneath = _fetched(self.place)
        self.register()


_entries: dict[Place, Entry] = {}
_retired: list[Entry] = []
_unrouted: list[Entry] = []  # that wait for the fast path


def install(wanted: Settings | None) -> None:
    """Make the dispatcher follow these settings. With None, every call is PyTorch's own."""
    _switch(wanted, enters=True)


def withdraw() -> None:
    """For the benchmark, whose peers must have nothing in front of them. No other thread or library may use one."""
    with lock:
        fast_path.take_down()
        for entry in (*_entries.values(), *_retired):
            entry.unregister()
        _entries.clear()
        _retired.clear()
        _unrouted.clear()


@lru_cache(maxsize=64)
def _places(key: str, names: frozenset[str]) -> Mapping[Place, Operator]:
    places: dict[Place, Operator] = {}
    for operator in (OPERATORS[name] for name in names):
        keys = [layout + key for layout in operator.layouts if not layout or private.is_dispatch_key(layout + key)]
        places |= {(name, own): operator for name in operator.overloads for own in keys}
        places |= {(name, f"Autograd{key}"): operator for name in operator.above_autograd}
    return places


def _enter(places: Mapping[Place, Operator]) -> None:
    """Have an entry on top at each place, with the fast path in front of it if that has been built."""
    is_open = fast_path.is_open(tries_again=True)
    is_settled = is_open and not _unrouted
    if not is_settled or fast_path.may_be_covered(places):
        for place in [place for place, entry in _entries.items() if place in places and entry.is_covered()]:
            _retired.append(entry := _entries.pop(place))
            entry.is_retired = True
    # All are made first, since registering one key changes what another falls back to.
    new = [Entry(place, operator) for place, operator in places.items() if place not in _entries]
    # A composite that has a device's kernel, and none yet above autograd, would have no gradient.
    for entry in sorted(new, key=lambda entry: not entry.place[1].startswith("Autograd")):
        entry.register()
        _entries[entry.place] = entry
    for entry in new:
        entry.top = private.top_kernel(*entry.place)
    _unrouted.extend(entry for entry in new if not entry.is_missing)
    if is_open:
        _put_up()


def _put_up() -> None:
    """An entry that another library has covered waits for the next switch, which replaces it."""
    for entry in [entry for entry in _unrouted if entry.is_retired or not entry.is_covered()]:
        _unrouted.remove(entry)
        if not entry.is_retired:
            fast_path.put_up(entry.place)
            entry.route, entry.top = _fetched(entry.place), private.top_kernel(*entry.place)


def _switch(wanted: Settings | None, enters: bool) -> None:
    backend = wanted and detect.for_process(wanted.choice)
    places = _places(backend.dispatch_key, wanted.operators) if wanted and backend else {}
    with lock:
        if places and enters:
            _enter(places)
        with fast_path.switching(places, (wanted, backend)):
            settings.active, detect.chosen = wanted, wanted.choice if wanted else None


def _fetched(place: Place) -> Any:
    """None on a new chip whose PyTorch has no such kernel yet."""
    try:
        return torch.library.get_kernel(f"aten::{place[0]}", place[1])
    except RuntimeError as error:
        if "no kernel" not in str(error):
            raise
    return None
