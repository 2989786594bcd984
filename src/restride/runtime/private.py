"""Every use of a private name of torch or Triton, each with its public stand-in where one exists."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from restride.errors import BadIndex

__all__ = ["TorchDispatchMode"]

Function = TypeVar("Function", bound=Callable[..., Any])

# `data_ptr` makes a copy-on-write tensor copy itself, which a reader does not need.
read_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)

# Named tensors are gone from torch 2.14.
has_names: Callable[[Tensor], bool] | None = getattr(Tensor, "has_names", None)

_interpreter_lock = threading.RLock()


def is_lazy_zero(tensor: Tensor) -> bool:
    """Autograd stands these in for zeros; they have no memory."""
    return tensor._is_zerotensor()


def unregister(library: torch.library.Library) -> None:
    """Take a library's kernels out of the dispatcher. Dropping the last reference does the same, later."""
    getattr(library, "_destroy", lambda: None)()


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The kernel that writes an ATen operator in terms of others, if it has one."""
    keys = torch._C.DispatchKey
    if operator.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd):
        return partial(operator._op_dk, keys.CompositeImplicitAutograd)
    # Most explicit composites are factories and views, which must not be re-entered.
    if operator.name() in ("aten::stack", "aten::stack.out", "aten::embedding", "aten::index_put_"):
        return partial(operator._op_dk, keys.CompositeExplicitAutograd)
    return None


def hidden_from_dynamo(function: Function) -> Function:
    """Keep torch.compile out of `function` and all that it calls, at no cost per call."""
    try:
        frames = cast(Any, torch._C)._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return cast(Function, torch.compiler.disable(function))
    return function


def leave_graph() -> None:
    """If torch.compile is tracing through the caller, make it stop and call the caller as it is."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()


def relauncher(compiled: Any, programs: int, device: int) -> Callable[..., None] | None:
    """A launch that takes plain addresses and skips Triton's checks, which cost more than the launch.

    Whoever keeps it must pass arguments of the same types and alignments. None if Triton has no such path.
    """
    from triton.runtime import driver

    try:
        run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
        current_stream = driver.active.get_current_stream
    except AttributeError:
        return None

    def launch(*arguments: int) -> None:
        run(programs, 1, 1, current_stream(device), function, metadata, None, None, None, *arguments)

    return launch


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Run Triton's interpreter from one thread at a time, with its asserts on and its arithmetic quiet."""
    import numpy
    from triton.runtime.errors import InterpreterError
    from triton.runtime.interpreter import interpreter_builder as builder

    with _interpreter_lock, numpy.errstate(all="ignore"):
        options = builder.options
        builder.options = replace(options, debug=True, sanitize_overflow=False)
        try:
            yield
        except InterpreterError as error:
            if "restride: index out of range" in str(error):
                raise BadIndex("index out of range") from None
            raise
        finally:
            builder.options = options
