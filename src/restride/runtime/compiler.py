"""Turning generated kernels into launches, once each."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from restride.backends.profile import Backend
from restride.errors import CompileFailed
from restride.ir.transfer import VECTOR_BYTES
from restride.kernels.addressing import triton_type
from restride.kernels.emitter import BoundKernel
from restride.log import logger
from restride.runtime import code_cache, private
from restride.runtime.locks import Lock
from restride.runtime.retries import Retries

Result = TypeVar("Result")


class Compiled(NamedTuple):
    launch: Callable[..., None]  # takes the number of programs, then the pointers, then the scalars
    by_address: bool = False  # pointers are plain numbers, and not what `pointer` gives
    loaded: private.Loaded | None = None


# At exit, a kernel's destructor may come too late to find Triton's modules.
COMPILED: dict[tuple[object, ...], Compiled] = private.immortal({})
_failed: dict[tuple[object, ...], Retries] = {}
_environment_lock = Lock()


def compiled(bound: BoundKernel, aligned: tuple[bool, ...], backend: Backend, device: torch.device) -> Compiled:
    """Triton compiles in which pointers are `aligned` to a vector, and a launch by address checks nothing."""
    code = bound.kernel.source or id(bound.kernel.function)
    key = code, bound.warps, bound.types, aligned, device, backend.device_asserts, backend.stream
    if kernel := COMPILED.get(key):
        return kernel
    retries, started = _failed.get(key) or Retries(), time.monotonic()
    if retries.is_due():
        try:
            if backend.is_interpreted:
                kernel = _interpreted(bound, backend)
            else:
                kernel = with_any_cache(partial(_compile, bound, aligned, backend, device))
        except Exception as error:
            last_line = [type(error).__name__, *str(error).strip().splitlines()][-1]
            retries.failed(started, f"{bound.kernel.name} failed to compile: {last_line.strip()}")
            logger.info("%s", retries.reason, exc_info=True)
            _failed[key] = retries
        else:
            _failed.pop(key, None)
            return COMPILED.setdefault(key, kernel)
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
    return triton.reinterpret(first, getattr(tl, triton_type(dtype)))


def warmed_up(bound: BoundKernel, aligned: tuple[bool, ...], asserts: bool) -> tuple[Any, dict[str, Any], Any]:
    """The function, the options of its launches, and what Triton has compiled of it for the current device."""
    function = _function(bound)
    options = {"num_warps": bound.warps, **private.compile_options(function, asserts)}
    spare = torch.empty(VECTOR_BYTES, dtype=torch.uint8, device="cpu")
    # These are no tensors, so Triton cannot specialise on their size, as it does for some vendors.
    stand_ins = [pointer(spare, not known, dtype) for dtype, known in zip(bound.types, aligned, strict=True)]
    return function, options, function.warmup(*stand_ins, *bound.scalars, grid=(1,), **options)


def _compile(bound: BoundKernel, aligned: tuple[bool, ...], backend: Backend, device: torch.device) -> Compiled:
    with backend.guard(device), _environment(backend.compile_environment):
        function, options, kernel = warmed_up(bound, aligned, backend.device_asserts)
        kernel[1, 1, 1]  # loads it, which fails if the device is too small for it
    # Triton specialises a back end's own kernel on its numbers, so it has to see each launch.
    quick = backend.stream and not bound.kernel.function and private.relauncher(kernel, backend.stream, device.index)
    if quick:
        return Compiled(quick, True, private.loaded(kernel))

    def launch(programs: int, *arguments: Any) -> None:
        with _environment(backend.compile_environment):  # any launch may compile
            function[(programs,)](*arguments, **options)

    return Compiled(launch)


def _interpreted(bound: BoundKernel, backend: Backend) -> Compiled:
    function, warps, interpreting = _function(bound), bound.warps, private.interpreter(backend.device_asserts)

    def launch(programs: int, *arguments: Any) -> None:
        with interpreting():
            function[(programs,)](*arguments, num_warps=warps)

    return Compiled(launch)


def _function(bound: BoundKernel) -> Any:
    return bound.kernel.function or code_cache.load(bound.kernel)
