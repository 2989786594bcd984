"""PyTorch's rules, one file per family, and the table of operators."""

import inspect
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NamedTuple

from restride.ops import advanced, concat, contract, copy, masked, pad, put, reorder, repeat, scatter, select, slices
from restride.ops.operand import Lowering

Arguments = tuple[Any, ...]


def _always(*_: object) -> bool:
    return True


def _never(*_: object) -> bool:
    return False


class Operator(NamedTuple):
    """Its functions take ATen's arguments, all by position, and without `out`."""

    name: str
    lower: Callable[..., Lowering]  # takes `out` first, and operands for tensors
    size: Callable[..., float]  # quickly says how many bytes the call counts as; takes any `Layout` for a tensor
    overloads: tuple[str, ...]
    aliases: tuple[str, ...] = ()  # operators that PyTorch lowers to this one
    updates_first: bool = False  # `out` may be the first argument itself
    indexed: bool = False  # the values of a tensor may lead out of range
    needs_adapting: Callable[..., bool] = _never  # takes any `Layout` too
    adapt: Callable[..., Arguments] | None = None  # then turns ATen's tensors into those that `lower` can take
    summarize: Callable[..., list[Any]] | None = None  # adds a summary to the operands; see Note [Pieces]
    refuses_overlap: bool = True  # PyTorch does, between a dense input and what is written
    translate: Callable[..., Arguments] | None = None  # comes first, where the overload's name is an argument

    # For the drop-in alone. These take any `Layout` too.
    input_count: Callable[..., int] = lambda *_: 0  # of a concat
    stays_in_python: Callable[..., bool] = _never  # or may come back there, as a number that changes does
    discount: Callable[..., int] = lambda *_: 1  # divides the fast path's threshold, where PyTorch is slow when small
    must_repeat: Callable[..., bool] = _never  # bit for bit, in any mode
    is_unordered: Callable[..., bool] = _never  # in PyTorch, which in deterministic mode then sorts or refuses
    refusal: Callable[..., str | None] | None = None  # why a call stays PyTorch's whatever its size
    replanning: Callable[..., int] = lambda *_: 0  # how many times `min_bytes` it must be after `adapt` has changed it
    above_autograd: tuple[str, ...] = ()  # overloads that may need a derivative of ours; see Note [Own derivatives]
    is_composite: bool = False  # PyTorch has none for them
    has_inexact_gradient: Callable[..., bool] = _never  # in PyTorch
    opt_in: bool = False  # served only if it is asked for by name

    def with_defaults(self, args: Sequence[Any]) -> Arguments:
        """As a back end's replacement takes them."""
        given = inspect.signature(self.lower).bind(None, *args)
        given.apply_defaults()
        for name in ("sparse_grad", "summary", "tables"):
            given.arguments.pop(name, None)
        return given.args[1:]


def _updating(
    name: str,
    lower: Callable[..., Lowering],
    size: Callable[..., float],
    *others: str,
    forms: tuple[str, ...] = ("",),
    aliases: tuple[str, ...] = (),
    **fields: Any,
) -> Operator:
    """An operator with a functional and an in-place overload for each of its forms, and these others."""
    overloads = (*(name + ending + form for ending in ("", "_") for form in forms), *others)
    fields.setdefault("is_unordered", _always)
    return Operator(name, lower, size, overloads, (f"{name}_", *aliases), True, True, **fields)


SCATTER_FORMS = (".src", ".value", ".reduce", ".value_reduce")
PADS = [f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3)]

OPERATORS = {
    operator.name: operator
    for operator in (
        Operator(
            "gather", select.gather, select.gather_bytes, ("gather", "gather.out"), ("take_along_dim",), indexed=True
        ),
        Operator(
            "index_select",
            select.index_select,
            select.index_select_bytes,
            ("index_select", "index_select.out"),
            ("embedding",),
            indexed=True,
        ),
        Operator(
            "index",
            advanced.index,
            advanced.index_bytes,
            ("index.Tensor", "index.Tensor_out"),
            indexed=True,
            needs_adapting=advanced.index_needs_adapting,
            adapt=advanced.index_arguments,
            replanning=advanced.replanning,
        ),
        Operator("take", advanced.take, advanced.take_bytes, ("take", "take.out"), indexed=True),
        Operator("masked_select", masked.masked_select, masked.masked_bytes, ("masked_select",)),
        _updating(
            "masked_scatter",
            masked.masked_scatter,
            masked.masked_bytes,
            needs_adapting=masked.masked_scatter_needs_adapting,
            adapt=masked.masked_scatter_arguments,
            refuses_overlap=False,
            is_unordered=_never,
        ),
        _updating(
            "index_add",
            slices.index_add,
            slices.index_add_bytes,
            "index_add.out",
            stays_in_python=slices.has_alpha,
            discount=scatter.sum_discount,
        ),
        _updating(
            "index_reduce",
            slices.index_reduce,
            slices.slices_bytes,
            "index_reduce.out",
            discount=scatter.discount,
            above_autograd=("index_reduce", "index_reduce_"),
            has_inexact_gradient=scatter.may_overflow_its_counts,
        ),
        _updating("index_copy", slices.index_copy, slices.slices_bytes, "index_copy.out"),
        _updating(
            "index_fill",
            slices.index_fill,
            slices.index_fill_bytes,
            forms=(".int_Scalar", ".int_Tensor"),
            needs_adapting=slices.index_fill_needs_adapting,
            adapt=slices.index_fill_arguments,
            stays_in_python=scatter.sends_number,
            is_unordered=_never,
        ),
        _updating(
            "scatter",
            scatter.scatter,
            scatter.scatter_bytes,
            *(f"scatter{form}_out" for form in SCATTER_FORMS),
            forms=SCATTER_FORMS,
            is_unordered=scatter.is_unordered,
            discount=scatter.discount,
            stays_in_python=scatter.sends_number,
        ),
        _updating(
            "scatter_add",
            scatter.scatter_add,
            scatter.scatter_add_bytes,
            "scatter_add.out",
            aliases=("gather_backward",),
            discount=scatter.sum_discount,
        ),
        _updating(
            "scatter_reduce",
            scatter.scatter_reduce,
            scatter.scatter_bytes,
            "scatter_reduce.two_out",
            forms=(".two",),
            discount=scatter.discount,
            above_autograd=("scatter_reduce.two", "scatter_reduce_.two"),
            has_inexact_gradient=scatter.may_overflow_its_counts,
        ),
        Operator(
            "index_put",
            put.index_put,
            put.index_put_bytes,
            ("index_put", "_index_put_impl_"),
            aliases=("index_put_",),
            updates_first=True,
            indexed=True,
            needs_adapting=put.index_put_needs_adapting,
            adapt=put.index_put_arguments,
            translate=put.index_put_overload,
            must_repeat=put.accumulates,
            discount=put.index_put_discount,
            is_unordered=_always,
        ),
        _updating(
            "put",
            put.put,
            put.put_bytes,
            needs_adapting=put.put_needs_adapting,
            adapt=put.put_arguments,
            discount=scatter.sum_discount,
        ),
        Operator(
            "embedding_dense_backward",
            put.embedding_backward,
            put.embedding_backward_bytes,
            ("embedding_dense_backward",),
            indexed=True,
            needs_adapting=put.embedding_backward_needs_adapting,
            adapt=put.embedding_backward_arguments,
            must_repeat=_always,
            is_unordered=_always,
        ),
        Operator("repeat", repeat.repeat, repeat.repeat_bytes, ("repeat",), ("tile",)),
        Operator(
            "repeat_interleave",
            repeat.run_ids,
            repeat.run_ids_bytes,
            ("repeat_interleave.Tensor",),
            indexed=True,
            needs_adapting=_always,
            adapt=repeat.run_ids_arguments,
        ),
        Operator(
            "cat",
            concat.cat,
            concat.cat_bytes,
            ("cat", "cat.out"),
            ("stack", "vstack", "hstack", "dstack", "column_stack"),
            summarize=concat.summarized,
            input_count=concat.input_count,
            stays_in_python=concat.is_irregular,
            discount=concat.discount,
        ),
        Operator("flip", reorder.flip, copy.first_bytes, ("flip",), ("rot90",)),
        Operator(
            "roll",
            reorder.roll,
            copy.first_bytes,
            ("roll",),
            needs_adapting=reorder.roll_needs_adapting,
            adapt=reorder.roll_arguments,
        ),
        Operator("pixel_shuffle", reorder.pixel_shuffle, copy.first_bytes, ("pixel_shuffle",)),
        Operator("pixel_unshuffle", reorder.pixel_unshuffle, copy.first_bytes, ("pixel_unshuffle",)),
        Operator(
            "channel_shuffle",
            reorder.channel_shuffle,
            copy.first_bytes,
            ("channel_shuffle",),
            refusal=reorder.channel_shuffle_refusal,
        ),
        Operator(
            "pad",
            pad.pad,
            pad.pad_bytes,
            ("constant_pad_nd", "_pad_circular", *(name + form for name in PADS for form in ("", ".out"))),
            translate=pad.pad_overload,
            stays_in_python=pad.is_circular,
            above_autograd=("_pad_circular",),
            is_composite=True,
            has_inexact_gradient=pad.rounds_each_axis,
        ),
        Operator(
            "pad_backward",
            pad.pad_backward,
            pad.pad_backward_bytes,
            tuple(f"{name}_backward{form}" for name in PADS for form in ("", ".grad_input")),
            needs_adapting=pad.pad_backward_needs_adapting,
            adapt=pad.pad_backward_arguments,
            translate=pad.pad_backward_overload,
            is_unordered=_always,
        ),
        Operator(
            "clone", copy.clone, copy.first_bytes, ("clone",), ("contiguous", "reshape"), refusal=copy.clone_refusal
        ),
        Operator(
            "copy_", copy.copy, copy.first_bytes, ("copy_",), updates_first=True, refusal=copy.copy_refusal, opt_in=True
        ),
    )
}

BY_OVERLOAD = {overload: operator for operator in OPERATORS.values() for overload in operator.overloads}

# The steps of `gather_reduce`. PyTorch has no such operators, so they are neither routed nor replaced.
SORT = Operator("gather_reduce_sort", contract.sort, lambda *_: inf, ("sort",), indexed=True)
CONTRACT = Operator("gather_reduce", contract.contract, lambda *_: inf, ("contract",), indexed=True)

# By a back end. The others' arguments are not PyTorch's by then, or their results cannot be made beforehand.
REPLACEABLE = OPERATORS.keys() - {"index", "masked_select", "repeat_interleave", "pad_backward", "copy_"}
