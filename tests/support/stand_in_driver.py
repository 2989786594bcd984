"""Without a GPU, callbacks stand in for the vendor's driver, and run the interpreter on the addresses that they get."""

import contextlib
import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint, c_void_p
from unittest import mock

import torch
from harness import DEVICE, forget_plans

from restride.runtime import fast_path, loader, private


class Driver:
    """Notes each launch as the kernel, its programs and its arguments."""

    def __init__(self):
        self.kernels, self.launched, self.runs = [], [], True
        launch = CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
        upload = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p)
        self.functions = (
            launch(self._launch),
            CFUNCTYPE(c_int, c_int, c_void_p)(lambda device, place: 0),
            upload(lambda target, source, size, stream: ctypes.memmove(target, source, size) * 0),
            CFUNCTYPE(c_int, c_void_p, c_void_p)(lambda stream, answer: 0),
        )

    def loaded(self, bound, backend, interpreted=loader._interpreted):
        kernel = interpreted(bound, backend)
        self.kernels.append((kernel.launch, bound))
        return kernel._replace(handle=private.Handle(len(self.kernels), 32 * bound.kernel.warps, 0))

    def _launch(self, function, programs, *rest):
        run, bound = self.kernels[function - 1]
        values = [ctypes.c_int64.from_address(rest[-2][n]).value for n in range(len(bound.pointers + bound.scalars))]
        self.launched.append((bound.kernel, programs, values))
        if self.runs:
            places = ((ctypes.c_byte * 1).from_address(v) if v else bytearray(1) for v in values)  # 0 if empty
            firsts = (torch.frombuffer(place, dtype=torch.uint8) for place in places)
            pointers = [loader.pointer(next(firsts), 0, dtype) for dtype in bound.kernel.types]
            run(programs, *pointers, *values[len(pointers) :])
        return 0


DRIVER, LOADED = Driver(), {}  # the fast path keeps their addresses


@contextlib.contextmanager
def driving():
    """The fast path makes launches in the block, as it does on a GPU anyway."""
    assert fast_path.is_open()  # or the first call would open it, and so go unheard
    forget_plans()
    with contextlib.ExitStack() as stack:
        if DEVICE == "cpu":
            stack.enter_context(
                mock.patch.multiple(loader, _interpreted=DRIVER.loaded, LOADED=LOADED, driver_of=lambda _: DRIVER)
            )
        stack.callback(forget_plans)
        stack.callback(DRIVER.launched.clear)
        yield DRIVER
