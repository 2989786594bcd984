"""`restride info` and `restride cache clear`."""

import argparse
import platform
from importlib.metadata import PackageNotFoundError, version

import torch

import restride
from restride.backends import detect, registry, tuning
from restride.backends.profile import Backend, device_name
from restride.ops import OPERATORS
from restride.runtime import code_cache


def triton_version() -> str:
    try:
        return version("triton")
    except PackageNotFoundError:  # nightly and vendor builds go by other names
        import triton

        return str(triton.__version__)


def show(options: argparse.Namespace) -> int:
    device, files = detect.current_device(), code_cache.files()
    backend = detect.for_device(device) if device else None
    facts = {
        "restride": restride.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton_version(),
        "device": device_name(device) if device else "no accelerator",
        "back end": backend.name if backend else "none (TRITON_INTERPRET=1 runs the kernels on the CPU)",
        "profiles": ", ".join(sorted(registry.known())),
        "tuning": _tuning(backend, device) if backend and device else "none",
        "operators": ", ".join(name for operator in OPERATORS.values() for name in (operator.name, *operator.aliases)),
        "cache": f"{code_cache.directory()} ({_files(len(files))})",
    }
    for name, value in facts.items():
        print(f"{name:<10} {value}")
    return 0


def clear_cache(options: argparse.Namespace) -> int:
    print(f"Deleted {_files(code_cache.clear())} from {code_cache.directory()}")
    return 0


def _tuning(backend: Backend, device: torch.device) -> str:
    rules, path = tuning.load(backend, device_name(device)), tuning.path_for(backend, device_name(device))
    listed = ", ".join(f"{name} = {tuning.written(value)}" for name, value in rules.items())
    return f"{path} ({listed})" if rules else "none (the shipped rules hold)"


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count} files"
