"""What stands in for one of PyTorch's kernels: it serves a call, or hands it back."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any, Protocol

from torch import Tensor

from restride.dispatch import routing
from restride.dispatch.invoke import runner
from restride.dispatch.routing import SMALL, Routing
from restride.engine import bounds
from restride.engine.arguments import as_tensor, engine_arguments, tensors_in
from restride.engine.call import Call
from restride.errors import CompileFailed, Invalid, ShortOfMemory, Unsupported
from restride.log import logger
from restride.ops import Operator
from restride.runtime import gate, private
from restride.watch import record
from restride.watch.rerun import Rerun

Kernel = Callable[..., Tensor]

_warned_of_compiling = False


class Stock(Protocol):
    """The kernel beneath an override."""

    place: gate.Place
    operator: Operator
    is_alone: bool  # there is none, so the override takes calls of any size
    is_retired: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor: ...


def override(stock: Stock) -> Kernel:
    operator, (overload, _), is_finalizing = stock.operator, stock.place, sys.is_finalizing
    copies = operator.name in ("clone", "copy_")

    def prepared(rules: Routing, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        arguments, out = engine_arguments(operator, overload, args, kwargs)
        if operator.counted_size and operator.counted_size(args, arguments) < rules.least_bytes(args[0]):
            raise _Counted(arguments)
        return Call.ready(operator, arguments, out)

    def repeated(rules: Routing, /, *args: Any, **kwargs: Any) -> Callable[[], Tensor]:
        """Where the gate repeats a call, only its launches are left."""
        call = prepared(rules, args, kwargs)
        replayed = _is_replayable(call, args, kwargs)
        return call.run if replayed else lambda: runner(prepared(rules, args, kwargs), rules.checks)()

    def serve(rules: Routing, call: Call, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        run = runner(call, rules.checks)
        if record.OPEN:
            rerun = Rerun(partial(repeated, rules), partial(stock, keyset), args, kwargs, call.out)
            result = record.served(call, run, rerun)
        else:
            result = run()
        if _may_skip_python(rules) and _is_replayable(call, args, kwargs):
            gate.served(operator.name, call.program)
        return result

    @private.hidden_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        # PyTorch copies the 1 of `x + 1` as a tensor, but passes it to Python as a number, and takes none back.
        if copies:
            args = (*map(as_tensor, args[:2]), *args[2:])
        # Once Python is finalizing, it imports nothing, and any module may have been emptied.
        if is_finalizing() or (rules := rules_for(stock)) is None:
            return stock(keyset, *args, **kwargs)
        if rules.checks and operator.indexed:
            with record.aside(), contextlib.suppress(Invalid, Unsupported):
                bounds.check(operator, *engine_arguments(operator, overload, args, kwargs))
        if not (reason := refusal(rules, stock, args, kwargs)):
            try:
                call = prepared(rules, args, kwargs)
            except _Counted as counted:
                reason, args = SMALL, counted.args[0]
            except (Invalid, Unsupported, ShortOfMemory) as error:
                reason = explained(error)
            else:
                return serve(rules, call, keyset, args, kwargs)
        if stock.is_alone:
            raise Unsupported(f"{operator.name}(): {reason}; and PyTorch has no aten::{overload} for this device")
        note_handed_back(operator, reason)
        return stock(keyset, *args, **kwargs)

    return kernel


def rules_for(stock: Stock) -> Routing | None:
    """None if the override is to stand aside. See Note [Entries stay]."""
    rules = routing.active
    if rules is None or stock.is_retired or stock.operator.name not in rules.operators:
        return None
    return rules._replace(min_bytes=0) if stock.is_alone else None if record.thread.aside else rules


def refusal(rules: Routing, stock: Stock, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Why the call and its like are better left to PyTorch, if they are. The gate remembers that."""
    reason = rules.refusal(stock.operator, stock.place[0], args, kwargs)
    if reason and _may_skip_python(rules):
        gate.declined(stock.operator.name, reason)
    return reason or ""


def note_handed_back(operator: Operator, reason: str) -> None:
    logger.debug("%s: pytorch (%s)", operator.name, reason)
    if record.OPEN:
        record.handed_back(operator.name, reason)


class _Counted(Exception):
    """A mask turned out to choose little. This brings its ids, so that PyTorch need not wait for the count again."""


def _may_skip_python(rules: Routing) -> bool:
    return not (rules.checks or (record.OPEN and record.reruns()) or logger.isEnabledFor(logging.DEBUG))


def _is_replayable(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call is only launches on the caller's own tensors, and writes to none but the first."""
    if not call.is_only_launches or call.is_makeshift or "out" in kwargs or "grad_input" in kwargs:
        return False
    if call.operator.adapt is None:
        return True
    given = tensors_in(args)
    return len(given) == len(call.tensors) and all(map(is_, given, call.tensors))


def explained(refusal: Exception) -> str:
    global _warned_of_compiling
    if isinstance(refusal, CompileFailed) and not _warned_of_compiling:
        _warned_of_compiling = True
        message = f"{refusal}. PyTorch takes the calls of any kernel that fails; restride.record() lists them."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return str(refusal)
