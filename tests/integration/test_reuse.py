"""A call of the same shapes that differs in anything else must run what it would have run as the first call."""

import contextlib
from itertools import pairwise
from unittest import mock

import pytest
import torch
from catalogue import CATALOGUE
from harness import LAYOUTS, WRITABLE, forget_plans, profile
from torch.utils._pytree import tree_map_only

import restride
from restride.bench.measure import determinism
from restride.runtime import loader
from restride.runtime.launcher import Launcher


def changing(wanted, change):
    return lambda arguments: tree_map_only(torch.Tensor, lambda one: change(one) if wanted(one) else one, arguments)


def is_index(tensor):
    return tensor.dtype == torch.int64


CHANGES = [changing(torch.is_floating_point, LAYOUTS[name]) for name in WRITABLE]
CHANGES += [changing(is_index, arrange) for arrange in LAYOUTS.values()]
CHANGES += [changing(is_index, torch.Tensor.int), changing(torch.is_floating_point, torch.Tensor.half)]


@contextlib.contextmanager
def deterministic():
    with determinism(True, fills=True), restride.use(min_bytes=0):
        yield


def launches(entry, arguments, setting):
    """All that would be launched, without compiling it."""
    found = []

    def note(launcher, tensors, *_):
        found.append((launcher.job, launcher.deterministic, launcher.backend.name))
        return tensors[0]

    with (
        mock.patch.object(loader, "loaded", lambda *_: []),
        mock.patch.object(Launcher, "__call__", note),
        mock.patch("restride.runtime.fast_path.served"),
        setting(),
        contextlib.suppress(RuntimeError, IndexError),  # not every operator takes int32 ids
    ):
        entry.function(*arguments)
    return found


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", [name for name, entry in CATALOGUE.items() if entry.operator != "repeat_interleave"])
def test_no_call_gets_anothers_plan(name):
    entry, plain = CATALOGUE[name], lambda: restride.use(min_bytes=0)
    arguments = entry.arguments()
    calls = [(change(arguments), plain) for change in CHANGES]
    calls += [(arguments, deterministic), (arguments, lambda: restride.use(min_bytes=0, backend="kunlunxin"))]
    with profile(**entry.limits):
        alone = [forget_plans() or launches(entry, *call) for call in calls]
        forget_plans()
        assert [launches(entry, *call) for call in calls * 2] == alone * 2
    assert alone[0] and sum(one != other for one, other in pairwise(alone)) >= 2
