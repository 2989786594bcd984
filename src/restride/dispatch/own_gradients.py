"""What stands above autograd, for the calls whose derivative in PyTorch is missing or inexact.

Note [Own gradients]
PyTorch has no derivative for an operator that it writes in terms of others, so one that is overridden for a device
alone silently loses its gradient. And some of its derivatives add or count in the tensor's own 16 bits. Such calls
are served above autograd, as direct calls, which bring their own. There an override meets every kind of tensor, and
serves only those that nothing but autograd wants to see.
"""

import sys
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from restride.dispatch import overrides
from restride.dispatch.invoke import attempt
from restride.dispatch.overrides import Kernel, Stock
from restride.dispatch.tracking import is_tracked
from restride.engine.arguments import tensors_in
from restride.errors import Invalid, ShortOfMemory, Unsupported
from restride.runtime import gate, private


def above_autograd(stock: Stock) -> Kernel:
    operator, (overload, autograd_key), is_finalizing = stock.operator, stock.place, sys.is_finalizing
    name, _, form = overload.partition(".")
    key, in_place = autograd_key.removeprefix("Autograd"), name.endswith("_")
    op = getattr(getattr(torch.ops.aten, name), form or "default")

    @private.hidden_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        if is_finalizing() or (rules := overrides.rules_for(stock)) is None:
            return stock(keyset, *args, **kwargs)
        tensors = tensors_in(args)
        is_traced = private.is_tracing()  # which the gate cannot see
        inexact = not is_traced and operator.has_inexact_gradient(*args) and is_tracked(tensors)
        if not (inexact or operator.is_composite):
            if not is_traced:
                gate.passed_on()
            return stock(keyset, *args, **kwargs)
        if not all(_is_ordinary(tensor, key) for tensor in tensors):
            reason = "a transform, a mode or an unusual tensor"
        elif inexact or not (reason := overrides.refusal(rules, stock, args, kwargs)):
            try:
                arguments = operator.translate(overload, *args) if operator.translate else args
                return attempt(operator.name + "_" * in_place, *arguments, **kwargs)
            except Invalid as error:
                reason, inexact = str(error), False
            except (Unsupported, ShortOfMemory) as refusal:
                reason = overrides.explained(refusal)
        if inexact:
            first, result = args[0], op(*map(_widened, args), **kwargs)
            return cast(Tensor, first.copy_(result) if in_place else result.to(first.dtype))
        if operator.is_composite:  # any other call is counted beneath autograd
            overrides.note_handed_back(operator, reason)
        return stock(keyset, *args, **kwargs)

    return kernel


def _is_ordinary(tensor: Tensor, key: str) -> bool:
    return private.is_ordinary(tensor, key) and forward_ad.unpack_dual(tensor).tangent is None


def _widened(argument: Any) -> Any:
    """In 32 bits the result is the same, and PyTorch's own derivative is rounded once."""
    is_float = isinstance(argument, Tensor) and (argument.is_floating_point() or argument.is_complex())
    return argument.to(torch.promote_types(argument.dtype, torch.float32)) if is_float else argument
