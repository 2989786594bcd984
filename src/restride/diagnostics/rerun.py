"""A served call as its caller made it, to be made again on the side."""

import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from restride.backends import detect

Result = TypeVar("Result")

LIBRARIES = tuple(f"{Path(path).parent}/" for path in (torch.__file__, Path(__file__).parent))
TIMED_TURNS = 3  # of which the first may have to load a kernel, or ask the driver for memory


class Rerun(NamedTuple):
    ours: Callable[..., Callable[[], Tensor]]  # takes the arguments, and gives what a repeated call has left to do
    pytorch: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    written: Tensor | None
    assembled: Callable[[Any], Any]  # makes PyTorch's kind of result of the job's

    def prepared(self, function: Callable[..., Result], widen: torch.dtype | None = None) -> Callable[[], Result]:
        """The call on a copy of what it writes, with its floats cast to `widen` or its complex kin."""
        written = self._own(self.written, widen)
        args = [written if arg is self.written else self._own(arg, widen) for arg in self.args]
        kwargs = {name: written if arg is self.written else self._own(arg, widen) for name, arg in self.kwargs.items()}
        return lambda: function(*args, **kwargs)

    def _own(self, value: Any, widen: torch.dtype | None) -> Any:
        if isinstance(value, list):
            return [self._own(item, widen) for item in value]
        if not isinstance(value, Tensor):
            return widen if widen and isinstance(value, torch.dtype) else value
        if widen and (value.is_floating_point() or value.is_complex()):
            return value.detach().to(widen.to_complex() if value.is_complex() else widen, copy=value is self.written)
        if value is not self.written:
            return value.detach()
        return value.detach().new_empty_strided(value.shape, value.stride()).copy_(value.detach())

    def seconds(self, device: torch.device) -> tuple[float, float]:
        """PyTorch's time and ours, by the wall clock from an idle device to an idle device: the best of a few turns."""
        wait, best = detect.module_of(device).synchronize, [math.inf, math.inf]
        calls = [self.prepared(self.pytorch), self.prepared(self.ours)()]
        for _ in range(TIMED_TURNS):
            for place, call in enumerate(calls):
                wait(device)
                start = time.perf_counter()
                call()
                wait(device)
                best[place] = min(best[place], time.perf_counter() - start)
        return best[0], best[1]

    def described(self) -> list[str]:
        return [*map(_described, self.args), *(f"{name}={_described(value)}" for name, value in self.kwargs.items())]


def users_line() -> str:
    """Autograd's threads have no frame of the user's, whose main thread is then waiting in `backward`."""
    for frame in (sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)):
        for place in reversed(traceback.extract_stack(frame)):
            if not place.filename.startswith(LIBRARIES):
                return f"{place.filename}:{place.lineno}: {place.line}"
    return "an unknown line"


def _described(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_described, value))}]"
    if isinstance(value, Tensor):
        layout = f"strides {value.stride()}" if value.layout is torch.strided else value.layout
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}, {layout}"
    return repr(value)
