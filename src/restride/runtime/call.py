"""`Call`: a decided call on real tensors. It finds its memory, and runs."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from restride.compiler.arguments import Result
from restride.compiler.pipeline import Config
from restride.errors import BadIndex, ShortOfMemory
from restride.ir.nodes import ScatterReduce
from restride.log import logger
from restride.ops import OPERATORS, Operator, pieces
from restride.ops.operand import Lowering
from restride.runtime import memory, signature
from restride.runtime.bounded import BoundedCache
from restride.runtime.launcher import Launcher

PARTS = (1, 4, 16, 64, 256)  # see Note [Lean plans]

# By signature. An entry weighs as many tensors as its call has: this holds about 1,000 ordinary ones.
LAUNCHERS: BoundedCache[Launcher] = BoundedCache(capacity=4096)


class Call:
    """Making one raises what `compile` refuses. Neither that nor `ready` writes anything."""

    __slots__ = ("_addresses", "_reserved", "args", "is_repeatable", "launcher", "operator", "out", "tensors")

    def __init__(self, operator: Operator, args: Sequence[Any], out: Tensor | None, config: Config) -> None:
        self.tensors, self._addresses, key = signature.describe(operator, args, out, config)
        if not (launcher := LAUNCHERS.get(key)):
            bound = signature.answer_for(operator, args, key)
            columns = bound.job.table_columns
            launcher = Launcher(
                bound, key, pieces.table(columns, signature.input_operands(key), *args[1:]) if columns else ()
            )
            LAUNCHERS.put(key, launcher, len(self.tensors) + 1 + config.parts)
        self.operator, self.args, self.out, self.launcher = operator, args, out, launcher
        self._reserved: tuple[list[Tensor], Tensor | None] | None = None
        # Whether the next call with such layouts is the same job, on its own tensors.
        self.is_repeatable = not config.capturing and (not key.in_place or out is self.tensors[0])

    @property
    def needs_check(self) -> bool:
        """Whether a bad index would go unnoticed on the device."""
        return self.operator.indexed and not self.launcher.backend.device_asserts

    @property
    def is_only_launches(self) -> bool:
        return not (self.needs_check or self.operator.name in self.launcher.backend.operators)

    def lowering(self) -> Lowering:
        return signature.lowered(self.operator, self.args, self.launcher.signature)

    def without_overlap(self) -> "Call":
        """With copies of the inputs that overlap what it writes. Raises `Invalid` where PyTorch refuses that."""
        if self.out is None or not self._comes_near(self.out):
            return self
        shared = memory.overlapping(self.operator, self.tensors, self.out)
        return self._like(memory.with_copies(self.args, shared), self.out) if shared else self

    def ready(self, wait: bool = True) -> "Call":
        """The call with its kernels and all the memory that it needs. Only then is `out` resized, as PyTorch would.

        Unless it is to `wait`, it raises `Pending` for a kernel that is being compiled, but only in an ordinary call.
        """
        launcher, out = self.launcher, self.out
        if self._reserved:
            return self
        if not all(map(memory.is_stored, self.tensors, launcher.extents)):
            self._refuse_unstored()
        if out is not None:
            if (call := self.without_overlap()) is not self:
                return call.ready()
            if out.shape != launcher.job.results[0].shape:
                return self._with_resized(out)
            if not (launcher.signature.in_place or memory.is_stored(out)):
                self._refuse_unstored()
        if launcher.kernels is None:
            launcher.load(wait)
        return self._with_memory()

    def run(self) -> Result:
        launcher = self.launcher
        (results, scratch), self._reserved = self._reserved or (self._new_results(), launcher.new_scratch()), None
        logger.debug("%s: %s", self.operator.name, launcher.job.schedule)
        if replacement := launcher.backend.operators.get(self.operator.name):
            replacement(*self.operator.with_defaults(self.args), out=results[0])
            return results[0]
        try:
            return launcher(results, self.tensors, self._addresses, scratch)
        except BadIndex as error:
            # Programs look for either of PyTorch's wordings.
            words = str(error).replace("index out of range", "index out of range: an id is out of bounds")
            raise BadIndex(f"{self.operator.name}(): {words}") from None

    def _like(self, args: Sequence[Any], out: Tensor | None, parts: int = 0) -> "Call":
        call = Call(
            self.operator, args, out, self.launcher.signature.config._replace(min_bytes=0, forced=True, parts=parts)
        )
        call.is_repeatable = False
        return call

    def _with_resized(self, out: Tensor) -> "Call":
        shape, strides = self.launcher.job.results[0][1:3]
        call = self._like(
            self.args, out.new_empty(0).set_(out.untyped_storage(), out.storage_offset(), shape, strides)
        ).ready()
        if out.numel():
            message = f"An output with one or more elements was resized since it had shape {list(out.shape)}"
            warnings.warn(f"{message}, which does not match the required shape {list(shape)}.", stacklevel=4)
        call.out = out.resize_(shape).as_strided_(shape, strides)
        call._reserved = call._reserved and ([out], call._reserved[1])
        return call

    def _comes_near(self, out: Tensor) -> bool:
        start, launcher = out.data_ptr(), self.launcher
        for slot in range(launcher.signature.in_place, len(self._addresses)):
            if -launcher.extents[slot] <= self._addresses[slot] - start <= launcher.out_extent:
                return True
        return False

    def _refuse_unstored(self) -> None:
        is_replaced = self.operator.name in self.launcher.backend.operators
        written = self.out if self.out is not None and self.out.shape == self.launcher.job.results[0].shape else None
        for slot, tensor in enumerate((written, *self.tensors)):
            if tensor is not None and not memory.is_stored(tensor) and (is_replaced or self.launcher.touches(slot)):
                memory.refuse_unstored(tensor)

    def _with_memory(self) -> "Call":
        """This call, or else the first leaner one whose scratch fits."""
        results = self._new_results()
        try:
            self._reserved = results, self.launcher.new_scratch()
            return self
        except RuntimeError:  # not every device's allocator raises an OutOfMemoryError
            if self.operator.name not in OPERATORS:  # gather_reduce has no lean plan, and PyTorch would need more
                raise
            for parts in PARTS:
                call = self._like(self.args, self.out, parts)
                with contextlib.suppress(RuntimeError):
                    call._reserved = results, call.launcher.new_scratch()
                if call._reserved:
                    call.launcher.load()
                    return call
            if not self._is_as_good_in_pytorch():
                raise
        raise ShortOfMemory("no memory for scratch")

    def _is_as_good_in_pytorch(self) -> bool:
        """Whether its kernel keeps the guarantees: the bits that must repeat, and 16-bit sums that round once."""
        scatters = [node for node in self.lowering().nodes if isinstance(node, ScatterReduce)]
        promised = any(node.update.repeatable or (node.rounds and node.target.dtype.size < 4) for node in scatters)
        return not (promised or self.launcher.deterministic)

    def _new_results(self) -> list[Tensor]:
        return self.launcher.new_results() if self.out is None else [self.out]
