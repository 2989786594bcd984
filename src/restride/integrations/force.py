"""Direct calls: PyTorch's own operators, served by force.

Note [Force]
A direct call runs PyTorch's operator under a dispatch mode. A mode lies beneath autograd, forward mode and `vmap`, so
those are PyTorch's own, and it meets whatever they come down to. It serves each of restride's operators at any size.
Nothing is registered for that, so it also works on a torch whose kernels cannot be overridden.

The backward pass comes later, and on another thread. So each autograd node that the call makes gets two hooks, which
put the mode around that node alone. If the node raises, autograd restores the thread's modes itself.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from restride.compiler.arguments import tensors_in
from restride.diagnostics import record
from restride.errors import Refused, Unsupported
from restride.integrations import derivatives, serving
from restride.integrations.twins import aten_overload, twin
from restride.ops import BY_OVERLOAD
from restride.runtime import private, settings
from restride.runtime.request import Request

COPYING = ("clone", "repeat_interleave")  # the calls whose clones are the point, and not just PyTorch's housekeeping


class Interceptor(private.DispatchMode):
    """Meets the ATen calls of a block, with composite operators taken apart."""

    def request(self, overload: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request | None:
        raise NotImplementedError

    def take(self, request: Request, function: Any) -> Any:
        raise NotImplementedError

    @private.hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if request := self.request(func.name().removeprefix("aten::"), args, kwargs):
            return self.take(request, func)
        if (composite := private.composite_kernel(func)) is None:
            return func(*args, **kwargs)
        with self:
            return composite(*args, **kwargs)


class Force(Interceptor):
    def __init__(self, is_backward: bool, copies: bool = False) -> None:
        super().__init__()
        self._is_backward, self._copies = is_backward, copies
        self.first_node = private.next_node_number()

    def request(self, overload: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request | None:
        operator = BY_OVERLOAD.get(overload)
        if operator is None or not operator.is_direct or (operator.name == "clone" and not self._copies):
            return None
        return Request(operator, overload, args, kwargs, settings.forced())

    def take(self, request: Request, function: Any) -> Any:
        written = request.written
        if written is not None and written.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError("an inference tensor is updated only in inference mode")  # PyTorch says so too late
        if private.has_modes():  # a tracer beneath must see an operator that stays ours
            return _as_graph_operator(request, function)
        return serve(request, function, strict=not self._is_backward)


class BackwardForce(Force):
    """PyTorch's formulas scatter into new zeros in place, but under a mode out of place. This undoes that."""

    def __init__(self) -> None:
        super().__init__(is_backward=True)
        self._zeros: Tensor | None = None

    @private.hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name().removeprefix("aten::")
        if name in ("index_add", "scatter_add", "index_put") and args[0] is self._zeros:
            func = aten_overload(f"{name}_")
        result = super().__torch_dispatch__(func, types, args, kwargs)
        is_final = not (torch.is_grad_enabled() or private.has_modes())
        self._zeros = result if name == "new_zeros" and is_final else None if name.startswith("index") else self._zeros
        return result


@private.hidden_from_dynamo
def forced(name: str, /, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's function `name`, with restride's kernels in this pass and in its derivatives."""
    given = (*args, *kwargs.values())
    return cast(Tensor, serving.by_force((name, *kwargs), given, partial(_under_mode, name, args, kwargs)))


def _under_mode(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if settings.is_disabled():
        return twin(name)(*args, **kwargs)
    with private.unpacking_without(Force), Force(is_backward=False, copies=name in COPYING) as mode:
        result = derivatives.call(name, args, kwargs)
    _force_backward([result], mode.first_node)
    return result


def serve(request: Request, pytorch: Callable[..., Tensor], strict: bool) -> Tensor:
    """If `strict`, a call that PyTorch could run and restride cannot is an error."""
    try:
        require_plain([*tensors_in(request.args), request.written])
        return cast(Tensor, serving.serve(request, pytorch))
    except Refused as refusal:
        if strict and isinstance(refusal, Unsupported):
            raise
        serving.note_handed_back(request.operator.name, refusal)
    with record.bypass():
        return pytorch(*request.args, **request.kwargs)


def require_plain(tensors: Iterable[Tensor | None]) -> None:
    """The dispatcher keeps other kinds of tensor from the overrides; a direct call has to look."""
    for tensor in tensors:
        if tensor is None:
            continue
        is_wrapper = type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if is_wrapper or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise Unsupported("direct calls take dense tensors, not sparse, quantized, nested or wrapper ones")


def _as_graph_operator(request: Request, function: Any) -> Any:
    """See Note [Graph operators]."""
    _, overload, args, kwargs, _ = request
    served = aten_overload(f"served_{overload}", "restride")
    if (written := request.written) is not None:
        served(*args, **kwargs)
        return written
    if not private.is_tracing():
        return served(*args, **kwargs)
    # A result whose length depends on values cannot be traced twice, and is contiguous.
    has_mask = any(tensor.dtype in (torch.bool, torch.uint8) for tensor in tensors_in(args)[1:])
    if request.operator.name == "repeat_interleave" or (
        has_mask and request.operator.name in ("index", "masked_select")
    ):
        return served(*args, **kwargs, order=[])
    with private.untraced():
        order = function(*args, **kwargs).dim_order()
    return served(*args, **kwargs, order=order)


def _force_backward(results: Iterable[Tensor | None], first_node: int) -> None:
    """Hook the autograd nodes behind these that were made since `first_node`, at every level of `torch.func`."""
    if private.next_node_number() == first_node:
        return
    waiting = [level.grad_fn for result in results if result is not None for level in derivatives.levels(result)]
    made, seen = range(first_node, private.next_node_number()), set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and private.node_number(node) in made:
            seen.add(node)
            node.register_prehook(_before_node)
            node.register_hook(_after_node)
            waiting += (earlier for earlier, _ in node.next_functions)


def _can_force() -> bool:
    """Compiled autograd, and a backward pass at exit, use PyTorch's kernels."""
    return not (torch.compiler.is_dynamo_compiling() or sys.is_finalizing())


def _before_node(grads: Any) -> None:
    if _can_force():
        BackwardForce().__enter__()


def _after_node(results: Iterable[Tensor | None], grads: Any) -> None:
    if _can_force():
        mode = cast(Force, private.top_mode())
        mode.__exit__(None, None, None)
        _force_backward(results, mode.first_node)
