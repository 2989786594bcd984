"""Our entries in PyTorch's dispatcher, and the stock kernels that they cover.

Note [Threads]
The dispatcher has no lock against readers, and frees a kernel that is taken out even while another thread is in it.
So an entry does not depend on the settings: it reads `routing.active` at each call, and stands aside if that leaves
it out. Entries are taken out only when no other thread could be in one.
"""

import sys
import warnings
from typing import Any, cast

import torch
from torch import Tensor

from restride.backends import detect
from restride.dispatch import routing
from restride.dispatch.overrides import override
from restride.dispatch.routing import Routing
from restride.errors import Unsupported
from restride.ops import OPERATORS, Operator
from restride.runtime import gate, private
from restride.runtime.gate import Place
from restride.runtime.locks import Lock

lock = Lock()
_libraries: list[torch.library.Library] = []
_entries: dict[Place, str] = {}  # with how PyTorch describes ours there


class Stock:
    """Calls the kernel that was at a place before ours."""

    def __init__(self, place: Place) -> None:
        self.place, self.kernel = place, _fetched(place)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.kernel is None:
            raise Unsupported(f"PyTorch has no aten::{self.place[0]} for this device")
        try:
            return cast(Tensor, self.kernel.call_boxed(*args, **kwargs))
        except RuntimeError as error:
            # It was itself an override, and has been removed: fetch what is there now.
            if "has been invalidated" not in str(error):
                raise
        with lock:
            withdraw()
            stock = Stock(self.place)
            install(routing.active)
        return stock(*args, **kwargs)


def install(rules: Routing | None) -> None:
    """Make the dispatcher follow `rules`. With None, every call is PyTorch's own."""
    places = _places(rules) if rules else {}
    with lock:
        if not has_other_threads() or any(map(_is_covered, places.keys() & _entries.keys())):
            withdraw()
        if new := {place: operator for place, operator in places.items() if place not in _entries}:
            _register(new)
        with gate.switching(places, hash(rules)):
            routing.active, detect.chosen = rules, rules.choice if rules else None


def withdraw() -> None:
    """Take every entry out. No other thread may be in one."""
    with lock:
        gate.take_down()
        while _libraries:
            private.unregister(_libraries.pop(), {overload for overload, _ in _entries})
        _entries.clear()


def has_other_threads() -> bool:
    """Unlike `threading`, this counts autograd's threads only while they are in Python."""
    return len(sys._current_frames()) > 1


def _places(rules: Routing) -> dict[Place, Operator]:
    places: dict[Place, Operator] = {}
    key = rules.backend.dispatch_key
    for operator in (OPERATORS[name] for name in rules.operators):
        places |= {(name, key): operator for name in operator.overloads}
        places |= {(name, f"Autograd{key}"): operator for name in operator.composites}
    return places


def _register(places: dict[Place, Operator]) -> None:
    # All are fetched first, since registering one key changes what another falls back to.
    stocks = {place: Stock(place) for place in places}
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with gate.around(place for place in places if stocks[place].kernel), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for place, operator in places.items():
            kernel = override(operator, place, stocks[place], alone=stocks[place].kernel is None)
            library.impl(place[0], kernel, place[1], with_keyset=True, allow_override=True)
    _entries.update({place: repr(_fetched(place)) for place in places})


def _is_covered(place: Place) -> bool:
    """Whether another library has since put its kernel over ours."""
    return repr(_fetched(place)) != _entries[place]


def _fetched(place: Place) -> Any:
    """None on a new chip whose PyTorch has no such kernel yet."""
    try:
        return torch.library.get_kernel(f"aten::{place[0]}", place[1])
    except RuntimeError as error:
        if "no kernel" not in str(error):
            raise
    return None
