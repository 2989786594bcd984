"""Without room for its scratch, a call takes a leaner plan or goes to PyTorch, and keeps the guarantees."""

import contextlib
from unittest import mock

import pytest
import torch
from catalogue import CATALOGUE, IN_SCRATCH, SORTED
from harness import DEVICE, assert_same, assert_sum, bits, check_move, exact, ids, logged, profile, rand, served

import restride
from restride.runtime.launcher import Launcher
from restride.schedules.scatter import lean

BF16 = torch.bfloat16


@contextlib.contextmanager
def room_for(limit):
    """Gives the sizes of the scratch that was asked for."""
    asked, new_scratch = [], Launcher.new_scratch

    def limited(launcher):
        asked.extend(filter(None, [launcher.job.scratch_bytes]))
        if launcher.job.scratch_bytes > limit:
            raise torch.OutOfMemoryError("no room")
        return new_scratch(launcher)

    with mock.patch.object(Launcher, "new_scratch", limited):
        yield asked


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CATALOGUE)
def test_with_no_scratch_a_call_is_right_or_writes_nothing(name):
    entry = CATALOGUE[name]
    arguments = entry.arguments()
    if entry.schedule.endswith(("compact", "expand")):
        want = entry.function(*(argument.clone() for argument in arguments))
        with restride.use(min_bytes=0), room_for(0), logged() as lines:
            assert torch.equal(entry.function(*arguments), want)
        assert lines[0] == f"{entry.operator}: pytorch (no memory for scratch)"
    elif entry.operator == "cat":  # which takes more launches in place of a table
        with profile(**entry.limits), room_for(0):
            check_move(entry.function, *arguments)
    elif entry.operator in ("index_put", "embedding_dense_backward"):  # whose bits must repeat
        with profile(**entry.limits), restride.use(min_bytes=0), room_for(0), pytest.raises(torch.OutOfMemoryError):
            entry.function(*arguments)
    else:
        with room_for(0):
            entry.check(arguments)


SHAPES = {
    "rows": lambda dtype: (rand(300, 8, dtype=dtype), 0, ids(300, 90, 1).expand(90, 8)),
    "wide_rows": lambda dtype: (rand(3, 700, dtype=dtype), 0, ids(3, 20, 1).expand(20, 700)),
    "one_line": lambda dtype: (rand(2500, dtype=dtype), 0, ids(2500, 300)),
    "transposed_elements": lambda dtype: (rand(50, 45, dtype=dtype).T, 1, ids(50, 45, 30)),
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("reduce", "include_self"), [("sum", True), ("mean", False), ("amax", True)])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_target_is_taken_a_part_at_a_time(shape, reduce, include_self, in_place):
    base, dim, index = SHAPES[shape](BF16)
    source = rand(*index.shape, dtype=BF16)
    want = exact(base).scatter_reduce(dim, index.cpu(), exact(source), reduce, include_self=include_self)
    function = torch.Tensor.scatter_reduce_ if in_place else torch.scatter_reduce
    with (
        profile(**IN_SCRATCH),
        restride.use(min_bytes=0),
        room_for(4096) as asked,
        served("flat_move+atomic_scatter+finalize"),
    ):
        got = function(base, dim, index, source, reduce, include_self=include_self)
    assert_sum(got, want)
    assert asked[0] > 4096 >= asked[-1]


def test_so_is_one_with_gaps_or_complex_numbers():
    buffer, index, source = rand(60, 90, dtype=BF16), ids(30 * 80, 500) - 1000, rand(500, dtype=BF16)
    want = exact(buffer)
    want[::2, 5:85].put_(index.cpu(), exact(source), True)
    with profile(**IN_SCRATCH), room_for(4096), served("flat_move+atomic_scatter+finalize"):
        restride.put_(buffer[::2, 5:85], index, source, True)
    assert_sum(buffer, want)
    base, index, source = (rand(3, 501, dtype=torch.complex32), ids(3, 9), rand(9, 501, dtype=torch.complex32))
    with profile(**IN_SCRATCH), room_for(4096), served("flat_move+atomic_scatter+finalize"):
        got = restride.index_add(base, 0, index, source, alpha=2 - 3j)
    want = exact(base).index_add(0, index.cpu(), exact(source), alpha=2 - 3j)
    assert_sum(torch.view_as_real(got), torch.view_as_real(want))


@pytest.mark.skipif(DEVICE != "cpu", reason="would end the context")
def test_a_bad_id_is_found_in_a_part():
    with profile(**IN_SCRATCH), room_for(4096), pytest.raises(IndexError):
        restride.index_add(rand(2500, dtype=BF16), 0, ids(2500, 9) + 2500, rand(9, dtype=BF16))


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_sum_that_must_repeat_keeps_its_bits(dtype):
    base, index, source = rand(3, 200, dtype=dtype), ids(3, 150), rand(150, 200, dtype=dtype)
    torch.use_deterministic_algorithms(True)
    with profile(**SORTED, chunk_length=8), restride.use(min_bytes=0):
        want, before = base.index_add(0, index, source), bits(base)
        with room_for(0), pytest.raises(torch.OutOfMemoryError):
            base.index_add_(0, index, source)
        assert torch.equal(bits(base), before)
        with room_for(8192) as asked, served():
            assert_same(base.index_add_(0, index, source), want)
    assert asked[0] > 8192 >= asked[-1]


def test_an_exact_sum_keeps_its_bits_in_parts():
    base, index, source = rand(100), ids(100, 400), rand(400)
    with profile(**IN_SCRATCH), served("flat_move+exact_scatter+round_exact"):
        with room_for(8192) as asked:  # first, since the fast path would not ask
            got = restride.index_put(base, [index], source, True)
        assert_same(got, restride.index_put(base, [index], source, True))
    assert asked[0] > 8192 >= asked[-1]


@pytest.mark.parametrize("function", [torch.index_reduce, restride.index_reduce])
def test_pytorch_takes_what_no_plan_fits_unless_it_would_round_at_every_step(function, monkeypatch):
    monkeypatch.setattr(lean, "MAX_PAIRS", 0)
    base, index, source = rand(9, 8), ids(9, 40), rand(40, 8)
    with profile(**SORTED), restride.use(min_bytes=0), room_for(0):
        with logged() as lines:
            got = function(base, 0, index, source, "prod")
        with pytest.raises(torch.OutOfMemoryError):
            function(base.to(BF16), 0, index, source.to(BF16), "prod")
    assert lines == ["index_reduce: pytorch (no memory for scratch)"]
    torch.testing.assert_close(got, base.index_reduce(0, index, source, "prod"))


@pytest.mark.parametrize("function", [torch.index_add, restride.index_add])
def test_out_is_resized_only_once_the_call_will_run(function):
    base, index, source, out = rand(9, 8), ids(9, 40), rand(40, 8), rand(5)
    before = out.clone()
    torch.use_deterministic_algorithms(True)
    with profile(**SORTED), restride.use(min_bytes=0):
        with room_for(0), pytest.raises(torch.OutOfMemoryError):
            function(base, 0, index, source, out=out)
        assert_same(out, before)
        with served(), pytest.warns(UserWarning, match="was resized"):
            assert function(base, 0, index, source, out=out) is out
            assert_same(out, function(base, 0, index, source))


@contextlib.contextmanager
def device_with(free):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + free) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "reduce"), [(BF16, "mean"), (BF16, "amax"), (torch.float32, "prod")])
def test_a_full_device_in_python_and_in_the_fast_path(dtype, reduce, much_memory):
    base, index = rand(1 << 20, 32, dtype=dtype), ids(1 << 20, 1 << 22)
    source, target = rand(1, 32, dtype=dtype).expand(len(index), 32), torch.empty_like(base)
    want = base.double().index_reduce_(0, index, source.double(), reduce).cpu()
    with restride.use(), restride.record() as calls:
        for room in (device_with(24 << 20), contextlib.nullcontext(), device_with(24 << 20)):
            target.copy_(base)
            with room:
                target.index_reduce_(0, index, source, reduce)
            assert_sum(target, want)
    assert calls["index_reduce"].served == (3 if dtype == BF16 else 1)


@pytest.mark.gpu
def test_a_full_device_leaves_the_operand_of_a_sum_that_must_repeat_as_it_was(much_memory):
    base, index = rand(1 << 16, 16), ids(1 << 16, 1 << 24)
    source, before = rand(1, 16).expand(len(index), 16), base.clone()
    torch.use_deterministic_algorithms(True)
    with restride.use(), device_with(8 << 20), pytest.raises(torch.OutOfMemoryError):
        base.index_add_(0, index, source)
    assert torch.equal(base, before)
