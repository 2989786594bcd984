"""One call on its way to the engine: its signature, its remembered program, and its result."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from restride.backends import detect
from restride.dispatch.arguments import split_arguments, with_tensors
from restride.errors import BadIndex, Invalid, Unsupported
from restride.ir.transfer import RESULT, VECTOR_BYTES, power_dividing
from restride.ops import Operator
from restride.ops.layouts import is_dense
from restride.ops.operand import Lowering, Operand, require
from restride.planner import make_plan
from restride.runtime import private
from restride.runtime.launcher import Program, allocate
from restride.runtime.plan_cache import PlanCache

logger = logging.getLogger("restride")


class Prepared(NamedTuple):
    result: Operand
    program: Program


# An entry weighs as many tensors as its call has: this holds some 5,000 ordinary signatures.
PLANS: PlanCache[Prepared] = PlanCache(capacity=16384)


class Call:
    """A checked and planned call. Making one raises `Invalid` or `Unsupported`, and writes nothing."""

    __slots__ = ("_addresses", "_deterministic", "_device", "_out", "_prepared", "_tensors", "name")

    def __init__(self, operator: Operator, args: Sequence[Any], out: Tensor | None) -> None:
        tensors, options = split_arguments(args)
        require(tensors, "there are no inputs")
        # Taken first: if `out` is copy-on-write, this moves it.
        written = [] if out is None else [out.data_ptr()]
        addresses = list(map(private.read_address, tensors))
        described = tensors if out is None else [*tensors, out]
        if private.has_names and any(map(private.has_names, described)):
            raise Unsupported("named tensors are not served")
        in_place = out is not None and updates_in_place(operator, tensors, out)
        device, deterministic = tensors[0].device, torch.are_deterministic_algorithms_enabled()
        backend = detect.for_device(device)
        if backend is None:
            raise Unsupported(_unserved(device))
        # A graph would replay the copy of a table from host memory that has since been reused.
        capturing = len(tensors) > backend.max_join_launches and _is_capturing(device)

        signature = (
            operator.name,
            options,
            in_place,
            deterministic,
            capturing,
            *[
                (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % VECTOR_BYTES)
                for tensor, address in zip(described, addresses + written, strict=True)
            ],
        )
        prepared = PLANS.get(signature)
        if prepared is None:
            require(all(tensor.device == device for tensor in described), "the tensors are on different devices")
            lowering = lower(operator, args, out)
            backend = replace(backend, pointer_tables=False) if capturing else backend
            plan = make_plan(lowering.transfers, backend, deterministic)
            prepared = Prepared(lowering.result, Program(plan, device, deterministic))
            PLANS.put(signature, prepared, len(tensors) + 1)
        self.name, self._tensors, self._addresses, self._out = operator.name, tensors, addresses, out
        self._prepared, self._device, self._deterministic = prepared, device, deterministic

    @classmethod
    def fitting(cls, operator: Operator, args: Sequence[Any], out: Tensor | None) -> "Call":
        """A call whose `out`, if it had another shape, has been resized as PyTorch would."""
        call = cls(operator, args, out)
        result = call._prepared.result
        if out is None or out.shape == result.shape:
            return call
        if out.numel():
            message = f"An output with one or more elements was resized since it had shape {list(out.shape)}"
            warnings.warn(f"{message}, which does not match the required shape {list(result.shape)}.", stacklevel=2)
        out.resize_(result.shape).as_strided_(result.shape, result.strides)
        return cls(operator, args, out)

    def run(self) -> Tensor:
        (_, shape, strides, dtype, *_), program = self._prepared
        logger.debug("%s: %s", self.name, program.schedule)
        if program.measures:  # any tensor holds the result's slot until then
            return program([self._tensors[0], *self._tensors], [0, *self._addresses], self._made_to_measure)
        result = allocate(shape, strides, dtype, self._device, self._deterministic) if self._out is None else self._out
        try:
            return program([result, *self._tensors], [result.data_ptr(), *self._addresses])
        except BadIndex as error:
            raise BadIndex(f"{self.name}(): {error}") from None

    def _made_to_measure(self, size: int) -> Tensor:
        _, (_, *row), strides, dtype, *_ = self._prepared.result
        shape = (size // (strides[0] * dtype.itemsize), *row)
        return allocate(shape, strides, dtype, self._device, self._deterministic)


def lower(operator: Operator, args: Sequence[Any], out: Tensor | None) -> Lowering:
    """Apply the operator's rules to what the signature holds of its tensors, and to nothing more."""
    tensors, _ = split_arguments(args)
    operands = [_operand(slot, tensor) for slot, tensor in enumerate(tensors, 1)]
    written = None if out is None else _operand(RESULT, out)
    if out is not None and written is not None and updates_in_place(operator, tensors, out):
        operands[0] = written
    return operator.lower(written, *with_tensors(args, operands))


def updates_in_place(operator: Operator, tensors: Sequence[Tensor], out: Tensor) -> bool:
    """Whether `out` is the tensor that the operator updates. Any other overlap that PyTorch detects is invalid."""
    first = tensors[0]
    in_place = operator.updates_first and (out is first or _place(out) == _place(first))
    if any(_overlap(out, tensor) for tensor in tensors[in_place:]):
        raise Invalid("the written tensor overlaps an input")
    return in_place


def _operand(slot: int, tensor: Tensor) -> Operand:
    alignment = power_dividing(VECTOR_BYTES, private.read_address(tensor))
    return Operand(slot, tuple(tensor.shape), tensor.stride(), tensor.dtype, alignment, tensor.is_cpu)


def _place(tensor: Tensor) -> tuple[object, ...]:
    return private.read_address(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _overlap(written: Tensor, read: Tensor) -> bool:
    """PyTorch's test: it looks only at dense tensors, since others may interleave without touching."""
    if written is read:
        return True
    start, other = private.read_address(written), private.read_address(read)
    meet = max(start, other) < min(start + written.nbytes, other + read.nbytes)
    return meet and not written.is_meta and all(is_dense(t.shape, t.stride()) for t in (written, read))


def _is_capturing(device: torch.device) -> bool:
    check = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return check is not None and check()


def _unserved(device: torch.device) -> str:
    backend = detect.current()
    if backend is None:
        return detect.NO_BACKEND
    return f"restride's {backend.name} back end serves {backend.device_type} tensors; move these from {device}"
