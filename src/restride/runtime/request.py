"""`Request`: an ATen call, whichever way it came in. The drop-in, direct calls and `explain` all `decide` here."""

from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from restride.backends import detect
from restride.backends.profile import Backend
from restride.compiler import pipeline
from restride.compiler.arguments import tensors_in
from restride.compiler.pipeline import Config
from restride.errors import Declined, Invalid, Unsupported
from restride.ops import Operator
from restride.runtime import bounds, private
from restride.runtime.call import Call
from restride.runtime.settings import Settings

OUT_NAMES = ("out", "grad_input")


class Request(NamedTuple):
    operator: Operator
    overload: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: Settings

    @property
    def written(self) -> Tensor | None:
        """The caller's tensor that the call writes to, if any."""
        if self.overload.partition(".")[0][-1] == "_":
            return cast(Tensor, self.args[0])
        return self.kwargs.get("out", self.kwargs.get("grad_input"))

    def decide(self, default: Backend | None = None) -> Call:
        """Raises `Refused` if the call is for PyTorch. `default` plans for a device that has no back end."""
        operator, args = self.operator, self._arguments()
        config = self._config(args, default)
        if not config.forced:  # asked of the tensors themselves: a small call is over before it could be described
            pipeline.decline(operator, args, config)
        # The dispatcher makes lazy tensors real by copying them, so only the copying operators ever see one.
        if operator.refusal and any(isinstance(arg, Tensor) and private.is_lazy(arg) for arg in args):
            raise Declined("a lazily conjugated, negated or zero tensor")
        adapted, out = operator.adapt(*args) if operator.adapt else args, self.written
        if adapted is args or _are_same(tensors_in(args), tensors_in(adapted)):
            call = Call(operator, adapted, out, config)
            call.is_repeatable = self.kwargs.keys().isdisjoint(OUT_NAMES)
            return call
        try:
            call = Call(
                operator, adapted, out, config._replace(min_bytes=config.min_bytes * operator.replanning(*args))
            )
        except Declined as declined:  # a mask chose little; with its ids, PyTorch need not wait for the count again
            declined.arguments = adapted
            raise
        call.is_repeatable = False
        return call

    def check(self) -> None:
        """Raises `BadIndex` for what would fail on the device, whether or not the call is then served."""
        operator, args = self.operator, self._arguments()
        config = self._config(args, None)
        bounds.check(operator, operator.adapt(*args) if operator.adapt else args, self.written, config)

    def _arguments(self) -> tuple[Any, ...]:
        """As the operator takes them."""
        operator, overload, args, kwargs, _ = self
        if kwargs:  # beside the result, no operator has more than one
            args = (*args, *(value for name, value in kwargs.items() if name not in OUT_NAMES))
        return operator.translate(overload, *args) if operator.translate else args

    def _config(self, args: Sequence[Any], default: Backend | None) -> Config:
        first, inputs, min_bytes = args[0], 0, self.settings.min_bytes
        if type(first) is list:
            if not first:
                raise Invalid("there are no inputs")
            first, inputs = first[0], len(first)
        if not (backend := detect.for_device(first.device) or default):
            raise Unsupported(detect.why_unserved(first.device))
        if min_bytes is None:  # looking at an input in Python takes as long as moving a good many bytes
            min_bytes = max(backend.min_bytes, backend.min_bytes_per_input * inputs)
        capturing = inputs > backend.thresholds.max_concat_launches and detect.is_capturing(first.device)
        return Config(backend, min_bytes, self.settings.forced, torch.are_deterministic_algorithms_enabled(), capturing)


def _are_same(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return len(tensors) == len(others) and all(map(is_, tensors, others))
