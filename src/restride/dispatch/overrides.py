"""What stands in for one of PyTorch's kernels: it serves a call, or hands it back."""

import contextlib
import logging
import warnings
from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from restride.dispatch import routing
from restride.dispatch.invoke import attempt, runner
from restride.dispatch.routing import SMALL, Routing
from restride.engine import bounds
from restride.engine.arguments import as_tensor, engine_arguments, split_arguments
from restride.engine.call import Call
from restride.errors import CompileFailed, Invalid, Unsupported
from restride.log import logger
from restride.ops import Operator
from restride.runtime import gate, private
from restride.watch import record
from restride.watch.rerun import Rerun

Kernel = Callable[..., Tensor]

_warned_of_compiling = False


def override(operator: Operator, place: gate.Place, stock: Kernel, alone: bool) -> Kernel:
    """An override that is `alone` has no stock kernel behind it, and so takes calls of any size."""
    overload, key = place[0], place[1].removeprefix("Autograd")
    above_autograd, copies = place[1] != key, operator.name in ("clone", "copy_")

    def prepared(rules: Routing, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        arguments, out = engine_arguments(operator, overload, args, kwargs)
        if operator.counted_size and operator.counted_size(args, arguments) < rules.least_bytes(args[0]):
            raise _Counted(arguments)
        return Call.fitting(operator, arguments, out)

    def repeated(rules: Routing, /, *args: Any, **kwargs: Any) -> Callable[[], Tensor]:
        """Where the gate repeats a call, only its launches are left."""
        call = prepared(rules, args, kwargs)
        replayed = call.is_only_launches and _is_as_given(call, args, kwargs)
        return call.run if replayed else lambda: runner(prepared(rules, args, kwargs), rules.checks)()

    def serve(rules: Routing, call: Call, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        run = runner(call, rules.checks)
        if record.OPEN:
            rerun = Rerun(partial(repeated, rules), partial(stock, keyset), args, kwargs, call.out)
            result = record.served(call, run, rerun)
        else:
            result = run()
        if _may_skip_python(rules) and call.is_only_launches and _is_as_given(call, args, kwargs):
            gate.served(operator.name, call.program)
        return result

    @private.hidden_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        # PyTorch copies the 1 of `x + 1` as a tensor, but passes it to Python as a number, and takes none back.
        if copies:
            args = (*map(as_tensor, args[:2]), *args[2:])
        rules = routing.active  # see Note [Threads]
        if rules is None or operator.name not in rules.operators or (record.thread.aside and not alone):
            return stock(keyset, *args, **kwargs)
        rules = rules._replace(min_bytes=0) if alone else rules
        if rules.checks and operator.indexed:
            with record.aside(), contextlib.suppress(Invalid, Unsupported):
                bounds.check(operator, *engine_arguments(operator, overload, args, kwargs))
        if above_autograd and not _is_ordinary(args[0], key):
            reason = "a transform, a mode or an unusual tensor"
        elif reason := rules.refusal(operator, overload, args, kwargs) or "":
            if _may_skip_python(rules):
                gate.declined(operator.name, reason)
        else:
            try:
                if above_autograd:
                    return attempt(operator.name, *engine_arguments(operator, overload, args, kwargs)[0])
                call = prepared(rules, args, kwargs)
            except _Counted as counted:
                reason, args = SMALL, counted.args[0]
            except (Invalid, Unsupported) as refusal:
                reason = _explained(refusal)
            else:
                return serve(rules, call, keyset, args, kwargs)
        if alone:
            raise Unsupported(f"{operator.name}(): {reason}; and PyTorch has no aten::{overload} for this device")
        logger.debug("%s: pytorch (%s)", operator.name, reason)
        if record.OPEN:
            record.handed_back(operator.name, reason)
        return stock(keyset, *args, **kwargs)

    return kernel


class _Counted(Exception):
    """A mask turned out to choose little. This brings its ids, so that PyTorch need not wait for the count again."""


def _may_skip_python(rules: Routing) -> bool:
    return not (rules.checks or (record.OPEN and record.reruns()) or logger.isEnabledFor(logging.DEBUG))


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
