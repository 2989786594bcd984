"""What is kept on disk: generated kernels as readable files, their machine code, and the fast path."""

import inspect
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from restride.codegen.launch import Kernel
from restride.log import logger
from restride.runtime import compiling, private
from restride.runtime import files as shared
from restride.runtime.compiling import Text
from restride.runtime.locks import Lock

OUR_FILES = re.compile(rf"restride_\w+_[0-9a-f]{{16}}\.(py|so|bin)(\.\w+\.tmp)?|{shared.LOCKS}")

_loaded: dict[str, Any] = private.immortal({})  # as `loader.LOADED` is
_lock = Lock()


def directory() -> Path:
    if chosen := os.environ.get("RESTRIDE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    homeless = home.startswith("~")
    return Path(tempfile.gettempdir(), f"restride-{os.geteuid()}") if homeless else Path(home, "restride")


def place_for_code(name: str, made_of: object, suffix: str) -> Path | None:
    """Named by all that went into it. None if there is no folder that code could be trusted from."""
    try:
        (folder := directory()).mkdir(mode=0o700, parents=True, exist_ok=True)
        if shared.is_private(folder):
            return folder / f"{name}_{shared.digest(repr(made_of))}.{suffix}"
    except OSError:
        return None
    warnings.warn(
        f"Other users can write to {folder}, so restride loads no code from there, and builds it anew in each "
        "process. Take that right from them, or name a folder of your own in RESTRIDE_CACHE_DIR.",
        RuntimeWarning,
        stacklevel=1,
    )
    return None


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
            path = _written(kernel)
            module = sys.modules[path.stem] = ModuleType(path.stem)
            compiling.define(module, str(path), kernel.source)
            _loaded[kernel.source] = getattr(module, kernel.name)
        return _loaded[kernel.source]


def texts(kernel: Kernel) -> list[Text]:
    """The kernel's module, and every jit function that it leads to."""
    imports = re.findall(r"(?m)^from (restride\S+) import (.+)$", kernel.source)
    called = (getattr(import_module(module), name).fn for module, names in imports for name in names.split(", "))
    helpers = dict.fromkeys(text for function in called for text in _texts_of(function))
    return [Text(str(_written(kernel)), 1, kernel.source), *helpers]


@cache
def _texts_of(function: Any) -> tuple[Text, ...]:
    def called() -> Iterator[Text]:
        for name in function.__code__.co_names:
            if inner := getattr(function.__globals__.get(name), "fn", None):
                yield from _texts_of(inner)

    lines, first_line = inspect.getsourcelines(function)
    return (*called(), Text(function.__code__.co_filename, first_line, "".join(lines)))


def _written(kernel: Kernel) -> Path:
    """The file is for people, profilers and asserts, and is never read back."""
    path = directory() / f"{kernel.name}_{shared.digest(kernel.source)}.py"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        shared.store(path, kernel.source.encode())
    except OSError as error:
        logger.info("cannot write %s: %s", path, error)
    return path
