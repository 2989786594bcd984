"""Direct calls inside torch.compile.

Note [Graphs]
Dynamo sees a direct call as one operator, `restride::call`, with its arguments sorted into tensors, integers and
floats, and a text that says how to put them back. That operator is a composite: on real tensors it is the direct call.
Traced, it records the call's own derivative around `restride::run`, which the compiler cannot see into, so the same
kernels run in both passes. An in-place call that needs no derivative is `restride::run_`.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

import restride.dispatch.invoke as calls
from restride.dispatch import tracking
from restride.dispatch.rules import rule_of
from restride.engine.arguments import tensors_in
from restride.runtime import private

FORMATS = (torch.preserve_format, torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
PACKED = "str name, str keyword, str form, Tensor[] tensors, SymInt[] integers, float[] floats"

_library = private.lasting(torch.library.Library("restride", "DEF"))
_library.define(f"call({PACKED}) -> Tensor")
_library.define(f"run(int[]? order, {PACKED}) -> Tensor")
_library.define(f"run_(Tensor(a!) written, {PACKED}) -> ()")


def enter(name: str, args: tuple[Any, ...], out: Tensor | None, keyword: dict[str, Any]) -> Tensor:
    """Dynamo traces this, and `_packed`."""
    functional = name.removesuffix("_")
    if functional == name:
        result = cast(Tensor, torch.ops.restride.call(*_packed(name, args, keyword)))
        if out is not None and out.shape != result.shape:
            out.resize_(result.shape)
        return result if out is None else out.copy_(result)
    written: Tensor = args[0]
    tracked = torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    if tracked or written.is_complex():  # Inductor takes no operator that writes to complex numbers
        return written.copy_(torch.ops.restride.call(*_packed(functional, (written.clone(), *args[1:]), keyword)))
    torch.ops.restride.run_(written, *_packed(name, args[1:], keyword))
    return written


def traced(name: str, args: tuple[Any, ...], keyword: dict[str, Any]) -> Tensor:
    """A functional call on tensors that have no values."""
    given = (*args, *keyword.values())
    tensors = tensors_in(given)

    def run(order: Sequence[int] | None) -> Tensor:
        return cast(Tensor, torch.ops.restride.run(order, *_packed(name, args, keyword)))

    # PyTorch's rule for a traced call's strides is not always its rule for a real one's. So a first `run`, which is
    # dropped from the graph, finds the order of the axes, and the second is held to it. A result whose length is not
    # known cannot be traced twice, and is contiguous.
    masked = name in ("index", "masked_select") and any(one.dtype in (torch.bool, torch.uint8) for one in tensors[1:])
    with torch.no_grad():
        order = () if masked or name == "repeat_interleave" else run(None).dim_order()
    return tracking.run(partial(run, order), rule_of(name, given), given, None, calls.repeating(name, keyword))


def _packed(name: str, args: Sequence[Any], keyword: dict[str, Any]) -> tuple[Any, ...]:
    lists: tuple[list[Any], ...] = ([], [], [])
    return name, "".join(keyword), _form([*args, *keyword.values()], *lists), *lists


def _form(value: Any, tensors: list[Tensor], integers: list[int], floats: list[float]) -> str:
    """As JSON."""
    if isinstance(value, list):
        return "[" + ",".join([_form(item, tensors, integers, floats) for item in value]) + "]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else "true" if value else "false"
    if isinstance(value, torch.memory_format):
        return str(FORMATS.index(value))
    if isinstance(value, str):
        return '{"text": "' + value + '"}'
    if isinstance(value, complex):
        floats += [value.real, value.imag]
        return '"complex"'
    if isinstance(value, Tensor):
        tensors.append(value)
        return '"tensor"'
    if isinstance(value, float):
        floats.append(value)
        return '"float"'
    integers.append(value)
    return '"integer"'


def _unpacked(name: str, keyword: str, form: str, *lists: Sequence[Any]) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    sources: dict[str, Iterator[Any]] = dict(zip(("tensor", "integer", "float"), map(iter, lists), strict=True))
    sources["complex"] = map(complex, sources["float"], sources["float"])
    args = _value(json.loads(form), sources)
    last = {keyword: args.pop()} if keyword else {}
    return name, tuple(args), last


def _value(part: Any, sources: dict[str, Iterator[Any]]) -> Any:
    if isinstance(part, list):
        return [_value(item, sources) for item in part]
    if isinstance(part, str):
        return next(sources[part])
    return part["text"] if isinstance(part, dict) else FORMATS[part] if type(part) is int else part


def _call(*packed: Any) -> Tensor:
    name, args, keyword = _unpacked(*packed)
    return calls.invoke(name, *args, **keyword)


def _run(order: list[int] | None, *packed: Any) -> Tensor:
    with torch.no_grad():
        result = _call(*packed)
    if order is None or (result.permute(order) if order else result).is_contiguous():
        return result
    return _laid_out(result, order).copy_(result)


def _run_traced(order: list[int] | None, *packed: Any) -> Tensor:
    result = calls.by_pytorch(*_unpacked(*packed))
    return torch.empty_like(result) if order is None else _laid_out(result, order)


def _run_in_place(written: Tensor, *packed: Any) -> None:
    name, args, keyword = _unpacked(*packed)
    with torch.no_grad():
        calls.invoke(name, written, *args, **keyword)


def _laid_out(like: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(like.shape, order or list(range(like.dim())), dtype=like.dtype, device=like.device)


_library.impl("call", _call, "CompositeImplicitAutograd")
_library.impl("run", _run, "CompositeExplicitAutograd")
_library.impl("run_", _run_in_place, "CompositeExplicitAutograd")
torch.library.register_fake("restride::run", _run_traced, lib=_library)
torch.library.register_fake("restride::run_", lambda *_: None, lib=_library)
