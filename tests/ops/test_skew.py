"""Updates whose ids pile up: they are right, they repeat, and the host neither waits for them nor learns from them."""

import contextlib
from functools import partial

import pytest
import torch
from catalogue import BLOCK_SORT, NO_PTX, QUEUED, SORTED
from harness import DEVICE, assert_same, assert_sum, check_sum, check_write, exact, ids, profile, rand, served

import restride
from restride.runtime.call import LAUNCHERS

aten = torch.ops.aten

SKEWS = {
    "uniform": lambda bound, *shape: ids(bound, *shape),
    "ten": lambda bound, *shape: ids(10, *shape) * (bound // 10),
    "half": lambda bound, *shape: ids(bound, *shape).where(ids(2, *shape) == 0, bound - 1),
    "one": lambda bound, *shape: ids(1, *shape) + bound // 2,
}


def expanded(index, source):
    return index[:, None].expand_as(source)


def reducing(name, reduce, index_of=lambda index, source: index):
    return lambda x, i, s: getattr(torch, name)(x, 0, index_of(i, s), s, reduce, include_self=reduce != "mean")


# Each takes a base, an id for each row, and the rows.
UPDATES = {
    "index_add": lambda x, i, s: x.index_add(0, i, s),
    "index_copy": lambda x, i, s: x.index_copy(0, i, s),
    "index_fill": lambda x, i, s: x.index_fill(0, i, s[0, 0]),
    "scatter": lambda x, i, s: x.scatter(0, expanded(i, s), s),
    "scatter_by_element": lambda x, i, s: x.scatter(0, expanded(i, s).contiguous(), s),
    "scatter_add": lambda x, i, s: x.scatter_add(0, expanded(i, s), s),
    "scatter_add_by_element": lambda x, i, s: x.scatter_add(0, expanded(i, s).contiguous(), s),
    "scatter_add_by_column": lambda x, i, s: x.T.scatter_add(1, expanded(i, s).T, s.T.contiguous()),
    "scatter_multiply": lambda x, i, s: x.scatter(0, expanded(i, s), s, reduce="multiply"),
    **{f"scatter_{how}": reducing("scatter_reduce", how, expanded) for how in ("sum", "mean", "prod", "amax", "amin")},
    **{f"index_{how}": reducing("index_reduce", how) for how in ("mean", "prod", "amax", "amin")},
    "index_put": lambda x, i, s: x.index_put((i,), s),
    "index_put_sum": lambda x, i, s: x.index_put((i,), s, accumulate=True),
    "put": lambda x, i, s: x.put(i, s[:, 0]),
    "put_sum": lambda x, i, s: x.put(i, s[:, 0], accumulate=True),
    "embedding": lambda x, i, s: aten.embedding_dense_backward(s, i, len(x), 1, True),
}


@pytest.mark.profiles
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("count", "width"),
    [(12, 2), *(pytest.param(*shape, marks=pytest.mark.gpu) for shape in [(2000, 96), (7000, 32), (300_000, 4)])],
)
@pytest.mark.parametrize("name", UPDATES)
def test_deterministic_mode_repeats_bit_for_bit(name, count, width, dtype):
    base, index, source = rand(40, width, dtype=dtype), SKEWS["half"](40, count), rand(count, width, dtype=dtype)
    if "prod" in name or "multiply" in name:
        source = 1 + source / count**0.5
    torch.use_deterministic_algorithms(True)
    want = UPDATES[name](*map(exact, (base, index, source))) if name != "put" else None
    with restride.use(min_bytes=0 if name == "index_fill" else 2**40), served():
        first, *others = (UPDATES[name](base, index, source) for _ in range(2 if DEVICE == "cpu" else 50))
    for other in others:
        assert_same(other, first)
    if want is None:  # PyTorch refuses this one on the CPU too
        want = exact(base).flatten().index_copy(0, index.cpu(), exact(source[:, 0])).view(base.shape)
    assert_sum(first, want, terms=count**0.5 * 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["index_add", "scatter_add_by_element", "scatter_add_by_column", "index_mean"])
def test_deterministic_float_sums_use_no_atomics(name, dtype):
    """The interpreter runs programs in order, so there atomics would repeat too."""
    arguments = rand(6, 3, dtype=dtype), ids(6, 200), rand(200, 3, dtype=dtype)
    for deterministic in (False, True):
        torch.use_deterministic_algorithms(deterministic)
        with profile(max_index_scan_entries=0), restride.use(min_bytes=0), served() as lines:
            UPDATES[name](*arguments)
        assert ("atomic_scatter" in lines[-1]) != deterministic


@pytest.mark.parametrize("name", ["index_put_sum", "embedding"])
def test_sums_that_repeat_in_pytorch_use_no_atomics_in_any_mode(name):
    with profile(max_index_scan_entries=0), restride.use(min_bytes=0), served() as lines:
        UPDATES[name](rand(9, 2), ids(9, 50), rand(50, 2))
    assert "segmented_reduce" in lines[-1]


@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize("width", [1, 12])
def test_atomics_through_spares(width, skew):
    index, base, source = SKEWS[skew](4000, 700), ids(99, 4000, width), ids(99, 700, width)
    with profile(**QUEUED):
        check_sum(
            torch.index_add,
            base.float(),
            0,
            index,
            source.float(),
            schedule="flat_move+sample_hot_lines+atomic_scatter+merge_private_bins",
        )
        check_sum(
            torch.index_reduce,
            base,
            0,
            index,
            source - 50,
            "amin",
            schedule="flat_move+sample_hot_lines+atomic_scatter+merge_private_bins",
        )
        check_write(torch.index_copy, base, 0, index, source, schedule="flat_move+sample_hot_lines+scatter_store")


@pytest.mark.skipif(DEVICE != "cpu", reason="watches the interpreter's memory accesses")
@pytest.mark.parametrize("access", ["create_atomic_rmw", "create_masked_store"])
@pytest.mark.parametrize("skew", ["ten", "half", "one"])
def test_no_line_of_memory_takes_a_large_share_of_the_accesses(skew, access, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    original, lines = getattr(builder, access), []

    def watch(*args):
        pointers, _, mask = args[1:4] if "atomic" in access else args[:3]
        lines.extend((pointers.data[mask.data] // 128).tolist())
        return original(*args)

    monkeypatch.setattr(builder, access, watch)
    update = restride.index_add_ if "atomic" in access else restride.index_copy_
    update(rand(100_000), 0, SKEWS[skew](100_000, 2**16), rand(2**16))
    assert torch.tensor(lines).unique(return_counts=True)[1].max() < 2**16 / 25


@pytest.mark.parametrize(
    ("shape", "count", "guard"),
    [
        ((10**5, 2), 2**16 - 1, None),
        ((10**5, 2), 2**16, "sample_hot_lines"),
        ((20,), 4095, None),
        ((20,), 4096, "sample_hot_lines"),
        ((10**5,), 8191, None),
        ((10**5,), 8192, "block_sort_scatter"),
        ((20,), 2**15, "block_sort_scatter"),
        ((20,), 2**15 + 1, "sample_hot_lines"),
    ],
)
def test_a_short_call_is_guarded_only_where_its_queue_could_outlast_the_guard(shape, count, guard):
    base, source = rand(*shape, device="meta"), rand(count, *shape[1:], device="meta")
    steps = restride.explain(torch.index_add, base, 0, ids(1, count, device="meta"), source).splitlines()[0]
    assert [name for name in ("sample_hot_lines", "block_sort_scatter") if name in steps] == [guard] * bool(guard)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 70])
def test_owners_on_both_sides_of_sharing_the_columns(count):
    index = torch.cat([ids(1, count), torch.arange(1, 4, device=DEVICE)])[torch.randperm(count + 3)]
    arguments = rand(4, 3, 5, 7)[:, :, :4, :6], 0, index, rand(count + 3, 3, 4, 6)
    check_sum(torch.Tensor.index_reduce_, *arguments, "mean", schedule="index_scan_scatter")


@pytest.mark.profiles
@pytest.mark.gpu
@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize(("count", "bound"), [(8193, 2048), (300_000, 2049), (600_000, 2**22), (5_000_000, 70_000)])
def test_long_indices_on_every_route(count, bound, skew):
    base, index, source = ids(9, bound), SKEWS[skew](bound, count), torch.arange(count, device=DEVICE)
    check_sum(torch.index_add, base, 0, index, source)
    check_sum(torch.index_put, base, (index,), source, True)
    check_sum(torch.index_reduce, base.float(), 0, index, source.float(), "amax")
    check_write(torch.index_copy, base, 0, index, source)
    with profile(**SORTED):
        check_sum(torch.index_add, base, 0, index, source)
    torch.use_deterministic_algorithms(True)
    check_write(torch.index_copy, base, 0, index, source, last_wins=True)


@pytest.mark.gpu
@pytest.mark.parametrize("skew", ["uniform", "half"])
@pytest.mark.parametrize("length", [9, 32, 100, 256, 1000, 2048, 4096])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_lines_of_every_length(index_type, length, skew):
    lines = 2**20 // length + 1
    base, index, source = (
        rand(lines, length + 5),
        SKEWS[skew](length + 5, lines, length).to(index_type),
        rand(lines, length),
    )
    torch.use_deterministic_algorithms(True)
    mean = partial(torch.scatter_reduce, include_self=False)
    with profile(**NO_PTX):
        check_sum(mean, base, 1, index, source, "mean", schedule="fiber_sort_scatter")
        check_write(torch.scatter, base, 1, index, source, schedule="fiber_sort_scatter", last_wins=True)
    check_sum(mean, base, 1, index, source, "mean")  # most of them in tables
    check_write(torch.scatter, base, 1, index, source, last_wins=True)


def test_one_plan_serves_any_ids():
    base, source = rand(400), rand(5000)
    LAUNCHERS.clear()
    for skew in SKEWS.values():
        check_sum(torch.index_add, base, 0, skew(400, 5000), source, terms=5000)
    assert len(LAUNCHERS) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_no_call_waits_for_the_device(deterministic):
    torch.use_deterministic_algorithms(deterministic)
    base, source, index = rand(50, 256, dtype=torch.bfloat16), rand(9000, 256, dtype=torch.bfloat16), ids(50, 9000)
    with contextlib.ExitStack() as stack, restride.use(min_bytes=0), served():
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        for attempt in range(3):
            # Compiling and loading may wait; from then on the host must get ahead of a busy device.
            torch.cuda.synchronize()
            torch.cuda._sleep(1_000_000_000 if attempt == 2 else 0)
            for update in UPDATES.values():
                update(base, index, source)
            base[index] = 1.0
            restride.index_select(base, 0, index)
            restride.vstack(list(base))
            restride.vstack(list(source[:3000]))  # a table too long to ride in the command stream
        assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [3, 20, pytest.param(1100, marks=pytest.mark.sampled(3))])
def test_lines_whose_entries_all_go_to_their_only_place(length, dtype, route):
    base, source = rand(17, 1, dtype=dtype), rand(17, length, dtype=dtype)
    for index in (ids(1, 17, length), ids(1, length).expand(17, -1)):
        check_sum(torch.scatter_add, base, 1, index, source)
        check_sum(torch.scatter_reduce, base, 1, index, source, "amax")
        check_write(torch.scatter, base, 1, index, source)
    assert f"ScatterReduce (17, {length}), along axis 1" in restride.explain(torch.scatter, base, 1, index, source)


@pytest.mark.parametrize("length", [32, 150])
@pytest.mark.parametrize("swapped", [None, 0, 7, 8, 9, 30])
def test_ids_that_ascend_but_for_one_place(length, swapped):
    index = (torch.arange(length, device=DEVICE) // 3).repeat(3, 1)
    if swapped is not None:  # an id comes back after another, which a scan of unsorted ids would miss
        index[1, swapped] = index[1, -1 if length == 32 else 31]
    arguments = ids(9, 3, 90), 1, index, ids(9, 3, length)
    with profile(**BLOCK_SORT):
        check_sum(
            torch.Tensor.scatter_add_,
            *arguments,
            schedule="fiber_sort_scatter" if length == 32 else "block_sort_scatter",
        )
        torch.use_deterministic_algorithms(True)
        check_write(torch.Tensor.scatter_, *arguments, schedule="fiber_sort_scatter", last_wins=True)
