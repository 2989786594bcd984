"""Our kernels in PyTorch's dispatcher, each with the stock kernel behind it."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from restride.backends import detect
from restride.dispatch import bounds, routing
from restride.dispatch.arguments import as_tensor, engine_arguments, split_arguments
from restride.dispatch.call import Call, logger
from restride.dispatch.invoke import attempt, runner
from restride.dispatch.routing import SMALL, Routing
from restride.errors import CompileFailed, Invalid, Unsupported
from restride.ops import OPERATORS, Operator
from restride.runtime import gate, private
from restride.watch import record
from restride.watch.rerun import Rerun

Kernel = Callable[..., Tensor]
Place = tuple[str, str]  # an overload and a dispatch key

lock = threading.RLock()
_library: torch.library.Library | None = None
_stock: dict[Place, Kernel] = {}
_warned_of_compiling = False


def install(rules: Routing | None) -> None:
    """Make the dispatcher follow `rules`. None restores PyTorch's own kernels."""
    global _library
    with lock:
        if _library is not None:
            gate.take_down()
            private.unregister(_library, {overload for overload, _ in _stock})
        routing.active, detect.chosen, _library = rules, rules.choice if rules else None, None
        if rules is None:
            return
        key = rules.backend.dispatch_key
        places: dict[Place, Operator] = {}
        for operator in (OPERATORS[name] for name in rules.operators):
            places |= {(name, key): operator for name in operator.overloads}
            places |= {(name, f"Autograd{key}"): operator for name in operator.composites}
        # All are fetched first, since registering one key changes what another falls back to.
        found = {place: _fetched(*place) for place in places}
        _stock.update({place: kernel or partial(_lacking, place[0]) for place, kernel in found.items()})
        _library = torch.library.Library("aten", "IMPL")
        with gate.around(filter(found.get, places), hash(rules)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for place, operator in places.items():
                kernel = _override(operator, place, rules, alone=found[place] is None)
                _library.impl(place[0], kernel, place[1], with_keyset=True, allow_override=True)


def _fetched(overload: str, key: str) -> Kernel | None:
    """None on a new chip whose PyTorch has no such kernel yet."""
    try:
        return cast(Kernel, torch.library.get_kernel(f"aten::{overload}", key).call_boxed)
    except RuntimeError as error:
        if "no kernel" not in str(error):
            raise
    return None


def _lacking(overload: str, *_: Any, **__: Any) -> Tensor:
    raise Unsupported(f"PyTorch has no aten::{overload} for this device")


def _override(operator: Operator, place: Place, rules: Routing, alone: bool) -> Kernel:
    """An override that is `alone` has no stock kernel behind it, and so takes calls of any size."""
    overload, key = place[0], rules.backend.dispatch_key
    stock, above_autograd = partial(_call_stock, place), place[1] != key
    rules = rules._replace(min_bytes=0) if alone else rules
    checks = rules.checks and operator.indexed

    def may_skip_python() -> bool:
        return not (rules.checks or (record.OPEN and record.reruns()) or logger.isEnabledFor(logging.DEBUG))

    def prepared(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        arguments, out = engine_arguments(operator, overload, args, kwargs)
        if operator.counted_size and operator.counted_size(args, arguments) < rules.least_bytes(args[0]):
            raise _Counted(arguments)
        return Call.fitting(operator, arguments, out)

    def repeated(*args: Any, **kwargs: Any) -> Callable[[], Tensor]:
        """Where the gate repeats a call, only its launches are left."""
        call = prepared(args, kwargs)
        replayed = call.is_only_launches and _is_as_given(call, args, kwargs)
        return call.run if replayed else lambda: runner(prepared(args, kwargs))()

    def serve(call: Call, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if record.OPEN:
            rerun = Rerun(repeated, partial(stock, keyset), args, kwargs, call.out)
            result = record.served(call, runner(call), rerun)
        else:
            result = runner(call)()
        if may_skip_python() and call.is_only_launches and _is_as_given(call, args, kwargs):
            gate.served(operator.name, call.program)
        return result

    @private.hidden_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        # PyTorch copies the 1 of `x + 1` as a tensor, but passes it to Python as a number, and takes none back.
        if operator.refusal:
            args = (*map(as_tensor, args[:2]), *args[2:])
        if record.thread.aside and not alone:
            return stock(keyset, *args, **kwargs)
        if checks:
            with record.aside(), contextlib.suppress(Invalid, Unsupported):
                bounds.check(operator, *engine_arguments(operator, overload, args, kwargs))
        if above_autograd and not _is_ordinary(args[0], key):
            reason = "a transform, a mode or an unusual tensor"
        elif reason := rules.refusal(operator, overload, args, kwargs) or "":
            if may_skip_python():
                gate.declined(operator.name, reason)
        else:
            try:
                if above_autograd:
                    return attempt(operator.name, *engine_arguments(operator, overload, args, kwargs)[0])
                call = prepared(args, kwargs)
            except _Counted as counted:
                reason, args = SMALL, counted.args[0]
            except (Invalid, Unsupported) as refusal:
                reason = _explained(refusal)
            else:
                return serve(call, keyset, args, kwargs)
        if alone:
            raise Unsupported(f"{operator.name}(): {reason}; and PyTorch has no aten::{overload} for this device")
        logger.debug("%s: pytorch (%s)", operator.name, reason)
        if record.OPEN:
            record.handed_back(operator.name, reason)
        return stock(keyset, *args, **kwargs)

    return kernel


class _Counted(Exception):
    """A mask turned out to choose little. This brings its ids, so that PyTorch need not wait for the count again."""


def _is_as_given(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call ran on the caller's own tensors, and wrote to none but the first."""
    if "out" in kwargs or "grad_input" in kwargs:
        return False
    if call.operator.adapt is None:
        return True
    given = split_arguments(args)[0]
    return len(given) == len(call.tensors) and all(map(is_, given, call.tensors))


def _is_ordinary(tensor: Tensor, key: str) -> bool:
    """Note [Composites]
    PyTorch has no derivative for an operator that it writes in terms of others, so one that is overridden for a
    device alone silently loses its gradient. It is also overridden above autograd, as a direct call with its own.
    There it meets every kind of tensor, and takes only those that nothing but autograd wants to see.
    """
    return private.is_ordinary(tensor, key) and forward_ad.unpack_dual(tensor).tangent is None


def _explained(refusal: Exception) -> str:
    global _warned_of_compiling
    if isinstance(refusal, CompileFailed) and not _warned_of_compiling:
        _warned_of_compiling = True
        message = f"{refusal}. PyTorch takes the calls of any kernel that fails; restride.record() lists them."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return str(refusal)


def _call_stock(place: Place, keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
    try:
        return _stock[place](keyset, *args, **kwargs)
    except RuntimeError as error:
        # The kernel beneath ours was itself an override, and has been removed: fetch what is there now.
        if "has been invalidated" not in str(error):
            raise
    with lock:
        install(routing.active)
    return _stock[place](keyset, *args, **kwargs)
