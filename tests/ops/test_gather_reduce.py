"""`gather_reduce`: its results and derivatives, against the formula in float64."""

import itertools

import pytest
import torch
from catalogue import BROADCASTS, FUSED, SHORT_CHUNKS, TINY_CACHE, TINY_RADIX, broadcast, edges, fused
from harness import DEVICE, FLOATS, LAYOUTS, assert_same, assert_sum, exact, ids, is_forced, profile, rand, served

import restride
from restride.bench.fused import unfused
from restride.codegen import step
from restride.fused import reference

REDUCTIONS = ("sum", "mean", "amax", "amin")
F64 = torch.float64


def formula(x, source, target, size, weight, reduce, rounded=F64):
    """Extremes are of the `rounded` terms, and tie as those do. They start from NaN, which ties with nothing."""
    terms = x if source is None else x[source]
    terms = terms if weight is None else terms * weight.reshape(weight.shape + (1,) * (x.dim() - weight.dim()))
    index = target.long().view(-1, *[1] * (x.dim() - 1)).expand(terms.shape)
    if reduce in ("amax", "amin"):
        terms = terms + (terms.float().to(rounded) - terms).detach().nan_to_num(0) * (rounded != F64)
    result = terms.new_full((size, *x.shape[1:]), torch.nan).scatter_reduce(0, index, terms, reduce, include_self=False)
    return result.where(torch.zeros_like(result, dtype=torch.bool).scatter(0, index, True), 0)


def check(*arguments, function=restride.gather_reduce):
    """The result and both gradients. Returns the steps that ran."""
    x, weight = arguments[0], arguments[4]
    want = fused(*exact(arguments), function=lambda *own: formula(*own, rounded=x.dtype))
    with served() as lines:
        got = fused(*arguments, function=function)
    for ours, theirs, like in zip(got, want, (x, x, weight), strict=False):
        assert ours.dtype == like.dtype and ours.is_contiguous()
        assert_sum(ours.detach(), theirs.detach())
    return {step for line in lines for step in line.split(": ")[1].split("+")}


def drawn(*spec):
    return edges(*spec)(rand, ids)


@pytest.mark.profiles
@pytest.mark.parametrize("name", FUSED)
def test_each_plan(name):
    entry = FUSED[name]
    with profile(**entry.limits):
        steps = check(*entry.arguments())
    assert steps == set(entry.schedule.split("+")) or is_forced()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("wide", ["counts", "offsets"])
def test_in_64_bits_on_a_grid_of_two(name, wide, monkeypatch):
    monkeypatch.setattr(*((step, "INT32_LIMIT", 0) if wide == "counts" else (step.Step, "wide_offsets", True)))
    with profile(**FUSED[name].limits, max_programs=2):
        check(*FUSED[name].arguments())


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("axes", sorted({axes for _, axes in BROADCASTS}))
def test_with_broadcast_operands(name, axes):
    with profile(**FUSED[name].limits):
        check(*broadcast(FUSED[name], FUSED[name].arguments(), "both", axes))


@pytest.mark.profiles
@pytest.mark.sampled(4)
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", [7, None])
def test_reductions_and_dtypes(reduce, dtype, rows):
    check(*drawn(rows, 30, 11, (2, 8), 1, dtype, reduce))


SHAPES = [(shape, n) for shape in [(), (1,), (20,), (3, 1), (2, 3, 4)] for n in (None, *range(len(shape) + 1))]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("features", "leading"), SHAPES, ids=str)
@pytest.mark.parametrize(("rows", "reduce"), [(5, "sum"), (None, "amax")])
def test_any_trailing_shape_and_each_kind_of_weight(features, leading, rows, reduce):
    check(*drawn(rows, 14, 6, features, leading, torch.float32, reduce))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_layouts(layout, index_type):
    x, source, target, size, weight, reduce = drawn(6, 18, 5, (2, 3, 8), 1)
    change = LAYOUTS[layout]
    check(change(x), change(source.to(index_type)), change(target.to(index_type)), size, change(weight), reduce)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("reduce", ["mean", "amax"])
@pytest.mark.parametrize(
    ("rows", "count", "size", "width"),
    [(3, 0, 4, 2), (0, 0, 0, 2), (3, 0, 0, 2), (3, 5, 4, 0), (1, 5, 4, 2), (3, 5, 1, 2), (3, 1, 4, 2), (1, 1, 1, 1)],
)
def test_empty_and_single_axes(rows, count, size, width, reduce):
    check(rand(rows, width), ids(rows or 1, count), ids(size or 1, count), size, rand(count), reduce)


@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_hubs_on_both_sides(reduce):
    count = 150 if DEVICE == "cpu" else 50_000
    x, source, target, size, weight, _ = drawn(8, count, 9, (4,), 0)
    with profile(**SHORT_CHUNKS):
        steps = check(x, source.where(source > 5, 2), target.where(target > 6, 4), size, weight, reduce)
    assert "partial_reduce" in steps


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_short_floats_accumulate_in_fp32(dtype):
    stall = 2 / torch.finfo(dtype).eps  # adding 1 to it changes nothing
    x, zeros = torch.ones(1, 2, dtype=dtype, device=DEVICE, requires_grad=True), ids(1, 9)
    result = restride.gather_reduce(x, zeros, zeros, 1, torch.tensor([stall, *[1] * 8], dtype=dtype, device=DEVICE))
    result.sum().backward()
    assert result.tolist() == x.grad.tolist() == [[stall + 8] * 2]


@pytest.mark.parametrize("reduce", ["sum", "amin"])
def test_fp32_weights_beside_short_floats(reduce):
    x, source, target, size, weight, _ = drawn(6, 20, 4, (16,), 0)
    check(x.bfloat16(), source, target, size, weight, reduce)


@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_ties_share_the_gradient_as_in_scatter_reduce(reduce):
    arguments = (ids(3, 6, 8) + 1.0, ids(6, 40), ids(5, 40), 7, ids(2, 40) * 2 - 1.0, reduce)
    with served():
        got = fused(*arguments)
    torch.testing.assert_close(got, fused(*arguments, function=unfused))
    assert (got[1] != got[1].round()).any()


def test_an_extreme_of_zero_keeps_its_whole_gradient():
    x = torch.zeros(2, device=DEVICE, requires_grad=True)
    restride.gather_reduce(x, None, ids(1, 2), 1, reduce="amax").backward()
    assert x.grad.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_nan_and_infinity_reach_only_their_own_targets(reduce):
    x = torch.tensor([[torch.nan, 1], [torch.inf, -torch.inf], [2, -3]], device=DEVICE)
    source, target = torch.tensor([[0, 2, 1, 2, 2], [0, 0, 1, 1, 3]], device=DEVICE)
    arguments = (x, source, target, 5, torch.tensor([1, 2, 3, 4, 5.0], device=DEVICE), reduce)
    torch.testing.assert_close(fused(*arguments), fused(*arguments, function=unfused), equal_nan=True)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
@pytest.mark.parametrize("rows", [3, None])
def test_both_modes_to_second_order(reduce, rows):
    x, source, target, size, weight, _ = drawn(rows, 4, 5, (2,), 0, F64)
    inputs = x.requires_grad_(), weight.requires_grad_()

    def function(x, weight):
        return restride.gather_reduce(x, source, target, size, weight, reduce)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_pass_makes_a_row_for_each_edge(reduce):
    x, source, target, size, weight, _ = edges(1000, 100_000, 2000, (4, 64), 1)(
        lambda *shape, **kind: rand(*shape, **kind, device="meta"), lambda *shape: ids(*shape, device="meta")
    )
    sizes = []

    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(getattr(result, "nbytes", 0))
            return result

    with Watcher():
        fused(x, source, target, size, weight, reduce)
    text = restride.explain(fused, x, source, target, size, weight, reduce)
    scratch = [int(line.split()[-3].replace(",", "")) for line in text.splitlines() if line.endswith("of scratch")]
    assert len(scratch) >= 5 and max(*sizes, *scratch) < 100_000 * x[0].nbytes / 10


@pytest.mark.parametrize(("wanted", "kept"), [("x", {"weight"}), ("weight", {"x"}), ("x weight", {"x", "weight"})])
def test_a_sum_keeps_only_what_its_gradients_read(wanted, kept):
    x, source, target, size, weight, _ = drawn(5, 8, 4, (3,), 0)
    named, saved = {"x": x, "weight": weight}, []
    for name in wanted.split():
        named[name].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        restride.gather_reduce(x, source, target, size, weight)
    assert {name for name, tensor in named.items() if any(tensor is one for one in saved)} == kept


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("count", "size"), [(1, 1), (7, 300), (150, 2), (150, 4), (149, 7), (130, 13)])
@pytest.mark.parametrize("limits", [{}, TINY_RADIX], ids=["counted", "radix"])
def test_a_kept_sort_is_pytorchs(count, size, limits):
    index = ids(size, count)
    with profile(**limits), served():
        runs = torch.ops.restride.segments(index, size)
    assert_same(runs, reference.sort(index, [size]))


def test_one_recipe_serves_other_sizes():
    with profile(**TINY_CACHE):
        for rows, count, size in [(20, 41, 5), (21, 45, 6), (22, 50, 3), (9, 12, 30)]:
            check(*drawn(rows, count, size, (40,), 0))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("features", "leading"), [((256,), 0), ((4, 64), 1), ((8, 8), 1), ((47,), 0), ((), 0)], ids=str
)
@pytest.mark.parametrize(("dtype", "reduce"), [(torch.float32, "sum"), (torch.bfloat16, "amax")], ids=str)
def test_a_large_skewed_graph_repeats_bit_for_bit_and_never_waits(features, leading, dtype, reduce):
    x, source, target, size, weight, _ = drawn(40_000, 120_001, 30_000, features, leading, dtype)
    arguments = (x, source.where(source % 3 > 0, 7), target.where(target % 2 > 0, 5), size, weight, reduce)
    inputs, grad = (x.clone().requires_grad_(), weight.clone().requires_grad_()), rand(size, *features, dtype=dtype)

    def step():
        result = restride.gather_reduce(inputs[0], *arguments[1:4], inputs[1], reduce)
        return result, *torch.autograd.grad(result, inputs, grad)

    check(*arguments)
    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [step() for _ in range(10)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, itertools.cycle(first), itertools.chain(*repeats)))


@pytest.mark.gpu
def test_tables_past_2_to_the_31(much_memory):
    x = torch.zeros(2**21 + 3, 1024, dtype=torch.bfloat16, device=DEVICE)
    x[-2:] = torch.tensor([[2], [3]], device=DEVICE)
    source, target = torch.tensor([[-1, -2, -1], [-1, -1, 0]], device=DEVICE).int() % len(x)
    weight = torch.ones(3, device=DEVICE, requires_grad=True)
    with served():
        result = restride.gather_reduce(x.requires_grad_(), source, target, len(x), weight)
        of_x, of_weight = torch.autograd.grad(result, (x, weight), result.detach())
    assert (result[0, -1], result[-1, -1], result.count_nonzero()) == (3, 5, 2048)
    assert (of_x[-1, -1], of_x[-2, -1], of_weight.tolist()) == (8, 5, [15 * 1024, 10 * 1024, 9 * 1024])
