"""`Segments`, the arguments of `gather_reduce`, and how it fits with the rest of PyTorch and of restride."""

import copy
import io
import re

import pytest
import torch
from catalogue import edges, fused
from harness import DEVICE, assert_same, ids, logged, profile, python, rand, served
from test_gather_reduce import check
from test_graphs import BACKEND, whole_graph
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

import restride
from restride import Segments, gather_reduce
from restride.runtime.call import Call

ELSEWHERE = "meta" if DEVICE == "cpu" else "cpu"


def drawn(reduce="sum", count=14, size=5, rows=6):
    return edges(rows, count, size, (2, 4), 1, reduce=reduce)(rand, ids)


def sorts(lines):
    return sum(line.startswith("gather_reduce_sort") for line in lines)


@pytest.mark.parametrize("reduce", ["mean", "amax"])
def test_each_kept_sort_is_spared_and_changes_no_bit(reduce):
    x, source, target, size, weight, _ = drawn(reduce)
    by_source, by_target, found = Segments(source, len(x)), Segments(target, size), []
    for ends, count in [((source, target), 2), ((source, by_target), 1), ((by_source, by_target), 0)]:
        with served() as lines:
            found.append(fused(x, *ends, size, weight, reduce))
        assert sorts(lines) == count
    for got, want in zip(found[1] + found[2], found[0] * 2, strict=True):
        assert_same(got.detach(), want.detach())


def test_segments_know_their_size():
    x, target = rand(7, 3), ids(4, 7)
    segments = Segments(target, 4)
    assert (len(segments), segments.size, repr(segments)) == (7, 4, f"Segments(7 ids, size=4, device='{x.device}')")
    assert_same(gather_reduce(x, None, segments), gather_reduce(x, None, target, 4))


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_segments_own_their_ids(index_type):
    def function(x, source, target, size, weight, reduce):
        source, target = source.to(index_type, copy=True), target.to(index_type, copy=True)
        kept = Segments(source, len(x)), Segments(target, size)
        source.fill_(-1), target.fill_(10**6)
        return gather_reduce(x, *kept, size, weight, reduce)

    check(*drawn(), function=function)


def test_a_plain_source_that_changes_before_backward_is_noticed():
    x, source, target, size, *_ = drawn()
    result = gather_reduce(x.requires_grad_(), source, target, size)
    source.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_segments_are_saved_as_their_arguments():
    x, target, file = rand(7, 3), ids(4, 7), io.BytesIO()
    segments = Segments(target, 4)
    torch.save(segments, file)
    with torch.serialization.safe_globals([Segments]):
        loaded, on_cpu = (torch.load(io.BytesIO(file.getvalue()), map_location=to) for to in (None, "cpu"))
    assert (len(on_cpu), on_cpu.size) == (7, 4) and b"restride.fused" not in file.getvalue()
    for other in (loaded, copy.deepcopy(segments)):
        assert_same(gather_reduce(x, None, other), gather_reduce(x, None, segments))


WRONG = [
    ("x", lambda a: [1.0], TypeError, "must be a Tensor"),
    ("x", lambda a: a["x"].long(), TypeError, "not torch.int64"),
    ("x", lambda a: a["x"].sum(), ValueError, "0-d"),
    ("x", lambda a: a["x"][:1].expand(2**31, 2, 4), ValueError, "fewer than 2**31 rows"),
    ("source", lambda a: a["source"].tolist(), TypeError, "Tensor or restride.Segments, not list"),
    ("source", lambda a: a["source"].float(), TypeError, "int32 or int64"),
    ("source", lambda a: a["source"][None], ValueError, "1-D"),
    ("source", lambda a: a["source"][1:], ValueError, "as long as 'target', 14, not 13"),
    ("source", lambda a: a["source"].to(ELSEWHERE), ValueError, f"is on {ELSEWHERE}"),
    ("source", lambda a: Segments(a["source"], 9), ValueError, "size 9, and the number of rows of 'x' is 6"),
    ("source", lambda a: None, ValueError, "'x' must be as long as 'target', 14, not 6"),
    ("target", lambda a: None, TypeError, "not NoneType"),
    ("target", lambda a: a["target"] > 0, TypeError, "not torch.bool"),
    ("target", lambda a: a["target"][0], ValueError, "1-D"),
    ("target", lambda a: a["target"].to(ELSEWHERE), ValueError, f"is on {ELSEWHERE}"),
    ("target", lambda a: Segments(a["target"], 6), ValueError, "size 6, and 'size' is 5"),
    ("size", lambda a: None, TypeError, "must be an int"),
    ("size", lambda a: 5.0, TypeError, "must be an int"),
    ("size", lambda a: -1, ValueError, "not -1"),
    ("size", lambda a: 2**31, ValueError, "not 2147483648"),
    ("weight", lambda a: 2.0, TypeError, "must be a Tensor"),
    ("weight", lambda a: a["weight"].double(), TypeError, "not torch.float64"),
    ("weight", lambda a: a["weight"].half(), TypeError, "not torch.float16"),
    ("weight", lambda a: a["weight"][1:], ValueError, "14, not 13"),
    ("weight", lambda a: rand(14, 4), ValueError, "[14] or [14, 2] or [14, 2, 4], not [14, 4]"),
    ("weight", lambda a: rand(14, 2, 4, 1), ValueError, "not [14, 2, 4, 1]"),
    ("weight", lambda a: a["weight"].sum(), ValueError, "not []"),
    ("weight", lambda a: a["weight"].to(ELSEWHERE), ValueError, f"is on {ELSEWHERE}"),
    ("reduce", lambda a: "max", ValueError, "'sum', 'mean', 'amax', 'amin', not 'max'"),
    ("reduce", lambda a: None, TypeError, "must be a str"),
]


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"), WRONG, ids=lambda part: part if isinstance(part, str) else ""
)
def test_an_error_names_the_argument(name, spoil, error, message):
    arguments = dict(zip(("x", "source", "target", "size", "weight", "reduce"), drawn(), strict=True))
    arguments[name] = spoil(arguments)
    with logged() as lines, pytest.raises(error, match=re.escape(message)) as raised:
        gather_reduce(**arguments)
    assert repr(name) in str(raised.value) and not lines


def test_a_lazily_negated_tensor_is_negated():
    x, source, target, size, *_ = drawn()
    lazy = torch.complex(x, x).conj().imag
    assert lazy.is_neg() and torch.equal(
        gather_reduce(lazy, source, target, size), gather_reduce(-x, source, target, size)
    )


def test_other_kinds_of_tensor_are_refused():
    x, source, target, size, *_ = drawn()
    with pytest.raises(NotImplementedError, match="dense tensors"):
        gather_reduce(x.to_sparse(), source, target, size)


def spoiled(position, value):
    arguments = list(drawn())
    arguments[position][3] = {"bound": 7 - position, "negative": -1, "huge": 2**32}[value]
    return arguments


@pytest.mark.parametrize("value", ["bound", "negative", "huge"])
@pytest.mark.parametrize("position", [1, 2], ids=["source", "target"])
def test_abad_id_is_found(position, value):
    arguments = spoiled(position, value)
    message = rf"index {int(arguments[position][3])} at position \[3\] is out of bounds for a size of {7 - position}"
    for checking in (restride.use(check="raise"), profile(device_asserts=False)):
        with checking, pytest.raises(IndexError, match=message):
            gather_reduce(*arguments)
    if DEVICE == "cpu":
        with pytest.raises(IndexError, match="index out of range"):
            gather_reduce(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("position", [1, 2], ids=["source", "target"])
def test_abad_id_fails_a_device_assert(position):
    call = f"t.gather_reduce(*t.spoiled({position}, 'huge')).cpu()"
    done = python("-c", f"import test_segments as t; {call}")
    assert "restride: index out of range" in done.stdout + done.stderr and "device-side assert" in done.stderr


def test_ids_into_no_rows_raise_at_once():
    for x, size in ((rand(0, 2), 3), (rand(3, 2), 0)):
        with pytest.raises(IndexError, match="length 0"):
            gather_reduce(x, ids(1, 2), ids(1, 2), size)


def test_kept_ids_are_not_checked_again_on_the_host(monkeypatch):
    x, source, target, size, weight, reduce = drawn()
    with profile(device_asserts=False):
        kept = Segments(source, len(x)), Segments(target, size)
        monkeypatch.setattr("restride.runtime.bounds.bad_id", lambda *_, **__: "looked")
        fused(x, *kept, size, weight, reduce)
        with pytest.raises(IndexError, match="looked"):
            fused(x, source, kept[1], size, weight, reduce)


@pytest.mark.profiles
@pytest.mark.sampled(2)
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_opcheck(reduce):
    x, source, target, size, weight, _ = drawn(count=6, rows=6)
    arguments = (
        x.requires_grad_(),
        None if reduce == "amin" else source,
        target,
        size,
        weight.requires_grad_(),
        reduce,
    )
    assert set(torch.library.opcheck(torch.ops.restride.gather_reduce, arguments).values()) == {"SUCCESS"}


def test_opcheck_of_the_steps():
    x, source, target, size, *_ = drawn(count=6)
    runs = torch.ops.restride.sort(target, [size])
    contract = (runs, source, False, [x], "neighbour", 0, [6, size, 2, 4], x.dtype, "sum")
    for operator, arguments in [("sort", (target, [size])), ("segments", (target, size)), ("contract", contract)]:
        assert set(torch.library.opcheck(getattr(torch.ops.restride, operator), arguments).values()) == {"SUCCESS"}


def plain(x, source, target, size, weight, reduce):
    return gather_reduce(x.cos(), source, target, size, weight, reduce)


def sorting_inside(x, source, target, size, weight, reduce):
    return plain(x, Segments(source, x.shape[0]), Segments(target, size), None, weight, reduce)


@pytest.mark.profiles
@pytest.mark.parametrize(("form", "reduce"), [("plain", "amax"), ("inside", "mean"), ("outside", "sum")])
def test_one_whole_graph_serves_every_size(form, reduce):
    torch.compiler.reset()
    counter, function = CompileCounterWithBackend(BACKEND), sorting_inside if form == "inside" else plain
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for count, size, rows in [(14, 5, 6), (19, 7, 9)]:
        x, source, target, *rest = drawn(reduce, count, size, rows)
        ends = (Segments(source, rows), Segments(target, size)) if form == "outside" else (source, target)
        want = fused(x, *ends, *rest, function=function)
        with served():
            torch.testing.assert_close(fused(x, *ends, *rest, function=compiled), want)
    assert counter.frame_count == 1


@pytest.mark.parametrize("function", [plain, sorting_inside])
def test_a_graph_may_choose_its_edges_by_a_mask(function):
    def chosen(x, source, target, size, weight, reduce):
        # The compiler cannot tell that these are as long. Inductor fails on one mask that is written out twice.
        kept, same = source != target, source - target != 0
        return function(x, source[kept], target[same], size, weight[kept], reduce)

    torch.compiler.reset()
    arguments = drawn("mean")
    with served():
        torch.testing.assert_close(fused(*arguments, function=whole_graph(chosen)), fused(*arguments, function=chosen))


def test_the_compiler_knows_that_segments_are_as_long_as_their_ids():
    """Inductor cannot slice by a length that it has lost sight of."""
    with FakeTensorMode(shape_env=ShapeEnv()):
        chosen = torch.empty(9, dtype=torch.bool).nonzero()[:, 0]
        assert statically_known_true(Segments(chosen, 5)._ids.shape[0] == chosen.shape[0])


@pytest.mark.profiles
@pytest.mark.parametrize("compiles", [False, True])
def test_autocast(compiles):
    x, source, target, size, weight, _ = drawn()
    linear = torch.nn.Linear(4, 4, device=DEVICE)

    def layer(x, weight):
        return gather_reduce(linear(x), source, target, size, weight), gather_reduce(
            x, source, target, size, weight.bfloat16()
        )

    torch.compiler.reset()
    with torch.autocast(DEVICE, torch.bfloat16), served():
        short, single = (torch.compile(layer, fullgraph=True, backend=BACKEND) if compiles else layer)(
            x, weight.requires_grad_()
        )
    (short.sum() + single.sum()).backward()
    assert (short.dtype, single.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    for got, rows in ((short.float(), linear(x)), (single, x)):
        torch.testing.assert_close(got, gather_reduce(rows, source, target, size, weight), rtol=0.03, atol=0.05)


@pytest.mark.gpu
@pytest.mark.profiles
@pytest.mark.parametrize("reduce", ["mean", "amax"])
def test_a_cuda_graph_replays_both_passes_on_new_ids(reduce):
    x, source, target, size, weight, _ = drawn(reduce, 9000, 50, 60)
    inputs, grad = (x.requires_grad_(), weight.requires_grad_()), rand(size, 2, 4)

    def step():
        result = gather_reduce(x, source, target, size, weight, reduce)
        return result.detach(), *torch.autograd.grad(result, inputs, grad)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), served():
        captured = step()
    source.copy_(ids(60, 9000)), target.copy_(ids(9, 9000))
    graph.replay()
    assert all(map(torch.equal, captured, step()))


def test_in_inference_and_deterministic_mode_under_the_drop_in():
    arguments = drawn("amax")
    want = gather_reduce(*arguments)
    torch.use_deterministic_algorithms(True)
    with torch.inference_mode(), restride.use(min_bytes=0), served():
        assert torch.equal(gather_reduce(*arguments), want)


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
@pytest.mark.parametrize("rows", [6, None])
def test_disabled_it_is_pytorchs_operators(reduce, rows, monkeypatch):
    arguments = drawn(reduce, rows=rows)
    want = fused(*arguments)
    monkeypatch.setenv("RESTRIDE_DISABLE", "1")
    with logged() as lines:
        torch.testing.assert_close(fused(*arguments), want)
    assert not lines


@pytest.mark.parametrize("spoil", [1, 1.5])
def test_a_record_verifies_and_times_each_step(spoil, monkeypatch):
    x, source, target, size, weight, reduce = drawn("mean", count=7)
    run = Call.run
    monkeypatch.setattr(Call, "run", lambda call: run(call) * (1 if "sort" in call.operator.name else spoil))
    with restride.record(verify=True, compare=spoil == 1) as calls:
        fused(x.bfloat16(), source, target, size, weight, reduce)
    sorting, reducing = calls["gather_reduce_sort"], calls["gather_reduce"]
    assert (sorting.verified, sorting.differed, reducing.verified) == (2, 0, 3)
    assert (reducing.differed, reducing.compared) == ((0, 3) if spoil == 1 else (3, 0))


def test_explain_shows_both_steps():
    text = restride.explain(gather_reduce, *drawn(count=16))
    assert re.findall(r"^gather.*", text, re.M) == [
        "gather_reduce_sort: make_keys+rank_sort+segment_offsets",
        "gather_reduce: permute_ids+segmented_reduce",
    ]
    assert "PyTorch" not in text
