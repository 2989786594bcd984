"""PyTorch's rules, one file per family, and the table of operators."""

from collections.abc import Callable
from typing import NamedTuple

from restride.ops import accumulate, join, repeat, select
from restride.ops.operand import Lowering


class Operator(NamedTuple):
    name: str
    lower: Callable[..., Lowering]  # takes `out`, then ATen's arguments with operands for tensors
    size: Callable[..., float]  # takes ATen's arguments, and quickly says how many bytes the call is
    overloads: tuple[str, ...]
    aliases: tuple[str, ...] = ()  # operators that PyTorch lowers to this one
    updates_first: bool = False  # `out` may be the first argument itself


OPERATORS = {
    operator.name: operator
    for operator in (
        Operator("gather", select.gather, select.gather_bytes, ("gather", "gather.out")),
        Operator("index_select", select.index_select, select.index_select_bytes, ("index_select", "index_select.out")),
        Operator(
            "index_add",
            accumulate.index_add,
            accumulate.sum_bytes,
            ("index_add", "index_add.out", "index_add_"),
            aliases=("index_add_",),
            updates_first=True,
        ),
        Operator(
            "scatter_add",
            accumulate.scatter_add,
            accumulate.sum_bytes,
            ("scatter_add", "scatter_add.out", "scatter_add_"),
            aliases=("scatter_add_", "gather_backward"),
            updates_first=True,
        ),
        Operator("repeat", repeat.repeat, repeat.repeat_bytes, ("repeat",)),
        Operator("cat", join.cat, join.cat_bytes, ("cat", "cat.out"), aliases=("vstack",)),
    )
}
