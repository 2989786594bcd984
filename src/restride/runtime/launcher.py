"""`Launcher`: a job made ready to run, again and again, on buffers of one signature."""

import struct
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from restride.backends import detect
from restride.compiler.executable import Job
from restride.ir.views import RESULT, TABLE
from restride.runtime import loader, memory
from restride.runtime.signature import Signature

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
    def __init__(self, job: Job, signature: Signature) -> None:
        self.job, self.signature, self.backend = job, signature, signature.config.backend
        self.device, self.deterministic = signature.inputs[0][3], signature.config.deterministic
        self.extents = [memory.extent(*layout[:3]) for layout in signature.inputs]
        self.out_extent = memory.extent(*signature.out[:3]) if signature.out else 0
        self.kernels: list[loader.Loaded] | None = None

    def load(self) -> None:
        """Every kernel is compiled before the first runs, so one that fails leaves the operands as they were."""
        self._current_device = _teller(self.device)
        self.kernels = [loader.loaded(launch, self.backend, self.device) for launch in self.job.launches]

    def touches(self, slot: int) -> bool:
        """Of some tensors only the layout counts."""
        return any(own == slot for launch in self.job.launches for own, _ in (*launch.pointers, *launch.inputs))

    def new_result(self, shape: Sequence[int]) -> Tensor:
        return allocate(shape, self.job.strides, self.job.dtype, self.device, self.deterministic)

    def new_scratch(self) -> Tensor | None:
        size = self.job.scratch_bytes
        return allocate((size,), (1,), torch.uint8, self.device, self.deterministic) if size else None

    def __call__(self, tensors: list[Tensor], addresses: list[int], scratch: Tensor | None) -> Tensor:
        """Run on the result and the call's tensors, in slot order. Both lists grow by the slots below zero."""
        global launch_count
        # Triton launches on the current device, whatever the tensors' is.
        if self._current_device and self._current_device() != self.device.index:
            with self.backend.guard(self.device):
                return self(tensors, addresses, scratch)
        addresses += (0, 0 if scratch is None else scratch.data_ptr())
        scratch = tensors[0] if scratch is None else scratch
        tensors += (scratch, scratch)
        job = self.job
        for kernel, launch in zip(self.kernels or (), job.launches):  # noqa: B905, since the keyword takes 0.2 µs
            if job.measure and launch is job.launches[-1]:
                tensors[RESULT] = self._made_to_measure(scratch)
                addresses[RESULT] = tensors[RESULT].data_ptr()
                if not tensors[RESULT].numel():
                    break
            if launch.inputs:
                tensors[TABLE] = self._upload([addresses[slot] + at for slot, at in launch.inputs], launch.table)
                addresses[TABLE] = tensors[TABLE].data_ptr()
            if kernel.by_address:
                pointers = [addresses[slot] + offset for slot, offset in launch.pointers]
            else:
                typed = zip(launch.pointers, launch.kernel.types, strict=True)
                pointers = [loader.pointer(tensors[slot], offset, dtype) for (slot, offset), dtype in typed]
            launch_count += 1
            kernel.launch(launch.programs, *pointers, *launch.scalars)
        return tensors[RESULT]

    def _made_to_measure(self, scratch: Tensor) -> Tensor:
        """This waits for the device."""
        job, (place, row_bytes) = self.job, self.job.measure
        size = int(scratch[place : place + 8].view(torch.int64)) * row_bytes
        return self.new_result((size // (job.strides[0] * job.dtype.itemsize), *job.shape[1:]))

    def _upload(self, addresses: list[int], rest: Sequence[int]) -> Tensor:
        table = torch.frombuffer(
            bytearray(struct.pack(f"{len(addresses) + len(rest)}q", *addresses, *rest)), dtype=torch.int64
        )
        if self.backend.is_interpreted:
            return table
        return (table if table.nbytes <= INLINE_COPY_BYTES else table.pin_memory()).to(self.device, non_blocking=True)


@cache
def _teller(device: torch.device) -> Callable[[], int] | None:
    """How to tell the current device, if there could be another."""
    module = detect.module_of(device)
    return None if device.type == "cpu" or module.device_count() < 2 else module.current_device
