"""A call without its tensors' values and addresses, and the cache of what `compile` has answered for its like."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from restride.compiler import pipeline
from restride.compiler.arguments import is_amounts, split_arguments, with_tensors
from restride.compiler.executable import Executable, Fallback, Job
from restride.compiler.pipeline import Config
from restride.errors import Refused, Unsupported
from restride.ir.views import RESULT, VECTOR_BYTES
from restride.ops import Operator
from restride.ops.operand import Lowering, Operand
from restride.runtime import memory, private
from restride.runtime.bounded import BoundedCache

MAX_INPUTS = 16384  # a concat of so many takes about a second to compile
MAX_SYMBOLIC_TENSORS = 16  # a longer concat seldom passes all of a formula's guards again
MAX_ANSWERS = 64  # of one form; past this, tracing is not paying

# Shape, strides, dtype, device, and how far the address is past a vector's.
TensorLayout = tuple[Sequence[int], Sequence[int], torch.dtype, torch.device, int]


class Signature(NamedTuple):
    """All that the decision may depend on."""

    name: str
    options: str
    in_place: bool
    config: Config
    inputs: Sequence[TensorLayout]
    out: TensorLayout | None


# By form, which is a signature without its sizes; a family also lacks the options.
ANSWERS: BoundedCache[list[Executable | Fallback]] = BoundedCache(capacity=4096)


def describe(
    operator: Operator, args: Sequence[Any], out: Tensor | None, config: Config
) -> tuple[Sequence[Tensor], list[int], Signature]:
    """The tensors in slot order, their addresses, and the signature."""
    tensors, options = split_arguments(args)
    if len(tensors) > MAX_INPUTS:
        raise Unsupported(f"the call has {len(tensors):,} inputs, and the limit is {MAX_INPUTS:,}")
    # Taken first: if `out` is copy-on-write, this moves it.
    written = None if out is None else (out.shape, out.stride(), out.dtype, out.device, out.data_ptr() % VECTOR_BYTES)
    addresses = list(map(private.read_address, tensors))
    has_names = private.has_names
    if has_names and (any(map(has_names, tensors)) or (written and has_names(cast(Tensor, out)))):
        raise Unsupported("named tensors are not served")
    inputs = [
        (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % VECTOR_BYTES)
        for tensor, address in zip(tensors, addresses)  # noqa: B905, since the keyword takes 0.2 µs
    ]
    in_place = out is not None and memory.updates_in_place(operator, tensors[0], out)
    return tensors, addresses, Signature(operator.name, options, in_place, config, tuple(inputs), written)


def job_for(operator: Operator, args: Sequence[Any], signature: Signature) -> Job:
    """By an earlier answer whose guards these sizes pass, or else by a new one. Raises a fallback's refusal."""
    _, options, in_place, config, inputs, out = signature
    sizes: list[int] = []
    kinds: list[object] = []
    for shape, strides, dtype, device, excess in inputs if out is None else (*inputs, out):
        sizes += shape
        sizes += strides
        kinds += (len(shape), dtype, device, excess)
    if amounts := [amount for arg in args if is_amounts(arg) for amount in arg]:
        sizes += amounts
        options = split_arguments([len(arg) if is_amounts(arg) else arg for arg in args])[1]
    family = (operator.name, in_place, config, out is None, *kinds)
    answers = ANSWERS.get(form := (family, options))
    for place, answer in enumerate(answers or ()):
        if (bound := answer.bind(sizes)) is not None:
            if place and answers:  # the next shape is most likely of the same kind
                ANSWERS.put(form, [answer, *answers[:place], *answers[place + 1 :]])
            return _raised_if_refused(bound)

    # A back end's own schedules are promised plain numbers.
    symbolic = len(inputs) <= MAX_SYMBOLIC_TENSORS and not (config.backend.schedules or config.parts)
    if symbolic:
        # A scalar that changes with every call, such as a learning rate, must not be traced every time. So once a
        # family has been seen, other options are traced only when they come again.
        symbolic = ANSWERS.get(family) is None if answers is None else len(answers) < MAX_ANSWERS
        ANSWERS.put(family, [])
        ANSWERS.put(form, answers or [])
    answer = pipeline.compile(operator, *operands(args, signature), config, symbolic)
    if symbolic:
        ANSWERS.put(form, [answer, *(answers or ())])
    return _raised_if_refused(cast(Job | Refused, answer.bind(sizes)))


def operands(args: Sequence[Any], signature: Signature) -> tuple[list[Any], Operand | None]:
    """The arguments and `out`, as `compile` takes them."""
    inputs = [_operand(slot, layout) for slot, layout in enumerate(signature.inputs, 1)]
    out = signature.out and _operand(RESULT, signature.out)
    return with_tensors(args, [out, *inputs[1:]] if signature.in_place else inputs), out


def lowered(operator: Operator, args: Sequence[Any], signature: Signature) -> Lowering:
    """For those who look at a call's nodes."""
    return pipeline.lower(operator, *operands(args, signature))


def _operand(slot: int, layout: TensorLayout) -> Operand:
    return Operand(slot, tuple(layout[0]), tuple(layout[1]), *layout[2:])


def _raised_if_refused(bound: Job | Refused) -> Job:
    if isinstance(bound, Refused):
        raise type(bound)(*bound.args)
    return bound
