"""What a call costs the host when something about it is new: its shape, its kernel, or the whole process."""

import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import restride
from restride.bench.inputs import BF16, device, ids, rand
from restride.bench.measure import switched_on, wall_us
from restride.bench.report import ShapesResult
from restride.runtime import call, fast_path, loader, signature

SHAPES, TOKENS, HIDDEN = 1000, 8192, 256
MANY_SHAPES = 100_000
TURN = 100  # sizes that are handed back, and then given to PyTorch alone
NEVER = 2**62
SPARE_BYTES = 256 << 20  # held by the allocator beforehand, or growing results would time it

Maker = Callable[[int], tuple[Any, ...]]  # a function and its arguments, for one size


def _cache(length: int) -> Tensor:
    return rand(2, 8, length, 128, dtype=BF16)


def _tokens(count: int = TOKENS, width: int = HIDDEN) -> Tensor:
    return rand(count, width, dtype=BF16)


def _accumulate(base: Tensor, indices: tuple[Tensor, ...], values: Tensor) -> Tensor:
    return base.index_put_(indices, values, accumulate=True)


GROWING: dict[str, Maker] = {
    "kv.cat": lambda n: (torch.cat, [_cache(n), _cache(1)], 2),
    "kv.repeat_interleave": lambda n: (torch.repeat_interleave, _cache(n), 4, 1),
    "kv.repeat": lambda n: (Tensor.repeat, _cache(n), (1, 4, 1, 1)),
    "kv.index_select": lambda n: (torch.index_select, _cache(n), 0, ids(2, 2)),
    "kv.gather": lambda n: (torch.gather, _cache(n), 2, ids(n, 2, 8, (n + 1) // 2, 1).expand(-1, -1, -1, 128)),
    "kv.pad": lambda n: (torch.nn.functional.pad, _cache(n), (0, 0, 0, 1024 - n)),
}
RANDOM: dict[str, Maker] = {
    "experts.index": lambda n: (Tensor.__getitem__, _tokens(), ids(TOKENS, n)),
    "experts.index_add": lambda n: (Tensor.index_add_, _tokens(), 0, ids(TOKENS, n), _tokens(n)),
    "experts.index_put": lambda n: (_accumulate, _tokens(), (ids(TOKENS, n),), _tokens(n)),
    "experts.index_put_pairs": lambda n: (
        _accumulate,
        _tokens(width=8),
        (ids(TOKENS, n), ids(8, n)),
        rand(n, dtype=BF16),
    ),
}
OTHER_WAYS: dict[str, Maker] = {
    "ragged.cat": lambda n: (torch.cat, [rand(64, 1 + n * k % 69) for k in range(1, 3 + n % 6)], 1),
    "ragged.vstack_many": lambda n: (torch.vstack, rand(1500, 64)[: 1000 + n % 500].split(1)),
    "direct.index_select": lambda n: (restride.index_select, _tokens(), 0, ids(TOKENS, n)),
    "direct.gather_reduce": lambda n: (restride.gather_reduce, _tokens(), ids(TOKENS, n), ids(TOKENS, n), TOKENS),
}
SEQUENCES = GROWING | RANDOM | OTHER_WAYS


def new_shapes(name: str, count: int = SHAPES) -> ShapesResult:
    """Each size is called twice, on new tensors. Those that need a new kernel are counted, and not timed."""
    sizes = range(1, count + 1) if name in GROWING else random.Random(0).sample(range(1, TOKENS + 1), count)
    for remembered in (call.LAUNCHERS, signature.ANSWERS, loader.LOADED):
        remembered.clear()
    fast_path.forget()
    answer_for, plannings, times = signature.answer_for, [], []
    unserved: list[tuple[float, float]] = []

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        bound = answer_for(*args)
        plannings.append((time.perf_counter() - start) * 1e6)
        return bound

    torch.empty(SPARE_BYTES, dtype=torch.uint8, device=device())
    with switched_on(min_bytes=0), mock.patch.object(signature, "answer_for", timed):
        for size in sizes:
            kernels = len(loader.LOADED)
            plannings.clear()
            first, second = (_host_us(*SEQUENCES[name](size)) for _ in range(2))
            if len(loader.LOADED) == kernels:
                times.append((sum(plannings), first, second))
    planned, firsts, seconds = zip(*times, strict=True)
    figures = [statistics.median(planned), statistics.mean(planned), *map(statistics.median, (firsts, seconds))]
    kernels = len(loader.LOADED)
    for start in range(0, 0 if name.startswith("direct.") else count, TURN):
        with switched_on(min_bytes=NEVER):
            ours = [_host_us(*SEQUENCES[name](size)) for size in sizes[start : start + TURN]]
        unserved += zip(ours, [_host_us(*SEQUENCES[name](size)) for size in sizes[start : start + TURN]], strict=True)
    figures += map(statistics.median, zip(*unserved, strict=True))
    return ShapesResult(name, count, kernels, *(round(us, 1) for us in figures))


def growth(count: int = MANY_SHAPES) -> dict[str, int]:
    """The bytes that so many new shapes leave behind, once as many others have loaded the kernels."""
    table, index, chance = _tokens(width=64), ids(TOKENS // 2, TOKENS), random.Random(0)
    module = torch.get_device_module(device())

    def after(shapes: int) -> tuple[int, int]:
        for _ in range(shapes):
            rows, chosen = table[: chance.randrange(TOKENS // 2, TOKENS)], index[: chance.randrange(1, TOKENS)]
            torch.cat([rows, rows.index_add(0, chosen, rows[chosen])])
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return resident, module.memory_reserved()

    with switched_on():
        before, later = after(count), after(count)
    return {"shapes": count, "host_bytes": later[0] - before[0], "device_bytes": later[1] - before[1]}


def first_calls() -> dict[str, dict[str, float]]:
    """Seconds for each first step of a new process: with empty caches, and then with those that it left.

    Each step waits for what it builds, which by default it would not.
    """
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, "RESTRIDE_CACHE_DIR": f"{folder}/restride", "TRITON_CACHE_DIR": f"{folder}/triton"}
        variables["RESTRIDE_WAIT"] = "1"
        command = [sys.executable, "-m", __name__]
        return {
            state: json.loads(subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE).stdout)
            for state in ("cold", "warm")
        }


def _host_us(function: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    return (time.perf_counter() - start) * 1e6


def _open_blocks(count: int) -> None:
    for _ in range(count):
        with restride.use():
            pass


def _first_steps() -> dict[str, float]:
    table, index = rand(100_000, 256), ids(100_000, 500_000)
    rows = table[index]
    steps: dict[str, Callable[[], object]] = {
        "enable": restride.enable,
        "index_select": lambda: table.index_select(0, index),
        "contiguous": lambda: table.T.contiguous(),
        "index_add": lambda: table.index_add(0, index, rows),
        "1,000 blocks of use": lambda: _open_blocks(1000),
    }
    return {name: round(wall_us(step) / 1e6, 3) for name, step in steps.items()}


if __name__ == "__main__":
    print(json.dumps(_first_steps()))
