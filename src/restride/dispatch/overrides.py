"""Our kernels in PyTorch's dispatcher, each with the stock kernel behind it."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from restride.dispatch.arguments import as_tensor, engine_arguments
from restride.dispatch.call import Call, logger
from restride.dispatch.invoke import attempt
from restride.dispatch.padding_gradients import PAD
from restride.dispatch.routing import SMALL, Routing
from restride.errors import Invalid, Unsupported
from restride.ops import OPERATORS, Operator
from restride.ops.operand import require
from restride.runtime import private

Kernel = Callable[..., Tensor]

lock = threading.RLock()
_routing: Routing | None = None
_library: torch.library.Library | None = None
_stock: dict[tuple[str, str], Kernel] = {}


def active() -> Routing | None:
    return _routing


def install(routing: Routing | None) -> None:
    """Make the dispatcher follow `routing`. None restores PyTorch's own kernels."""
    global _routing, _library
    with lock:
        if _library is not None:
            private.unregister(_library)
        _routing, _library = routing, None
        if routing is None:
            return
        key = routing.backend.dispatch_key
        kernels: dict[tuple[str, str], Kernel] = {}
        for operator in (OPERATORS[name] for name in routing.operators):
            kernels |= {(name, key): _override(operator, name, routing) for name in operator.overloads}
            kernels |= {(name, f"Autograd{key}"): _tracked(operator, name, routing) for name in operator.composites}
        # All are fetched first, since registering one key changes what another falls back to.
        _stock.update({place: torch.library.get_kernel(f"aten::{place[0]}", place[1]).call_boxed for place in kernels})
        _library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for (overload, key), kernel in kernels.items():
                _library.impl(overload, kernel, key, with_keyset=True, allow_override=True)


def _override(operator: Operator, overload: str, routing: Routing) -> Kernel:
    place = overload, routing.backend.dispatch_key

    @private.hidden_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        # PyTorch copies the 1 of `x + 1` as a tensor, but passes it to Python as a number, and takes none back.
        if operator.refusal:
            args = (*map(as_tensor, args[:2]), *args[2:])
        if not (reason := routing.refusal(operator, overload, args, kwargs)):
            try:
                arguments, out = engine_arguments(operator, overload, args, kwargs)
                if operator.counted_size and operator.counted_size(args, arguments) < routing.min_bytes:
                    args = arguments  # so that PyTorch need not wait for the count again
                    raise Unsupported(SMALL)
                call = Call.fitting(operator, arguments, out)
            except (Invalid, Unsupported) as refusal:
                reason = str(refusal)
            else:
                return call.run()
        return _hand_back(operator, reason, place, keyset, args, kwargs)

    return kernel


def _tracked(operator: Operator, overload: str, routing: Routing) -> Kernel:
    """Note [Composites]
    PyTorch has no derivative for an operator that it writes in terms of others, so one that is overridden for a
    device alone silently loses its gradient. It is also overridden above autograd, as a direct call with its own.
    """
    key = routing.backend.dispatch_key
    place = overload, f"Autograd{key}"

    @private.hidden_from_dynamo
    def kernel(keyset: Any, *args: Any) -> Tensor:
        if not (reason := routing.refusal(operator, overload, args, {})):
            try:
                ordinary = private.is_ordinary(args[0], key) and forward_ad.unpack_dual(args[0]).tangent is None
                require(ordinary, "a transform or a mode is active")
                return attempt(operator.name, *engine_arguments(operator, overload, args, {})[0], rule=PAD)
            except (Invalid, Unsupported) as refusal:
                reason = str(refusal)
        return _hand_back(operator, reason, place, keyset, args, {})

    return kernel


def _hand_back(
    operator: Operator, reason: str, place: tuple[str, str], keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    logger.debug("%s: pytorch (%s)", operator.name, reason)
    try:
        return _stock[place](keyset, *args, **kwargs)
    except RuntimeError as error:
        # The kernel beneath ours was itself an override, and has been removed: fetch what is there now.
        if "has been invalidated" not in str(error):
            raise
    with lock:
        install(_routing)
    return _stock[place](keyset, *args, **kwargs)
