"""What schedules fill in: a list of steps, and the scratch memory between them."""

from dataclasses import dataclass, field

from restride.backends.profile import Backend
from restride.codegen import Step
from restride.ir.arithmetic import ceil_div
from restride.ir.dtypes import INT64, DType
from restride.ir.views import SCRATCH, View
from restride.symbolic.tracer import largest

SCRATCH_ALIGNMENT = 256  # no two scratch arrays share a cache line


@dataclass
class Plan:
    backend: Backend
    steps: list[Step] = field(default_factory=list)
    scratch_bytes: int = 0
    # For a result that is made to measure: where the steps before the last leave its rows' count, and a row's bytes.
    measure: tuple[int, ...] = ()
    table_columns: int = 0  # of a concat's table, which the scratch starts with

    def scratch(self, dtype: DType, length: int, strides: tuple[int, ...] = ()) -> View:
        """Reserve an array that lives for the length of the call."""
        view = View(SCRATCH, dtype, strides, offset=self.scratch_bytes)
        self.scratch_bytes += ceil_div(length * dtype.size, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return view

    def table(self, inputs: int, strides: int = 0) -> View:
        """Reserve a concat's table, which the host fills. See `ops.pieces.table`."""
        self.table_columns = 3 + strides
        return self.scratch(INT64, (inputs + 1) * self.table_columns)

    def follow_with(self, other: "Plan") -> None:
        """Its steps come next, and use the same scratch."""
        self.steps += other.steps
        self.scratch_bytes = largest(self.scratch_bytes, other.scratch_bytes)

    @property
    def name(self) -> str:
        """The steps' names in order, as records, the log and the benchmark print them."""
        return "+".join(dict.fromkeys(step.name for step in self.steps)) or "empty"
