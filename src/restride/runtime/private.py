"""Every use of a private name of torch or Triton, each with what happens once it is gone."""

import contextlib
import ctypes
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from restride.errors import BadIndex, Unsupported
from restride.runtime.locks import Lock

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:

    class TorchDispatchMode:  # type: ignore[no-redef]
        def __init__(self) -> None:
            raise Unsupported("this torch has no TorchDispatchMode, which direct calls and explain need")


Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")

# `data_ptr` makes a copy-on-write tensor copy itself, which a reader does not need.
read_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)

# Named tensors are gone from torch 2.14.
has_names: Callable[[Tensor], bool] | None = getattr(Tensor, "has_names", None)

# Explicit composites that reach our operators. Most others are factories and views, and must not be re-entered.
ARRIVING = ("stack", "stack.out", "embedding", "index_put_", "rot90", "_unsafe_index.Tensor", "masked_scatter_backward")

# What a kernel's metadata has set if Triton launches it in a way of its own. Older ones lack these.
OWN_LAUNCHES = ("instrumentation_mode", "launch_cooperative_grid", "launch_pdl")

# These come with TorchDispatchMode, and only those who use it need them.
_C = cast(Any, torch._C)
_push_mode = getattr(_C, "_push_on_torch_dispatch_stack", None)
_pop_mode = getattr(_C, "_pop_torch_dispatch_stack", None)

BelowAutograd = getattr(_C, "_AutoDispatchBelowAutograd", torch.inference_mode)

_interpreter_lock = Lock()


class DispatchMode(TorchDispatchMode):
    """Entered on this thread alone. torch's own `__enter__` also sets flags for the process, and takes longer."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it; see `hidden_from_dynamo`

    def __enter__(self: Value) -> Value:
        (_push_mode or TorchDispatchMode.__enter__)(self)  # type: ignore[arg-type]
        return self

    def __exit__(self, *error: Any) -> None:
        _pop_mode(None) if _push_mode and _pop_mode else super().__exit__(*error)


def has_modes() -> bool:
    """Whether a dispatch mode, such as a tracer's, would meet a call that is made now."""
    try:
        return torch._C._len_torch_dispatch_stack() > 0
    except AttributeError:
        return True  # which only costs a detour


def top_mode() -> Any:
    return _C._get_dispatch_stack_at(count - 1) if (count := _C._len_torch_dispatch_stack()) else None


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes. Without that, a direct call's backward pass is PyTorch's."""
    try:
        return torch._C._autograd._get_sequence_nr()  # type: ignore[attr-defined,no-any-return,unused-ignore]
    except AttributeError:
        return 0


def node_number(node: Any) -> int:
    return cast(int, node._sequence_nr())


def saving_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """Those that pack and unpack the tensors that this thread saves now."""
    try:
        return torch._C._autograd._top_saved_tensors_default_hooks(False)
    except AttributeError:
        return None


def unpacking_without(kind: type) -> contextlib.AbstractContextManager[Any]:
    """Tensors that the block saves are unpacked outside any mode of this kind. Checkpointing reruns a model there."""
    if (hooks := saving_hooks()) is None:
        return contextlib.nullcontext()

    def unpack(packed: Any) -> Tensor:
        with contextlib.ExitStack() as stack:
            if isinstance(mode := top_mode(), kind):
                cast(Any, mode).__exit__(None, None, None)
                stack.callback(cast(Any, mode).__enter__)
            return hooks[1](packed)

    return torch.autograd.graph.saved_tensors_hooks(hooks[0], unpack)


def untraced() -> contextlib.AbstractContextManager[Any]:
    """A block that leaves no node in the graph that is being traced. Without this, such nodes are only dead."""
    from torch.fx.experimental import proxy_tensor

    block: Callable[[], contextlib.AbstractContextManager[Any]]
    block = getattr(proxy_tensor, "disable_proxy_modes_tracing", contextlib.nullcontext)
    return block()


def schema(operator: Any) -> str:
    """An ATen overload's, without the namespace."""
    return str(operator._schema).removeprefix("aten::")


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values. Autograd's stand-ins for zeros have no memory at all."""
    try:
        zeros = tensor._is_zerotensor()
    except AttributeError:
        zeros = tensor.numel() > 0 and not (tensor.is_meta or read_address(tensor))
    return zeros or tensor.is_conj() or tensor.is_neg()


def is_ordinary(tensor: Tensor, key: str) -> bool:
    """Whether only autograd lies between an operator on `tensor` and the kernel at `key`: no mode, no transform."""
    try:
        found = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set()
        for name in (f"Autograd{key}", f"Autocast{key}", "ADInplaceOrView", "BackendSelect"):
            with contextlib.suppress(RuntimeError):  # not every device has an autocast
                found = found.remove(torch._C._dispatch_key_parse(name))
        return bool(found.highestPriorityTypeId() == torch._C._dispatch_key_parse(key))
    except AttributeError:
        return False  # and PyTorch takes the call


def is_dispatch_key(name: str) -> bool:
    """Not every device has one for each sparse layout."""
    try:
        torch._C._dispatch_key_parse(name)
    except (AttributeError, RuntimeError):
        return False  # and such calls stay PyTorch's
    return True


def needs_dispatcher(tensors: Iterable[Tensor]) -> bool:
    """Whether a mode, a transform or an unusual tensor has a say in a call that autograd is not to see."""
    try:
        is_unusual = torch._C._dispatch_isTensorSubclassLike  # which is also true under any mode
        return torch._C._are_functorch_transforms_active() or any(is_unusual(one) or is_lazy(one) for one in tensors)
    except AttributeError:
        return True  # which only costs a detour


def may_be_transforming() -> bool:
    """Whether `torch.func` or forward mode is at work. If not, no tensor needs to be asked."""
    try:
        return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    except AttributeError:
        return True


def tensor_offset() -> int | None:
    """Where in a tensor's Python object the C++ one lies. Without that, the fast path only hands calls back."""
    with contextlib.ExitStack() as stack:  # a mode would make a tensor of its own kind
        for name in ("_DisableTorchDispatch", "DisableTorchFunction"):
            stack.enter_context(getattr(_C, name, contextlib.nullcontext)())
        tensor = torch.empty(0, device="cpu")
    places = range(0, Tensor.__basicsize__, 8)
    own = getattr(tensor, "_cdata", -1)
    return next((at for at in places if ctypes.c_void_p.from_address(id(tensor) + at).value == own), None)


def register(overload: str, key: str, kernel: Callable[..., Tensor]) -> Callable[[], None]:
    """Put `kernel` on top at an ATen operator's key until the function that is returned is called."""
    library = lasting(torch.library.Library("aten", "IMPL"))
    try:  # `Library.impl` would also claim the place, and refuse it to other libraries
        library.m.impl(overload, key, kernel, True)  # type: ignore[union-attr]
    except (AttributeError, TypeError):
        library.impl(overload, kernel, key, with_keyset=True, allow_override=True)

    def unregister() -> None:
        getattr(library, "_destroy", lambda: None)()
        # torch.compile's dispatcher remembers which keys had a kernel, and would jump to one that is gone.
        name, _, form = overload.partition(".")
        getattr(getattr(getattr(torch.ops.aten, name), form or "default"), "_dispatch_cache", {}).clear()

    return unregister


def immortal(value: Value) -> Value:
    """Never collected, not even when Python empties the modules at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def lasting(library: torch.library.Library) -> torch.library.Library:
    """torch takes a library's kernels out in an exit handler, or when it is collected. Neither happens to this one."""
    for reference in weakref.getweakrefs(library):
        if isinstance(finalizer := reference.__callback__, weakref.finalize):
            finalizer.detach()
    return immortal(library)


class KeepingTensors(torch.overrides.TorchFunctionMode):
    """Note [Tensors at exit]
    Once Python is finalizing, torch 2.11 and later abort if a tensor's Python object dies while C++ holds the tensor,
    as a view holds its base. The results of operators under this mode never die.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return immortal(func(*args, **(kwargs or {})))


def top_kernel(overload: str, key: str) -> str:
    """Who registered the kernel that takes an ATen operator's calls at `key`."""
    try:
        lines = torch._C._dispatch_dump(f"aten::{overload}").splitlines()
    except AttributeError:  # this keeps a few bytes for good
        return repr(torch.library.get_kernel(f"aten::{overload}", key))
    return next((line for line in lines if line.startswith(f"{key}:")), "")


@cache
def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The kernel that writes an operator on tensors in terms of others, if it has one."""
    with contextlib.suppress(AttributeError):  # the operator then runs whole
        keys = torch._C.DispatchKey
        if "Tensor" not in schema(operator).rpartition("->")[2]:  # a question about sizes, which would be asked again
            return None
        if operator.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd):
            return partial(operator._op_dk, keys.CompositeImplicitAutograd)
        if operator.name().removeprefix("aten::") in ARRIVING:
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


def is_tracing() -> bool:
    """Whether tensors are torch.compile's or torch.export's stand-ins, which have no values."""
    try:
        return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    except AttributeError:
        return type(torch.empty(0, device="meta")) is not Tensor


def holds(condition: bool) -> bool:
    """Of sizes. What depends on a traced tensor's values is taken as true, and asserted when the graph runs."""
    if type(condition) is bool:
        return condition
    try:
        torch._check(condition)
    except AttributeError:
        return bool(condition)
    except RuntimeError:
        return False
    return True


def compile_options(function: Any, asserts: bool) -> dict[str, bool]:
    """Asserts need `debug`, which would also check every integer operation for overflow."""
    import triton

    version = tuple(map(int, triton.__version__.split(".")[:2]))
    if version < (3, 2):
        function.debug = asserts  # these ignore the first option, and refuse the second
        return {}
    fusion = {"enable_fp_fusion": True} if version >= (3, 9) else {}  # the default until then; unasked, it warns
    return {"debug": True, "sanitize_overflow": False, **fusion} if asserts else fusion


def relauncher(compiled: Any, current_stream: Callable[[int], int], device: int) -> Callable[..., None] | None:
    """A launch that takes plain addresses and skips Triton's checks, which cost more than the launch.

    Whoever keeps it must pass arguments of the same types and alignments. None if Triton has no such path.
    """
    try:
        run, metadata, _ = compiled.run, compiled.packed_metadata, compiled.function
    except AttributeError:
        return None

    def launch(programs: int, *arguments: int) -> None:
        # Through `compiled`, which is so kept alive: Triton unloads a kernel that is collected.
        run(programs, 1, 1, current_stream(device), compiled.function, metadata, None, None, None, *arguments)

    return launch


class Handle(NamedTuple):
    """A kernel as the driver knows it."""

    function: int
    threads: int
    shared_bytes: int
    owner: object = None  # `function` is valid while this lives


def launch_shape(metadata: Any) -> tuple[int, int] | None:
    """Threads and shared bytes. None if only Triton can launch it: in clusters, or with arguments of its own."""
    try:
        if metadata.num_ctas != 1 or metadata.global_scratch_size or metadata.profile_scratch_size:
            return None
        if any(getattr(metadata, name, None) for name in OWN_LAUNCHES):
            return None
        return metadata.num_warps * metadata.target.warp_size, metadata.shared
    except AttributeError:
        return None


def handle(compiled: Any) -> Handle | None:
    try:
        return Handle(int(compiled.function), *shape, compiled) if (shape := launch_shape(compiled.metadata)) else None
    except AttributeError:
        return None


def interpreter(asserts: bool) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes blocks that run Triton's interpreter from one thread at a time, with its arithmetic quiet.

    Nothing public turns its asserts on. If these names are gone, this fails as compiling can, before any launch.
    """
    import numpy
    from triton.runtime.errors import InterpreterError
    from triton.runtime.interpreter import interpreter_builder as builder

    own = replace(builder.options, debug=asserts, sanitize_overflow=False)

    @contextlib.contextmanager
    def interpreting() -> Iterator[None]:
        with _interpreter_lock, numpy.errstate(all="ignore"):
            options, builder.options = builder.options, own
            try:
                yield
            except InterpreterError as error:
                if failed := re.search(r"restride: ([\w ,]+)", str(error)):
                    raise BadIndex(failed[1]) from None
                raise
            finally:
                builder.options = options

    return interpreting
