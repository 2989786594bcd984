"""A new shape is planned by a recipe, which must give what the planner would."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from catalogue import CATALOGUE
from harness import forget_plans

from restride.backends import detect
from restride.bench import host, inputs
from restride.dispatch import explain
from restride.engine import call, planning
from restride.errors import BadIndex, Invalid, Unsupported
from restride.ir.symbols import largest, recipe_of, settled
from restride.kernels import emitter


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a + b, (a * 2 - b, -a // b), 7 % b, a / b, a**2 & b | 1, 1 << b >> a, abs(a - b), a.bit_length()),
        lambda a, b: (max(a, b), largest(a, b, 3), a * 0, 1 * b + 0, a and b),
        lambda a, b: ("abcdefghij"[a], len(range(b)), float(a), f"{b}"),
        lambda a, b: (a in {2, 3}, len({a, b}), {1: 5}.get(b), (a, 1) < (b, 2), a + b if a == 3 else a != b),
        lambda a, b: (settled((a, (b,))), a == "3"),
    ],
)
def test_a_recipe_gives_what_its_function_does_or_nothing(function):
    pairs = [(a, b) for a in range(6) for b in range(1, 6)]
    for traced in pairs:
        recipe = recipe_of(lambda numbers: function(*numbers), traced)
        assert recipe(*traced) == function(*traced)
        assert all(recipe(*pair) in (None, function(*pair)) for pair in pairs)


def test_a_recipe_holds_until_a_branch_goes_the_other_way():
    recipe = recipe_of(lambda n: (largest(n[0], n[1]) * 2 if n[0] > 3 else 0,), (5, 9))
    assert [recipe(100, 7), recipe(4, 4), recipe(3, 9)] == [(200,), (8,), None]


@pytest.fixture
def planned(monkeypatch):
    """Plans what a function does with meta tensors, as for a GPU, both ways. Gives the kernels."""
    backend, variants = [None], {}
    monkeypatch.setattr(detect, "for_device", lambda device: backend[0])
    monkeypatch.setattr(call, "is_capturing", lambda device: False)
    monkeypatch.setattr(inputs, "device", lambda: "meta")
    forget_plans()

    def plan(function, args, **limits):
        backend[0], found = variants.setdefault(repr(limits), replace(detect.for_planning(), **limits)), set()

        def both_ways(operator, arguments, out):
            signature = planning.Signature._make(call._describe(operator, arguments, out)[2])
            got = planning.plan(operator, arguments, signature)
            assert got == planning._plan(operator, arguments, signature)
            found.update((bound.kernel, bound.warps, bound.types) for bound in got[1].kernels)
            return call.lower(operator, arguments, out)

        with mock.patch.object(explain, "lower", both_ways), mock.patch.object(explain, "_describe", lambda *_: ()):
            explain.explain(function, *args)
        return found

    yield plan
    forget_plans()


def resizing(draw, choices):
    """Makes meta tensors in which each length has become another, the same one wherever it occurs."""
    lengths = {}

    def tensor(*shape, dtype=torch.float32):
        for n in shape:
            lengths.setdefault(
                n, draw.choice([n, n, n + draw.randrange(9), 2 * n, n * draw.randrange(1, 300)][:choices])
            )
        return torch.empty([lengths[n] for n in shape], dtype=dtype, device="meta")

    return tensor


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_schedule_at_other_sizes(name, planned):
    entry, draw, kernels = CATALOGUE[name], random.Random(0), set()
    torch.use_deterministic_algorithms(entry.deterministic)
    for attempt in range(16):
        tensor = resizing(draw, 1 + attempt // 2)
        try:
            arguments = entry.build(
                tensor, lambda _, *shape, dtype=torch.int64, tensor=tensor: tensor(*shape, dtype=dtype)
            )
            kernels |= planned(entry.function, arguments, **entry.limits)
        except (RuntimeError, ValueError, IndexError, Invalid, Unsupported, BadIndex):
            assert attempt > 1  # only other sizes may make the call invalid
    assert kernels


@pytest.mark.parametrize("name", host.SEQUENCES)
def test_many_sizes_take_few_kernels_and_few_recipes(name, planned):
    sizes = (
        [*range(1, 40), *range(40, 1001, 31)] if name in host.GROWING else random.Random(0).sample(range(1, 8193), 70)
    )
    with mock.patch.object(planning, "recipe_of", wraps=recipe_of) as traced:
        kernels = set().union(*(planned(function, args) for function, *args in map(host.SEQUENCES[name], sizes)))
    assert 1 <= len(kernels) <= 8 and 1 <= traced.call_count <= 8


def test_a_scalar_that_always_changes_is_not_traced_each_time(planned):
    base, index = torch.empty(9, 8, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
    with mock.patch.object(planning, "recipe_of", wraps=recipe_of) as traced:
        for value in range(20):
            planned(torch.index_fill, (base, 0, index, value))
    assert traced.call_count == 1


def test_no_symbol_outlives_its_trace(planned):
    with mock.patch.object(emitter, "emit", wraps=emitter.emit) as emit:
        planned(
            torch.gather, (torch.empty(64, 48, device="meta"), 1, torch.empty(64, 48, dtype=torch.int64, device="meta"))
        )
    assert emit.call_args_list and all(type(one.args[0].tiling.width) is int for one in emit.call_args_list)
