"""`restride info` and `restride cache clear`."""

import argparse
import platform
from importlib.metadata import PackageNotFoundError, version

import torch

import restride
from restride.backends import detect
from restride.ops import OPERATORS
from restride.runtime import code_cache


def triton_version() -> str:
    try:
        return version("triton")
    except PackageNotFoundError:  # nightly and vendor builds go by other names
        import triton

        return str(triton.__version__)


def device_name() -> str:
    backend = detect.current()
    if backend is None:
        return "no supported accelerator"
    if backend is detect.INTERPRETER:
        return "CPU, under Triton's interpreter"
    return str(torch.get_device_module(backend.device_type).get_device_name())


def show(options: argparse.Namespace) -> int:
    backend, files = detect.current(), code_cache.files()
    facts = {
        "restride": restride.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton_version(),
        "device": device_name(),
        "back end": backend.name if backend else "none (TRITON_INTERPRET=1 runs the kernels on the CPU)",
        "operators": ", ".join(name for operator in OPERATORS.values() for name in (operator.name, *operator.aliases)),
        "cache": f"{code_cache.directory()} ({_files(len(files))})",
    }
    for name, value in facts.items():
        print(f"{name:<10} {value}")
    return 0


def clear_cache(options: argparse.Namespace) -> int:
    print(f"Deleted {_files(code_cache.clear())} from {code_cache.directory()}")
    return 0


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count} files"
