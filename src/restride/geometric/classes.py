"""What Dynamo does not guard. It takes an object's type to vouch for its methods, though those may be replaced."""

from collections.abc import Container, Iterable
from inspect import isroutine
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any

import torch

from restride.errors import Unsupported

HEAP_TYPE = 1 << 9  # among a type's flags; any other cannot be changed
CONSTANTS = (type(None), int, float, str, type, torch.dtype, torch.device)

Methods = dict[tuple[type, str], FunctionType]

_definition_of = attrgetter("__code__", "__defaults__", "__kwdefaults__")  # which a reloader swaps


class Watch:
    """Over the classes of the objects that some traces have read, and the methods of theirs that were traced."""

    def __init__(self, classes: Iterable[type] = (), methods: Methods | None = None) -> None:
        self._classes, self._methods = {kind: vars(kind) for kind in classes}, methods or {}
        self._then = self._now()

    def sees_a_change(self) -> bool:
        return self._now() != self._then

    def extended(self, objects: Iterable[object], traced: Container[CodeType]) -> "Watch":
        """By one more trace. Older releases of Dynamo miss what a method reads of its class, a cache or a default."""
        classes, methods = _classes_of(objects), dict(self._methods)
        for kind in classes:
            for name, method in vars(kind).items():
                if (function := _function_in(method)) and function.__code__ in traced:
                    is_plain = not (isinstance(method, classmethod) or hasattr(method, "cache_info"))
                    if not (is_plain and _is_constant(function.__defaults__)):
                        raise Unsupported(f"what its {name} reads cannot be guarded")
                    methods[kind, name] = function
        return Watch(classes.union(self._classes), methods)

    def _now(self) -> list[Any]:
        """A new override changes a class's size. So does the note that copying an object leaves in it."""
        sizes = [len(held) - ("__slotnames__" in held) for held in self._classes.values()]
        bound = [self._classes[kind].get(name) for kind, name in self._methods]
        return [sizes, bound, *map(_definition_of, self._methods.values())]


def _classes_of(objects: Iterable[object]) -> set[type]:
    kinds = {one if isinstance(one, type) else type(one) for one in objects}
    return {base for kind in kinds for base in kind.__mro__ if base.__flags__ & HEAP_TYPE}


def _function_in(method: Any) -> FunctionType | None:
    if not (isroutine(method) or isinstance(method, property)):
        return None
    found = (method, *(getattr(method, name, None) for name in ("fget", "__func__", "__wrapped__")))
    return next((one for one in found if isinstance(one, FunctionType)), None)


def _is_constant(default: Any) -> bool:
    if isinstance(default, tuple):
        return all(map(_is_constant, default))
    return isinstance(default, CONSTANTS) or isroutine(default)
