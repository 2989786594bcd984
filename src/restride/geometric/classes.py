"""What Dynamo does not guard. It takes an object's type to vouch for its methods, though those may be replaced."""

from collections.abc import Container, Iterable
from inspect import isdatadescriptor, isroutine
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any

import torch

HEAP_TYPE = 1 << 9  # among a type's flags; any other cannot be changed
CONSTANTS = (type(None), int, float, str, type, torch.dtype, torch.device)

_definition_of = attrgetter("__code__", "__defaults__", "__kwdefaults__")  # which a reloader swaps


class Methods:
    """Those of one class, as they are now."""

    def __init__(self, kind: type) -> None:
        self._held = vars(kind)
        self._names = [name for name, one in self._held.items() if isroutine(one) or isdatadescriptor(one)]
        self._functions = {name: found for name in self._names if (found := _function_in(self._held[name]))}
        self._then = self._now()

    def have_changed(self) -> bool:
        return self._now() != self._then

    def unguarded(self, traced: Container[CodeType]) -> list[str]:
        """Those that were traced, and may read more than is guarded: their class, a cache, or a mutable default."""
        return [
            name
            for name, function in self._functions.items()
            if function.__code__ in traced
            and (
                isinstance(self._held[name], classmethod)
                or hasattr(self._held[name], "cache_info")
                or not _is_constant(function.__defaults__)
            )
        ]

    def _now(self) -> tuple[Any, ...]:
        count = len(self._held) - ("__slotnames__" in self._held)  # which copying an object leaves in its class
        return count, *map(self._held.get, self._names), *map(_definition_of, self._functions.values())


def classes_of(objects: Iterable[object]) -> set[type]:
    """A tensor's methods are not traced into, and are too many to check at every call."""
    kinds = (one if isinstance(one, type) else type(one) for one in objects if not isinstance(one, torch.Tensor))
    return {base for kind in kinds if kind is not torch.Tensor for base in kind.__mro__ if base.__flags__ & HEAP_TYPE}


def _function_in(method: Any) -> FunctionType | None:
    found = (method, *(getattr(method, name, None) for name in ("fget", "__func__", "__wrapped__")))
    return next((one for one in found if isinstance(one, FunctionType)), None)


def _is_constant(default: Any) -> bool:
    if isinstance(default, tuple):
        return all(map(_is_constant, default))
    return isinstance(default, CONSTANTS) or isroutine(default)
