"""`Operator`: all that the rest of the library knows of one."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from restride.ops.operand import Lowering

Arguments = tuple[Any, ...]


def always(*_: object) -> bool:
    return True


def never(*_: object) -> bool:
    return False


class Operator(NamedTuple):
    """Its functions take ATen's arguments, all by position, and without `out`."""

    name: str
    lower: Callable[..., Lowering]  # takes `out` first, and operands for tensors
    size: Callable[..., float]  # quickly says how many bytes the call counts as; takes any `Layout` for a tensor
    overloads: tuple[str, ...]
    aliases: tuple[str, ...] = ()  # operators that PyTorch lowers to this one
    updates_first: bool = False  # `out` may be the first argument itself
    indexed: bool = False  # the values of a tensor may lead out of range
    needs_adapting: Callable[..., bool] = never  # takes any `Layout` too
    adapt: Callable[..., Arguments] | None = None  # then turns ATen's tensors into those that `lower` can take
    summarize: Callable[..., list[Any]] | None = None  # adds a summary to the operands; see Note [Pieces]
    refuses_overlap: bool = True  # PyTorch does, between a dense input and what is written
    translate: Callable[..., Arguments] | None = None  # comes first, where the overload's name is an argument
    keywords: tuple[tuple[str, Any], ...] = ()  # where there are several, each one's name and default
    # After `adapt`: the caller's result, from the job's, a tuple of ATen's arguments, and then the adapted ones.
    assemble: Callable[..., Any] | None = None
    is_direct: bool = True  # direct calls serve it; otherwise only the drop-in does
    layouts: tuple[str, ...] = ("",)  # what comes before the device in its dispatch keys

    # For the drop-in alone. These take any `Layout` too.
    input_count: Callable[..., int] = lambda *_: 0  # of a concat
    stays_in_python: Callable[..., bool] = never  # or may come back there, as a number that changes does
    discount: Callable[..., int] = lambda *_: 1  # divides the fast path's threshold, where PyTorch is slow when small
    must_repeat: Callable[..., bool] = never  # bit for bit, in any mode
    is_unordered: Callable[..., bool] = never  # in PyTorch, which in deterministic mode then sorts or refuses
    refusal: Callable[..., str | None] | None = None  # why a call stays PyTorch's whatever its size
    replanning: Callable[..., int] = lambda *_: 0  # how many times `min_bytes` it must be after `adapt` has changed it
    above_autograd: tuple[str, ...] = ()  # overloads that may need a derivative of ours; see Note [Own derivatives]
    is_composite: bool = False  # PyTorch has none for them
    has_inexact_gradient: Callable[..., bool] = never  # in PyTorch
    opt_in: bool = False  # served only if it is asked for by name

    @property
    def is_sparse(self) -> bool:
        return self.layouts != ("",)

    def with_defaults(self, args: Sequence[Any]) -> Arguments:
        """As a back end's replacement takes them."""
        given = inspect.signature(self.lower).bind(None, *args)
        given.apply_defaults()
        for name in ("sparse_grad", "summary", "tables"):
            given.arguments.pop(name, None)
        return given.args[1:]
