"""The drop-in's overrides above autograd, for the calls that need a derivative of ours. See Note [Own derivatives].

There an override meets every kind of tensor, and serves only those that nothing but autograd wants to see.
"""

import sys
from typing import Any

from torch import Tensor

from restride.compiler.arguments import tensors_in
from restride.errors import Invalid, Refused, Unsupported
from restride.integrations import derivatives, overrides
from restride.integrations.overrides import Beneath, Kernel
from restride.integrations.twins import aten_overload
from restride.runtime import fast_path, private, signature
from restride.runtime.request import Request


def above_autograd(beneath: Beneath) -> Kernel:
    operator, (overload, autograd_key), is_finalizing = beneath.operator, beneath.place, sys.is_finalizing
    key, functional = autograd_key.removeprefix("Autograd"), aten_overload(overload.replace("_.", ".").rstrip("_"))
    in_place = None if functional is aten_overload(overload) else aten_overload(overload)

    @private.hidden_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Tensor:
        if is_finalizing() or (active := overrides.settings_for(beneath)) is None:
            return beneath(keyset, *args, **kwargs)
        tensors, is_traced = tensors_in(args), private.is_tracing()  # which the fast path cannot see
        inexact = not is_traced and operator.has_inexact_gradient(*args) and derivatives.is_tracked(tensors)
        if not (inexact or operator.is_composite):
            if not is_traced and overrides.may_tell(beneath, active):
                fast_path.declined(None, *signature.guards(operator.has_inexact_gradient, operator, args, None))
            return beneath(keyset, *args, **kwargs)
        is_ordinary = all(private.is_ordinary(one, key) for one in tensors) and not derivatives.has_tangent(tensors)
        if not operator.is_composite:
            exact = derivatives.counted if is_ordinary else derivatives.widened
            return derivatives.applied(exact, functional, in_place, args, kwargs)
        request = Request(operator, overload, args, kwargs, active._replace(min_bytes=0) if inexact else active)
        try:
            if not is_ordinary:
                raise Unsupported("a transform, a mode or an unusual tensor")
            request.decide()
            return derivatives.circular_pad(*args)
        except Refused as refusal:
            inexact = inexact and not isinstance(refusal, Invalid)
            if not inexact:  # or the wider call is counted
                overrides.hand_back(beneath, request, refusal)
        return derivatives.widened(functional, *args) if inexact else beneath(keyset, *args, **kwargs)

    return kernel
