"""From a signature to a blueprint: by lowering and planning, or by a recipe that has seen its like."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, cast

import torch

from restride.backends import detect
from restride.backends.profile import Backend
from restride.engine.arguments import split_arguments, with_tensors
from restride.errors import BadSetting, Unsupported
from restride.ir.symbols import recipe_of
from restride.ir.transfer import RESULT, VECTOR_BYTES, power_dividing
from restride.kernels.emitter import bind
from restride.ops import REPLACEABLE, Operator
from restride.ops.operand import Lowering, Operand, limit_rank, require
from restride.planner import make_plan
from restride.runtime.launcher import Blueprint
from restride.runtime.plan_cache import PlanCache

REPLACED = "replaced"  # the schedule of an operator that the back end does by itself
MAX_TRACED_TENSORS = 16  # a longer join seldom passes all of a recipe's guards again
MAX_RECIPES = 64  # of one form; past this, tracing is not paying, and further shapes are planned in full

# Shape, strides, dtype, device, and how far the address is past a vector's.
Layout = tuple[Sequence[int], Sequence[int], torch.dtype, torch.device, int]


class Signature(NamedTuple):
    """All that a plan may depend on."""

    name: str
    options: str
    in_place: bool
    deterministic: bool
    capturing: bool  # a graph would replay the copy of a table from host memory that has since been reused
    backend: Backend | None
    inputs: Sequence[Layout]
    out: Layout | None
    parts: int  # 0 unless memory is short; see Note [Lean plans]


Planned = tuple[Operand, Blueprint]

# By form, which is a signature without its sizes; a family also lacks the options. See Note [Recipes].
RECIPES: PlanCache[list[Callable[..., Planned | None]]] = PlanCache(capacity=4096)


def lower(operator: Operator, args: Sequence[Any], signature: Signature) -> Lowering:
    """Apply the operator's rules to what the signature holds of the tensors, and to nothing more."""
    operands = [_operand(slot, layout) for slot, layout in enumerate(signature.inputs, 1)]
    written = signature.out and _operand(RESULT, signature.out)
    if written and signature.in_place:
        operands[0] = written
    return operator.lower(written, *with_tensors(args, operands))


def plan(operator: Operator, args: Sequence[Any], signature: Signature) -> Planned:
    """The result's layout, and the launches that fill it."""
    has_own_schedules = signature.backend and signature.backend.schedules  # which are promised plain numbers
    if len(signature.inputs) > MAX_TRACED_TENSORS or has_own_schedules or signature.parts:
        return _plan(operator, args, signature)
    numbers: list[int] = []
    kinds: list[object] = []
    for shape, strides, dtype, device, excess in _layouts(signature):
        numbers += shape
        numbers += strides
        kinds += (len(shape), dtype, device, excess)
    options = signature.options
    if amounts := [amount for arg in args if _is_amounts(arg) for amount in arg]:
        numbers += amounts
        options = split_arguments([len(arg) if _is_amounts(arg) else arg for arg in args])[1]
    family = (*signature[2:6], operator.name, signature.out is None, *kinds)

    form = family, options
    recipes = RECIPES.get(form)
    for place, recipe in enumerate(recipes or ()):
        if planned := recipe(*numbers):
            if place and recipes:  # the next shape is most likely of the same kind
                RECIPES.put(form, [recipe, *recipes[:place], *recipes[place + 1 :]], 1)
            return planned
    # A scalar that changes with every call, such as a learning rate, must not be traced every time. So once a
    # family has been seen, other options are traced only when they come again.
    worthwhile = RECIPES.get(family) is None if recipes is None else len(recipes) < MAX_RECIPES
    RECIPES.put(family, [], 1)
    if not worthwhile:
        RECIPES.put(form, recipes or [], 1)
        return _plan(operator, args, signature)
    recipe = recipe_of(lambda symbols: _plan(operator, *_with_numbers(args, signature, symbols)), numbers)
    RECIPES.put(form, [recipe, *(recipes or ())], 1)
    return cast(Planned, recipe(*numbers))


def _plan(operator: Operator, args: Sequence[Any], signature: Signature) -> Planned:
    device, backend = signature.inputs[0][3], signature.backend
    if backend is None:
        raise Unsupported(detect.why_unserved(device))
    require(all(layout[3] == device for layout in _layouts(signature)), "the tensors are on different devices")
    lowering = lower(operator, args, signature)
    if unknown := backend.operators.keys() - REPLACEABLE:
        raise BadSetting(f"{backend.name} cannot replace {min(unknown)!r}, only: {', '.join(sorted(REPLACEABLE))}")
    if operator.name in backend.operators:
        return lowering.result, Blueprint(REPLACED, (), 0, None)
    backend = replace(backend, pointer_tables=False) if signature.capturing else backend
    made = make_plan(lowering.transfers, backend, signature.deterministic, signature.parts)
    kernels = tuple(bind(step, backend.max_programs) for step in made.steps)
    return lowering.result, Blueprint(made.schedule, kernels, made.scratch_bytes, made.measure)


def _with_numbers(args: Sequence[Any], signature: Signature, numbers: Sequence[int]) -> tuple[list[Any], Signature]:
    remaining = iter(numbers)

    def like(old: Sequence[int]) -> list[int]:
        return list(islice(remaining, len(old)))

    layouts: list[Any] = [(like(shape), like(strides), *rest) for shape, strides, *rest in _layouts(signature)]
    out = layouts.pop() if signature.out else None
    return [like(arg) if _is_amounts(arg) else arg for arg in args], signature._replace(inputs=layouts, out=out)


def _is_amounts(argument: Any) -> bool:
    """Repeats, pads and shifts change with the shapes."""
    return type(argument) is list and bool(argument) and type(argument[0]) is int


def _layouts(signature: Signature) -> Sequence[Layout]:
    return signature.inputs if signature.out is None else (*signature.inputs, signature.out)


def _operand(slot: int, layout: Layout) -> Operand:
    shape, strides, dtype, device, excess = layout
    limit_rank(len(shape))
    return Operand(
        slot, tuple(shape), tuple(strides), dtype, power_dividing(VECTOR_BYTES, excess), device.type == "cpu"
    )
