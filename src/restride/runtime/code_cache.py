"""Generated kernels on disk, as readable files named by their content."""

import contextlib
import hashlib
import linecache
import os
import re
import stat
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from restride.codegen.launch import Kernel
from restride.log import logger
from restride.runtime import private
from restride.runtime.locks import Lock

OUR_FILES = re.compile(r"restride_\w+_[0-9a-f]{16}\.(py|so)(\.\w+\.tmp)?")

_loaded: dict[str, Any] = private.immortal({})  # as `loader.LOADED` is
_lock = Lock()


def directory() -> Path:
    if chosen := os.environ.get("RESTRIDE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    homeless = home.startswith("~")
    return Path(tempfile.gettempdir(), f"restride-{os.geteuid()}") if homeless else Path(home, "restride")


def is_private(path: Path) -> bool:
    """Whether only this user, or root, can have written it."""
    status = path.stat()
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def files() -> list[Path]:
    """The cache's own files. The folder may be one that the user keeps other things in."""
    folder = directory()
    return sorted(path for path in folder.iterdir() if OUR_FILES.fullmatch(path.name)) if folder.is_dir() else []


def clear() -> int:
    """Delete the cache's files, and return how many there were."""
    paths = files()
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


def load(kernel: Kernel) -> Any:
    """The kernel as a Triton function."""
    with _lock:
        if kernel.source not in _loaded:
            _loaded[kernel.source] = _import(kernel)
        return _loaded[kernel.source]


def _import(kernel: Kernel) -> Any:
    source = kernel.source
    path = directory() / f"{kernel.name}_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    try:
        store(path, source.encode())
    except OSError as error:
        logger.info("cannot write %s: %s", path, error)
    # The file is for people, profilers and asserts. Python and Triton get the text from memory, so
    # nothing that happens to the file, here or in another process, can change what runs.
    linecache.cache[str(path)] = (len(source), None, source.splitlines(keepends=True), str(path))
    module = sys.modules[path.stem] = ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), module.__dict__)
    return getattr(module, kernel.name)


def store(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        if path.read_bytes() == content and is_private(path):
            return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise
