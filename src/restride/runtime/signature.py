"""A call without its tensors' values and addresses, and the cache of what `compile` has answered for its like."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from restride.compiler import pipeline
from restride.compiler.arguments import split_arguments, tensors_in, with_numbers, with_tensors
from restride.compiler.executable import Executable, Fallback, Job
from restride.compiler.pipeline import Config
from restride.errors import Refused, Unsupported
from restride.ir.views import RESULT, VECTOR_BYTES
from restride.ops import Operator, pieces
from restride.ops.operand import Lowering, Operand, stored_values
from restride.runtime import memory, private
from restride.runtime.bounded import BoundedCache
from restride.symbolic.formula import Formula

MAX_SYMBOLIC_SIZES = 256  # a concat with more seldom passes all of a formula's guards again
MAX_ANSWERS = 192  # of one form; past this, tracing is not paying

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


class Bound(NamedTuple):
    """An answer, and what it comes to for one call."""

    executable: Executable
    sizes: list[int]
    job: Job
    has_each_piece: bool  # it is a concat's, and the sizes are not those of its summary alone


# By form, which is a signature without its sizes; a family also lacks the options.
ANSWERS: BoundedCache[list[Executable | Fallback]] = BoundedCache(capacity=4096)


def describe(
    operator: Operator, args: Sequence[Any], out: Tensor | None, config: Config
) -> tuple[Sequence[Tensor], list[int], Signature]:
    """The tensors in slot order, their addresses, and the signature."""
    tensors, options = split_arguments(args)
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


def answer_for(operator: Operator, args: Sequence[Any], signature: Signature) -> Bound:
    """An earlier answer whose guards these sizes pass, or else a new one. Raises a fallback's refusal."""
    (args, out), config = operands(operator, args, signature), signature.config
    inputs, sizes = pipeline.operands_in(args, out), pipeline.sizes_of(args, out)
    family = (operator.name, signature.in_place, config, out is None, *[(one.rank, *one[3:]) for one in inputs])
    form = family, split_arguments(with_numbers(args, repeat(0)), Operand)[1]
    answers, has_each_piece = ANSWERS.get(form), type(args[0]) is list and args[0][0].excess != pieces.UNKNOWN
    for place, answer in enumerate(answers or ()):
        if (job := answer.bind(sizes)) is not None:
            if place and answers:  # the next shape is most likely of the same kind
                ANSWERS.put(form, [answer, *answers[:place], *answers[place + 1 :]])
            return Bound(cast(Executable, answer), sizes, _raised_if_refused(job), has_each_piece)

    # A back end's own schedules are promised plain numbers.
    symbolic = len(sizes) <= MAX_SYMBOLIC_SIZES and not (config.backend.schedules or config.parts)
    if symbolic:
        # A real number that changes with every call, such as a learning rate, must not be traced every time. So once
        # a family has been seen, other options are traced only when they come again.
        symbolic = ANSWERS.get(family) is None if answers is None else len(answers) < MAX_ANSWERS
        ANSWERS.put(family, [])
        ANSWERS.put(form, answers or [])
    answer = pipeline.compile(operator, args, out, config, symbolic)
    if symbolic:
        ANSWERS.put(form, [answer, *(answers or ())])
    job = cast(Job | Refused, answer.bind(sizes))
    return Bound(cast(Executable, answer), sizes, _raised_if_refused(job), has_each_piece)


def guards(
    look: Callable[..., object], operator: Operator, args: Sequence[Any], out: Tensor | None
) -> tuple[Formula, list[int]]:
    """`pipeline.guards` for real tensors, which may have no memory, with their sizes: for a concat, its summary's."""

    def operand(slot: int, tensor: Tensor) -> Operand:
        address = private.read_address(tensor) if operator.summarize else 0
        return _operand(slot, (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % VECTOR_BYTES))

    args = with_tensors(args, [operand(slot, stored_values(tensor)) for slot, tensor in enumerate(tensors_in(args), 1)])
    written = None if out is None else operand(RESULT, out)
    if operator.summarize:
        inputs, *rest = operator.summarize(written, True, *args)
        args = [inputs[:1], *rest]
    return pipeline.guards(look, args, written), pipeline.sizes_of(args, written)


def operands(operator: Operator, args: Sequence[Any], signature: Signature) -> tuple[list[Any], Operand | None]:
    """The arguments and `out`, as `compile` takes them."""
    inputs, out = input_operands(signature), signature.out and _operand(RESULT, signature.out)
    args = with_tensors(args, [out, *inputs[1:]] if signature.in_place else inputs)
    return operator.summarize(out, signature.config.tables, *args) if operator.summarize else args, out


def input_operands(signature: Signature) -> list[Operand]:
    return [_operand(slot, layout) for slot, layout in enumerate(signature.inputs, 1)]


def lowered(operator: Operator, args: Sequence[Any], signature: Signature) -> Lowering:
    """For those who look at a call's nodes."""
    return pipeline.lower(operator, *operands(operator, args, signature))


def _operand(slot: int, layout: TensorLayout) -> Operand:
    return Operand(slot, tuple(layout[0]), tuple(layout[1]), *layout[2:])


def _raised_if_refused(bound: Job | Refused) -> Job:
    if isinstance(bound, Refused):
        raise type(bound)(*bound.args)
    return bound
