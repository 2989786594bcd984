"""A call's arguments: tensors, lists of them with gaps, and plain values."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, cast

from torch import Tensor

from restride.symbolic.formula import INT64_MAX, INT64_MIN

Result = Any  # of a call: a tensor, or a tuple of several


def results_in(result: Result) -> Sequence[Tensor]:
    return (result,) if isinstance(result, Tensor) else cast(Sequence[Tensor], result)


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


def split_arguments(args: Sequence[Any], kind: Any = Tensor) -> tuple[Sequence[Tensor], str]:
    """The tensors, and the rest as text, in which 1, 1.0 and True differ and NaN equals itself."""
    if type(args[0]) is list:
        return args[0], repr(args[1:])
    tensors, rest = [], []
    for arg in args:
        if isinstance(arg, kind):
            tensors.append(arg)
        elif type(arg) is list:
            tensors += (item for item in arg if isinstance(item, kind))
            rest.append([... if isinstance(item, kind) else item for item in arg])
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


def numbers_in(args: Sequence[Any]) -> list[int]:
    """The integers, which count as sizes: first those in lists, such as repeats or pads, and then the others."""
    return [*(amount for arg in args if _is_amounts(arg) for amount in arg), *filter(_is_number, args)]


def with_numbers(args: Sequence[Any], replacements: Iterable[Any]) -> list[Any]:
    """The arguments, with these in place of `numbers_in` them."""
    remaining = iter(replacements)
    swapped = [list(islice(remaining, len(arg))) if _is_amounts(arg) else arg for arg in args]
    return [next(remaining) if _is_number(arg) else new for arg, new in zip(args, swapped, strict=True)]


def _is_amounts(argument: Any) -> bool:
    return type(argument) is list and bool(argument) and type(argument[0]) is int


def _is_number(argument: Any) -> bool:
    return type(argument) is int and INT64_MIN <= argument <= INT64_MAX
