"""One call on its way to the engine: its signature, its remembered program, and its result."""

import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from restride.backends import detect
from restride.engine import planning
from restride.engine.arguments import split_arguments
from restride.engine.planning import Signature
from restride.errors import BadIndex, Invalid, Unsupported
from restride.ir.transfer import VECTOR_BYTES
from restride.log import logger
from restride.ops import Operator
from restride.ops.layouts import is_dense
from restride.ops.operand import Lowering, Operand
from restride.runtime import private
from restride.runtime.launcher import Program, allocate
from restride.runtime.plan_cache import PlanCache

MAX_INPUTS = 16384  # a join of so many takes about a second to plan

# An entry weighs as many tensors as its call has: this holds some 5,000 ordinary signatures.
PLANS: PlanCache[tuple[Operand, Program]] = PlanCache(capacity=MAX_INPUTS)


class Call:
    """A checked, planned and compiled call. Making one raises `Invalid` or `Unsupported`, and writes nothing."""

    __slots__ = ("_addresses", "_result", "args", "operator", "out", "program", "tensors")

    def __init__(self, operator: Operator, args: Sequence[Any], out: Tensor | None) -> None:
        tensors, addresses, key = _describe(operator, args, out)
        prepared = PLANS.get(key) or prepare(operator, args, out, addresses, Signature._make(key))
        self.operator, self.args, self.out, self.tensors, self._addresses = operator, args, out, tensors, addresses
        self._result, self.program = prepared

    @classmethod
    def fitting(cls, operator: Operator, args: Sequence[Any], out: Tensor | None) -> "Call":
        """A call whose `out`, if it had another shape, has been resized as PyTorch would."""
        call = cls(operator, args, out)
        result = call._result
        if out is None or out.shape == result.shape:
            return call
        if out.numel():
            message = f"An output with one or more elements was resized since it had shape {list(out.shape)}"
            warnings.warn(f"{message}, which does not match the required shape {list(result.shape)}.", stacklevel=2)
        out.resize_(result.shape).as_strided_(result.shape, result.strides)
        return cls(operator, args, out)

    @property
    def needs_check(self) -> bool:
        """Whether a bad index would go unnoticed on the device."""
        return self.operator.indexed and not self.program.backend.device_asserts

    @property
    def is_only_launches(self) -> bool:
        return not (self.needs_check or self.operator.name in self.program.backend.operators)

    def run(self) -> Tensor:
        layout, program, result = self._result, self.program, self.out
        logger.debug("%s: %s", self.operator.name, program.schedule)
        if program.measures:  # any tensor holds the result's slot until then
            return program([self.tensors[0], *self.tensors], [0, *self._addresses], self._made_to_measure)
        if result is None:
            result = allocate(layout.shape, layout.strides, layout.dtype, program.device, program.deterministic)
        if replacement := program.backend.operators.get(self.operator.name):
            replacement(*self.operator.with_defaults(self.args), out=result)
            return result
        try:
            return program([result, *self.tensors], [result.data_ptr(), *self._addresses])
        except BadIndex as error:
            raise BadIndex(f"{self.operator.name}(): {error}") from None

    def _made_to_measure(self, size: int) -> Tensor:
        _, (_, *row), strides, dtype, *_ = self._result
        shape = (size // (strides[0] * dtype.itemsize), *row)
        return allocate(shape, strides, dtype, self.program.device, self.program.deterministic)


def prepare(
    operator: Operator, args: Sequence[Any], out: Tensor | None, addresses: list[int], signature: Signature
) -> tuple[Operand, Program]:
    """All that a new signature costs."""
    result, blueprint = planning.plan(operator, args, signature)
    starts = (out.data_ptr() if out is not None and out.shape == result.shape else 0, *addresses)
    assert signature.backend is not None
    prepared = result, Program(blueprint, starts, signature.backend, signature.inputs[0][3], signature.deterministic)
    PLANS.put(signature, prepared, len(addresses) + 1)
    return prepared


def lower(operator: Operator, args: Sequence[Any], out: Tensor | None) -> Lowering:
    """The call's transfers, for those who look at a call without running it."""
    return planning.lower(operator, args, Signature._make(_describe(operator, args, out)[2]))


def is_capturing(device: torch.device) -> bool:
    check = getattr(detect.module_of(device), "is_current_stream_capturing", None)
    return check is not None and check()


def _describe(
    operator: Operator, args: Sequence[Any], out: Tensor | None
) -> tuple[Sequence[Tensor], list[int], tuple[Any, ...]]:
    """The tensors in slot order, their addresses, and the fields of the `Signature`."""
    tensors, options = split_arguments(args)
    if not tensors:
        raise Invalid("there are no inputs")
    if len(tensors) > MAX_INPUTS:
        raise Unsupported(f"the call has {len(tensors):,} inputs, and the limit is {MAX_INPUTS:,}")
    # Taken first: if `out` is copy-on-write, this moves it.
    written = None if out is None else (out.shape, out.stride(), out.dtype, out.device, out.data_ptr() % VECTOR_BYTES)
    addresses = list(map(private.read_address, tensors))
    if private.has_names and (
        any(map(private.has_names, tensors)) or (written and private.has_names(cast(Tensor, out)))
    ):
        raise Unsupported("named tensors are not served")
    inputs = [
        (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % VECTOR_BYTES)
        for tensor, address in zip(tensors, addresses)  # noqa: B905, since the keyword takes 0.2 µs
    ]
    in_place = out is not None and _updates_in_place(operator, tensors, addresses, out)
    device = inputs[0][3]
    backend = detect.for_device(device)
    capturing = backend is not None and len(tensors) > backend.max_join_launches and is_capturing(device)
    deterministic = torch.are_deterministic_algorithms_enabled()
    return (
        tensors,
        addresses,
        (operator.name, options, in_place, deterministic, capturing, backend, tuple(inputs), written),
    )


def _updates_in_place(operator: Operator, tensors: Sequence[Tensor], addresses: list[int], out: Tensor) -> bool:
    """Whether `out` is the tensor that the operator updates. Any other overlap that PyTorch detects is invalid."""
    in_place = operator.updates_first and (out is tensors[0] or _place(out) == _place(tensors[0]))
    start = out.data_ptr()
    end = start + out.nbytes
    for slot in range(in_place, len(tensors)):
        read, address = tensors[slot], addresses[slot]
        meet = start < end and address < end and start < address + read.nbytes and read.nbytes and not out.is_meta
        # PyTorch looks only at dense tensors, since others may interleave without touching.
        if read is out or (meet and all(is_dense(tensor.shape, tensor.stride()) for tensor in (out, read))):
            raise Invalid("the written tensor overlaps an input")
    return in_place


def _place(tensor: Tensor) -> tuple[object, ...]:
    return private.read_address(tensor), tensor.shape, tensor.stride(), tensor.dtype
