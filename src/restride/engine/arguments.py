"""A call's arguments: tensors, lists of them with gaps, and plain values."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from restride.errors import Unsupported
from restride.ops import Operator

WRAPPED_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def engine_arguments(
    operator: Operator, overload: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], Any]:
    """An ATen call as the operator's arguments and the tensor that it writes, if any."""
    out = args[0] if overload.partition(".")[0][-1] == "_" else kwargs.get("out", kwargs.get("grad_input"))
    if kwargs:  # beside the result, no operator has more than one
        args = (*args, *(value for name, value in kwargs.items() if name not in ("out", "grad_input")))
    args = operator.translate(overload, *args) if operator.translate else args
    return operator.adapt(*args) if operator.adapt else args, out


def as_tensor(value: Tensor | complex) -> Tensor:
    """A number becomes the 0-d CPU tensor that PyTorch wraps it in."""
    if isinstance(value, Tensor):
        return value
    dtype = torch.uint64 if type(value) is int and value >= 2**63 else WRAPPED_TYPES[type(value)]
    return torch.full((), value, dtype=dtype, device="cpu")


def split_arguments(args: Sequence[Any]) -> tuple[Sequence[Tensor], str]:
    """The tensors in slot order, and the rest as text, in which 1, 1.0 and True differ and NaN equals itself."""
    if type(args[0]) is list:  # a join, which may have thousands
        return args[0], repr(args[1:])
    tensors, rest = [], []
    for arg in args:
        if isinstance(arg, Tensor):
            tensors.append(arg)
        elif type(arg) is list:
            tensors += (item for item in arg if isinstance(item, Tensor))
            rest.append([... if isinstance(item, Tensor) else item for item in arg])
        else:
            rest.append(arg)
    return tensors, repr(rest)


def tensors_in(args: Sequence[Any]) -> Sequence[Tensor]:
    """The tensors of `split_arguments`, without the cost of its text."""
    if type(args[0]) is list:
        return args[0]
    tensors: list[Tensor] = []
    for arg in args:
        if isinstance(arg, Tensor):
            tensors.append(arg)
        elif type(arg) is list:
            tensors += (item for item in arg if isinstance(item, Tensor))
    return tensors


def with_tensors(args: Iterable[Any], replacements: Iterable[Any], kind: Any = Tensor) -> list[Any]:
    """The arguments, with these in place of their tensors, in slot order."""
    # No recursive closure: that is a cycle, which would keep the tensors until the next garbage collection.
    remaining, swapped = iter(replacements), []
    for arg in args:
        if type(arg) is list:
            swapped.append(with_tensors(arg, remaining, kind))
        else:
            swapped.append(next(remaining) if isinstance(arg, kind) else arg)
    return swapped


def require_plain(args: Iterable[Any]) -> None:
    """The dispatcher keeps other kinds of tensor from the overrides; a direct call has to look."""
    for arg in args:
        if type(arg) is list:
            require_plain(arg)
        elif isinstance(arg, Tensor):
            _require_plain(arg)


def _require_plain(tensor: Tensor) -> None:
    if torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
        raise Unsupported("direct calls do not run under torch.func; call PyTorch's operator inside restride.use()")
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise Unsupported("direct calls take dense tensors, not sparse, quantized, nested or wrapper ones")
