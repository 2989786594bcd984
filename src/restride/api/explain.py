"""`explain`: what restride would do with a call."""

import contextlib
from collections.abc import Callable, Iterator
from textwrap import indent
from typing import Any

import torch
from torch import Tensor

from restride.backends import detect
from restride.codegen import Step
from restride.codegen.launch import Launch
from restride.compiler import pipeline
from restride.compiler.arguments import tensors_in
from restride.errors import Declined, Refused
from restride.integrations import derivatives
from restride.integrations.force import Interceptor, require_plain
from restride.integrations.graph_operators import SERVED
from restride.ops import BY_OVERLOAD, OPERATORS
from restride.runtime import settings
from restride.runtime.call import Call
from restride.runtime.request import Request


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Describe the plan for each restride operator that `function(*args, **kwargs)` reaches.

    The text gives the merged axes, the schedule, the tile, the bytes and the generated source. It is
    for reading, and its layout may change. restride's operators are planned and not run: they return
    zeros, and leave `out=` and in-place operands as they are. Meta tensors are enough.
    """
    with _Explainer() as explainer, _CircularPads(explainer):
        function(*args, **kwargs)
    name = getattr(function, "__name__", "the function")
    return "\n".join(explainer.lines) or f"{name} reaches none of restride's operators: {', '.join(OPERATORS)}"


class _Explainer(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def request(self, overload: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request | None:
        if overload in SERVED:
            return Request(*SERVED[overload], args, kwargs, settings.forced())
        operator, active = BY_OVERLOAD.get(overload), settings.active or settings.Settings()
        if operator is None or (operator.opt_in and operator.name not in active.operators):
            return None
        is_sparse = any(isinstance(arg, Tensor) and arg.layout is not torch.strided for arg in args)
        return Request(operator, overload, args, kwargs, active) if is_sparse or not operator.is_sparse else None

    def take(self, request: Request, function: Any) -> Any:
        name, written = request.operator.name, request.written
        try:
            require_plain([] if request.operator.is_sparse else [*tensors_in(request.args), written])
            call, declined = self._decided(request)
        except Refused as refusal:
            self.lines.append(f"{name}: pytorch ({refusal})")
            return function(*request.args, **request.kwargs)
        job, device = call.launcher.job, call.launcher.device
        runs = detect.for_device(device) is not None
        note = "" if runs else f" (planned only: no back end runs on {device.type} here)"
        if declined and runs and settings.active:
            self.lines += [f"{name}: pytorch ({declined})", f"  if served    {job.schedule}"]
        else:
            self.lines.append(f"{name}: {job.schedule}")
            note = note or (f" ({declined}: the drop-in would leave this call to PyTorch)" if declined else "")
        self.lines.append(f"  back end     {call.launcher.backend.name}{note}")
        self.lines.append(f"  bytes        {job.least_bytes:,} to move, {job.scratch_bytes:,} of scratch")
        steps = pipeline.schedule(call.lowering(), call.launcher.signature.config).steps if job.launches else []
        for number, (step, launch) in enumerate(zip(steps, job.launches, strict=True), 1):
            self.lines += [f"\nstep {number}: {step.name}", *_described(step, launch)]
        if written is None:
            zeros = [torch.empty_strided(*one[1:3], dtype=one.dtype, device=device).zero_() for one in job.results]
            return request.assembled(tuple(zeros) if len(zeros) > 1 else zeros[0], call.args)
        return None if request.settings.forced else written

    def _decided(self, request: Request) -> tuple[Call, str]:
        """The call as it is served, or as a direct call would serve it, with why the drop-in does not."""
        backend, reason = detect.for_planning(), "excluded"
        if request.settings.forced or request.operator.name in request.settings.operators:
            try:
                with self if settings.active else contextlib.nullcontext():  # the drop-in serves copies of operands too
                    return request.decide(backend).without_overlap(), ""
            except Declined as declined:
                reason = str(declined)
        try:
            return request._replace(settings=settings.forced()).decide(backend).without_overlap(), reason
        except Refused:
            if settings.active:  # the drop-in stops at its first reason
                raise Declined(reason) from None
            raise


class _CircularPads(torch.overrides.TorchFunctionMode):
    """PyTorch takes circular padding apart above autograd, before the explainer could see it."""

    def __init__(self, explainer: _Explainer) -> None:
        self._explainer = explainer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, lines = kwargs or {}, self._explainer.lines
        if func is not torch.nn.functional.pad or kwargs.get("mode") != "circular":
            return func(*args, **kwargs)
        first = len(lines)
        with torch.inference_mode():  # which has no such layer
            padded = func(*args, **kwargs)
        if not derivatives.is_tracked(args[:1]):
            return torch.zeros_like(padded)
        if ": pytorch" in lines[first] and not OPERATORS["pad"].has_inexact_gradient(*args):
            return func(*args, **kwargs)
        del lines[first:]
        return derivatives.circular_pad(*args)


def _described(step: Step, launch: Launch) -> Iterator[str]:
    tiling = step.tiling
    yield indent(str(step.node), "  ")
    if launch.kernel.function:
        yield f"  grid         {launch.programs:,} programs of {tiling.warps} warps, the back end's own kernel"
        return
    axes = f"{tiling.rows} x {tiling.columns}"
    yield f"  tile         {tiling.height} x {tiling.width} over axes {axes}, {tiling.warps} warps"
    yield f"  grid         {launch.programs:,} programs, {64 if step.wide_offsets else 32}-bit offsets\n"
    yield launch.kernel.source
