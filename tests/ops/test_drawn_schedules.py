"""Each schedule, forced by its entry in the catalogue, on drawn layouts and ids; and faults for the draws to find."""

from dataclasses import replace
from functools import partial

import pytest
import test_drawn_moves
import test_drawn_updates
import test_gather_reduce
import torch
from catalogue import CATALOGUE, FUSED, QUEUED
from drawing import SEEDS, Draw, drawn_cases
from harness import DEVICE, forget_plans, is_forced, logged, profile
from hypothesis import assume

from restride import schedules
from restride.codegen import emitter
from restride.ir import simplify
from restride.runtime.launcher import Launcher


def check(entry, draw):
    """The steps that ran."""
    arguments = entry.build(
        lambda *shape, dtype=torch.float32: draw.tensor(shape, dtype, writable=entry.in_place),
        lambda bound, *shape, dtype=torch.int64: draw.ids(bound, shape, dtype),
    )
    assume(entry.operator != "clone" or not arguments[0].is_contiguous())  # which is PyTorch's to copy
    if entry.operator == "gather_reduce":
        with profile(**entry.limits):
            return test_gather_reduce.check(*arguments)
    with logged() as lines:
        entry.check(arguments)
    return set(lines[-1].partition(": ")[2].split("+"))


@pytest.mark.profiles
@pytest.mark.sampled(8)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CATALOGUE | FUSED)
def test_drawn_layouts(name, seed):
    entry = (CATALOGUE | FUSED)[name]
    steps = drawn_cases(partial(check, entry), 4, f"{name} {seed}")
    assert set(entry.schedule.split("+")) in steps or is_forced()


def losing_a_stride_at_rank_4(patch, sort=simplify._sort):
    def lossy(node):
        node = sort(node)
        return replace(node, source=node.source.strided((0, *node.source.strides[1:]))) if node.rank > 3 else node

    patch.setattr(simplify, "_sort", lossy)


def one_program_short(patch, launch_of=emitter.launch_of):
    def short(*args):
        launch = launch_of(*args)
        return launch._replace(programs=launch.programs - 1) if launch.programs > 1 else launch

    patch.setattr(emitter, "launch_of", short)


def writing_a_byte_too_many(patch, run=Launcher.__call__):
    def overrun(self, *args):
        result = run(self, *args)
        past = result.storage_offset() * result.itemsize + result.nbytes
        result.untyped_storage()[past] = 0
        return result

    patch.setattr(Launcher, "__call__", overrun)


def ignoring_deterministic_mode(patch, make_plan=schedules.make_plan):
    patch.setattr(Draw, "limits", [QUEUED])  # the interpreter keeps the order of other stores
    patch.setattr(schedules, "make_plan", lambda nodes, backend, *_: make_plan(nodes, backend, False))


MOVES, UPDATES = test_drawn_moves, test_drawn_updates


@pytest.mark.skipif(DEVICE != "cpu", reason="a planted fault may end the process's GPU context")
@pytest.mark.parametrize(
    ("plant", "check"),
    [
        (losing_a_stride_at_rank_4, partial(MOVES.check, MOVES.clone)),
        (one_program_short, partial(MOVES.check, MOVES.gather)),
        (writing_a_byte_too_many, partial(MOVES.check, MOVES.index_select)),
        (ignoring_deterministic_mode, partial(UPDATES.check, "scatter")),
    ],
)
def test_a_planted_fault_is_found(plant, check, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        drawn_cases(check, 200, 0, shrinks=False)
    forget_plans()
