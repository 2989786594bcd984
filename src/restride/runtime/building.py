"""Compiling the fast path, once for each build of torch, into the code cache."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from restride.log import logger
from restride.runtime import code_cache
from restride.runtime.retries import Retries

SOURCES = Path(__file__).parents[1] / "csrc"

_loaded: ctypes.PyDLL | None = None
_retries = Retries()


def load() -> ctypes.PyDLL | None:
    """None while it cannot be built."""
    global _loaded
    if _loaded is None and _retries.is_due():
        started = time.monotonic()
        try:
            _loaded = _built_and_opened()
        except (OSError, subprocess.CalledProcessError) as error:
            errors = [line for line in (getattr(error, "stderr", None) or "").splitlines() if "error" in line]
            _retries.failed(started, str((errors or [error])[0]))
            if _retries.failures == 1:
                warnings.warn(
                    f"restride could not build its fast path with {_compiler()[0]!r} ({_retries.reason}), so each "
                    "small call takes several microseconds longer. Install a C++20 compiler, or name one in CXX.",
                    RuntimeWarning,
                    stacklevel=2,
                )
    return _loaded


def _built_and_opened() -> ctypes.PyDLL:
    with contextlib.suppress(OSError):  # the cache may be read-only, full, or closed to programs
        (folder := code_cache.directory()).mkdir(mode=0o700, parents=True, exist_ok=True)
        if code_cache.is_private(folder):
            return _open(_built_in(folder))
        warnings.warn(
            f"Other users can write to {folder}, so restride loads no code from there, and builds its fast path "
            "anew in each process. Take that right from them, or name a folder of your own in RESTRIDE_CACHE_DIR.",
            RuntimeWarning,
            stacklevel=2,
        )
    with tempfile.TemporaryDirectory() as spare:
        return _open(_built_in(Path(spare)))


def _open(path: Path) -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(path))  # which keeps the GIL: the dispatcher's tables have no lock against readers
    library.call_count.restype = library.byte_count.restype = library.launch_count.restype = ctypes.c_uint64
    return library


def _built_in(folder: Path) -> Path:
    """The file's name holds a hash of how it was made, and one of its content, so a damaged one is never loaded."""
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
    flags += [
        "-fno-access-control",
        f"-I{home / 'include'}",
        str(SOURCES / "fast_path.cpp"),
        f"-L{home / 'lib'}",
        "-lc10",
        "-ltorch_cpu",
    ]
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.suffix in (".cpp", ".h")]
    made_of = (sources, torch.__version__, torch.version.git_version, platform.machine())
    stem = f"restride_fast_path_{_digest(repr((made_of, platform.libc_ver(), flags)).encode())}"

    def whole() -> Path | None:
        ours = filter(code_cache.is_private, folder.glob(f"{stem}_*.so"))
        return next((path for path in ours if path.stem.endswith(_digest(path.read_bytes()))), None)

    if path := whole():
        return path
    with _alone_in(folder), tempfile.TemporaryDirectory() as workshop:
        if path := whole():
            return path
        logger.info("building the fast path, once for this torch")
        draft = Path(workshop, "fast_path.so")
        subprocess.run(
            [*_compiler(), *flags, "-o", draft], check=True, capture_output=True, text=True, errors="replace"
        )
        path = folder / f"{stem}_{_digest(draft.read_bytes())}.so"
        code_cache.store(path, draft.read_bytes())
        return path


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """The ranks of a job start together, and one build is enough. The lock dies with its process."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        with contextlib.suppress(OSError):  # some network file systems lock no folders
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # or a child that was forked meanwhile keeps it
        yield


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
