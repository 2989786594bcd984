"""The steps of `gather_reduce` as operators that torch.compile cannot see into. `ops/fused.py` has their arguments."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from restride.backends import detect
from restride.dispatch import routing
from restride.dispatch.invoke import check_aside, runner
from restride.engine.call import Call
from restride.errors import Invalid
from restride.fused import reference
from restride.ops import CONTRACT, SORT, Operator
from restride.ops.fused import runs_length
from restride.runtime import private
from restride.watch import record
from restride.watch.rerun import Rerun

library = private.lasting(torch.library.Library("restride", "FRAGMENT"))
library.define("sort(Tensor index, SymInt[] sizes) -> Tensor")
library.define(
    "contract(Tensor runs, Tensor? far, bool far_is_runs, Tensor[] factors, str rows, int tested, SymInt[] sizes, "
    "ScalarType dtype, str? reduce) -> Tensor"
)


@private.hidden_from_dynamo
def _sort(index: Tensor, sizes: list[int]) -> Tensor:
    # A saved `Segments` may be loaded anywhere.
    if routing.is_disabled() or detect.for_device(index.device) is None:
        with _kept_at_exit():
            return reference.sort(index, sizes)
    return _run(SORT, (index, sizes), reference.sort)


@private.hidden_from_dynamo
def _contract(*args: Any) -> Tensor:
    *_, tested, _, dtype, _ = args
    if routing.is_disabled():
        with _kept_at_exit():
            return reference.contract(*args).to(dtype)
    # Other terms would tie in float64, so those calls have no exact result to be verified by.
    return _run(CONTRACT, args, None if tested else reference.contract)


def _kept_at_exit() -> AbstractContextManager[Any]:
    return private.KeepingTensors() if sys.is_finalizing() else nullcontext()


def _run(operator: Operator, args: tuple[Any, ...], stock: Callable[..., Tensor] | None) -> Tensor:
    try:
        if checked := routing.checks_all():
            check_aside(operator, args, None)
        call = Call.ready(operator, args, None)
    except Invalid as error:
        raise ValueError(f"{operator.name}(): {error}") from None
    run = runner(call, checked)
    if not record.OPEN:
        return run()
    return record.served(call, run, Rerun(partial(_again, operator), stock, args, {}, None) if stock else None)


def _again(operator: Operator, *args: Any) -> Callable[[], Tensor]:
    return lambda: runner(Call.ready(operator, args, None), routing.checks_all())()


def _sort_traced(index: Tensor, sizes: Sequence[int]) -> Tensor:
    return index.new_empty(runs_length(index.shape[0], sizes[0]), dtype=torch.int32)


def _contract_traced(runs: Tensor, *args: Any) -> Tensor:
    *_, sizes, dtype, _ = args
    return runs.new_empty(sizes[1:], dtype=dtype)


library.impl("sort", _sort, "CompositeExplicitAutograd")
library.impl("contract", _contract, "CompositeExplicitAutograd")
torch.library.register_fake("restride::sort", _sort_traced, lib=library)
torch.library.register_fake("restride::contract", _contract_traced, lib=library)
