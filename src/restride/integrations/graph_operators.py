"""Direct calls in graphs, as registered operators with ATen's own schemas.

Note [Graph operators]
`restride::index_add` is the direct call as a composite, which Dynamo, `torch.export` and `torch.jit.trace` record
whole. A tracer beneath autograd then meets `restride::served_index_add` in both passes, which it cannot see into. That
returns nothing if it writes in place. Otherwise its `order` holds the result to the strides that were traced, since
PyTorch's rule for those is not always its rule for a real tensor's.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from restride.compiler.arguments import tensors_in
from restride.integrations import derivatives
from restride.integrations.force import forced, serve
from restride.integrations.twins import aten_overload
from restride.ops import BY_OVERLOAD, OPERATORS, Operator
from restride.runtime import private, settings
from restride.runtime.request import Request

DIRECT = [
    *(name for name, one in BY_OVERLOAD.items() if one.is_direct and not re.search("^_|_pad|out$", name)),
    *("index_put_", "pad", "vstack", "repeat_interleave.self_Tensor", "repeat_interleave.self_int"),
]
# `torch.jit.trace` takes no list with None in it, so these pass the axes of their indices, and then the list's length.
WITH_GAPS = ("index", "index_put", "index_put_")

library = private.lasting(torch.library.Library("restride", "DEF"))
SERVED: dict[str, tuple[Operator, str]] = {}  # each opaque operator's full name, with what it stands for


def is_recording() -> bool:
    """Whether a tracer that lies above autograd is at work."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,unused-ignore]


def define_composite(schema: str, function: Callable[..., Any]) -> None:
    library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    # The second key comes before every `torch.func` transform, which then sees the operators inside.
    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        library.impl(schema.partition("(")[0], function, key)


def define_opaque(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], tracked: Any = None, tags: Sequence[torch.Tag] = ()
) -> None:
    """A traced graph may be run again under autograd. `tracked` then takes the call."""
    library.define(schema, tags=tags)
    operator = aten_overload(name := schema.partition("(")[0], "restride")

    def above_autograd(*args: Any, **kwargs: Any) -> Any:
        if derivatives.is_tracked(tensors_in(args)):
            return tracked(*args, **kwargs)
        with private.BelowAutograd():
            return operator(*args, **kwargs)

    library.impl(name, private.hidden_from_dynamo(run), "CompositeExplicitAutograd")
    if tracked:
        library.impl(name, private.hidden_from_dynamo(above_autograd), "Autograd")
    torch.library.register_fake(operator, fake, lib=library)


def _define_served(operator: Operator, overload: str, pytorch: Any, schema: str, differentiable: Any) -> None:
    arguments, writes = schema[: schema.rindex(") -> ")], "!" in schema

    def run(*args: Any, order: list[int] | None = None, **kwargs: Any) -> Tensor | None:
        request = Request(operator, overload, args, kwargs, settings.forced())
        if settings.is_disabled():
            result = pytorch(*args, **kwargs)
        else:
            result = serve(request, pytorch, strict=operator.name != "pad_backward")
        if writes:
            torch.autograd.graph.increment_version(result)
        return None if writes else _in_order(result, order)

    def fake(*args: Any, order: list[int] | None = None, **kwargs: Any) -> Tensor | None:
        result = pytorch(*args, **kwargs)
        return None if writes else torch.empty_like(result) if order is None else _laid_out(result, order)

    def tracked(*args: Any, order: list[int] | None = None, **kwargs: Any) -> Tensor | None:
        result = differentiable(*args, **kwargs)
        return None if writes else _in_order(result, order)

    ending = ") -> ()" if writes else f"{'' if '*' in arguments else ', *'}, int[]? order=None) -> Tensor"
    define_opaque(f"served_{arguments}{ending}", run, fake, tracked)
    SERVED[f"restride::served_{overload}"] = operator, overload


def _in_order(result: Tensor, order: list[int] | None) -> Tensor:
    if order is None or (result.permute(order) if order else result).is_contiguous():
        return result
    return _laid_out(result, order).copy_(result)


def _laid_out(like: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(like.shape, order or list(range(like.dim())), dtype=like.dtype, device=like.device)


def call(name: str, *args: Any, **kwargs: Any) -> Tensor:
    """The direct call `name`, as a tracer is to record it."""
    if name in WITH_GAPS:
        axes = [axis for axis, index in enumerate(args[1]) if index is not None]
        args = args[0], [args[1][axis] for axis in axes], [*axes, len(args[1])], *args[2:]
    return cast(Tensor, getattr(torch.ops.restride, name)(*args, **kwargs))


def _with_gaps(name: str, tensor: Tensor, indices: list[Tensor], axes: list[int], *rest: Any) -> Tensor:
    return forced(name, tensor, [indices[axes.index(a)] if a in axes else None for a in range(axes[-1])], *rest)


for _overload in DIRECT:
    _name, _schema = _overload.partition(".")[0], private.schema(aten_overload(_overload))
    _schema = _schema.replace("Tensor?[] indices", "Tensor[] indices, int[] axes")
    define_composite(_schema, partial(_with_gaps if _name in WITH_GAPS else forced, _name))

for _overload, _operator in BY_OVERLOAD.items():
    if not _operator.is_direct:
        continue
    _aten = aten_overload(_overload)
    _way = derivatives.circular_pad if _overload == "_pad_circular" else partial(forced, _overload.partition(".")[0])
    _define_served(_operator, _overload, _aten, private.schema(_aten), _way)

_define_served(
    OPERATORS["pad_backward"],
    "_pad_circular_backward",
    derivatives.circular_pad_backward,
    "_pad_circular_backward(Tensor grad_output, Tensor self, SymInt[] pad) -> Tensor",
    derivatives.circular_pad_backward,
)
