"""`explain` names what then runs, or why PyTorch gets the call, for drawn calls and thresholds."""

import re
from functools import partial

import pytest
import test_drawn_moves
import torch
from drawing import SEEDS, drawn_cases
from harness import logged, outcome
from test_drawn_updates import Update

import restride

SCATTERS = {
    "index_add": lambda u: (u.line(), u.source()),
    "index_copy": lambda u: (u.line(torch.int64), u.source()),
    "scatter_add": lambda u: (u.full(), u.source()),
    "scatter_reduce": lambda u: (u.full(), u.source(), u.draw.choice(["amax", "mean", "prod"])),
}
# PyTorch's `nonzero`, `cumsum` and `min` copy a strided operand inside their kernels, where `explain` cannot look.
SIZED_BY_PYTORCH = test_drawn_moves.index_by_mask, test_drawn_moves.repeat_interleave


def scatter(draw):
    name, update = draw.choice(list(SCATTERS)), Update(draw, [torch.float32, torch.bfloat16])
    torch.use_deterministic_algorithms(draw.one_in(3))
    return update.operator(name), update.target, update.dim, *SCATTERS[name](update)


def check(kind, draw):
    """Whether a kernel ran."""
    function, *args = kind(draw)
    if isinstance(outcome(function, *args), Exception):
        return False
    options = {"min_bytes": draw.choice([0, 0, 256, 4096]), "include": ["default", "copy_"]}
    with draw.planning(), restride.use(**options):
        explained = re.findall(r"^\w+: .*", restride.explain(function, *args), re.M)
        with logged() as ran:
            function(*args)
    unseen = ("clone", "copy_") if kind in SIZED_BY_PYTORCH else ("clone: pytorch", "copy_: pytorch", "copy_: empty")
    ran, explained = ([line for line in lines if not line.startswith(unseen)] for lines in (ran, explained))
    # PyTorch's own kernel may go on to call other operators.
    last = next((n for n, line in enumerate(explained, 1) if ": pytorch" in line), None)
    assert ran[:last] == explained[:last]
    return bool(ran) and not last


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [*test_drawn_moves.KINDS, scatter], ids=lambda kind: kind.__name__)
def test_explain_names_what_runs(kind, seed):
    assert any(drawn_cases(partial(check, kind), 30 if kind is scatter else 20, f"{kind.__name__} {seed}"))
