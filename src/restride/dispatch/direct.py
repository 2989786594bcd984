"""The operators as plain functions: torch's signatures, differentiable, and always our kernels."""

from collections.abc import Callable, Sequence
from operator import index as as_int
from typing import Any, cast

import torch
from torch import Tensor

from restride.dispatch import gradients
from restride.dispatch.call import Call, split_arguments
from restride.errors import Invalid, Unsupported
from restride.ops import OPERATORS
from restride.runtime import private


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Tensor | None = None) -> Tensor:
    """`torch.gather`."""
    args = (*_tensors(input=input), _integer("dim", dim), *_tensors(index=index))
    return _call("gather", args, out, gradients.gather_sparse if sparse_grad else gradients.gather)


def gather_backward(grad: Tensor, self: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    """`torch.ops.aten.gather_backward`: the gradient for `self`, of which only the shape is read."""
    _tensors(grad=grad, self=self)
    if sparse_grad:  # only relabels `grad`, so there is nothing to move
        return cast(Tensor, torch.ops.aten.gather_backward(grad, self, dim, index, True))
    return scatter_add(grad.new_zeros(()).expand(self.shape), dim, index, grad)


def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.index_select`."""
    args = (*_tensors(input=input), _integer("dim", dim), *_tensors(index=index))
    return _call("index_select", args, out, gradients.index_select)


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1, out: Tensor | None = None
) -> Tensor:
    """`torch.index_add`. 16-bit floats are summed in fp32 and rounded once."""
    args = (*_tensors(input=input), _integer("dim", dim), *_tensors(index=index, source=source), _number(alpha))
    return _call("index_add", args, out, gradients.index_add)


def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1) -> Tensor:
    """`Tensor.index_add_`."""
    args = (*_tensors(input=input), _integer("dim", dim), *_tensors(index=index, source=source), _number(alpha))
    return _call("index_add", args, input, gradients.index_add, in_place=True)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.scatter_add`. 16-bit floats are summed in fp32 and rounded once."""
    args = (*_tensors(input=input), _integer("dim", dim), *_tensors(index=index, src=src))
    return _call("scatter_add", args, out, gradients.scatter_add)


def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`Tensor.scatter_add_`."""
    args = (*_tensors(input=input), _integer("dim", dim), *_tensors(index=index, src=src))
    return _call("scatter_add", args, input, gradients.scatter_add, in_place=True)


def repeat(input: Tensor, *sizes: int | Sequence[int], repeats: Sequence[int] | None = None) -> Tensor:
    """`Tensor.repeat`: the repeats come one by one, or as one sequence."""
    if bool(sizes) == (repeats is not None):
        raise TypeError("repeat() takes the repeats once: repeat(x, 2, 3) or repeat(x, (2, 3))")
    given: Sequence[Any] = sizes if repeats is None else repeats
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        given = sizes[0]
    return _call("repeat", (*_tensors(input=input), [_integer("repeats", n) for n in given]), None, gradients.repeat)


def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """`torch.cat`."""
    return _call("cat", (_tensor_list(tensors), _integer("dim", dim)), out, gradients.cat)


def vstack(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
    """`torch.vstack`."""
    if not (rows := _tensor_list(tensors)):
        raise RuntimeError("vstack expects a non-empty list of tensors")
    return cat([row if row.dim() >= 2 else row.reshape(1, row.numel()) for row in rows], out=out)


TORCH_TWINS: dict[Callable[..., Any], Callable[..., Any]] = {
    gather: torch.gather,
    gather_backward: lambda grad, self, dim, index, sparse_grad=False: torch.ops.aten.gather_backward(
        grad, self, dim, index, sparse_grad
    ),
    index_select: torch.index_select,
    index_add: torch.index_add,
    index_add_: Tensor.index_add_,
    scatter_add: torch.scatter_add,
    scatter_add_: Tensor.scatter_add_,
    repeat: Tensor.repeat,
    cat: torch.cat,
    vstack: torch.vstack,
}


def require_plain(args: Sequence[Any], out: Tensor | None) -> None:
    """The dispatcher keeps other kinds of tensor from the overrides; a direct call has to look."""
    for tensor in (*split_arguments(args)[0], *([] if out is None else [out])):
        if torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
            raise Unsupported("direct calls do not run under torch.func; call PyTorch's operator inside restride.use()")
        wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise Unsupported("direct calls take dense tensors, not sparse, quantized, nested or wrapper ones")


@private.hidden_from_dynamo
def _call(name: str, args: tuple[Any, ...], out: Tensor | None, rule: gradients.Rule, in_place: bool = False) -> Tensor:
    private.leave_graph()
    if out is not None:
        _tensors(out=out)
    require_plain(args, out)
    if out is not None and (out.is_conj() or out.is_neg()):
        resolved = _resolved(out)
        return out.copy_(_call(name, (resolved, *args[1:]) if in_place else args, resolved, rule, in_place))
    args = tuple(map(_resolved, args))
    tensors, _ = split_arguments(args)
    try:
        if out is not None and not in_place and gradients.is_tracked((out, *tensors)):
            raise Invalid("out= is not differentiable")
        call = Call.fitting(OPERATORS[name], args, out)
    except Invalid:
        pass
    else:
        return gradients.run(call, rule, args, out, in_place)
    # PyTorch raises its own error.
    options = {"alpha": args[-1]} if name == "index_add" else {}
    options |= {} if out is None or in_place else {"out": out}
    function = getattr(Tensor, f"{name}_") if in_place else getattr(torch, name, None) or getattr(Tensor, name)
    return cast(Tensor, function(*(args[:-1] if name == "index_add" else args), **options))


def _resolved(argument: Any) -> Any:
    """Lazy conjugates, negations and zeros made real, as the dispatcher does before any kernel."""
    if isinstance(argument, Tensor):
        lazy = argument.is_conj() or argument.is_neg() or private.is_lazy_zero(argument)
        return argument.clone() if lazy else argument
    return list(map(_resolved, argument)) if isinstance(argument, list) else argument


def _tensors(**named: Tensor) -> tuple[Tensor, ...]:
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"argument {name!r} must be a Tensor, not {type(value).__name__}")
    return tuple(named.values())


def _tensor_list(tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, (list, tuple)) or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise TypeError("argument 'tensors' must be a list or tuple of Tensors")
    return list(tensors)


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"argument {name!r} must be an int, not {type(value).__name__}")
    return as_int(value)


def _number(alpha: Any) -> complex:
    # As in torch, a NumPy scalar or a 0-d tensor will do, unless it wants a gradient.
    boxed = getattr(alpha, "shape", None) == () and not getattr(alpha, "requires_grad", False)
    value = alpha.item() if boxed else alpha
    if not isinstance(value, (int, float, complex)):
        raise TypeError(f"argument 'alpha' must be a number, not {type(alpha).__name__}")
    return value
