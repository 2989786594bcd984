"""An update in place stores only to the places that its ids name: another stream may be writing to the rest."""

import contextlib
import math
from unittest import mock

import numpy
import pytest
import torch
from catalogue import BLOCK_SORT, FIBER_SORT, IN_SCRATCH, QUEUED, SORTED, TABLES
from harness import DEVICE, bits, ids, profile, rand, served

import restride
from restride.runtime.call import Call

BF16, F32 = torch.bfloat16, torch.float32


def slices(shape, dim, count):
    source = [count if axis == dim else n for axis, n in enumerate(shape)]
    line = [count if axis == dim else 1 for axis in range(len(shape))]
    return lambda: (shape, dim, (2 * ids(shape[dim] // 2, *line)).expand(source))


def elements(lines, bound, count):
    return lambda: ((lines, bound), 1, 2 * ids(bound // 2, lines, count))


# The step that writes, the limits that lead to it, and a shape, a dim and ids that are all even.
WAYS = {
    "finish_rows": ("finalize", IN_SCRATCH, slices((12, 16), 0, 40)),
    "finish_narrow_rows": ("finalize", IN_SCRATCH, slices((16, 6), 0, 40)),
    "finish_elements": ("finalize", IN_SCRATCH, elements(4, 16, 40)),
    "fold": ("merge_private_bins", IN_SCRATCH | QUEUED, slices((8, 4), 0, 300)),
    "block_sort": ("block_sort_scatter", IN_SCRATCH | BLOCK_SORT, elements(2, 16, 150)),
    "index_scan": ("index_scan_scatter", {"atomic_types": frozenset()}, slices((12, 16), 0, 20)),
    "index_scan_many": ("index_scan_scatter", {"atomic_types": frozenset()}, slices((4, 32), 0, 40)),
    "pairwise": ("pairwise_scatter", {"atomic_types": frozenset()}, elements(4, 16, 6)),
    "fiber_sort": ("fiber_sort_scatter", FIBER_SORT | {"atomic_types": frozenset()}, elements(4, 16, 40)),
    "scanned": ("segmented_scan", SORTED, slices((16, 24), 1, 40)),
    "segments": ("segmented_reduce", SORTED, slices((12, 16), 0, 40)),
    "table": ("table_scatter", TABLES, elements(4, 16, 40)),
    "tables": ("merge_tables", TABLES, slices((4, 16), 0, 200)),
    "chunks": ("partial_reduce", SORTED | {"chunk_length": 8}, slices((4, 16), 0, 90)),
}
UPDATES = [("sum", True), ("mean", False), ("amax", True), ("amin", False)]


@contextlib.contextmanager
def stores():
    """The addresses that the interpreter stores to. On a GPU the list stays empty."""
    seen = []
    if DEVICE != "cpu":
        yield seen
        return
    from triton.runtime.interpreter import interpreter_builder as builder

    def watched(name, first):
        original = getattr(builder, name)

        def call(*args):
            pointers, _, mask = args[first : first + 3]
            seen.extend(pointers.data[numpy.broadcast_to(mask.data, pointers.data.shape).astype(bool)].tolist())
            return original(*args)

        return mock.patch.object(builder, name, call)

    with watched("create_masked_store", 0), watched("create_atomic_rmw", 1):
        yield seen


@pytest.mark.parametrize(("reduce", "include_self"), UPDATES)
@pytest.mark.parametrize("way", WAYS)
def test_only_named_places_are_stored(way, reduce, include_self):
    step, limits, build = WAYS[way]
    shape, dim, index = build()
    named = torch.zeros(shape, dtype=torch.bool, device=DEVICE).scatter_(dim, index, True)
    # A NaN with a payload, which no conversion keeps, and -0.0, which no sum does.
    planted = torch.tensor([0x7FA5, -0x8000], dtype=torch.int16, device=DEVICE)[ids(2, *shape)].view(BF16)
    target, source = torch.where(named, rand(*shape, dtype=BF16), planted), rand(*index.shape, dtype=BF16)
    before = target.clone()
    want = target.double().scatter_reduce(dim, index, source.double(), reduce, include_self=include_self)
    with profile(**limits), served() as lines, stores() as seen:
        restride.scatter_reduce_(target, dim, index, source, reduce, include_self=include_self)
    assert step in lines[-1]
    assert torch.equal(bits(target[~named]), bits(before[~named]))
    torch.testing.assert_close(target[named], want[named].to(BF16))
    places = {(address - target.data_ptr()) // 2 for address in seen} & set(range(target.numel()))
    assert DEVICE != "cpu" or (places and places <= set(named.flatten().nonzero()[:, 0].tolist()))


@pytest.mark.parametrize("dtype", [BF16, F32, torch.float64])
@pytest.mark.parametrize("way", WAYS)
def test_a_sum_of_zeros_has_pytorchs_sign(way, dtype):
    _, limits, build = WAYS[way]
    shape, dim, index = build()
    for held, added, include_self in [(-0.0, -0.0, True), (-0.0, 0.0, True), (-0.0, -0.0, False)]:
        target, source = torch.full(shape, held, dtype=dtype), torch.full(index.shape, added, dtype=dtype)
        want = target.double().scatter_reduce(dim, index.cpu(), source.double(), "sum", include_self=include_self)
        with profile(**limits), served():
            got = restride.scatter_reduce_(
                target.to(DEVICE), dim, index, source.to(DEVICE), "sum", include_self=include_self
            )
        if DEVICE == "cpu" and "index_scan" in way and include_self and math.copysign(1, added) < 0:
            continue  # the interpreter's `tl.sum` is NumPy's, which starts at +0.0
        assert torch.equal(got.signbit().cpu(), want.signbit()), (held, added, include_self)


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 3), (torch.float16, 65_504)])
def test_a_call_that_needs_a_gradient_stores_no_more(dtype, count):
    """The second has a derivative of ours."""
    leaf, source = (rand(n, 2, dtype=dtype).requires_grad_() for n in (6, count))
    index = ids(2, count) * 2
    want = leaf.float().index_reduce(0, index, source.float(), "amax").to(dtype)
    target, run = leaf * 1, Call.run

    def meanwhile(call):
        target.data[5] = 7  # the call has taken any copy of the target by now
        return run(call)

    with served(), mock.patch.object(Call, "run", meanwhile):
        restride.index_reduce_(target[:], 0, index, source, "amax")
    assert (target[5] == 7).all() and torch.equal(target[:5], want[:5])
    grad = rand(6, 2, dtype=dtype)
    got, want = (torch.autograd.grad(one, (leaf, source), grad) for one in (target, want))
    torch.testing.assert_close((got[0][:5], got[1]), (want[0][:5], want[1]))


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dim"), [((1 << 16, 32), 0), ((1 << 21,), 0), ((4096, 1024), 1)])
def test_another_streams_writes_are_not_lost(shape, dim):
    target, other, turns = torch.zeros(shape, dtype=BF16, device=DEVICE), torch.cuda.Stream(), 200
    index, source = 2 * ids(shape[dim] // 2, shape[dim]), rand(*shape, dtype=BF16)
    odd = target.unflatten(dim, (-1, 2)).select(dim + 1, 1)
    with restride.use(include="index_reduce", min_bytes=0), restride.record() as calls:
        target.index_reduce_(dim, index, source, "amax")
        torch.cuda.synchronize()
        for stream in (other, torch.cuda.current_stream()):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(100_000_000)  # both queues fill up, and then run side by side
        for _ in range(turns):
            target.index_reduce_(dim, index, source, "amax")
            with torch.cuda.stream(other):
                odd.add_(1)
        torch.cuda.synchronize()
    assert calls["index_reduce"].served == turns + 1 and (odd == turns).all()
