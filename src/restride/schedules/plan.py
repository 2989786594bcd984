"""What schedules fill in: a list of steps, and the scratch memory between them."""

from dataclasses import dataclass, field
from typing import Any

from restride.backends.profile import Backend
from restride.codegen import Step
from restride.ir.dtypes import INT64, word
from restride.ir.views import Scratch, View
from restride.symbolic.tracer import largest


@dataclass
class Plan(Scratch):
    backend: Backend
    steps: list[Step] = field(default_factory=list)
    reserved: int = 0  # bytes at the start of the scratch, in which nodes hand arrays on
    measure: tuple[int, ...] = ()  # see `Job`
    table_columns: int = 0  # of a concat's table, which the scratch starts with

    def sibling(self, backend: Backend) -> "Plan":
        """An empty one to `follow_with`."""
        return Plan(backend, reserved=self.reserved, scratch_bytes=self.reserved)

    def measure_results(self, count: View, row_bytes: int) -> None:
        """The steps so far leave an int64 `count` of rows, for which the results are then made."""
        self.measure = len(self.steps), count.offset, row_bytes

    def table(self, inputs: int, strides: int = 0) -> View:
        """Reserve a concat's table, which the host fills. See `ops.pieces.table`."""
        self.table_columns = 3 + strides
        return self.scratch(INT64, (inputs + 1) * self.table_columns)

    def shared_memory(self, size: int) -> dict[str, Any]:
        """The arguments with which a kernel reserves so many bytes; see Note [Inline PTX]."""
        return {"BYTES": size, **({"stand_in": self.scratch(word(1), size)} if self.backend.is_interpreted else {})}

    def follow_with(self, other: "Plan") -> None:
        """Its steps come next, and use the same scratch."""
        self.steps += other.steps
        self.scratch_bytes = largest(self.scratch_bytes, other.scratch_bytes)

    @property
    def name(self) -> str:
        """The steps' names in order, as records, the log and the benchmark print them."""
        return "+".join(dict.fromkeys(step.name for step in self.steps)) or "empty"
