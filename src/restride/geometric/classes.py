"""The one guard that Dynamo lacks: it takes an object's type to vouch for its methods, which may be replaced."""

from collections.abc import Iterable
from inspect import isdatadescriptor, isroutine
from operator import attrgetter
from types import FunctionType
from typing import Any

from torch import Tensor

HEAP_TYPE = 1 << 9  # among a type's flags; any other cannot be changed

_code_of = attrgetter("__code__")


class Methods:
    """Those of one class, as they are now."""

    def __init__(self, kind: type) -> None:
        self._held = vars(kind)
        self._names = [name for name, one in self._held.items() if isroutine(one) or isdatadescriptor(one)]
        inner = (getattr(one, "fget", getattr(one, "__func__", one)) for one in self._held.values())
        self._functions = [one for one in inner if isinstance(one, FunctionType)]
        self._then = self._now()

    def have_changed(self) -> bool:
        return self._now() != self._then

    def _now(self) -> tuple[Any, ...]:
        """A reloader swaps a function's code. Copying an object leaves a note in its class, which is no change."""
        count = len(self._held) - ("__slotnames__" in self._held)
        return count, *map(self._held.get, self._names), *map(_code_of, self._functions)


def classes_of(objects: Iterable[object]) -> set[type]:
    """A tensor's methods are not traced into, and are too many to check at every call."""
    kinds = (one if isinstance(one, type) else type(one) for one in objects)
    return {base for kind in kinds if not issubclass(kind, Tensor) for base in kind.__mro__ if base.__flags__ & HEAP_TYPE}
