"""Having Triton compile and load each kernel, once."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from restride.backends.profile import Backend
from restride.codegen.launch import Kernel, Launch
from restride.errors import CompileFailed
from restride.ir.views import VECTOR_BYTES
from restride.log import logger
from restride.runtime import code_cache, private
from restride.runtime.locks import Lock
from restride.runtime.retries import Retries

Result = TypeVar("Result")


class Loaded(NamedTuple):
    launch: Callable[..., None]  # takes the number of programs, then the pointers, then the scalars
    by_address: bool = False  # pointers are plain numbers, and not what `pointer` gives
    handle: private.Handle | None = None


# At exit, a kernel's destructor may come too late to find Triton's modules.
LOADED: dict[tuple[object, ...], Loaded] = private.immortal({})
_failed: dict[tuple[object, ...], Retries] = {}
_environment_lock = Lock()


def loaded(launch: Launch, backend: Backend, device: torch.device) -> Loaded:
    kernel = launch.kernel
    key = kernel[:-1], id(kernel.function), device, backend.device_asserts, backend.stream
    if found := LOADED.get(key):
        return found
    retries, started = _failed.get(key) or Retries(), time.monotonic()
    if retries.is_due():
        try:
            if backend.is_interpreted:
                found = _interpreted(launch, backend)
            else:
                found = with_any_cache(partial(_compile, launch, backend, device))
        except Exception as error:
            last_line = [type(error).__name__, *str(error).strip().splitlines()][-1]
            retries.failed(started, f"{kernel.name} failed to compile: {last_line.strip()}")
            logger.info("%s", retries.reason, exc_info=True)
            _failed[key] = retries
        else:
            _failed.pop(key, None)
            return LOADED.setdefault(key, found)
    raise CompileFailed(retries.reason)


def with_any_cache(build: Callable[[], Result]) -> Result:
    """Triton compiles nothing without a cache that it can write, so if need be it is lent a temporary one."""
    try:
        return build()
    except OSError as error:
        logger.info("compiling in a temporary folder: %s", error)
    with tempfile.TemporaryDirectory() as spare, _environment({"TRITON_CACHE_DIR": spare}):
        return build()


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Triton takes some options only from there. Others' kernels are to be compiled as before."""
    if not variables:
        yield
        return
    with _environment_lock:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        try:
            os.environ.update(variables)
            yield
        finally:
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(before)


def pointer(tensor: torch.Tensor, offset: int, dtype: str) -> Any:
    """What Triton takes for a pointer so many bytes into the tensor, whatever its own type."""
    import triton
    import triton.language as tl

    start = int(tensor.storage_offset()) * tensor.element_size() + offset
    first = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage(), start, (1,), (1,))
    return triton.reinterpret(first, getattr(tl, "uint8" if dtype == "bool" else dtype))


def warmed_up(kernel: Kernel, scalars: Sequence[int], asserts: bool) -> tuple[Any, dict[str, Any], Any]:
    """The function, the options of its launches, and what Triton has compiled of it for the current device."""
    function = _function(kernel)
    options = {"num_warps": kernel.warps, **private.compile_options(function, asserts)}
    spare = torch.empty(VECTOR_BYTES, dtype=torch.uint8, device="cpu")
    # These are no tensors, so Triton cannot specialise on their size, as it does for some vendors.
    stand_ins = [pointer(spare, not known, dtype) for dtype, known in zip(kernel.types, kernel.aligned, strict=True)]
    return function, options, function.warmup(*stand_ins, *scalars, grid=(1,), **options)


def _compile(launch: Launch, backend: Backend, device: torch.device) -> Loaded:
    variables = backend.toolchain.compile_environment
    with backend.guard(device), _environment(variables):
        function, options, compiled = warmed_up(launch.kernel, launch.scalars, backend.device_asserts)
        compiled[1, 1, 1]  # loads it, which fails if the device is too small for it
    # Triton specialises a back end's own kernel on its numbers, so it has to see each launch.
    quick = backend.stream and not launch.kernel.function and private.relauncher(compiled, backend.stream, device.index)
    if quick:
        return Loaded(quick, True, private.handle(compiled))

    def ordinary(programs: int, *arguments: Any) -> None:
        function[(programs,)](*arguments, **options)

    return Loaded(_environment(variables)(ordinary) if variables else ordinary)  # any such launch may compile


def _interpreted(launch: Launch, backend: Backend) -> Loaded:
    function, warps = _function(launch.kernel), launch.kernel.warps
    interpreting = private.interpreter(backend.device_asserts)

    def interpret(programs: int, *arguments: Any) -> None:
        with interpreting():
            function[(programs,)](*arguments, num_warps=warps)

    return Loaded(interpret)


def _function(kernel: Kernel) -> Any:
    return kernel.function or code_cache.load(kernel)
