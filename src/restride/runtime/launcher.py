"""`Program`: a plan made ready to run, again and again, on buffers of one signature."""

import contextlib
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from restride.ir.transfer import RESULT, TABLE, View
from restride.kernels.addressing import triton_type
from restride.kernels.emitter import BoundKernel, bind
from restride.planner.plan import Plan
from restride.runtime import code_cache, private

# Asserts need `debug`, which would also check every integer operation for overflow.
COMPILE_OPTIONS = {"debug": True, "sanitize_overflow": False}

INLINE_COPY_BYTES = 64 << 10


def allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, deterministic: bool
) -> Tensor:
    """A dense tensor, left unfilled even in deterministic mode: every element is about to be written."""
    if not deterministic:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    storage = torch.UntypedStorage(torch.Size(shape).numel() * dtype.itemsize, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


class Program:
    def __init__(self, plan: Plan, device: torch.device, deterministic: bool) -> None:
        self.schedule, self.measures = plan.schedule, plan.measure
        self._device, self._deterministic, self._scratch_bytes = device, deterministic, plan.scratch_bytes
        self._steps = [_Launcher(bind(step, plan.backend.max_programs), device) for step in plan.steps]
        module = torch.get_device_module(device)
        shared = device.type != "cpu" and module.device_count() > 1
        self._current_device = module.current_device if shared else None

    def __call__(
        self, tensors: list[Tensor], addresses: list[int], make: Callable[[int], Tensor] | None = None
    ) -> Tensor:
        """Run on the result and the call's tensors, in slot order. Both lists grow by the slots below zero.

        If the plan `measures` its result, `make` is given the bytes and provides it.
        """
        # Triton launches on the current device, whatever the tensors' is.
        if self._current_device and self._current_device() != self._device.index:
            with torch.get_device_module(self._device).device(self._device):
                return self(tensors, addresses, make)
        scratch = tensors[0]
        if self._scratch_bytes:
            scratch = allocate((self._scratch_bytes,), (1,), torch.uint8, self._device, self._deterministic)
        tensors += (scratch, scratch)
        addresses += (0, scratch.data_ptr())
        for step in self._steps:
            if make and self.measures and step is self._steps[-1]:
                rows, row_bytes = self.measures
                count = int(scratch[rows.offset : rows.offset + rows.dtype.size].view(torch.int64))
                tensors[RESULT] = make(count * row_bytes)
                addresses[RESULT] = tensors[RESULT].data_ptr()
                if not count:
                    break
            step(tensors, addresses)
        return tensors[RESULT]


class _Launcher:
    def __init__(self, bound: BoundKernel, device: torch.device) -> None:
        self._bound, self._device = bound, device
        self._places = [(view.slot, view.offset) for view in bound.pointers]
        self._pieces = [(view.slot, view.offset) for view in bound.pieces]
        self._table = array("q", bound.table)
        self._relaunch: Callable[..., None] | None = None

    def __call__(self, tensors: list[Tensor], addresses: list[int]) -> None:
        if self._pieces:
            tensors[TABLE] = self._upload_table(addresses)
            addresses[TABLE] = tensors[TABLE].data_ptr()
        if self._relaunch:
            self._relaunch(*[addresses[slot] + offset for slot, offset in self._places], *self._bound.scalars)
        else:
            self._launch(tensors)

    def _upload_table(self, addresses: list[int]) -> Tensor:
        entries = array("q", [addresses[slot] + offset for slot, offset in self._pieces]) + self._table
        table = torch.frombuffer(entries, dtype=torch.int64)
        if self._device.type == "cpu":
            return table
        # A short copy rides in the command stream. A longer one waits for the device unless it is pinned.
        return (table if table.nbytes <= INLINE_COPY_BYTES else table.pin_memory()).to(self._device, non_blocking=True)

    def _launch(self, tensors: list[Tensor]) -> None:
        """The ordinary way, which compiles if it must."""
        import triton
        import triton.language as tl

        bound, interpreted = self._bound, self._device.type == "cpu"
        pointers = [
            triton.reinterpret(_first_byte(tensors[view.slot], view), getattr(tl, triton_type(view.dtype.name)))
            for view in bound.pointers
        ]
        kernel = code_cache.load(bound.kernel)[(bound.programs,)]
        with private.interpreting() if interpreted else contextlib.nullcontext():
            compiled = kernel(*pointers, *bound.scalars, num_warps=bound.warps, **COMPILE_OPTIONS)
        if not interpreted:
            self._relaunch = private.relauncher(compiled, bound.programs, self._device.index)


def _first_byte(tensor: Tensor, view: View) -> Tensor:
    """A tensor that starts where `view` does, whatever the types: Triton takes only its address."""
    start = int(tensor.storage_offset()) * tensor.element_size() + view.offset
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage(), start, (1,), (1,))
