"""The private names of torch that the fuser uses. Those of graphs are in every torch that has the drop-in."""

import copy
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any, cast

import torch
from torch import SymInt
from torch.fx import Graph, Node

JOINT_PASS = "joint_custom_post_pass"  # Inductor's last look at both passes together


def arguments(node: Node) -> dict[str, Any]:
    """An operator's, by name, with its defaults."""
    schema = cast(Any, node.target)._schema.arguments
    given = dict(zip((one.name for one in schema), node.args, strict=False)) | dict(node.kwargs)
    return {one.name: given.get(one.name, one.default_value) for one in schema}


def written(node: Node) -> list[Node]:
    """The arguments that it writes to."""
    if not ((schema := getattr(node.target, "_schema", None)) and schema.is_mutable):
        return []
    given, found = arguments(node), cast(list[Node], [])
    for one in schema.arguments:
        if one.alias_info and one.alias_info.is_write:
            torch.fx.map_arg(given[one.name], found.append)
    return found


def expression(size: int | SymInt) -> Any:
    return size.node.expr if isinstance(size, SymInt) else size


def estimate(size: int | SymInt, guesses: Mapping[Any, int]) -> int:
    """What it is in the traced call, with no guard on that. `guesses` stand for what depends on values."""
    if not isinstance(size, SymInt):
        return size
    shapes, symbols = cast(Any, size.node.shape_env), size.node.expr.free_symbols
    hints = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
    return int(size.node.expr.subs({one: hints.get(one) or guesses.get(one, 2) for one in symbols}))


def on_a_copy() -> Any:
    """Takes an operator that writes in place, and its arguments by name. Item 1 of the result is what it wrote."""
    from torch._higher_order_ops.auto_functionalize import auto_functionalized

    return auto_functionalized


def compile_failure() -> type[Exception]:
    """What torch.compile raises when it cannot compile, and not when the compiled code fails."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


@cache
def wrap_inductor(own_pass: Callable[[], tuple[Callable[[Graph], None], object] | None]) -> None:
    """From now on, each compile asks `own_pass` for a pass and a key for the caches, and runs it after the user's.

    Inductor's config would not do: users overwrite it, newer ones are per thread, and reaching it imports much.
    """
    if (backend := getattr(torch, "_TorchCompileInductorWrapper", None)) is None:
        return  # and compiled graphs stay as they are
    original = backend.__call__

    @wraps(original)
    def compile_graph(self: Any, *args: Any, **kwargs: Any) -> Any:
        if found := own_pass():
            from torch._inductor import config, virtualized

            if virtualized.V.aot_compilation is not True:  # such a package has to run without Python
                self, users = copy.copy(self), self.config.get(JOINT_PASS, getattr(config, JOINT_PASS))
                self.config = {**self.config, JOINT_PASS: _in_turn(users, *found)}
        return original(self, *args, **kwargs)

    backend.__call__ = compile_graph


def _in_turn(users: Any, own: Callable[[Graph], None], key: object) -> object:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    earlier = users if isinstance(users, (list, tuple)) else [users] if users else []

    class Passes(CustomGraphPass):
        def __call__(self, graph: Graph) -> None:
            for one in (*earlier, own):
                one(graph)

        def uuid(self) -> object:
            """None keeps the graph out of the caches, as a pass without a key does anyway."""
            keys = [*(isinstance(one, CustomGraphPass) and one.uuid() for one in earlier), key]
            return tuple(keys) if all(keys) else None

    return Passes()
