"""Having Triton compile a kernel, in this process or in a worker. Imports no torch."""

import contextlib
import json
import linecache
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

from restride.log import logger
from restride.runtime.locks import Lock

Result = TypeVar("Result")

_environment_lock = Lock()


class Text(NamedTuple):
    """Source, with the place that profilers and asserts are to name."""

    path: str
    first_line: int
    source: str


class StandIn:
    """For a pointer. It is no tensor, so Triton cannot specialise on its size, as it does for some vendors."""

    def __init__(self, dtype: str, is_aligned: bool) -> None:
        self.dtype, self._address = triton_type(dtype), 256 + (not is_aligned)

    def data_ptr(self) -> int:
        return self._address


def triton_type(dtype: str) -> Any:
    import triton.language as tl

    return getattr(tl, "uint8" if dtype == "bool" else dtype)


def warmed_up(
    function: Any, types: Sequence[str], aligned: Sequence[bool], scalars: Sequence[int], options: Mapping[str, Any]
) -> Any:
    """What Triton has compiled of the function for the current device."""
    return function.warmup(*map(StandIn, types, aligned), *scalars, grid=(1,), **options)


def binary(
    target: tuple[str, int, int], name: str, texts: Sequence[Text], variables: Mapping[str, str], *signature: Any
) -> bytes:
    """For a worker, which has no device: a line of the kernel's metadata, and then its machine code.

    `texts` has the kernel's module, and the jit functions that it calls. Their own modules would import torch. Triton's
    cache is left alone, since the result goes into ours.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton would import torch, which takes seconds, only to ask whether an argument is a tensor.
    sys.modules.setdefault("torch", cast(ModuleType, SimpleNamespace(Tensor=type("Tensor", (), {}))))
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_target=lambda: GPUTarget(*target)))
    module = sys.modules[name] = ModuleType(name)
    for path, first_line, source in texts:
        define(module, path, "\n" * (first_line - 1) + re.sub(r"(?m)^from restride\..*$", "", source))
    # For the key of its cache Triton would also hash all of itself, which takes as long as several kernels.
    vars(import_module("triton.runtime.cache"))["triton_key"] = str
    with tempfile.TemporaryDirectory() as spare, environment({**variables, "TRITON_CACHE_DIR": spare}):
        compiled = warmed_up(getattr(module, name), *signature)
        return json.dumps(compiled.metadata._asdict(), default=vars).encode() + b"\n" + bytes(compiled.kernel)


def define(module: ModuleType, path: str, source: str) -> None:
    """Python and Triton get the text from memory, so nothing that happens to the file can change what runs."""
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module.__file__ = path
    exec(compile(source, path, "exec"), module.__dict__)


def with_any_cache(build: Callable[[], Result]) -> Result:
    """Triton compiles nothing without a cache that it can write, so if need be it is lent a temporary one."""
    try:
        return build()
    except OSError as error:
        logger.info("compiling in a temporary folder: %s", error)
    with tempfile.TemporaryDirectory() as spare, environment({"TRITON_CACHE_DIR": spare}):
        return build()


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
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
