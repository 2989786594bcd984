"""A call's arguments: tensors, lists of them with gaps, and plain values."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor


def tensors_in(args: Sequence[Any], kind: Any = Tensor) -> Sequence[Any]:
    """In slot order."""
    if type(args[0]) is list:  # a concat, which may have thousands
        return args[0]
    tensors = []
    for arg in args:
        if isinstance(arg, kind):
            tensors.append(arg)
        elif type(arg) is list:
            tensors += (item for item in arg if isinstance(item, kind))
    return tensors


def split_arguments(args: Sequence[Any]) -> tuple[Sequence[Tensor], str]:
    """The tensors, and the rest as text, in which 1, 1.0 and True differ and NaN equals itself."""
    if type(args[0]) is list:
        return args[0], repr(args[1:])
    tensors, rest = [], []
    for arg in args:
        if isinstance(arg, Tensor):
            tensors.append(arg)
        elif type(arg) is list:
            tensors += (item for item in arg if isinstance(item, Tensor))
            rest.append([... if isinstance(item, Tensor) else item for item in arg])
        else:
            rest.append(arg)
    return tensors, repr(rest)


def with_tensors(args: Iterable[Any], replacements: Iterable[Any], kind: Any = Tensor) -> list[Any]:
    """The arguments, with these in place of their tensors, in slot order."""
    # No recursive closure: that is a cycle, which would keep the tensors until the next garbage collection.
    remaining, swapped = iter(replacements), []
    for arg in args:
        if type(arg) is list:
            swapped.append(with_tensors(arg, remaining, kind))
        else:
            swapped.append(next(remaining) if isinstance(arg, kind) else arg)
    return swapped


def is_amounts(argument: Any) -> bool:
    """Repeats, pads and shifts change with the shapes, and so count as sizes."""
    return type(argument) is list and bool(argument) and type(argument[0]) is int
