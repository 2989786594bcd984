"""NVIDIA's driver, through which kernels are loaded and launched with no help from Triton."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_void_p
from functools import cached_property
from typing import Any

import torch

STATIC_SHARED_BYTES = 48 << 10  # a kernel has to ask for more
MAX_DYNAMIC_SHARED_SIZE_BYTES, PREFER_SHARED = 8, 1  # from cuda.h


class CudaDriver:
    @cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL("libcuda.so.1")

    @cached_property
    def functions(self) -> Sequence[Any]:
        library, stream = self._library, ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
        return library.cuLaunchKernel, stream, library.cuMemcpyHtoDAsync_v2, library.cuStreamIsCapturing

    def target(self, device: int) -> tuple[str, int, int]:
        major, minor = torch.cuda.get_device_capability(device)
        return "cuda", 10 * major + minor, 32

    def load(self, binary: bytes, name: str, shared_bytes: int, device: int) -> int:
        self._enter(device)
        library, module, function = self._library, c_void_p(), c_void_p()
        self._check(library.cuModuleLoadData(byref(module), binary))
        self._check(library.cuModuleGetFunction(byref(function), module, name.encode()))
        if shared_bytes > STATIC_SHARED_BYTES:
            self._check(library.cuFuncSetCacheConfig(function, PREFER_SHARED))
            self._check(library.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes))
        return function.value or 0

    def launch(self, function: int, grid: tuple[int, int, int], device: int, arguments: Sequence[int]) -> None:
        self._enter(device)
        (launch, current_stream, *_), (programs, threads, shared_bytes) = self.functions, grid
        words, stream = (c_int64 * len(arguments))(*arguments), c_void_p()
        first = ctypes.addressof(words)  # a 32-bit argument is read from its word's low half
        places = (c_void_p * len(arguments))(*range(first, first + 8 * len(arguments), 8))
        if current_stream(device, byref(stream)):
            raise RuntimeError(f"torch has no current stream on cuda:{device}")
        self._check(launch(c_void_p(function), programs, 1, 1, threads, 1, 1, shared_bytes, stream, places, None))

    def _enter(self, device: int) -> None:
        """A thread has no context until its first call of CUDA's runtime."""
        library, context, number = self._library, c_void_p(), c_int()
        self._check(library.cuCtxGetCurrent(byref(context)))
        if not context:
            self._check(library.cuDeviceGet(byref(number), device))
            self._check(library.cuDevicePrimaryCtxRetain(byref(context), number))
            self._check(library.cuCtxSetCurrent(context))

    def _check(self, status: int) -> None:
        if status:
            self._library.cuGetErrorString(status, byref(text := c_char_p()))
            raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()}")
