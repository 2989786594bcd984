"""The private names of torch that fusing a layer uses."""

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, cast

import torch
from torch import nn
from torch.utils._device import DeviceContext

from restride.runtime.private import has_modes, may_be_transforming

# By default Dynamo allows itself some differences from Python, and ignores hooks that are added later.
EXACT = {
    "skip_nnmodule_hook_guards": False,
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "specialize_float": True,
    "optimize_ddp": False,
    "suppress_errors": False,
}


@contextlib.contextmanager
def exact_tracing() -> Iterator[None]:
    """Newer releases would tell every thread that it is being compiled, and PyG would skip its hooks there."""
    from torch._dynamo import config

    quiet = {name: contextlib.nullcontext for name in ("_compile_session_context",) if name in vars(torch.compiler)}
    before = {name: vars(torch.compiler)[name] for name in quiet}
    vars(torch.compiler).update(quiet)
    try:
        with config.patch(EXACT):
            yield
    finally:
        vars(torch.compiler).update(before)


def without_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs what Dynamo has made of the function already, or else the function as it is."""
    from torch._dynamo import run

    return cast(Callable[..., Any], run(function))


@contextlib.contextmanager
def tracing() -> Iterator[Any]:
    """In a back end of Dynamo's: the mode of its fake tensors, whose sizes it will guard."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing as without_saving_hooks
    from torch._guards import TracingContext

    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # or it would keep fake weights
    try:
        with enable_python_dispatcher(), without_saving_hooks():
            yield TracingContext.get().fake_mode
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def traced_code() -> list[CodeType]:
    """Of the functions that Dynamo has just read."""
    from torch._guards import TracingContext

    return TracingContext.get().traced_code


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return cast(contextlib.AbstractContextManager[Any], torch._C._DisableAutocast())


def out_of_place(operator: Any) -> Any:
    """The twin of one that writes in place, if it has one."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    return getattr(getattr(torch.ops.aten, name, None), operator._overloadname, None)


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks))


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def transform_at_work() -> str:
    """Anything of this thread's that is to see each operator or module. A default device does no harm."""
    if torch._C._get_tracing_state():
        return "torch.jit.trace is at work"
    if may_be_transforming():
        return "torch.func or forward mode is at work"
    if has_modes() or any(type(one) is not DeviceContext for one in torch.overrides._get_current_function_mode_stack()):
        return "a dispatch or function mode is at work"
    if nn.modules.module._has_any_global_hook():
        return "all modules have hooks"
    return "anomalies are being detected" * torch.is_anomaly_enabled()
