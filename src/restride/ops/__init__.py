"""PyTorch's rules, one file per family, and the table of operators."""

from collections.abc import Callable
from typing import Any, NamedTuple

from restride.ops import join, put, repeat, scatter, select, slices
from restride.ops.operand import Lowering


class Operator(NamedTuple):
    name: str
    lower: Callable[..., Lowering]  # takes `out`, then ATen's arguments with operands for tensors
    size: Callable[..., float]  # takes ATen's arguments, and quickly says how many bytes the call is
    overloads: tuple[str, ...]
    aliases: tuple[str, ...] = ()  # operators that PyTorch lowers to this one
    updates_first: bool = False  # `out` may be the first argument itself
    adapt: Callable[..., tuple[Any, ...]] | None = None  # turns ATen's tensors into those that `lower` can take


def _updating(
    name: str,
    lower: Callable[..., Lowering],
    size: Callable[..., float],
    *others: str,
    forms: tuple[str, ...] = ("",),
    aliases: tuple[str, ...] = (),
    adapt: Callable[..., tuple[Any, ...]] | None = None,
) -> Operator:
    """An operator with a functional and an in-place overload for each of its forms, and these others."""
    overloads = (*(name + ending + form for ending in ("", "_") for form in forms), *others)
    return Operator(name, lower, size, overloads, (f"{name}_", *aliases), True, adapt)


SCATTER_FORMS = (".src", ".value", ".reduce", ".value_reduce")

OPERATORS = {
    operator.name: operator
    for operator in (
        Operator("gather", select.gather, select.gather_bytes, ("gather", "gather.out")),
        Operator("index_select", select.index_select, select.index_select_bytes, ("index_select", "index_select.out")),
        _updating("index_add", slices.index_add, slices.index_add_bytes, "index_add.out"),
        _updating("index_reduce", slices.index_reduce, slices.slices_bytes, "index_reduce.out"),
        _updating("index_copy", slices.index_copy, slices.slices_bytes, "index_copy.out"),
        _updating(
            "index_fill",
            slices.index_fill,
            slices.index_fill_bytes,
            forms=(".int_Scalar", ".int_Tensor"),
            adapt=slices.index_fill_arguments,
        ),
        _updating(
            "scatter",
            scatter.scatter,
            scatter.scatter_bytes,
            *(f"scatter{form}_out" for form in SCATTER_FORMS),
            forms=SCATTER_FORMS,
        ),
        _updating(
            "scatter_add",
            scatter.scatter_add,
            scatter.scatter_add_bytes,
            "scatter_add.out",
            aliases=("gather_backward",),
        ),
        _updating(
            "scatter_reduce", scatter.scatter_reduce, scatter.scatter_bytes, "scatter_reduce.two_out", forms=(".two",)
        ),
        Operator(
            "index_put",
            put.index_put,
            put.index_put_bytes,
            ("index_put", "_index_put_impl_"),
            aliases=("index_put_",),
            updates_first=True,
            adapt=put.index_put_arguments,
        ),
        _updating("put", put.put, put.put_bytes, adapt=put.put_arguments),
        Operator(
            "embedding_dense_backward",
            put.embedding_backward,
            put.embedding_backward_bytes,
            ("embedding_dense_backward",),
            adapt=put.embedding_backward_arguments,
        ),
        Operator("repeat", repeat.repeat, repeat.repeat_bytes, ("repeat",)),
        Operator("cat", join.cat, join.cat_bytes, ("cat", "cat.out"), aliases=("vstack",)),
    )
}
