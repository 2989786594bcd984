"""`Launcher`: a job made ready to run, again and again, on buffers of one signature."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from restride.backends import detect
from restride.ir.views import RESULT, SCRATCH
from restride.runtime import loader, memory
from restride.runtime.signature import Bound, Signature

INLINE_COPY_BYTES = 64 << 10  # so short a copy rides in the command stream; a longer one waits unless it is pinned

launch_count = 0  # by Python, in this process; a race may lose some


def allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, deterministic: bool
) -> Tensor:
    """A dense tensor, left unfilled even in deterministic mode: every element is about to be written."""
    if not deterministic:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    storage = torch.UntypedStorage(torch.Size(shape).numel() * dtype.itemsize, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


class Launcher:
    def __init__(self, bound: Bound, signature: Signature, table: Sequence[int] = ()) -> None:
        """`table` is a concat's, without the addresses."""
        self.executable, self.sizes, self.job, self.has_each_piece = bound
        self.signature, self.backend, self._table = signature, signature.config.backend, table
        self.device, self.deterministic = signature.inputs[0][3], signature.config.deterministic
        self.extents = [memory.extent(*layout[:3]) for layout in signature.inputs]
        self.out_extent = memory.extent(*signature.out[:3]) if signature.out else 0
        self.kernels: list[loader.Loaded] | None = None

    def load(self, wait: bool = True) -> None:
        """Every kernel is compiled before the first runs, so one that fails leaves the operands as they were."""
        self._current_device = _teller(self.device)
        self.kernels = loader.loaded(self.job.launches, self.backend, self.device, wait)

    def touches(self, slot: int) -> bool:
        """Of some tensors only the layout counts."""
        return bool(self._table) or any(own == slot for launch in self.job.launches for own, _ in launch.pointers)

    def new_result(self, shape: Sequence[int]) -> Tensor:
        return allocate(shape, self.job.strides, self.job.dtype, self.device, self.deterministic)

    def new_scratch(self) -> Tensor | None:
        size = self.job.scratch_bytes
        return allocate((size,), (1,), torch.uint8, self.device, self.deterministic) if size else None

    def __call__(self, tensors: list[Tensor], addresses: list[int], scratch: Tensor | None) -> Tensor:
        """Run on the result and the call's tensors, in slot order. Both lists grow by the scratch."""
        global launch_count
        # Triton launches on the current device, whatever the tensors' is.
        if self._current_device and self._current_device() != self.device.index:
            with self.backend.guard(self.device):
                return self(tensors, addresses, scratch)
        job, last = self.job, len(tensors) - 1
        if scratch is not None and self._table:
            self._upload(scratch, addresses[1:])
        addresses.append(0 if scratch is None else scratch.data_ptr())
        tensors.append(tensors[0] if scratch is None else scratch)
        for kernel, launch in zip(self.kernels or (), job.launches):  # noqa: B905, since the keyword takes 0.2 µs
            if job.measure and launch is job.launches[-1]:
                tensors[RESULT] = self._made_to_measure(tensors[SCRATCH])
                addresses[RESULT] = tensors[RESULT].data_ptr()
                if not tensors[RESULT].numel():
                    break
            # A concat's kernel has pointers to spare, which it never follows.
            places = [(slot if slot <= last else last, offset) for slot, offset in launch.pointers]
            if kernel.by_address:
                pointers = [addresses[slot] + offset for slot, offset in places]
            else:
                typed = zip(places, launch.kernel.types, strict=True)
                pointers = [loader.pointer(tensors[slot], offset, dtype) for (slot, offset), dtype in typed]
            launch_count += 1
            kernel.launch(launch.programs, *pointers, *launch.scalars)
        return tensors[RESULT]

    def _made_to_measure(self, scratch: Tensor) -> Tensor:
        """This waits for the device."""
        job, (place, row_bytes) = self.job, self.job.measure
        size = int(scratch[place : place + 8].view(torch.int64)) * row_bytes
        return self.new_result((size // (job.strides[0] * job.dtype.itemsize), *job.shape[1:]))

    def _upload(self, scratch: Tensor, addresses: list[int]) -> None:
        table = torch.frombuffer(array("q", [*addresses, 0, *self._table]), dtype=torch.uint8)
        is_inline = self.backend.is_interpreted or len(table) <= INLINE_COPY_BYTES
        scratch[: len(table)].copy_(table if is_inline else table.pin_memory(), non_blocking=True)


@cache
def _teller(device: torch.device) -> Callable[[], int] | None:
    """How to tell the current device, if there could be another."""
    module = detect.module_of(device)
    return None if device.type == "cpu" or module.device_count() < 2 else module.current_device
