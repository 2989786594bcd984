"""`Launcher`: a job made ready to run, again and again, on buffers of one signature."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from restride.backends import detect
from restride.compiler.arguments import Result
from restride.compiler.executable import Allocation
from restride.ir.views import SCRATCH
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

    def new_results(self) -> list[Tensor]:
        """One that is made to measure starts with no rows."""
        return [self._new(result, 0 if result.is_measured else None) for result in self.job.results]

    def new_scratch(self) -> Tensor | None:
        size = self.job.scratch_bytes
        return allocate((size,), (1,), torch.uint8, self.device, self.deterministic) if size else None

    def __call__(
        self, results: list[Tensor], inputs: Sequence[Tensor], addresses: list[int], scratch: Tensor | None
    ) -> Result:
        """`addresses` are those of the inputs."""
        global launch_count
        # Triton launches on the current device, whatever the tensors' is.
        if self._current_device and self._current_device() != self.device.index:
            with self.backend.guard(self.device):
                return self(results, inputs, addresses, scratch)
        job, last = self.job, len(inputs)
        if scratch is not None and self._table:
            self._upload(scratch, addresses)
        tensors, starts = _by_slot(results, inputs, addresses, scratch)
        for number, (kernel, launch) in enumerate(zip(self.kernels or (), job.launches)):  # noqa: B905, as it is slow
            if job.measure and number == job.measure[0]:
                results = self._made_to_measure(results, tensors[SCRATCH])
                if not results[0].numel():
                    break
                tensors, starts = _by_slot(results, inputs, addresses, scratch)
            # A concat's kernel has pointers to spare, which it never follows.
            places = [(slot if slot <= last else last, offset) for slot, offset in launch.pointers]
            if kernel.by_address:
                pointers = [starts[slot] + offset for slot, offset in places]
            else:
                typed = zip(places, launch.kernel.types, strict=True)
                pointers = [loader.pointer(tensors[slot], offset, dtype) for (slot, offset), dtype in typed]
            launch_count += 1
            kernel.launch(launch.programs, *pointers, *launch.scalars)
        return tuple(results) if len(results) > 1 else results[0]

    def _new(self, result: Allocation, rows: int | None) -> Tensor:
        shape = result.shape if rows is None else (rows, *result.shape[1:])
        return allocate(shape, result.strides, result.dtype, self.device, self.deterministic)

    def _made_to_measure(self, results: list[Tensor], scratch: Tensor) -> list[Tensor]:
        """This waits for the device."""
        (_, place, row_bytes), first = self.job.measure, self.job.results[0]
        size = int(scratch[place : place + 8].view(torch.int64)) * row_bytes
        rows, pairs = size // (first.strides[0] * first.dtype.itemsize), zip(self.job.results, results, strict=True)
        return [self._new(result, rows) if result.is_measured else made for result, made in pairs]

    def _upload(self, scratch: Tensor, addresses: list[int]) -> None:
        table = torch.frombuffer(array("q", [*addresses, 0, *self._table]), dtype=torch.uint8)
        is_inline = self.backend.is_interpreted or len(table) <= INLINE_COPY_BYTES
        scratch[: len(table)].copy_(table if is_inline else table.pin_memory(), non_blocking=True)


def _by_slot(
    results: list[Tensor], inputs: Sequence[Tensor], addresses: list[int], scratch: Tensor | None
) -> tuple[list[Tensor], list[int]]:
    """The buffers and their addresses. A negative slot counts from the end, and any tensor holds an unused one."""
    below = [*results[:0:-1], results[0], results[0] if scratch is None else scratch]
    return [results[0], *inputs, *below], [results[0].data_ptr(), *addresses, *[one.data_ptr() for one in below]]


@cache
def _teller(device: torch.device) -> Callable[[], int] | None:
    """How to tell the current device, if there could be another."""
    module = detect.module_of(device)
    return None if device.type == "cpu" or module.device_count() < 2 else module.current_device
