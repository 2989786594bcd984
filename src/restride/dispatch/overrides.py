"""Our kernels in PyTorch's dispatcher, each with the stock kernel behind it."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from restride.backends.profile import Backend
from restride.dispatch.arguments import engine_arguments
from restride.dispatch.call import Call, logger
from restride.errors import Invalid, Unsupported
from restride.ops import OPERATORS, Operator
from restride.runtime import private


class Routing(NamedTuple):
    """Which calls are ours."""

    backend: Backend
    operators: frozenset[str]
    min_bytes: int
    min_bytes_per_input: int

    def is_small(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        size = operator.size(*args, kwargs["reduce"]) if "reduce" in kwargs else operator.size(*args)
        # Looking at an input in Python takes as long as moving a good many bytes.
        return size < self.min_bytes or (type(args[0]) is list and size < self.min_bytes_per_input * len(args[0]))


lock = threading.RLock()
_routing: Routing | None = None
_library: torch.library.Library | None = None
_stock: dict[str, Callable[..., Tensor]] = {}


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
        _library, key = torch.library.Library("aten", "IMPL"), routing.backend.dispatch_key
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator in (OPERATORS[name] for name in routing.operators):
                for overload in operator.overloads:
                    _stock[overload] = torch.library.get_kernel(f"aten::{overload}", key).call_boxed
                    kernel = _override(operator, overload, routing)
                    _library.impl(overload, kernel, key, with_keyset=True, allow_override=True)


def _override(operator: Operator, overload: str, routing: Routing) -> Callable[..., Tensor]:
    @private.hidden_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        reason = "below min_bytes"
        if not routing.is_small(operator, args, kwargs):
            try:
                call = Call.fitting(operator, *engine_arguments(operator, overload, args, kwargs))
            except (Invalid, Unsupported) as refusal:
                reason = str(refusal)
            else:
                return call.run()
        logger.debug("%s: pytorch (%s)", operator.name, reason)
        try:
            return _stock[overload](keyset, *args, **kwargs)
        except RuntimeError as error:
            # The kernel beneath ours was itself an override, and has been removed: fetch what is there now.
            if "has been invalidated" not in str(error):
                raise
        with lock:
            install(_routing)
        return _stock[overload](keyset, *args, **kwargs)

    return kernel
