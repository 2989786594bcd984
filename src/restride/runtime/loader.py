"""Having each kernel compiled and loaded, once, and if need be while the program goes on.

Where a back end has a `Driver`, workers compile, many at a time, and the driver loads their machine code. Otherwise, or
if that fails, Triton does both in this process, and on a thread of its own unless the caller is going to wait.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from restride.backends.profile import Backend, Driver
from restride.codegen.launch import Kernel, Launch
from restride.errors import CompileFailed, Pending
from restride.log import logger
from restride.runtime import code_cache, compiling, private, workers
from restride.runtime.retries import Retries

# Triton appends pointers to scratch of its own: two so far, and null where unused. The driver ignores any more.
SPARE_ARGUMENTS = (0,) * 4
COMPILING = "compiling"


class Loaded(NamedTuple):
    launch: Callable[..., None]  # takes the number of programs, then the pointers, then the scalars
    by_address: bool = False  # pointers are plain numbers, and not what `pointer` gives
    handle: private.Handle | None = None


class Loading:
    """One kernel, until it is loaded."""

    def __init__(self, launch: Launch, backend: Backend, device: torch.device) -> None:
        self._launch, self._backend, self._device, self._retries = launch, backend, device, Retries()
        self._by_worker: workers.Build | None = None
        self._by_thread: Future[Loaded | None] | None = None
        self._is_new = True

    def start(self, wait: bool) -> None:
        if self._is_new:
            self._is_new, self._by_worker = False, _binary(self._launch, self._backend, self._device)
        if (build := self._by_worker) and wait:
            build.hurry()
        if not (build or wait or self._by_thread or self._backend.is_interpreted) and self._retries.is_due():
            with contextlib.suppress(RuntimeError):  # as Python exits
                self._by_thread = _thread().submit(self._compiled_unless_too_late)

    def finish(self, wait: bool) -> Loaded:
        if build := self._by_worker:
            if not (wait or build.done()):
                raise Pending(COMPILING)
            try:
                return _from_binary(build.result(), self._backend, self._device)
            except (OSError, RuntimeError) as error:
                logger.info("%s is left to Triton: %s", self._launch.kernel.name, error)
            self._by_worker = None
            self.start(wait)
        if (future := self._by_thread) and not (wait or future.done()):
            raise Pending(COMPILING)
        self._by_thread = None
        return (future.result() if future and not future.cancel() else None) or self._compiled()

    def _compiled_unless_too_late(self) -> Loaded | None:
        """Python waits for this thread's whole queue before it exits."""
        return self._compiled() if threading.main_thread().is_alive() else None

    def _compiled(self) -> Loaded:
        launch, backend, retries, started = self._launch, self._backend, self._retries, time.monotonic()
        if retries.is_due():
            try:
                if backend.is_interpreted:
                    return _interpreted(launch, backend)
                return compiling.with_any_cache(partial(_compile, launch, backend, self._device))
            except Exception as error:
                last_line = [type(error).__name__, *str(error).strip().splitlines()][-1]
                retries.failed(started, f"{launch.kernel.name} failed to compile: {last_line.strip()}")
                logger.info("%s", retries.reason, exc_info=True)
        raise CompileFailed(retries.reason)


# At exit, a kernel's destructor may come too late to find Triton's modules.
LOADED: dict[tuple[object, ...], Loaded] = private.immortal({})
_loading: dict[tuple[object, ...], Loading] = {}


def loaded(launches: Sequence[Launch], backend: Backend, device: torch.device, wait: bool) -> list[Loaded]:
    """Raises `Pending` unless it is to `wait`, once all that are missing have been started."""
    place = device, backend.device_asserts, backend.stream
    keys = [(launch.kernel[:-1], id(launch.kernel.function), *place) for launch in launches]
    missing = {
        key: _loading.setdefault(key, Loading(launch, backend, device))
        for key, launch in zip(keys, launches, strict=True)
        if key not in LOADED
    }
    for loading in missing.values():
        loading.start(wait)
    for key, loading in missing.items():
        LOADED.setdefault(key, loading.finish(wait))
        _loading.pop(key, None)
    return [LOADED[key] for key in keys]


def driver_of(backend: Backend) -> Driver | None:
    """If its libraries are there."""
    driver = backend.toolchain.driver
    return driver if driver and backend.stream and _is_installed(driver) else None


def pointer(tensor: torch.Tensor, offset: int, dtype: str) -> Any:
    """What Triton takes for a pointer so many bytes into the tensor, whatever its own type."""
    import triton

    start = int(tensor.storage_offset()) * tensor.element_size() + offset
    first, storage = torch.empty(0, dtype=torch.uint8, device=tensor.device), tensor.untyped_storage()
    # An empty input may start at its storage's end, which must not grow. Nothing is read there.
    first = first.set_(storage, start, (1,), (1,)) if start < storage.nbytes() else first.new_empty(1)
    return triton.reinterpret(first, compiling.triton_type(dtype))


def warmed_up(kernel: Kernel, scalars: Sequence[int], asserts: bool) -> tuple[Any, dict[str, Any], Any]:
    """The function, the options of its launches, and what Triton has compiled of it for the current device."""
    function = _function(kernel)
    options = _options(kernel, function, asserts)
    return function, options, compiling.warmed_up(function, kernel.types, kernel.aligned, scalars, options)


def _options(kernel: Kernel, function: Any, asserts: bool) -> dict[str, Any]:
    return {"num_warps": kernel.warps, **private.compile_options(function, asserts)}


@cache
def _is_installed(driver: Driver) -> bool:
    try:
        return bool(driver.functions)
    except (OSError, AttributeError):
        return False


def _binary(launch: Launch, backend: Backend, device: torch.device) -> workers.Build | None:
    import triton

    kernel, driver = launch.kernel, driver_of(backend)
    if not driver or kernel.function or backend.is_interpreted:
        return None
    options = _options(kernel, SimpleNamespace(), backend.device_asserts)
    if backend.device_asserts and "debug" not in options:  # an old Triton takes that from the function
        return None
    variables = {name: value for name, value in sorted(os.environ.items()) if name.startswith("TRITON_")}
    variables |= backend.toolchain.compile_environment
    variables.pop("TRITON_CACHE_DIR", None)
    target, texts = driver.target(device.index), code_cache.texts(kernel)
    signature = kernel.types, kernel.aligned, (0,) * len(launch.scalars), options
    made_of = triton.__version__, target, [text.source for text in texts], variables, signature
    path = code_cache.place_for_code(kernel.name, made_of, "bin")
    return workers.Build(path, compiling.binary, target, kernel.name, texts, variables, *signature)


def _from_binary(content: bytes, backend: Backend, device: torch.device) -> Loaded:
    (header, _, binary), driver = content.partition(b"\n"), backend.toolchain.driver
    metadata = json.loads(header, object_hook=lambda fields: SimpleNamespace(**fields))
    if not (driver and (shape := private.launch_shape(metadata))):
        raise RuntimeError("only Triton can launch it")
    with backend.guard(device):
        function = driver.load(binary, metadata.name, shape[1], device.index)

    def launch(programs: int, *arguments: int) -> None:
        driver.launch(function, (programs, *shape), device.index, (*arguments, *SPARE_ARGUMENTS))

    return Loaded(launch, True, private.Handle(function, *shape))


def _compile(launch: Launch, backend: Backend, device: torch.device) -> Loaded:
    variables = backend.toolchain.compile_environment
    with backend.guard(device), compiling.environment(variables):
        function, options, compiled = warmed_up(launch.kernel, launch.scalars, backend.device_asserts)
        compiled[1, 1, 1]  # loads it, which fails if the device is too small for it
    # Triton specialises a back end's own kernel on its numbers, so it has to see each launch.
    quick = backend.stream and not launch.kernel.function and private.relauncher(compiled, backend.stream, device.index)
    if quick:
        return Loaded(quick, True, private.handle(compiled))

    def ordinary(programs: int, *arguments: Any) -> None:
        function[(programs,)](*arguments, **options)

    return Loaded(compiling.environment(variables)(ordinary) if variables else ordinary)  # any such launch may compile


def _interpreted(launch: Launch, backend: Backend) -> Loaded:
    function, warps = _function(launch.kernel), launch.kernel.warps
    interpreting = private.interpreter(backend.device_asserts)

    def interpret(programs: int, *arguments: Any) -> None:
        with interpreting():
            function[(programs,)](*arguments, num_warps=warps)

    return Loaded(interpret)


def _function(kernel: Kernel) -> Any:
    return kernel.function or code_cache.load(kernel)


@cache
def _thread() -> ThreadPoolExecutor:
    """One, since more would only share the GIL."""
    return ThreadPoolExecutor(1, "restride compiler")


os.register_at_fork(after_in_child=_loading.clear)
os.register_at_fork(after_in_child=_thread.cache_clear)
