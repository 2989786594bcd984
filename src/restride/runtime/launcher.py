"""`Program`: a plan made ready to run, again and again, on buffers of one signature."""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from restride.backends import detect
from restride.backends.profile import Backend
from restride.ir.transfer import RESULT, TABLE, VECTOR_BYTES
from restride.kernels.emitter import BoundKernel
from restride.planner.plan import Measure
from restride.runtime import compiler

INLINE_COPY_BYTES = 64 << 10  # so short a copy rides in the command stream; a longer one waits unless it is pinned


def allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, deterministic: bool
) -> Tensor:
    """A dense tensor, left unfilled even in deterministic mode: every element is about to be written."""
    if not deterministic:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    storage = torch.UntypedStorage(torch.Size(shape).numel() * dtype.itemsize, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


class Blueprint(NamedTuple):
    """What is left of a plan once its kernels are written."""

    schedule: str
    kernels: tuple[BoundKernel, ...]
    scratch_bytes: int
    measures: Measure | None


class Program:
    """Every kernel is compiled before the first runs, so one that fails leaves the operands as they were."""

    def __init__(
        self, blueprint: Blueprint, starts: Sequence[int], backend: Backend, device: torch.device, deterministic: bool
    ) -> None:
        """`starts` are addresses that the result and the call's tensors might have."""
        self.schedule, kernels, self.scratch_bytes, self.measures = blueprint
        self.backend, self.device, self.deterministic = backend, device, deterministic
        self.least_bytes: int | None = None  # noted here by the first record that works it out
        self._current_device = _teller(device)
        starts, self.steps = (*starts, 0, 0, 0), []
        for bound in kernels:
            aligned = tuple([not (starts[slot] + offset) % VECTOR_BYTES for slot, offset in bound.pointers])
            self.steps.append((compiler.compiled(bound, aligned, backend, device), bound))

    def touches(self, slot: int) -> bool:
        """Of some tensors only the layout counts."""
        return any(own == slot for _, bound in self.steps for own, _ in (*bound.pointers, *bound.pieces))

    def new_scratch(self) -> Tensor | None:
        size = self.scratch_bytes
        return allocate((size,), (1,), torch.uint8, self.device, self.deterministic) if size else None

    def __call__(
        self,
        tensors: list[Tensor],
        addresses: list[int],
        scratch: Tensor | None,
        make: Callable[[int], Tensor] | None = None,
    ) -> Tensor:
        """Run on the result and the call's tensors, in slot order. Both lists grow by the slots below zero.

        If the plan `measures` its result, `make` is given the bytes and provides it.
        """
        # Triton launches on the current device, whatever the tensors' is.
        if self._current_device and self._current_device() != self.device.index:
            with self.backend.guard(self.device):
                return self(tensors, addresses, scratch, make)
        addresses += (0, 0 if scratch is None else scratch.data_ptr())
        scratch = tensors[0] if scratch is None else scratch
        tensors += (scratch, scratch)
        for step in self.steps:
            kernel, bound = step
            if make and self.measures and step is self.steps[-1]:
                rows, row_bytes = self.measures
                count = int(scratch[rows.offset : rows.offset + rows.dtype.size].view(torch.int64))
                tensors[RESULT] = make(count * row_bytes)
                addresses[RESULT] = tensors[RESULT].data_ptr()
                if not count:
                    break
            if bound.pieces:
                tensors[TABLE] = self._upload([addresses[slot] + at for slot, at in bound.pieces], bound.table)
                addresses[TABLE] = tensors[TABLE].data_ptr()
            if kernel.by_address:
                pointers = [addresses[slot] + offset for slot, offset in bound.pointers]
            else:
                typed = zip(bound.pointers, bound.types, strict=True)
                pointers = [compiler.pointer(tensors[slot], offset, dtype) for (slot, offset), dtype in typed]
            kernel.launch(bound.programs, *pointers, *bound.scalars)
        return tensors[RESULT]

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
