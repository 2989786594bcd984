"""The functions over groups, against PyTorch's own on each group by itself."""

import math
from functools import partial

import pytest
import torch
from harness import CALLS, DEVICE, LAYOUTS, assert_sum, exact, ids, profile, rand, served

import restride

pytestmark = pytest.mark.profiles
OF_ENTRIES = {"softmax": torch.softmax, "log_softmax": torch.log_softmax}
OF_GROUPS = {
    "logsumexp": lambda rows: rows.logsumexp(0),
    "std": lambda rows: rows.std(0) if len(rows) > 1 else rows[:0].sum(0),
    "max": lambda rows: rows.max(0).values if len(rows) else rows.sum(0),
    "min": lambda rows: rows.min(0).values if len(rows) else rows.sum(0),
}
NAMES = [*OF_ENTRIES, *OF_GROUPS]


def one_by_one(name, x, index, dim, size):
    rows, members = x.movedim(dim, 0), [(index == group).nonzero()[:, 0] for group in range(size)]
    if name in OF_GROUPS:
        return torch.stack([OF_GROUPS[name](rows[own]) for own in members]).movedim(0, dim)
    return torch.cat([OF_ENTRIES[name](rows[own], 0) for own in members])[torch.cat(members).argsort()].movedim(0, dim)


def ours(name, *arguments):
    result = getattr(restride, f"scatter_{name}")(*arguments)
    return result[0] if isinstance(result, tuple) else result


def check(name, x, index, dim, size, given=None, gradient=True):
    leaf = exact(x).requires_grad_()
    want = one_by_one(name, leaf, index.cpu(), dim, size)
    grad = rand(*want.shape, dtype=x.dtype)
    for _ in range(CALLS):
        with served():
            got = ours(name, x.requires_grad_(gradient), index if given is None else given, dim, size)
            slopes = torch.autograd.grad(got, x, grad) if gradient else ()
        assert got.dtype == x.dtype
        assert_sum(got.detach(), want.detach())
        for slope in slopes:  # a softmax's is made from its rounded result
            [true] = torch.autograd.grad(want, leaf, exact(grad), retain_graph=True)
            torch.testing.assert_close(
                exact(slope), true, rtol=0, atol=16 * torch.finfo(x.dtype).eps * (1 + true.abs().max())
            )


@pytest.mark.parametrize("name", NAMES)
def test_with_empty_groups_and_one_of_one_entry(name):
    index = ids(3, 20) * 2
    index[7] = 5
    check(name, rand(20, 4), index, 0, 7)


@pytest.mark.sampled(12)
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "expanded"])
@pytest.mark.parametrize(("shape", "dim"), [((14,), 0), ((14, 2, 8), 0), ((3, 14, 5), 1), ((6, 14), -1)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", NAMES)
def test_types_axes_and_layouts(name, dtype, shape, dim, layout):
    index = ids(3, 14, dtype=torch.int32)
    check(name, LAYOUTS[layout](rand(*shape, dtype=dtype)), index, dim, 3, restride.Segments(index, 3))


@pytest.mark.parametrize("name", ["softmax", "std", "max"])
def test_one_group_that_holds_everything(name):
    with profile(chunk_length=4):
        check(name, rand(70, 2), ids(1, 70), 0, 1)


@pytest.mark.parametrize("name", NAMES)
def test_infinities_nan_and_huge_values(name):
    inf, nan = math.inf, math.nan
    groups = [
        [-inf, 0, 1],
        [-inf, -inf, -inf],
        [inf, 1, 2],
        [inf, inf, -inf],
        [1, nan, inf],
        [3e18, 3e18, -3e18],
        [-1e4, -1e4, -1e4 - 1],
    ]
    x = torch.tensor(groups, device=DEVICE).T.flatten()
    index = torch.arange(len(groups), device=DEVICE).repeat(3)
    with served():
        got = ours(name, x, index, 0, len(groups))
    torch.testing.assert_close(
        exact(got), one_by_one(name, exact(x), index.cpu(), 0, len(groups)), rtol=1e-3, atol=1e-6, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8, torch.int64])
def test_positions_are_of_the_first_of_equals(dtype):
    lowest = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    x, index = (
        torch.tensor([1, 7, lowest, 7, 1], dtype=dtype, device=DEVICE),
        torch.tensor([0, 0, 2, 0, 0], device=DEVICE),
    )
    with served():
        results = restride.scatter_max(x, index), restride.scatter_min(x, index, size=4)
    assert [[one.tolist() for one in pair] for pair in results] == [
        [[7, 0, lowest], [1, 5, 2]],
        [[1, 0, lowest, 0], [0, 5, 2, 5]],
    ]


@pytest.mark.parametrize("name", ["softmax", "max"])
def test_an_index_for_each_fiber(name):
    x, index = rand(3, 9, 2), ids(4, 3, 9, 1)
    want = torch.stack([one_by_one(name, *pair, 0, 4) for pair in zip(exact(x), index[..., 0].cpu(), strict=True)])
    with served():
        assert_sum(ours(name, x, index, 1, 4), want)


@pytest.mark.own_profile
@pytest.mark.parametrize("name", NAMES)
def test_second_derivatives_and_forward_mode(name):
    x, index = rand(7, 2, dtype=torch.float64).requires_grad_(), torch.tensor([0, 2, 0, 2, 2, 0, 3], device=DEVICE)
    segments = restride.Segments(index, 5)

    def function(x):
        return ours(name, x, segments, 0, 5).clamp(min=-99)

    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True, nondet_tol=1e-12)
    batch = rand(3, 7, 2)
    torch.testing.assert_close(torch.vmap(function)(batch), torch.stack(list(map(function, batch))))


@pytest.mark.own_profile
@pytest.mark.parametrize(("name", "size"), [("softmax", 4), ("std", 4), ("max", 4), ("log_softmax", None)])
def test_in_a_compiled_graph(name, size, scalars_in_graphs):
    x, index = rand(9, 4).requires_grad_(), ids(3, 9)
    function = partial(ours, name)
    with served():
        got = torch.compile(
            function, fullgraph=True, dynamic=True, backend="aot_eager" if DEVICE == "cpu" else "inductor"
        )(x, index, 0, size)
        [slope] = torch.autograd.grad(got.square().sum(), x)
    want = function(x, index, 0, size)
    torch.testing.assert_close([got, slope], [want, *torch.autograd.grad(want.square().sum(), x)])


@pytest.mark.own_profile
@pytest.mark.parametrize("name", NAMES)
def test_without_entries_and_without_kernels(name, monkeypatch):
    for x, size in ((rand(0, 3), 2), (rand(0, 3), 0), (rand(4, 0), 2)):
        index = ids(2, len(x))
        assert ours(name, x.requires_grad_(), index, 0, size).shape == (
            (len(x) if name in OF_ENTRIES else size),
            x.shape[1],
        )
    monkeypatch.setenv("RESTRIDE_DISABLE", "1")
    x, index = rand(9, 2), ids(3, 9)
    assert_sum(ours(name, x, index, 0, 4), one_by_one(name, exact(x), index.cpu(), 0, 4))


@pytest.mark.own_profile
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: (ids(3, 4), ids(3, 4)), TypeError, "'x' must be real floats"),
        (lambda: (rand(4), rand(4)), TypeError, "'index' must be int32 or int64"),
        (lambda: (rand(4, 2), ids(3, 5)), ValueError, r"shape \[4\].* not \[5\]"),
        (lambda: (rand(4), ids(3, 4), 1), IndexError, "'dim' is 1"),
        (lambda: (rand(4), ids(3, 4), 0, -1), ValueError, "'size' must be from 0"),
        (lambda: (rand(4), restride.Segments(ids(3, 4), 3), 0, 5), ValueError, "Segments of size 3"),
        (lambda: (rand(4), ids(1, 4) + 3, 0, 3), IndexError, r"index 3 at position \[0\]"),
    ],
)
def test_errors_name_their_cause(arguments, error, message):
    with restride.use(check="raise"), pytest.raises(error, match=message):
        restride.scatter_softmax(*arguments())
