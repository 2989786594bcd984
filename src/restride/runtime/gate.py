"""Building and driving `gate.cpp`.

Note [The gate]
Merely entering Python costs a call several microseconds, and a `cat` some more for each input: too much for one that is
then handed back. So a kernel in C++ stands in front of each override. It takes a fingerprint of the call's layouts and
options. If Python has declined a call with that fingerprint, this one goes straight to PyTorch, and is only counted.
Every rule stays in Python, and without a C++ compiler the drop-in takes the same decisions, more slowly.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import itertools
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import torch

from restride.runtime import code_cache, private

SOURCE = Path(__file__).with_name("gate.cpp")

Verdict = tuple[str, str]  # an operator's name, and why a call of it was handed back

_numbers: dict[Verdict, int] = {}
_fresh_numbers = itertools.count(1)
_library: ctypes.PyDLL | None = None


@contextlib.contextmanager
def around(places: Iterable[tuple[str, str]], seed: int) -> Iterator[None]:
    """Put a gate in front of the kernel that the block registers for each overload and dispatch key."""
    global _library
    _library = _load()
    if _library:
        for overload, key in places:
            name, _, form = overload.partition(".")
            _library.note_stock(f"aten::{name}".encode(), form.encode(), private.key_number(key))
    yield
    if _library:
        _library.put_up(ctypes.c_uint64(seed))


def take_down() -> None:
    if _library:
        _library.take_down()


def remember(verdict: Verdict) -> None:
    """This thread's call is declined for its layouts and options alone, so its like need not come again."""
    if _library:
        _library.remember(_numbers.get(verdict) or _numbers.setdefault(verdict, next(_fresh_numbers)))


def forget() -> None:
    if _library:
        _library.forget()


def hits() -> dict[Verdict, int]:
    """How many calls the gate has ever handed back by itself."""
    return {verdict: _library.hit_count(number) for verdict, number in _numbers.copy().items()} if _library else {}


@cache
def _load() -> ctypes.PyDLL | None:
    try:
        with contextlib.suppress(OSError):  # the cache may be read-only, full, or closed to programs
            return _open(_built_in(code_cache.directory()))
        with tempfile.TemporaryDirectory() as folder:
            return _open(_built_in(Path(folder)))
    except (OSError, subprocess.CalledProcessError) as error:
        errors = [line for line in (getattr(error, "stderr", None) or "").splitlines() if "error" in line]
        warnings.warn(
            f"restride could not build its gate with {_compiler()[0]!r} ({(errors or [error])[0]}), so each small call "
            "takes several microseconds longer. Install a C++20 compiler, or name one in CXX.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


def _open(path: Path) -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(path))  # which keeps the GIL: the dispatcher's tables have no lock against readers
    library.hit_count.restype = ctypes.c_uint64
    return library


def _built_in(folder: Path) -> Path:
    """The file's name holds a hash of how it was made, and one of its content, so a damaged one is never loaded."""
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
    flags += [f"-I{home / 'include'}", str(SOURCE), f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"]
    made_of = (SOURCE.read_text(encoding="utf-8"), torch.__version__, torch.version.git_version, platform.machine())
    stem = f"restride_gate_{_digest(repr((made_of, platform.libc_ver(), flags)).encode())}"

    def whole() -> Path | None:
        return next(
            (path for path in folder.glob(f"{stem}_*.so") if path.stem.endswith(_digest(path.read_bytes()))), None
        )

    if path := whole():
        return path
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _alone_in(folder), tempfile.TemporaryDirectory() as workshop:
        if path := whole():
            return path
        code_cache.logger.info("building the gate, once for this torch")
        draft = Path(workshop, "gate.so")
        subprocess.run(
            [*_compiler(), *flags, "-o", draft], check=True, capture_output=True, text=True, errors="replace"
        )
        path = folder / f"{stem}_{_digest(draft.read_bytes())}.so"
        code_cache.store(path, draft.read_bytes())
        return path


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """The ranks of a job start together, and one build is enough. The lock dies with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems lock no folders
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
