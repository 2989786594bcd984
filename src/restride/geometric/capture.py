"""A layer's method as a fused program, by way of Dynamo.

Note [Why Dynamo]
A trace may stand for a method only while all that the method read is unchanged: attributes, globals, closures, modes.
Dynamo reads bytecode without running it, guards all of those at every call, and does the method's side effects again
after the graph. What it cannot follow, it refuses, and then nothing has happened yet. Inductor is not used.
"""

import threading
from collections.abc import Callable, Sequence
from itertools import count
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from restride.backends.profile import Backend
from restride.errors import Pending, Refused, Unsupported
from restride.fuser import graph_pass, listing
from restride.fuser.nodes import name_of
from restride.fuser.private import arguments
from restride.geometric import graphs, private, questions, stages
from restride.geometric.classes import Watch
from restride.geometric.passes import Passes, fused
from restride.ir.reduction import EXTREMES
from restride.log import logger
from restride.runtime.locks import Lock
from restride.runtime.settings import Settings

MOST_TRACES = 7  # of one kind of call. Dynamo would complain after eight.
# Functions from these have the derivatives of the ATen operators that they call, which is all that a trace keeps.
TRANSPARENT = {"builtins", "math", "_operator", "torch", "torch.functional", "torch.nn.functional", "torch._ops.aten"}
TRANSPARENT |= {"torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft", "torch.amp.autocast_mode"}
ON_AUTOGRAD = ("requires_grad_", "retain_grad", "register_hook", "backward", "detach_")


class Target(NamedTuple):
    backend: Backend
    settings: Settings
    layer: str
    has_one_winner: bool


class Spent(Unsupported):
    """A `Traced` takes no more traces, or its classes have changed."""

    def __str__(self) -> str:
        return "what it depends on keeps changing"


class _Untraced(Exception):
    """No program's guards hold, and Dynamo has made no other."""


class _Thread(threading.local):
    waits = True  # for the program's kernels
    has_started = False  # the program, after which an error is not the tracer's


_thread, _lock, _numbers = _Thread(), Lock(), count()


def _entry(method: Callable[..., Any], layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise _Untraced
    return method(layer, *args, **kwargs)


class Traced:
    """The programs of one kind of call. Dynamo keeps them with a code object, so each kind has its own."""

    def __init__(self, target: Target) -> None:
        self._target, self.count = target, 0
        entry = FunctionType(_entry.__code__.replace(co_name=f"{target.layer}_{next(_numbers)}"), dict(globals()))
        self._known = private.without_tracing(entry)
        options: Any = {"guard_filter_fn": self._check_reads}
        self._tracing = torch.compile(entry, backend=self._program, fullgraph=True, options=options)
        self._watch = Watch()
        self._code: list[CodeType] = []  # of the latest trace

    def run(self, *call: Any, waits: bool) -> Any:
        """Takes the arguments of `_entry`. After `Refused`, nothing has happened that the method would not do again."""
        if self._watch.sees_a_change():
            raise Spent
        _thread.waits, _thread.has_started = waits, False
        try:
            try:
                return self._known(*call)
            except Exception:  # a miss; or Dynamo objects, because another thread is tracing
                if _thread.has_started:
                    raise
            with _lock, private.exact_tracing():
                return self._tracing(*call)
        except _Untraced:
            raise Pending("torch.compile is switched off") from None
        except IndexError as error:  # PyG has its own words for that
            raise (Pending("an index is bad") if _thread.has_started else _refusal(error)) from None
        except Exception as error:
            if _thread.has_started:
                raise
            raise _refusal(error) from None

    def _check_reads(self, guards: Sequence[Any]) -> list[bool]:
        """The guards name all that a trace has read. Every one is kept."""
        self._watch = self._watch.extended((guard.value for guard in guards if guard.has_value), self._code)
        questions.require_unasked(self._code, guards)
        if any(".__wrapped__" in guard.name and "__import_torch_dot" not in guard.name for guard in guards):
            raise Unsupported("a trace would skip the cache of a function that it calls")
        return [True] * len(guards)

    def _program(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if self.count == MOST_TRACES:
            raise Spent
        _require_transparent(module, inputs)
        self._code = private.traced_code()
        (backend, active, layer, has_one_winner), verdicts = self._target, []

        def fuse(graph: Graph) -> bool:
            verdicts.extend(own := graph_pass.fuse(graph, backend, active.operators, active.min_bytes, is_eager=True))
            return any(verdict.outcome == "fused" for verdict in own)

        with private.tracing() as mode:
            whole = graphs.of_dynamo(module, mode)
            tracked = graphs.tracked(whole.graph, inputs)
            if has_one_winner and any(_is_extreme(node) for node in tracked):
                raise Unsupported("torch_scatter gives its extremes another gradient")
            program = stages.staged(whole, lambda stage: fused(stage, tracked, mode, fuse))
        listing.show(f"a {layer}", verdicts)
        if not (parts := [one for one in program.children() if isinstance(one, Passes)]):
            raise Unsupported("fusing would spare it nothing")
        self.count += 1

        def run(*args: Any) -> Any:
            if not (_thread.waits or all(part.is_compiled() for part in parts)):
                raise Pending("its kernels are being compiled")
            _thread.has_started = True
            with private.without_autocast():  # whose casts are in the graph
                return program.forward(*args)

        return run


def _require_transparent(module: GraphModule, inputs: Sequence[Any]) -> None:
    if any(isinstance(one, Tensor) and type(one) not in (Tensor, nn.Parameter) for one in inputs):
        raise Unsupported("it reads a tensor that is not a plain one")
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", node.target)
        is_opaque = node.op == "call_function" and getattr(node.target, "__module__", None) not in TRANSPARENT
        is_opaque &= node.target not in (torch.index_select, torch.select)  # which PyG wraps
        if is_opaque or node.op in ("call_module", "get_attr") or name in ON_AUTOGRAD:
            raise Unsupported(f"it uses {name}, which a trace would not keep")
        if node.meta.get("unbacked_bindings"):
            raise Unsupported("a size or a number in it depends on a tensor's values")


def _is_extreme(node: Node) -> bool:
    return name_of(node) == "scatter_reduce" and arguments(node)["reduce"] in EXTREMES


def _refusal(error: Exception) -> Refused:
    cause = getattr(error, "inner_exception", error)
    if isinstance(own := cause if isinstance(cause, Refused) else cause.__context__, Refused):
        return own
    logger.info("a layer could not be traced", exc_info=True)
    return Unsupported(f"it cannot be traced: {[*str(cause).strip().splitlines(), type(cause).__name__][0]}")
