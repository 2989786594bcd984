"""Which derivative a direct call has."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from restride.dispatch import gradients, padding_gradients, reduction_gradients
from restride.dispatch.gradients import Rule

RULES = {
    **gradients.RULES,
    "sparse_gather": Rule(partial(gradients.gather, sparse=True)),
    "repeat_interleave": gradients.UNDEFINED,
    "pad": padding_gradients.PAD,
    "pad_backward": padding_gradients.FOLD,
}


def rule_of(name: str, args: Sequence[Any]) -> Rule:
    if name in ("index_reduce", "scatter_reduce"):
        return reduction_gradients.rule_for(args[4])
    return gradients.UNDEFINED if name == "scatter" and len(args) > 4 else RULES[name]
