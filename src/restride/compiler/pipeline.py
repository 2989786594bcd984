"""`compile`: decline or lower, schedule, and emit, all on symbolic sizes. See Note [Symbols]."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

from restride.backends.profile import Backend
from restride.compiler.arguments import is_amounts, tensors_in, with_tensors
from restride.compiler.executable import Executable, Fallback, Job
from restride.errors import BadSetting, Declined, Refused
from restride.ir.views import RESULT, VECTOR_BYTES, View
from restride.ops import REPLACEABLE, Operator
from restride.ops.operand import Lowering, Operand, limit_rank, require
from restride.symbolic.tracer import Trace

if TYPE_CHECKING:
    from restride.schedules.plan import Plan

SMALL = "below min_bytes"
REPLACED = "replaced"  # the schedule of an operator that the back end does by itself


class Config(NamedTuple):
    """All that the decision depends on, beside the call."""

    backend: Backend
    min_bytes: int = 0
    forced: bool = False  # serve even what PyTorch does as well, such as a plain copy
    deterministic: bool = False
    capturing: bool = False  # a graph would replay the copy of a table from host memory that has since been reused
    parts: int = 0  # 0 unless memory is short; see Note [Lean plans]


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


def sizes_of(args: Sequence[Any], out: Operand | None) -> list[int]:
    """Each tensor's shape and strides, those of `out`, and then any repeats, pads or shifts."""
    sizes = [size for one in (*tensors_in(args, Operand), out) if one for size in (*one.shape, *one.strides)]
    return sizes + [amount for arg in args if is_amounts(arg) for amount in arg]


def decline(operator: Operator, args: Sequence[Any], config: Config) -> None:
    """The first stage, which takes real tensors too. It raises `Declined` if PyTorch's kernel is as good."""
    weighed = config.min_bytes and not (config.deterministic and operator.is_unordered(*args))
    if weighed and (size := operator.size(*args)) != inf and size < config.min_bytes:
        raise Declined(SMALL)
    if operator.refusal and not config.forced and (reason := operator.refusal(*args)):
        raise Declined(reason)


def lower(operator: Operator, args: Sequence[Any], out: Operand | None) -> Lowering:
    operands = list(filter(None, (*tensors_in(args, Operand), out)))
    for operand in operands:
        limit_rank(operand.rank)
    require(all(operand.device == operands[0].device for operand in operands), "the tensors are on different devices")
    return operator.lower(out, *args)


def schedule(lowering: Lowering, config: Config) -> "Plan":
    from restride.schedules import make_plan  # which imports Triton; a program of small calls never needs it

    backend = replace(config.backend, pointer_tables=False) if config.capturing else config.backend
    return make_plan(lowering.nodes, backend, config.deterministic, config.parts)


def _job(operator: Operator, args: Sequence[Any], out: Operand | None, config: Config) -> Job:
    from restride.codegen.emitter import launch_of

    decline(operator, args, config)
    lowering, backend = lower(operator, args, out), config.backend
    if unknown := backend.operators.keys() - REPLACEABLE:
        raise BadSetting(f"{backend.name} cannot replace {min(unknown)!r}, only: {', '.join(sorted(REPLACEABLE))}")
    result = lowering.result
    job = Job(REPLACED, result.dtype, result.shape, result.strides, 0, lowering.least_bytes(), (), ())
    if operator.name in backend.operators:
        return job
    plan, is_aligned = schedule(lowering, config), _alignment([*tensors_in(args, Operand), result])
    launches = tuple(launch_of(step, backend, is_aligned) for step in plan.steps)
    return job._replace(schedule=plan.name, scratch_bytes=plan.scratch_bytes, launches=launches, measure=plan.measure)


def _alignment(operands: Sequence[Operand]) -> Callable[[View], bool]:
    """Whether a view starts at a multiple of a vector, as Triton will find too if it is the one to launch."""
    excess = {operand.slot: operand.excess for operand in operands}
    return lambda view: view.alignment == VECTOR_BYTES or (excess.get(view.slot, 0) + view.offset) % VECTOR_BYTES == 0


def _with_sizes(args: Sequence[Any], out: Operand | None, sizes: Sequence[int]) -> tuple[list[Any], Operand | None]:
    remaining = iter(sizes)

    def like(old: Sequence[int]) -> tuple[int, ...]:
        return tuple(islice(remaining, len(old)))

    def resized(operand: Operand) -> Operand:
        return operand._replace(shape=like(operand.shape), strides=like(operand.strides))

    operands, out = list(map(resized, tensors_in(args, Operand))), out and resized(out)
    args = [list(like(arg)) if is_amounts(arg) else arg for arg in with_tensors(args, operands, Operand)]
    return args, operands[0] if operands[0].slot == RESULT else out
