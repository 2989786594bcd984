"""The fast path serves shapes that it has never seen, by every way in, and launches what Python would."""

import contextlib
import os
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from catalogue import CATALOGUE, FUSED
from fusing import Fused
from harness import DEVICE, LAYOUTS, WRITABLE, assert_same, forget_plans, ids, needs_geometric, outcome, profile, rand
from stand_in_driver import driving
from test_fast_path import asked
from torch.utils._pytree import tree_leaves

import restride
from restride.bench import networks
from restride.integrations import serving
from restride.integrations.twins import twin
from restride.runtime import fast_path, launcher
from restride.runtime.call import Call


@pytest.fixture(autouse=True)
def driver():
    with driving() as stand_in:
        yield stand_in


def whole(*shape):
    return rand(*shape).mul(4).round()


def with_gradient(function, x):
    result = function(leaf := x.detach().requires_grad_())
    return torch.cat([result.detach().flatten(), torch.autograd.grad(result, leaf, result.detach())[0].flatten()])


def unfused(x, source, target):
    return x.new_zeros(x.shape).index_add(0, target, x[source])


# Each takes torch or restride, and a size.
CALLS = {
    "index_select": lambda m, n: m.index_select(whole(n, 8), 0, ids(n, n + 4)),
    "out": lambda m, n: m.index_select(whole(n, 8), 0, ids(n, n + 4), out=whole(n + 4, 8)),
    "index_add": lambda m, n: m.index_add(whole(n, 8), 0, ids(n, n + 4), whole(n + 4, 8), alpha=2),
    "masked_select": lambda m, n: m.masked_select(whole(n), whole(n) > 0),
    "roll": lambda m, n: m.roll(whole(n, 8), [n // 4], [0]),
    "ragged_cat": lambda m, n: m.cat([whole(3, 2 * k + 1) for k in range(2 + n % 7)], 1),
    "long_cat": lambda m, n: m.vstack([whole(k % 3, 5) for k in range(n)]),
    "transposed_cat": lambda m, n: m.cat([whole(3, k % 4, 2).permute(2, 1, 0) for k in range(1, n)], 1),
    "mixed_cat": lambda m, n: m.cat([whole(n, 8), whole(n + 4, 8).half()]),
}
SIZES = (20, 24, 36, 44)


def in_turn(call, ours, setting=contextlib.nullcontext):
    """What reaches Python at each size after the first, and how many launches Python and the fast path make there."""
    found = []
    for size in SIZES:
        want = torch.manual_seed(size) and call(torch, size)
        torch.manual_seed(size)
        by_python, in_all = launcher.launch_count, fast_path.launch_count()
        with setting(), asked() as overloads:
            got = call(ours, size)
        assert torch.equal(got, want) and got.stride() == want.stride()
        found.append((overloads, launcher.launch_count - by_python, fast_path.launch_count() - in_all))
    assert all(by_python == 0 < in_all for _, by_python, in_all in found[1:]), found
    return [overload for overloads, *_ in found[1:] for overload in overloads]


@pytest.mark.parametrize("name", CALLS)
def test_the_drop_in(name):
    assert not in_turn(CALLS[name], torch, lambda: restride.use(min_bytes=0))


@pytest.mark.parametrize("name", CALLS)
def test_a_direct_call(name):
    assert not in_turn(CALLS[name], restride)


def test_an_embedding_whose_table_changes_its_size():
    def call(_, n):
        index = ids(n, n + 4)
        return with_gradient(lambda table: F.embedding(index, table), whole(n, 8))

    assert not in_turn(call, torch, lambda: restride.use(min_bytes=0, include=["embedding_dense_backward"]))


def test_a_direct_calls_backward_pass():
    in_turn(lambda m, n: with_gradient(lambda x: m.index_select(x, 0, ids(n, n + 4)), whole(n, 8)), restride)


def test_a_call_that_python_has_to_adapt():
    in_turn(lambda m, n: m.put(whole(n), ids(n, n, 2), whole(2 * n), True), torch, lambda: restride.use(min_bytes=0))


@pytest.mark.parametrize("keeps", [False, True])
def test_gather_reduce_and_segments_in_both_passes(keeps):
    def call(m, n):
        ends = [ids(n, n + 4) for _ in range(2)]
        given = [restride.Segments(one, n) for one in ends] if keeps and m is restride else ends
        fused = (lambda x: restride.gather_reduce(x, *given, n)) if m is restride else (lambda x: unfused(x, *ends))
        return with_gradient(fused, whole(n, 8))

    assert not in_turn(call, restride)


def test_a_fused_graph_in_both_passes():
    compiled = Fused(unfused, dynamic=True)

    def call(m, n):
        ends, layer = [ids(n, n + 4) for _ in range(2)], compiled if m is restride else unfused
        return with_gradient(lambda x: layer(x, *ends), whole(n, 8))

    call(restride, 12)  # a graph's first run is under a mode that checks custom operators
    assert not in_turn(call, restride)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the library's own
def test_a_fused_layer_in_both_passes():
    needs_geometric()
    layer, setting = networks.geometric().SimpleConv(), partial(restride.use, min_bytes=0)

    def call(_, n):
        edges = ids(n, 2, n + 4)
        return with_gradient(lambda x: layer(x, edges), whole(n, 8))

    with setting():
        call(restride, 12)  # which is traced for its own sizes
    assert not in_turn(call, restride, setting)


def test_a_call_is_handed_back_at_any_new_size_and_served_from_the_threshold_on():
    with restride.use(min_bytes=400), restride.record() as calls, asked() as overloads:
        for length in (*range(2, 100), 101, 103, 99):
            rand(length).flip(0)
        for count in range(2, 50):
            torch.cat([rand(1), *rand(count, 1).half()][:: -1 if count % 2 else 1][:count])
    assert (calls["flip"].handed_back, calls["flip"].served) == ({"below min_bytes": 99}, 2)
    assert overloads.count("flip") == 2 and overloads.count("cat") <= 3


def test_a_16_bit_sum_is_not_handed_back_because_a_like_call_was():
    with restride.use(min_bytes=2**40), restride.record() as calls, asked() as overloads:
        for size in (36, 44, 52, 60):  # which take one schedule on a GPU too
            for step in (4, 2):  # two windows overlap, and then four
                torch.ops.aten.unfold_backward(rand(size, 8).half(), [(size - 1) * step + 8], 0, 8, step)
            for dtype in (torch.float32, torch.float16):
                grad, index = rand(size, 4, dtype=dtype), ids(5, size)
                torch.ops.aten._embedding_bag_dense_backward(
                    grad, index, index, index + 1, ids(5, size, 4), 5, False, 2, None
                )
    for name in ("unfold_backward", "embedding_bag_backward"):
        assert (calls[name].handed_back, calls[name].served) == ({"below min_bytes": 4}, 4)
    assert overloads.count("unfold_backward") == overloads.count("_embedding_bag_dense_backward") == 2


def test_a_derivative_of_ours_is_not_skipped_because_a_shorter_call_needed_none():
    def mean(length):
        source = torch.ones(length, dtype=torch.float16, device=DEVICE, requires_grad=True)
        return type(source.new_zeros(1).scatter_reduce(0, ids(1, length), source, "mean").grad_fn).__name__

    with restride.use(), mock.patch.object(Call, "run", lambda call: call.tensors[0] + 0):
        assert ["Counted" in mean(length) for length in (10, 20, 70_000, 30)] == [False, False, True, False]


def test_a_size_that_needs_adapting_is_not_served_by_the_answer_for_one_that_did_not():
    with restride.use(min_bytes=0):
        for x in (rand(4, 6), rand(4, 9)[:, :6], rand(6, 4).T):
            assert_same(x.roll(2).cpu(), x.cpu().contiguous().flatten()[torch.arange(-2, 22)].view(4, 6))


def test_a_direct_call_in_place_tells_autograd_and_is_seen_by_a_mode():
    base, index, source = rand(4, 4), ids(4, 4), rand(4, 4)
    for version in range(1, 4):
        assert restride.index_add_(base, 0, index, source)._version == version
    assert restride.index_add_(base, 0, index, source.requires_grad_()).grad_fn is not None
    assert restride.explain(restride.index_add_, rand(4, 4), 0, index, rand(4, 4)).startswith("index_add: ")


def test_the_threshold_is_pythons_own_only_where_python_has_to_serve():
    x, index = rand(64, 4), ids(64, 64)
    with profile(min_bytes=64, min_python_bytes=2**30), restride.use(), restride.record() as calls:
        x.index_add(0, index, x), x.index_add(0, index, x, alpha=0.3)
        with mock.patch.object(fast_path, "launches_for", lambda _: False):
            x.flip(0), x.index_put((index,), x, accumulate=True)  # whose bits may not depend on the fast path
    assert [calls[name].served for name in ("index_add", "flip", "index_put")] == [1, 0, 1]


def resized(entry, chance, choices):
    """The entry's arguments, in which each length has become another, the same one wherever it occurs."""
    lengths = {}

    def tensor(*shape, dtype=torch.float32):
        for n in shape:
            lengths.setdefault(n, chance.choice([n, n + 16, n + chance.randrange(9), 2 * n][:choices]))
        return torch.zeros([lengths[n] for n in shape], dtype=dtype)

    return entry.build(tensor, lambda _, *shape, dtype=torch.int64: tensor(*shape, dtype=dtype))


@pytest.mark.skipif(DEVICE != "cpu", reason="only the stand-in for the driver shows what was launched")
def test_the_fast_path_launches_what_python_would_at_drawn_sizes(driver, monkeypatch):
    jobs, compared = [], set()

    def noted(call):
        jobs.append(call.launcher.job)
        return call._reserved[0][0]

    def called(entry, arguments, may_skip):
        jobs.clear(), driver.launched.clear()
        with mock.patch.object(serving, "may_skip_python", lambda _: may_skip), restride.use(min_bytes=0):
            return entry.function(*arguments)

    monkeypatch.setattr(driver, "runs", False)
    monkeypatch.setattr(Call, "run", noted)
    # A mask's count and a repeat's are read from memory that no kernel has written here.
    entries = {name: entry for name, entry in (CATALOGUE | FUSED).items() if not entry.schedule.endswith("compact")}
    for name, entry in entries.items():
        chance = random.Random(0)
        torch.use_deterministic_algorithms(entry.deterministic)
        with profile(**entry.limits):
            for attempt in range(8):
                with contextlib.suppress(RuntimeError, ValueError, IndexError):  # other sizes may make it invalid
                    got = called(entry, arguments := resized(entry, chance, 1 + attempt // 2), True)
                    if launched := list(driver.launched) * (not jobs):
                        with python_only():
                            want = called(entry, arguments, False)
                        assert_same_launches(launched, jobs, got, want)
                        compared.add(name)
    assert len(compared) > 0.9 * len(entries), entries.keys() - compared
    forget_plans()


@contextlib.contextmanager
def python_only():
    """Under a seed that the fast path has no answers for."""
    with mock.patch.object(fast_path, "_seed", lambda _: 2**62):
        yield


def assert_same_launches(launched, jobs, got, want):
    """Addresses differ, but not the distances between two in one buffer."""
    launches = [(number, launch) for number, job in enumerate(jobs) for launch in job.launches]
    for one, other in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert (one.shape, one.stride(), one.dtype) == (other.shape, other.stride(), other.dtype)
    starts = {}
    for (kernel, programs, values), (number, launch) in zip(launched, launches, strict=True):
        pointers, scalars = values[: len(launch.pointers)], tuple(values[len(launch.pointers) :])
        assert (kernel, programs, scalars) == (launch.kernel, launch.programs, launch.scalars)
        for address, (slot, offset) in zip(pointers, launch.pointers, strict=True):
            assert starts.setdefault((number, slot), address - offset) == address - offset


def drawn_call(chance):
    """A name and arguments, which are small, in any layout, and often wrong."""

    def shape():
        return [chance.choice([0, 1, 2, 2, 3, 3, 4, 4]) for _ in range(2)]

    def near(lengths):
        return [length + (chance.random() < 0.05) for length in lengths]

    def tensor(lengths):
        return LAYOUTS[chance.choice([*["contiguous"] * 6, *WRITABLE])](whole(*lengths))

    x, dim, count = tensor(own := shape()), chance.choice([0, 1, 1, -1, 2]), chance.randrange(5)
    sent = [count if axis == dim % 2 else length for axis, length in enumerate(own)]
    few, amounts = ids(1, count), [chance.randrange(-1, 3) for _ in range(2)]
    calls = {
        "index_select": lambda: (x, dim, few),
        "gather": lambda: (x, dim, ids(1, *near(sent))),
        "index_add": lambda: (x, dim, few, tensor(near(sent))),
        "index_fill": lambda: (x, dim, few, chance.randrange(2)),
        "scatter_add": lambda: (x, dim, ids(1, *near(sent)), tensor(sent)),
        "put": lambda: (x, ids(1, *near(sent)), tensor(chance.choice([sent, sent[::-1]])), True),
        "index": lambda: (x, [whole(*near(own[: chance.choice([1, 2])])) > 0]),
        "masked_scatter": lambda: (x, whole(*near(own)) > 0, tensor([6, 5])),
        "roll": lambda: (x, amounts[:1], chance.choice([[], [dim]])),
        "repeat": lambda: (x, amounts),
        "pad": lambda: (x, amounts, chance.choice(["constant", "reflect"])),
        "cat": lambda: ([tensor(near(one)) for one in (own, sent) * chance.choice([1, 2, 5])], dim),
    }
    return (name := chance.choice(list(calls))), calls[name]()


def test_no_answer_serves_a_call_that_it_does_not_hold_for():
    chance, by_python, in_all = random.Random(0), launcher.launch_count, fast_path.launch_count()
    for _ in range(int(os.environ.get("SEEDS", "1")) * 800):
        name, arguments = drawn_call(chance)
        if name != "cat" and not arguments[0].numel():
            continue  # an id for an empty axis may end a GPU's context
        want = outcome(twin(name), *arguments)
        with restride.use(min_bytes=0):
            got = outcome(chance.choice([twin(name), getattr(restride, name)]), *arguments)
        if isinstance(want, Exception):
            assert type(got) is type(want), (name, arguments)
        else:
            assert_same(got, want)
    assert fast_path.launch_count() - in_all > 100 + launcher.launch_count - by_python
