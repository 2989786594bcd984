"""Reading single nodes of an FX graph of ATen operators. Each has a fake tensor, or a symbolic size, for its value."""

import operator
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from restride.fuser import private

Size = Any  # an int, or a SymInt, which must not be branched on: that would add a guard

ALIASES = ("alias", "detach")
RESHAPES = ("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze")
SPLITS = ("split", "split_with_sizes")
VIEWS = (*ALIASES, *RESHAPES, *SPLITS, "expand", "permute", "t", "transpose", "slice", "select")
LOOKUPS = ("index", "_unsafe_index", "index_select", "embedding", "gather")
CASTS = ("convert_element_type", "_to_copy")
PRIMS = ("convert_element_type", "iota", "fma", "inductor_random")  # others share ATen's names, and not its arguments
FILLS = {"full": "fill_value", "new_full": "fill_value", "full_like": "fill_value", "scalar_tensor": "s"}
CONSTANTS = {name: n for n, kind in enumerate(("zeros", "ones")) for name in (kind, f"new_{kind}", f"{kind}_like")}


def name_of(node: Any) -> str:
    """Of its operator, without the overload; for an item of a list, of the operator that made that. Or else ""."""
    if not isinstance(node, Node):
        return ""
    if node.target is operator.getitem:
        return name if (name := name_of(node.args[0])) in SPLITS else ""
    return packet_name(node.target)


def origin_of(node: Node) -> str:
    """The name of the operator that the program called, which may have been decomposed since."""
    return packet_name(node.meta.get("original_aten")) or name_of(node)


def wraps(node: Node) -> bool:
    """Whether a negative id counts from the end. Two operators that refuse one are decomposed into indexing."""
    is_indexing = name_of(node) in ("index", "_unsafe_index") or "index_put" in name_of(node)
    return is_indexing and origin_of(node) not in ("index_select", "index_add")


def packet_name(target: Any) -> str:
    name: str = target.overloadpacket.__name__ if hasattr(target, "overloadpacket") else ""
    return name if name and (target.namespace == "aten" or (target.namespace == "prims" and name in PRIMS)) else ""


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def value(node: Node) -> Tensor:
    return cast(Tensor, node.meta["val"])


def same(one: Size, other: Size) -> bool:
    """Whatever the sizes come to."""
    return statically_known_true(one == other)


def same_shape(one: Iterable[Size], other: Iterable[Size]) -> bool:
    return list(map(private.expression, one)) == list(map(private.expression, other))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return name_of(node) in VIEWS or getattr(node.target, "is_view", False)


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def viewed(node: Node) -> Node:
    """The node whose memory it shares."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def readers(node: Node) -> list[Node]:
    """Those that use its values, through any views."""
    found = (readers(user) if is_view(user) else [user] for user in node.users)
    return [user for users in found for user in users if not name_of(user).startswith("sym_")]


def is_compared(node: Node) -> bool:
    """For equality with another tensor, as a maximum's gradient does to find the winners."""
    return any(name_of(one) in ("eq", "ne") and len(one.all_input_nodes) > 1 for one in readers(node))


def constant(node: Node) -> float | None:
    """The number that fills it."""
    name = name_of(node := viewed(node))
    if name in FILLS and type(number := private.arguments(node)[FILLS[name]]) in (bool, int, float):
        return cast(float, number)
    return CONSTANTS.get(name)


def is_widening(node: Node) -> bool:
    """A copy or a cast that changes no value."""
    if name_of(node) not in (*CASTS, *ALIASES, "clone"):
        return False
    after, before = value(node), value(node.all_input_nodes[0])
    is_kin = after.is_floating_point() == before.is_floating_point() and after.device == before.device
    return is_kin and torch.promote_types(before.dtype, after.dtype) == after.dtype
