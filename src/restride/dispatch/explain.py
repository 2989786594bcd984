"""`explain`: what the engine would do with a call."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from restride.backends import detect
from restride.backends.profile import Backend
from restride.dispatch import direct, routing
from restride.dispatch.invoke import twin
from restride.dispatch.routing import Routing, outright_refusal
from restride.engine.arguments import engine_arguments, require_plain, tensors_in
from restride.engine.call import lower
from restride.engine.planning import REPLACED
from restride.errors import Invalid, Unsupported
from restride.kernels.emitter import bind
from restride.ops import CONTRACT, OPERATORS, SORT, Operator
from restride.planner import make_plan
from restride.planner.plan import Launch
from restride.runtime import private

BY_OVERLOAD = {
    overload: operator for operator in (*OPERATORS.values(), SORT, CONTRACT) for overload in operator.overloads
}


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Describe the plan for each restride operator that `function(*args, **kwargs)` reaches.

    The text gives the merged axes, the schedule, the tile, the bytes and the generated source. It is
    for reading, and its layout may change. restride's operators are planned and not run: they return
    zeros, and leave `out=` and in-place operands as they are. Meta tensors are enough.
    """
    with _Explainer() as explainer, _CircularPads():
        _through_pytorch(function)(*args, **kwargs)
    name = getattr(function, "__name__", "the function")
    return "\n".join(explainer.lines) or f"{name} reaches none of restride's operators: {', '.join(OPERATORS)}"


def _through_pytorch(function: Callable[..., Any]) -> Callable[..., Any]:
    """A direct call does not pass the dispatcher, where the explainer waits. PyTorch's twin of it does."""
    if getattr(function, "__module__", None) != direct.__name__:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        if function in (direct.gather_backward, direct.embedding_dense_backward):  # ATen has no defaults for these
            bound.apply_defaults()
        return twin(function.__name__)(*bound.args, **bound.kwargs)

    return call


class _Explainer(private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        overload = func.name().removeprefix("aten::")
        operator, rules = BY_OVERLOAD.get(overload), routing.active
        if operator is None or (operator.opt_in and not (rules and operator.name in rules.operators)):
            if (composite := private.composite_kernel(func)) is None:
                return func(*args, **kwargs)
            with self:
                return composite(*args, **kwargs)
        try:
            require_plain((*args, *kwargs.values()))
            if reason := outright_refusal(operator, args, kwargs):
                raise Unsupported(reason)
            arguments, out = engine_arguments(operator, overload, args, kwargs)
            lowering, device = lower(operator, arguments, out), tensors_in(arguments)[0].device
            backend = detect.for_device(device) or detect.for_planning()
            replaced = operator.name in backend.operators
            transfers = [] if replaced else lowering.transfers
            plan = make_plan(transfers, backend, torch.are_deterministic_algorithms_enabled())
        except (Invalid, Unsupported) as refusal:
            self.lines.append(f"{operator.name}: pytorch ({refusal})")
            return func(*args, **kwargs)
        self.lines += [
            f"{operator.name}: {REPLACED if replaced else plan.schedule}",
            f"  back end     {backend.name}{_routing_note(operator, overload, args, kwargs, backend, device)}",
            f"  bytes        {lowering.least_bytes():,} to move, {plan.scratch_bytes:,} of scratch",
        ]
        for number, step in enumerate(plan.steps, 1):
            self.lines += [f"\nstep {number}: {step.schedule}", *_describe(step, backend)]
        _, shape, strides, dtype, *_ = lowering.result
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_() if out is None else out


class _CircularPads(torch.overrides.TorchFunctionMode):
    """PyTorch takes circular padding apart above autograd, before the explainer could see it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.nn.functional.pad or kwargs.get("mode") != "circular":
            return func(*args, **kwargs)
        with torch.inference_mode():  # which has no such layer
            padded = func(*args, **kwargs)
        return torch.zeros_like(padded, requires_grad=args[0].requires_grad and torch.is_grad_enabled())


def _routing_note(
    operator: Operator, overload: str, args: Any, kwargs: Any, backend: Backend, device: torch.device
) -> str:
    if detect.for_device(device) is None:
        return f" (planned only: no back end runs on {device.type} here)"
    if operator.name not in OPERATORS:
        return ""
    rules = routing.active or Routing(backend)
    if operator.name not in rules.operators:
        return " (excluded: the drop-in leaves this call to PyTorch)"
    reason = rules.refusal(operator, overload, args, kwargs)
    return f" ({reason}: the drop-in leaves this call to PyTorch)" if reason else ""


def _describe(step: Launch, backend: Backend) -> Iterator[str]:
    transfer, tiling, bound = step.transfer, step.tiling, bind(step, backend.max_programs)
    role = "joined" if transfer.spans else "indexed"
    special = "" if transfer.axis is None else f", {role} on axis {transfer.axis}"
    yield f"  merged axes  {transfer.shape}{special}"
    views = {"target": (transfer.target,), "source": transfer.sources, "index": [i.view for i in transfer.indices]}
    for name, group in views.items():
        if group and (view := group[0]):
            others = f", and {len(group) - 1:,} more" if len(group) > 1 else ""
            yield f"  {name:<13}{view.dtype.name}, strides {view.strides}{others}"
    if step.kernel:
        yield f"  grid         {bound.programs:,} programs of {bound.warps} warps, the back end's own kernel"
        return
    axes = f"{tiling.rows} x {tiling.columns}"
    yield f"  tile         {tiling.height} x {tiling.width} over axes {axes}, {tiling.warps} warps"
    yield f"  grid         {bound.programs:,} programs, {64 if step.wide_offsets else 32}-bit offsets\n"
    yield bound.kernel.source
