"""`Request`: an ATen call, whichever way it came in. The drop-in, direct calls and `explain` all `decide` here."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from restride.backends import detect
from restride.backends.profile import Backend
from restride.compiler import pipeline
from restride.compiler.arguments import Result
from restride.compiler.pipeline import Config
from restride.errors import Declined, Invalid, Unsupported
from restride.ops import Operator
from restride.runtime import bounds, fast_path, private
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
        return self.out

    @property
    def out(self) -> Tensor | None:
        return self.kwargs.get("out", self.kwargs.get("grad_input"))

    def decide(self, default: Backend | None = None) -> Call:
        """Raises `Refused` if the call is for PyTorch. `default` plans for a device that has no back end."""
        return self.call(*self.adapted(default))

    def adapted(self, default: Backend | None = None) -> tuple[Sequence[Any], Config]:
        """The first half of `decide`, which is quick: what to compile, unless the call is declined out of hand."""
        operator, args = self.operator, self.arguments()
        config = self.config(default)
        if not config.forced:  # asked of the tensors themselves: a small call is over before it could be described
            pipeline.decline(operator, args, config)
        # The dispatcher makes lazy tensors real by copying them, so only the copying operators ever see one.
        if operator.refusal and any(isinstance(arg, Tensor) and private.is_lazy(arg) for arg in args):
            raise Declined("a lazily conjugated, negated or zero tensor")
        if not (operator.adapt and operator.needs_adapting(*args)):
            return args, config
        fast_path.stop_listening()
        least = pipeline.threshold(operator, args, config) * operator.replanning(*args)
        return operator.adapt(*args), config._replace(min_bytes=least)

    def call(self, args: Sequence[Any], config: Config) -> Call:
        """The second half."""
        try:
            return Call(self.operator, args, self.written, config)
        except Declined as declined:
            if self.operator.is_direct and self.operator.needs_adapting(*self.arguments()):
                # A mask chose little. With its ids, PyTorch need not wait for the count again.
                declined.arguments = tuple(args)
            raise

    def assembled(self, result: Result, args: Sequence[Any]) -> Result:
        """What the caller gets, from what the job on the `adapted` arguments made."""
        operator = self.operator
        if operator.assemble and operator.needs_adapting(*(given := self.arguments())):
            return operator.assemble(result, given, *args)
        return result

    def check(self) -> None:
        """Raises `BadIndex` for what would fail on the device, whether or not the call is then served."""
        operator, args = self.operator, self.arguments()
        adapted = operator.adapt(*args) if operator.adapt and operator.needs_adapting(*args) else args
        bounds.check(operator, adapted, self.written, self.config())

    def arguments(self) -> tuple[Any, ...]:
        """As the operator takes them."""
        operator, overload, args, kwargs, _ = self
        if operator.keywords:
            args = (*args, *(kwargs.get(name, default) for name, default in operator.keywords))
        elif kwargs:  # beside the result, there is only one
            args = (*args, *(value for name, value in kwargs.items() if name not in OUT_NAMES))
        return operator.translate(overload, *args) if operator.translate else args

    def config(self, default: Backend | None = None) -> Config:
        first, min_bytes, forced = self.args[0], self.settings.min_bytes, self.settings.forced
        if is_concat := type(first) is list:
            if not first:
                raise Invalid("there are no inputs")
            first = first[0]
        if not (backend := detect.for_device(device := first.device) or default):
            raise Unsupported(detect.why_unserved(device))
        deterministic, capturing = (
            torch.are_deterministic_algorithms_enabled(),
            is_concat and detect.is_capturing(device),
        )
        return Config(backend, min_bytes, forced, deterministic, capturing, fast_path.launches_for(backend))
