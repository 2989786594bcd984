"""Compiling the fast path, once for each build of torch, into the code cache. A worker does; see Note [Workers]."""

import contextlib
import ctypes
import os
import platform
import shlex
import shutil
import sysconfig
import tempfile
import time
import warnings
from pathlib import Path

import torch

from restride.log import logger
from restride.runtime import code_cache, files, settings, workers
from restride.runtime.locks import Lock
from restride.runtime.retries import Retries

SOURCES = Path(__file__).parents[1] / "csrc"

_loaded: ctypes.PyDLL | None = None
_build: tuple[workers.Build, Path | None, float] | None = None  # with its place in the cache, and when it began
_retries = Retries()
_lock = Lock()


def load(tries_again: bool = False) -> ctypes.PyDLL | None:
    """None while it is being built, or cannot be."""
    global _loaded, _build
    if _loaded or (_retries.failures and not (_build or (tries_again and _retries.is_due()))):
        return _loaded
    with _lock:
        started = _build[2] if _build else time.monotonic()
        try:
            if not _loaded:
                build, path, _ = _build = _build or (*_started(), started)
                if build.done() or settings.waits():
                    _loaded, _build = _opened(build.result(), path), None
        except OSError as error:
            _build = None
            _retries.failed(started, str(error))
            if _retries.failures == 1:
                warnings.warn(
                    f"restride could not build its fast path with {_compiler()[0]!r} ({error}), so every call passes "
                    "through Python. Install a C++20 compiler and Python's headers, or name a compiler in CXX.",
                    RuntimeWarning,
                    stacklevel=2,
                )
    return _loaded


def _started() -> tuple[workers.Build, Path | None]:
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-fwrapv", "-fno-access-control"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}", f"-I{home / 'include'}"]
    flags += [f"-I{sysconfig.get_path('include')}", str(SOURCES / "fast_path.cpp"), f"-L{home / 'lib'}"]
    flags += ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.suffix in (".cpp", ".h")]
    versions = torch.__version__, torch.version.git_version, platform.machine(), platform.libc_ver()
    path = code_cache.place_for_code("restride_fast_path", (sources, versions, flags), "so")
    if not (path and files.unsealed(path)):
        if not shutil.which(_compiler()[0]):
            raise FileNotFoundError("there is no such program")
        logger.info("building the fast path, once for this torch")
    return workers.Build(path, workers.compiled_library, [*_compiler(), *flags]), path


def _opened(content: bytes, path: Path | None) -> ctypes.PyDLL:
    """A `PyDLL` keeps the GIL, and so keeps Python's threads out of the dispatcher while its tables change."""
    if path and files.unsealed(path):
        with contextlib.suppress(OSError):  # the cache may be closed to programs
            return ctypes.PyDLL(str(path))
    with tempfile.TemporaryDirectory() as spare:
        (path := Path(spare, "restride_fast_path.so")).write_bytes(content)
        return ctypes.PyDLL(str(path))


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def _forget_build() -> None:
    global _build
    _build = None


os.register_at_fork(after_in_child=_forget_build)
