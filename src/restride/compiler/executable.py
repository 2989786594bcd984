"""What `compile` answers. Both answers hold for all sizes that pass their formula's guards."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from restride.codegen.launch import Launch
from restride.errors import Refused
from restride.symbolic.formula import Formula


class Allocation(NamedTuple):
    """One of a call's results."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_measured: bool = False  # the number of its rows depends on values, and `shape` has the most

    def mapped(self, change: Callable[[int], int]) -> "Allocation":
        return Allocation(self.dtype, tuple(map(change, self.shape)), tuple(map(change, self.strides)), self[3])


class Job(NamedTuple):
    """All that a call has to do: allocate its results and its scratch, and launch."""

    schedule: str  # the launches' names in order, as records, the log and the benchmark print them
    results: tuple[Allocation, ...]
    scratch_bytes: int
    least_bytes: int  # that must cross the memory bus
    launches: tuple[Launch, ...]
    # For results that are made to measure: after how many launches, where those leave a count, and what each that they
    # count brings of the first result, in bytes.
    measure: tuple[int, ...] = ()
    table_columns: int = 0  # of a concat's table, which the scratch starts with; see Note [Pieces]

    def mapped(self, change: Callable[[int], int]) -> "Job":
        """With `change` applied to every number that may depend on a size."""
        schedule, results, scratch_bytes, least_bytes, launches, measure, table_columns = self
        return Job(
            schedule,
            tuple([result.mapped(change) for result in results]),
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
