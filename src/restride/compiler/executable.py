"""What `compile` answers. Both answers hold for all sizes that pass their formula's guards."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from restride.codegen.launch import Launch
from restride.errors import Refused
from restride.symbolic.formula import Formula


class Job(NamedTuple):
    """All that a call has to do: allocate its result and its scratch, and launch."""

    schedule: str  # the launches' names in order, as records, the log and the benchmark print them
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    scratch_bytes: int
    least_bytes: int  # that must cross the memory bus
    launches: tuple[Launch, ...]
    # For a result that is made to measure: where the launches before the last leave its rows' count, and a row's bytes.
    measure: tuple[int, ...] = ()
    table_columns: int = 0  # of a concat's table, which the scratch starts with; see Note [Pieces]

    def mapped(self, change: Callable[[int], int]) -> "Job":
        """With `change` applied to every number that may depend on a size."""
        schedule, dtype, shape, strides, scratch_bytes, least_bytes, launches, measure, table_columns = self
        return Job(
            schedule,
            dtype,
            tuple(map(change, shape)),
            tuple(map(change, strides)),
            change(scratch_bytes),
            change(least_bytes),
            tuple([launch.mapped(change) for launch in launches]),
            measure and tuple(map(change, measure)),
            table_columns,
        )


class Executable(NamedTuple):
    formula: Formula
    job: Job  # whose numbers are the formula's registers

    def bind(self, sizes: Sequence[int]) -> Job | None:
        """None if these sizes fail a guard."""
        values = self.formula.run(sizes)
        return None if values is None else self.job.mapped(values.__getitem__)


class Fallback(NamedTuple):
    """The call is for PyTorch."""

    formula: Formula
    kind: type[Refused]
    reason: str

    def bind(self, sizes: Sequence[int]) -> Refused | None:
        return None if self.formula.run(sizes) is None else self.kind(self.reason)
