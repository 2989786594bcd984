"""Turning generated kernels into launches, once each, and remembering those that do not compile."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from restride.backends import detect
from restride.errors import CompileFailed
from restride.ir.transfer import VECTOR_BYTES
from restride.kernels.addressing import triton_type
from restride.kernels.emitter import BoundKernel
from restride.runtime import code_cache, private

# Asserts need `debug`, which would also check every integer operation for overflow.
COMPILE_OPTIONS = {"debug": True, "sanitize_overflow": False}


class Compiled(NamedTuple):
    launch: Callable[..., None]  # takes the number of programs, then addresses, or interpreted pointers, then scalars
    loaded: private.Loaded | None = None


# A kernel that failed has its reason here.
COMPILED: dict[tuple[object, ...], Compiled | str] = {}


def compiled(bound: BoundKernel, aligned: tuple[bool, ...], device: torch.device) -> Compiled:
    """Triton compiles in which pointers are `aligned` to a vector, and a launch checks nothing."""
    key = bound.kernel.source, bound.warps, bound.types, aligned, device
    if (kernel := COMPILED.get(key)) is None:
        try:
            kernel = _interpreted(bound) if device.type == "cpu" else _compile(bound, aligned, device)
        except Exception as error:
            last_line = [type(error).__name__, *str(error).strip().splitlines()][-1]
            kernel = f"{bound.kernel.name} failed to compile: {last_line.strip()}"
            code_cache.logger.info("%s", kernel, exc_info=True)
        COMPILED[key] = kernel
    if isinstance(kernel, str):
        raise CompileFailed(kernel)
    return kernel


def pointer(tensor: torch.Tensor, offset: int, dtype: str) -> Any:
    """What Triton takes for a pointer so many bytes into the tensor, whatever its own type."""
    import triton
    import triton.language as tl

    start = int(tensor.storage_offset()) * tensor.element_size() + offset
    first = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage(), start, (1,), (1,))
    return triton.reinterpret(first, getattr(tl, triton_type(dtype)))


def _compile(bound: BoundKernel, aligned: tuple[bool, ...], device: torch.device) -> Compiled:
    spare = torch.empty(VECTOR_BYTES, dtype=torch.uint8, device="cpu")
    stand_ins = [pointer(spare, not known, dtype) for dtype, known in zip(bound.types, aligned, strict=True)]
    with detect.module_of(device).device(device):
        kernel = code_cache.load(bound.kernel).warmup(
            *stand_ins, *bound.scalars, grid=(1,), num_warps=bound.warps, **COMPILE_OPTIONS
        )
        kernel[1, 1, 1]  # loads it, which fails if the device is too small for it
    launch = private.relauncher(kernel, device.index) or (lambda programs, *rest: kernel[programs, 1, 1](*rest))
    return Compiled(launch, private.loaded(kernel))


def _interpreted(bound: BoundKernel) -> Compiled:
    function, warps = code_cache.load(bound.kernel), bound.warps

    def launch(programs: int, *arguments: Any) -> None:
        with private.interpreting():
            function[(programs,)](*arguments, num_warps=warps, **COMPILE_OPTIONS)

    return Compiled(launch)
