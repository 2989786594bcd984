"""Turning generated kernels into launches, once each, and remembering those that do not compile."""

import os
import tempfile
from collections.abc import Callable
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

Result = TypeVar("Result")


class Compiled(NamedTuple):
    launch: Callable[..., None]  # takes the number of programs, then the pointers, then the scalars
    by_address: bool = False  # pointers are plain numbers, and not what `pointer` gives
    loaded: private.Loaded | None = None


# A kernel that failed has its reason here.
COMPILED: dict[tuple[object, ...], Compiled | str] = {}
_environment_lock = Lock()


def compiled(bound: BoundKernel, aligned: tuple[bool, ...], backend: Backend, device: torch.device) -> Compiled:
    """Triton compiles in which pointers are `aligned` to a vector, and a launch by address checks nothing."""
    code = bound.kernel.source or id(bound.kernel.function)
    key = code, bound.warps, bound.types, aligned, device, backend.device_asserts, backend.stream
    if (kernel := COMPILED.get(key)) is None:
        try:
            if backend.is_interpreted:
                kernel = _interpreted(bound, backend)
            else:
                kernel = with_any_cache(partial(_compile, bound, aligned, backend, device))
        except Exception as error:
            last_line = [type(error).__name__, *str(error).strip().splitlines()][-1]
            kernel = f"{bound.kernel.name} failed to compile: {last_line.strip()}"
            logger.info("%s", kernel, exc_info=True)
        COMPILED[key] = kernel
    if isinstance(kernel, str):
        raise CompileFailed(kernel)
    return kernel


def with_any_cache(build: Callable[[], Result]) -> Result:
    """Triton compiles nothing without a cache that it can write, so if need be it is lent a temporary one."""
    try:
        return build()
    except OSError as error:
        logger.info("compiling in a temporary folder: %s", error)
    with _environment_lock, tempfile.TemporaryDirectory() as spare:
        before, os.environ["TRITON_CACHE_DIR"] = os.environ.get("TRITON_CACHE_DIR"), spare
        try:
            return build()
        finally:
            if before is None:
                del os.environ["TRITON_CACHE_DIR"]
            else:
                os.environ["TRITON_CACHE_DIR"] = before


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
    options = {"num_warps": bound.warps, **private.assert_options(function, asserts)}
    spare = torch.empty(VECTOR_BYTES, dtype=torch.uint8, device="cpu")
    # These are no tensors, so Triton cannot specialise on their size, as it does for some vendors.
    stand_ins = [pointer(spare, not known, dtype) for dtype, known in zip(bound.types, aligned, strict=True)]
    return function, options, function.warmup(*stand_ins, *bound.scalars, grid=(1,), **options)


def _compile(bound: BoundKernel, aligned: tuple[bool, ...], backend: Backend, device: torch.device) -> Compiled:
    with backend.guard(device):
        function, options, kernel = warmed_up(bound, aligned, backend.device_asserts)
        kernel[1, 1, 1]  # loads it, which fails if the device is too small for it
    # Triton specialises a back end's own kernel on its numbers, so it has to see each launch.
    quick = backend.stream and not bound.kernel.function and private.relauncher(kernel, backend.stream, device.index)
    if quick:
        return Compiled(quick, True, private.loaded(kernel))
    return Compiled(lambda programs, *arguments: function[(programs,)](*arguments, **options))


def _interpreted(bound: BoundKernel, backend: Backend) -> Compiled:
    function, warps, interpreting = _function(bound), bound.warps, private.interpreter(backend.device_asserts)

    def launch(programs: int, *arguments: Any) -> None:
        with interpreting():
            function[(programs,)](*arguments, num_warps=warps)

    return Compiled(launch)


def _function(bound: BoundKernel) -> Any:
    return bound.kernel.function or code_cache.load(bound.kernel)
