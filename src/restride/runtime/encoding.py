"""Answers as the 64-bit words that `csrc/` reads. A list is its length, and then its items."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import chain

from restride.codegen.launch import Launch
from restride.compiler.executable import Allocation, Job
from restride.runtime.private import Handle
from restride.symbolic.formula import INT64_MAX, INT64_MIN, OPERATIONS, Formula

NEW, FIRST, LAST = range(3)  # which of a call's tensors a job writes

CODES = {name: code for code, name in enumerate(OPERATIONS)}


def answer(sizes: Sequence[int], verdict: int, each_piece: bool, formula: Formula, job: Iterable[int] = ()) -> bytes:
    """`sizes` are those of the present call, and `each_piece` is whether they include those of every input."""
    guards = [guard for guard in formula.guards if guard[1:] != (INT64_MIN, INT64_MAX)]
    instructions = [(register, CODES[operation], *rest) for register, operation, *rest in formula.instructions]
    words = [len(sizes), *sizes, verdict, each_piece, len(sizes), len(formula.registers), *formula.registers]
    return array("q", [*words, *_listed(guards), *_listed(instructions), *job]).tobytes()


def job(job: Job, written: int, handles: Sequence[Handle]) -> list[int]:
    """An Executable's, whose numbers are registers."""
    launches, results = list(map(_launch, job.launches, handles)), list(map(_result, job.results))
    sizes = job.least_bytes, job.scratch_bytes, job.table_columns
    return [written, *sizes, *_listed(results), len(job.measure), *job.measure, *_listed(launches)]


def _result(result: Allocation) -> list[int]:
    return [len(result.shape), *result.shape, len(result.strides), *result.strides, result.is_measured]


def _launch(launch: Launch, handle: Handle) -> list[int]:
    return [*handle[:3], launch.programs, *_listed(launch.pointers), len(launch.scalars), *launch.scalars]


def _listed(items: Sequence[Iterable[int]]) -> list[int]:
    return [len(items), *chain.from_iterable(items)]
