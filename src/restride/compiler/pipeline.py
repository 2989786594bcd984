"""`compile`: decline or lower, schedule, and emit, all on symbolic sizes. See Note [Symbols]."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

from restride.backends.profile import Backend
from restride.compiler.arguments import numbers_in, tensors_in, with_numbers, with_tensors
from restride.compiler.executable import Allocation, Executable, Fallback, Job
from restride.errors import BadSetting, Declined, Refused
from restride.ir.views import RESULT, SCRATCH, VECTOR_BYTES, View
from restride.ops import REPLACEABLE, Operator, pieces
from restride.ops.operand import Lowering, Operand, limit_rank, require
from restride.symbolic.formula import Formula
from restride.symbolic.tracer import Trace, largest

if TYPE_CHECKING:
    from restride.schedules.plan import Plan

SMALL = "below min_bytes"
REPLACED = "replaced"  # the schedule of an operator that the back end does by itself


class Config(NamedTuple):
    """All that the decision depends on, beside the call."""

    backend: Backend
    min_bytes: int | None = 0  # None for the back end's own thresholds
    forced: bool = False  # serve even what PyTorch does as well, such as a plain copy
    deterministic: bool = False
    capturing: bool = False  # a graph would replay the copy of a table from host memory that has since been reused
    has_fast_path: bool = False  # which makes this back end's launches
    parts: int = 0  # 0 unless memory is short; see Note [Lean plans]

    @property
    def tables(self) -> bool:
        return self.backend.pointer_tables and not (self.capturing or self.parts)


def compile(
    operator: Operator, args: Sequence[Any], out: Operand | None, config: Config, symbolic: bool = True
) -> Executable | Fallback:
    """`args` has an `Operand` for each tensor; in place, the first is `out`. Formulas take `sizes_of` the call."""
    trace = Trace(sizes_of(args, out), symbolic)
    try:
        job = _job(operator, *_with_sizes(args, out, trace.sizes), config).mapped(trace.register)
    except Refused as refusal:
        return Fallback(trace.formula(), type(refusal), str(refusal))
    return Executable(trace.formula(), job)


def guards(look: Callable[..., object], args: Sequence[Any], out: Operand | None) -> Formula:
    """Which other sizes would `look` treat as it treats these? It takes the arguments, and may raise `Refused`."""
    trace = Trace(sizes_of(args, out))
    with contextlib.suppress(Refused):
        look(*_with_sizes(args, out, trace.sizes)[0])
    return trace.formula()


def operands_in(args: Sequence[Any], out: Operand | None) -> list[Operand]:
    """In slot order, and then `out`, unless it is the first."""
    inputs = tensors_in(args, Operand)
    return [*inputs, out] if out and inputs[0].slot != RESULT else list(inputs)


def sizes_of(args: Sequence[Any], out: Operand | None) -> list[int]:
    """Each operand's shape and strides, and then the integers among the arguments."""
    return [size for one in operands_in(args, out) for size in (*one.shape, *one.strides)] + numbers_in(args)


def decline(operator: Operator, args: Sequence[Any], config: Config) -> None:
    """The first stage, which takes real tensors too. It raises `Declined` if PyTorch's kernel is as good."""
    weighed = config.min_bytes != 0 and not (config.deterministic and operator.is_unordered(*args))
    if weighed and (size := operator.size(*args)) != inf and size < threshold(operator, args, config):
        raise Declined(SMALL)
    if operator.refusal and not config.forced and (reason := operator.refusal(*args)):
        raise Declined(reason)


def threshold(operator: Operator, args: Sequence[Any], config: Config) -> int:
    """The size from which the call is served. It is higher where Python would have to serve it.

    The bits of a sum that must repeat cannot depend on whether the fast path has been built yet.
    """
    if config.min_bytes is not None:
        return config.min_bytes
    backend, inputs = config.backend, operator.input_count(*args)
    least = largest(backend.min_bytes, backend.min_bytes_per_input * inputs)
    may_be_fast = config.has_fast_path or operator.must_repeat(*args)
    if may_be_fast and not (operator.needs_adapting(*args) or operator.stays_in_python(*args)):
        return least // operator.discount(*args) if backend.thresholds.min_python_bytes else least
    return largest(least, backend.thresholds.min_python_bytes, backend.thresholds.min_python_bytes_per_input * inputs)


def lower(operator: Operator, args: Sequence[Any], out: Operand | None) -> Lowering:
    operands = operands_in(args, out)
    for operand in operands:
        limit_rank(operand.rank)
    require(all(operand.device == operands[0].device for operand in operands), "the tensors are on different devices")
    return operator.lower(out, *args)


def schedule(lowering: Lowering, config: Config) -> "Plan":
    from restride.schedules import make_plan  # which imports Triton; a program of small calls never needs it

    backend = config.backend if config.tables else replace(config.backend, pointer_tables=False)
    return make_plan(lowering.nodes, backend, config.deterministic, config.parts, lowering.scratch_bytes)


def _job(operator: Operator, args: Sequence[Any], out: Operand | None, config: Config) -> Job:
    from restride.codegen.emitter import launch_of

    decline(operator, args, config)
    operator.needs_adapting(*args)  # for its guards: sizes that need it must not be served without
    lowering, backend = lower(operator, args, out), config.backend
    if unknown := backend.operators.keys() - REPLACEABLE:
        raise BadSetting(f"{backend.name} cannot replace {min(unknown)!r}, only: {', '.join(sorted(REPLACEABLE))}")
    results = lowering.result, *lowering.others
    made = tuple(Allocation(one.dtype, one.shape, one.strides, one.slot in lowering.measured) for one in results)
    job = Job(REPLACED, made, 0, lowering.least_bytes(), ())
    if operator.name in backend.operators:
        return job
    plan, is_aligned = schedule(lowering, config), _alignment([*tensors_in(args, Operand), *results])
    launches = tuple(launch_of(step, backend, is_aligned) for step in plan.steps)
    job = job._replace(schedule=plan.name, scratch_bytes=plan.scratch_bytes, launches=launches)
    if not plan.measure:  # there was nothing to count
        made = tuple(one._replace(is_measured=False) for one in made)
    return job._replace(results=made, measure=plan.measure, table_columns=plan.table_columns)


def _alignment(operands: Sequence[Operand]) -> Callable[[View], bool]:
    """Whether a view starts at a multiple of a vector, as Triton will find too if it is the one to launch."""
    excess = {SCRATCH: 0} | {operand.slot: operand.excess for operand in operands}
    return lambda view: (
        view.alignment == VECTOR_BYTES or (excess.get(view.slot, pieces.UNKNOWN) + view.offset) % VECTOR_BYTES == 0
    )


def _with_sizes(args: Sequence[Any], out: Operand | None, sizes: Sequence[int]) -> tuple[list[Any], Operand | None]:
    remaining = iter(sizes)

    def resized(operand: Operand) -> Operand:
        shape, strides = (tuple(islice(remaining, operand.rank)) for _ in range(2))
        return operand._replace(shape=shape, strides=strides)

    operands = list(map(resized, operands_in(args, out)))
    out = out and operands[0 if operands[0].slot == RESULT else -1]
    return with_numbers(with_tensors(args, operands, Operand), remaining), out
