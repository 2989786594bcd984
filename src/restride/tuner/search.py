"""Searching for a device's tile rules, and for the sizes below which PyTorch is quicker."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from restride.backends import detect, tuning
from restride.backends.profile import KIB, Backend, Tile
from restride.bench import inputs, measure
from restride.bench.case import Case
from restride.errors import Unsupported
from restride.runtime.call import LAUNCHERS
from restride.tuner import probes

PROBE_MIB = 128  # well past any cache
LEAST_GAIN = 1.02  # of the probes together; two timings of one kernel differ by about half of this
MOST_LOSS = 1.03  # of any one probe
MAX_MOVES = 3  # each compiles every probe for up to six neighbours
SIZES = {
    "min_bytes": [256 * KIB << doublings for doublings in range(11)],
    "min_bytes_per_input": [4 * KIB << doublings for doublings in range(13)],
}
SHAPES, TURNS = 4, 5  # enough for a best time that repeats
USES = 4  # of each shape, as by a few layers of a model whose every step has new ones
NEVER = 2**62


class Finding(NamedTuple):
    value: Tile | int
    gain: float | None = None  # over the shipped rule


class WrongResult(Exception):
    """A shipped rule fails on this device, so there is nothing sound to start from."""


def best_tile(backend: Backend, name: str) -> Finding:
    """Climb from the shipped tile, for as long as a neighbour is clearly quicker and no probe pays for it."""
    cases = probes.TILES[name](PROBE_MIB)
    wants = list(map(measure.expected, cases))

    def times(tile: Tile, limits: Sequence[float]) -> list[float] | None:
        """None at the first probe that is wrong or over its limit, which spares compiling the others."""
        rule: Any = {name: tile}
        found = []
        with detect.choosing(replace(backend, **rule)):
            for case, want, limit in zip(cases, wants, limits, strict=True):
                found.append(_time(case, want))
                if found[-1] >= limit:
                    return None
        return found

    best, gain = backend.tile_rules[name], 1.0
    if (shipped := times(best, [math.inf] * len(cases))) is None:
        raise WrongResult(f"with the shipped rule for {name!r}, a call fails; `restride selftest` says more")
    limits, tried = [MOST_LOSS * us for us in shipped], {best}
    for _ in range(MAX_MOVES):
        start = best
        for tile in _neighbours(start):
            if tile in tried or tuning.objection(backend, name, tile):
                continue
            tried.add(tile)
            # One that looks better is timed again, and the worse of its two runs counts.
            if (own := _gain(shipped, times(tile, limits))) >= gain * LEAST_GAIN:
                own = min(own, _gain(shipped, times(tile, limits)))
            if own >= gain * LEAST_GAIN:
                best, gain = tile, own
        if best == start:
            break
    return Finding(best, gain)


def least_size(backend: Backend, name: str) -> Finding:
    """The size from which serving is quicker on the whole, even if shapes keep changing."""
    least = 2 * SIZES[name][-1]
    for size in reversed(SIZES[name]):
        rows = size // probes.ROW_BYTES
        table, index = inputs.rand(rows + 4 * SHAPES, probes.ROW_BYTES // 4), inputs.ids(rows, rows + 4 * SHAPES)
        shapes = [(table[:length], index[:length]) for length in range(rows, len(table), 4)]
        gains = [_wall(call, shapes, backend, NEVER) / _wall(call, shapes, backend, 0) for call in probes.SIZES[name]]
        if statistics.geometric_mean(gains) < 1:
            break
        least = size
    return Finding(least)


def _neighbours(tile: Tile) -> Iterator[Tile]:
    """Twice or half as large, or as large and shared out otherwise."""
    for warps, depth in ((2, 1), (0.5, 1), (1, 2), (1, 0.5), (2, 0.5), (0.5, 2)):
        yield Tile(int(tile.warps * warps), int(tile.depth * depth))


def _time(case: Case, want: Tensor) -> float:
    try:
        is_right = measure.is_right(case, measure.error(case, case.call(*case.args), want))
    except Unsupported:
        return math.inf
    return measure.device_us(partial(case.call, *case.args)) if is_right else math.inf


def _gain(before: Sequence[float], after: Sequence[float] | None) -> float:
    return statistics.geometric_mean(old / new for old, new in zip(before, after, strict=True)) if after else 0.0


def _wall(call: Callable[..., Tensor], shapes: Sequence[tuple[Tensor, ...]], backend: Backend, min_bytes: int) -> float:
    """The best of a few runs through the shapes, each as new as the first. Their kernels and executables are not."""
    times = []
    with measure.switched_on(min_bytes=min_bytes, backend=backend):
        for _ in range(1 + TURNS):
            LAUNCHERS.clear()
            times.append(measure.wall_us(lambda: [call(*args).shape for args in [*shapes] * USES]))
    return min(times)
