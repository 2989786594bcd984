"""One call on its way to the engine: its signature, its remembered program, and its result."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from restride.backends import detect
from restride.engine import memory, planning
from restride.engine.arguments import split_arguments
from restride.engine.planning import Signature
from restride.errors import BadIndex, Invalid, ShortOfMemory, Unsupported
from restride.ir.transfer import VECTOR_BYTES
from restride.log import logger
from restride.ops import OPERATORS, Operator
from restride.ops.operand import Lowering, Operand
from restride.planner.lean import PARTS
from restride.runtime import private
from restride.runtime.launcher import Program, allocate
from restride.runtime.plan_cache import PlanCache

MAX_INPUTS = 16384  # a join of so many takes about a second to plan


class Prepared(NamedTuple):
    result: Operand
    program: Program
    in_place: bool
    out_extent: int
    extents: Sequence[int]  # of the call's tensors


# An entry weighs as many tensors as its call has: this holds some 5,000 ordinary signatures.
PLANS: PlanCache[Prepared] = PlanCache(capacity=MAX_INPUTS)


class Call:
    """A checked, planned and compiled call. Making one raises `Invalid` or `Unsupported`, and writes nothing."""

    __slots__ = (
        "_addresses",
        "_prepared",
        "_reserved",
        "args",
        "is_makeshift",
        "operator",
        "out",
        "program",
        "tensors",
    )

    def __init__(self, operator: Operator, args: Sequence[Any], out: Tensor | None, parts: int = 0) -> None:
        tensors, addresses, key = _describe(operator, args, out, parts)
        prepared = PLANS.get(key) or prepare(operator, args, out, addresses, Signature._make(key))
        self.operator, self.args, self.out, self.tensors, self._addresses = operator, args, out, tensors, addresses
        self._prepared, self.program = prepared, prepared.program
        self._reserved: tuple[Tensor, Tensor | None] | None = None
        self.is_makeshift = parts > 0  # the next call with its signature may need another plan

    @classmethod
    def ready(cls, operator: Operator, args: Sequence[Any], out: Tensor | None) -> "Call":
        """A call that holds all the memory that it needs. Only then is `out` resized, as PyTorch would."""
        call = cls(operator, args, out)
        if not all(map(memory.is_stored, call.tensors, call._prepared.extents)):
            call._refuse_unstored()
        if out is None:
            return call._with_memory()
        if call._comes_near(out) and (shared := memory.overlapping(operator, call.tensors, out)):
            call = cls.ready(operator, memory.with_copies(args, shared), out)
            call.is_makeshift = True
            return call
        if out.shape != call._prepared.result.shape:
            return call._with_resized(out)
        if not (call._prepared.in_place or memory.is_stored(out)):
            call._refuse_unstored()
        return call._with_memory()

    @property
    def needs_check(self) -> bool:
        """Whether a bad index would go unnoticed on the device."""
        return self.operator.indexed and not self.program.backend.device_asserts

    @property
    def is_only_launches(self) -> bool:
        return not (self.needs_check or self.operator.name in self.program.backend.operators)

    def run(self) -> Tensor:
        program = self.program
        (result, scratch), self._reserved = self._reserved or (self._new_result(), program.new_scratch()), None
        logger.debug("%s: %s", self.operator.name, program.schedule)
        if program.measures:
            return program([result, *self.tensors], [0, *self._addresses], scratch, self._made_to_measure)
        if replacement := program.backend.operators.get(self.operator.name):
            replacement(*self.operator.with_defaults(self.args), out=result)
            return result
        try:
            return program([result, *self.tensors], [result.data_ptr(), *self._addresses], scratch)
        except BadIndex as error:
            raise BadIndex(f"{self.operator.name}(): {error}") from None

    def _with_resized(self, out: Tensor) -> "Call":
        _, shape, strides, *_ = self._prepared.result
        stand_in = out.new_empty(0).set_(out.untyped_storage(), out.storage_offset(), shape, strides)
        call = Call.ready(self.operator, self.args, stand_in)
        if out.numel():
            message = f"An output with one or more elements was resized since it had shape {list(out.shape)}"
            warnings.warn(f"{message}, which does not match the required shape {list(shape)}.", stacklevel=3)
        call.out = out.resize_(shape).as_strided_(shape, strides)
        call._reserved = call._reserved and (out, call._reserved[1])
        return call

    def _comes_near(self, out: Tensor) -> bool:
        start, prepared = out.data_ptr(), self._prepared
        for slot in range(prepared.in_place, len(self._addresses)):
            if -prepared.extents[slot] <= self._addresses[slot] - start <= prepared.out_extent:
                return True
        return False

    def _refuse_unstored(self) -> None:
        is_replaced = self.operator.name in self.program.backend.operators
        written = self.out if self.out is not None and self.out.shape == self._prepared.result.shape else None
        for slot, tensor in enumerate((written, *self.tensors)):
            if tensor is not None and not memory.is_stored(tensor) and (is_replaced or self.program.touches(slot)):
                memory.refuse_unstored(tensor)

    def _with_memory(self) -> "Call":
        """This call, or else the first leaner one whose scratch fits. See Note [Lean plans]."""
        result = self._new_result()
        try:
            self._reserved = result, self.program.new_scratch()
            return self
        except RuntimeError:  # not every device's allocator raises an OutOfMemoryError
            if self.operator.name not in OPERATORS:  # gather_reduce has no lean plan, and PyTorch would need more
                raise
            for parts in PARTS:
                call = Call(self.operator, self.args, self.out, parts)
                with contextlib.suppress(RuntimeError):
                    call._reserved = result, call.program.new_scratch()
                    return call
            if not self._is_as_good_in_pytorch():
                raise
        raise ShortOfMemory("no memory for scratch")

    def _is_as_good_in_pytorch(self) -> bool:
        """Whether its kernel keeps the guarantees: the bits that must repeat, and 16-bit sums that round once."""
        transfers = lower(self.operator, self.args, self.out).transfers
        promised = any(t.update and (t.update.repeatable or (t.rounds and t.target.dtype.size < 4)) for t in transfers)
        return not (promised or self.program.deterministic)

    def _new_result(self) -> Tensor:
        layout, program = self._prepared.result, self.program
        if program.measures:  # any tensor holds the result's slot until then
            return self.tensors[0]
        if self.out is not None:
            return self.out
        return allocate(layout.shape, layout.strides, layout.dtype, program.device, program.deterministic)

    def _made_to_measure(self, size: int) -> Tensor:
        _, (_, *row), strides, dtype, *_ = self._prepared.result
        shape = (size // (strides[0] * dtype.itemsize), *row)
        return allocate(shape, strides, dtype, self.program.device, self.program.deterministic)


def prepare(
    operator: Operator, args: Sequence[Any], out: Tensor | None, addresses: list[int], signature: Signature
) -> Prepared:
    """All that a new signature costs."""
    result, blueprint = planning.plan(operator, args, signature)
    starts = (out.data_ptr() if out is not None and out.shape == result.shape else 0, *addresses)
    assert signature.backend is not None
    program = Program(blueprint, starts, signature.backend, signature.inputs[0][3], signature.deterministic)
    extents = [memory.extent(*layout[:3]) for layout in signature.inputs]
    out_extent = memory.extent(*signature.out[:3]) if signature.out else 0
    prepared = Prepared(result, program, signature.in_place, out_extent, extents)
    PLANS.put(signature, prepared, len(addresses) + 1 + signature.parts)
    return prepared


def lower(operator: Operator, args: Sequence[Any], out: Tensor | None) -> Lowering:
    """The call's transfers, for those who look at a call without running it."""
    tensors, _, key = _describe(operator, args, out)
    if out is not None:
        memory.overlapping(operator, tensors, out)
    return planning.lower(operator, args, Signature._make(key))


def is_capturing(device: torch.device) -> bool:
    check = getattr(detect.module_of(device), "is_current_stream_capturing", None)
    return check is not None and check()


def _describe(
    operator: Operator, args: Sequence[Any], out: Tensor | None, parts: int = 0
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
    in_place = out is not None and memory.updates_in_place(operator, tensors[0], out)
    device = inputs[0][3]
    backend = detect.for_device(device)
    capturing = backend is not None and len(tensors) > backend.max_join_launches and is_capturing(device)
    deterministic = torch.are_deterministic_algorithms_enabled()
    return (
        tensors,
        addresses,
        (operator.name, options, in_place, deterministic, capturing, backend, tuple(inputs), written, parts),
    )
