"""What every direct call goes through: type checks, the engine, and PyTorch for the errors."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import index as as_int
from typing import Any, cast

import torch
from torch import Tensor

from restride.dispatch import gradients, graphs, padding_gradients, routing, tracking
from restride.dispatch.rules import rule_of
from restride.engine import bounds
from restride.engine.arguments import require_plain, tensors_in
from restride.engine.call import Call
from restride.errors import Invalid, ShortOfMemory
from restride.ops import OPERATORS, Operator
from restride.runtime import private
from restride.watch import record
from restride.watch.rerun import Rerun


def twin(name: str) -> Callable[..., Tensor]:
    """PyTorch's function with the arguments of the direct call `name`."""
    if name == "pad_backward":
        return padding_gradients.folded_by_pytorch
    # Only ATen's index and index_put take None for an axis.
    in_aten = name == "index" or name.startswith(("index_put", "embedding", "gather_backward"))
    homes = (torch.ops.aten,) if in_aten else (torch, Tensor, torch.nn.functional)
    return cast(Callable[..., Tensor], next(getattr(home, name) for home in homes if hasattr(home, name)))


def by_pytorch(name: str, args: Sequence[Any], keyword: dict[str, Any], out: Tensor | None = None) -> Tensor:
    return twin(name)(*args, **keyword, **({} if out is None else {"out": out}))


@private.hidden_from_dynamo
def invoke(name: str, *args: Any, out: Tensor | None = None, sparse_grad: bool = False, **keyword: Any) -> Tensor:
    """Make the call `name`, which is in place if it ends in an underscore. `keyword` has at most one argument."""
    if torch.compiler.is_dynamo_compiling() or private.is_tracing():
        if not sparse_grad:  # which no graph can hold
            functional = out is None and name[-1] != "_" and not torch.compiler.is_dynamo_compiling()
            return graphs.traced(name, args, keyword) if functional else graphs.enter(name, args, out, keyword)
    elif not routing.is_disabled():
        with contextlib.suppress(Invalid, ShortOfMemory):  # PyTorch raises its own error, or needs no scratch
            return attempt(name, *args, out=out, sparse_grad=sparse_grad, **keyword)
    return by_pytorch(name, args, {**keyword, "sparse_grad": True} if sparse_grad else keyword, out)


def attempt(name: str, *args: Any, out: Tensor | None = None, sparse_grad: bool = False, **keyword: Any) -> Tensor:
    """The same on real tensors, but a call that is for PyTorch raises `Invalid` or `ShortOfMemory`."""
    operator, in_place = OPERATORS[name.removesuffix("_")], name[-1] == "_"
    written = args[0] if in_place else out
    require_plain((*args, *tensors(out=out)) if out is not None else args)
    given, again = (*args, *keyword.values()), repeating(name, keyword)
    rule = rule_of("sparse_gather" if sparse_grad else operator.name, given)
    if written is not None and (written.is_conj() or written.is_neg()):
        resolved = _resolved(written)
        return written.copy_(again(resolved, *given[1:]) if in_place else again(*given, out=resolved))
    given = tuple(map(_resolved, given))
    given = operator.adapt(*given) if operator.adapt else given
    if out is not None and tracking.is_tracked((out, *tensors_in(given))):
        raise Invalid("out= is not differentiable")
    if checked := routing.checks_all() and operator.indexed:
        check_aside(operator, given, written)
    call = Call.ready(operator, given, written)
    # A gradient that is not linear needs what the call overwrites. So autograd sees a copy of the functional result.
    if written is not None and rule.forward and tracking.is_tracked(tensors_in(given)):
        result = repeating(operator.name, keyword)(written.clone(), *given[1:])
        rule, given, again = gradients.COPY, (written, result), Tensor.copy_
    run = partial(tracking.run, runner(call, checked), rule, given, written, again)
    if not record.OPEN:
        return run()
    named = keyword if out is None else {**keyword, "out": out}
    return record.served(call, run, Rerun(partial(partial, attempt, name), twin(name), args, named, written))


def runner(call: Call, checked: bool) -> Callable[[], Tensor]:
    """What runs the call. Any check comes at once, since a record may give the same index to PyTorch first."""
    if call.is_only_launches:
        return call.run
    if call.needs_check and not checked:
        check_aside(call.operator, call.args, call.out)
    return record.aside()(call.run)  # the operators that a back end's replacement calls are PyTorch's own


def check_aside(operator: Operator, args: Sequence[Any], out: Tensor | None) -> None:
    """The operators that look at the ids are neither served nor counted."""
    with record.aside():
        bounds.check(operator, args, out)


def repeating(name: str, keyword: Collection[str]) -> Callable[..., Tensor]:
    """The call `name` on other arguments, of which the last is given by the keyword, if there is one."""
    names = tuple(keyword)

    def again(*others: Any, out: Tensor | None = None) -> Tensor:
        count = len(others) - len(names)
        return invoke(name, *others[:count], out=out, **dict(zip(names, others[count:], strict=True)))

    return again


def _resolved(argument: Any) -> Any:
    """Lazy conjugates, negations and zeros made real, as the dispatcher does before any kernel."""
    if isinstance(argument, Tensor):
        return argument.clone() if private.is_lazy(argument) else argument
    return list(map(_resolved, argument)) if isinstance(argument, list) else argument


def tensors(**named: Tensor) -> tuple[Tensor, ...]:
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"argument {name!r} must be a Tensor, not {type(value).__name__}")
    return tuple(named.values())


def tensor_list(name: str, values: Sequence[Any], gaps: bool = False) -> list[Any]:
    kinds = (Tensor, type(None)) if gaps else Tensor
    if not isinstance(values, (list, tuple)) or not all(isinstance(value, kinds) for value in values):
        raise TypeError(f"argument {name!r} must be a list or tuple of Tensors")
    return list(values)


def integer(name: str, value: Any) -> int:
    if type(value) in (int, torch.SymInt):  # a traced size stays open
        return cast(int, value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"argument {name!r} must be an int, not {type(value).__name__}")
    return as_int(value)


def integers(name: str, values: Any) -> list[int]:
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"argument {name!r} must be a list or tuple of ints, not {type(values).__name__}")
    return [integer(name, value) for value in values]


def number(name: str, value: Any) -> complex:
    if type(value) in (int, float, torch.SymInt):
        return cast(complex, value)
    # As in torch, a NumPy scalar or a 0-d tensor will do, unless it wants a gradient.
    boxed = getattr(value, "shape", None) == () and not getattr(value, "requires_grad", False)
    plain = value.item() if boxed else value
    for kind in (bool, int, float, complex):
        if isinstance(plain, kind):
            return cast(complex, kind(cast(Any, plain)))  # and not a subclass; see `exactly`
    raise TypeError(f"argument {name!r} must be a number, not {type(value).__name__}")


def exactly(kind: type, name: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"argument {name!r} must be a {kind.__name__}, not {type(value).__name__}")
    # A subclass prints as it likes, and what is printed becomes a plan's key and a kernel's text.
    return str.__str__(value) if kind is str else value
