"""The schedules' rules for speed, each on both sides. Nothing runs: the catalogue checks the schedules' results."""

import pytest
import torch
from harness import steps_of

import restride
from restride.backends import shipped

F32, BF16, I64 = torch.float32, torch.bfloat16, torch.int64


def meta(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, device="meta")


def last(function, *arguments, **limits):
    return steps_of(function, arguments, shipped("nvidia").updated(**limits))[-1]


@pytest.mark.parametrize(
    ("rows", "width", "count", "sorts"),
    [
        (200_000, 128, 2_000_000, True),
        (200_000, 124, 2_000_000, False),  # short rows
        (200_000, 129, 2_000_000, False),  # no vectors
        (100_000, 128, 2_000_000, False),  # a table that the cache half holds
        (200_000, 128, 600_000, False),  # little to save
        (2_000_000, 128, 3_000_000, False),  # little reuse
    ],
)
def test_a_gather_is_sorted_only_where_that_saves_much(rows, width, count, sorts):
    assert (last(torch.index_select, meta(rows, width), 0, meta(count, dtype=I64)).name == "sorted_gather") == sorts


@pytest.mark.parametrize(
    ("bound", "count", "dtype", "staged"),
    [(800, 399, F32, False), (800, 400, F32, True), (800, 399, BF16, True), (2000, 900, F32, True)],
)
def test_under_half_of_a_short_axis_is_not_staged(bound, count, dtype, staged):
    launch = last(torch.index_select, meta(5000, bound, dtype=dtype), 1, meta(count, dtype=I64), inline_ptx=False)
    assert launch.name == ("shared_memory_gather" if staged else "flat_move")


@pytest.mark.parametrize(
    ("function", "dtype", "bound", "length", "schedule"),
    [
        (torch.Tensor.scatter_, F32, 1023, 400, "scatter_store"),
        (torch.Tensor.scatter_, F32, 1024, 400, "fiber_sort_scatter"),
        (torch.Tensor.scatter_, F32, 1023, 4000, "scatter_store"),
        (torch.Tensor.scatter_, F32, 1024, 4000, "block_sort_scatter"),
        (torch.Tensor.scatter_add_, F32, 511, 400, "atomic_scatter"),
        (torch.Tensor.scatter_add_, F32, 512, 400, "fiber_sort_scatter"),
        (torch.Tensor.scatter_add_, F32, 32, 32, "fiber_sort_scatter"),
        (torch.Tensor.scatter_add_, BF16, 101, 400, "fiber_sort_scatter"),
        (torch.Tensor.scatter_add_, BF16, 100, 400, "finalize"),
    ],
)
def test_a_fiber_is_sorted_only_where_that_pays(function, dtype, bound, length, schedule):
    base, index, source = (meta(10**5, n, dtype=kind) for n, kind in [(bound, dtype), (length, I64), (length, dtype)])
    assert last(function, base, 1, index, source, inline_ptx=False).name == schedule


@pytest.mark.parametrize(
    ("bins", "count", "width", "repeats", "schedule"),
    [
        (64, 10**7, 1, False, "merge_tables"),
        (64, 10**5, 1, False, "merge_private_bins"),  # too few programs
        (64, 10**5, 1, True, "merge_tables"),  # but enough beside a sort
        (8192, 10**8, 1, False, "merge_tables"),
        (8193, 10**8, 1, False, "block_sort_scatter"),
        (8193, 10**8, 1, True, "round_exact"),
        (10**6, 10**6, 1, True, "segmented_reduce"),  # too many cells
        (10**5, 10**7, 8, True, "round_exact"),
        (10**5, 10**7, 9, True, "segmented_reduce"),
        (10**6, 2**24, 4, True, "round_exact"),
        (10**6, 10**8, 5, True, "segmented_reduce"),  # two sectors, of a plane that outgrows the cache
        (128, 10**6, 256, False, "merge_tables"),
        (129, 10**6, 256, False, "segmented_reduce"),
        (200, 10**7, 16, False, "merge_private_bins"),
        (200, 10**7, 16, True, "merge_tables"),
    ],
)
def test_few_bins_take_tables_and_many_an_exact_sum(bins, count, width, repeats, schedule):
    arguments = meta(bins, width), 0, meta(count, dtype=I64), meta(count, width)
    assert steps_of(torch.index_add, arguments, shipped("nvidia"), repeats)[-1].name == schedule


@pytest.mark.parametrize(("bins", "width", "sorts"), [(10**7, 16, True), (10**6, 16, False), (10**7, 8, False)])
def test_atomics_take_sorted_ids_only_far_past_the_cache(bins, width, sorts):
    arguments = meta(bins, width), 0, meta(4 * bins, dtype=I64), meta(4 * bins, width)
    assert ("block_sort_ids" in [one.name for one in steps_of(torch.index_add, arguments, shipped("nvidia"))]) == sorts


@pytest.mark.parametrize(("width", "schedule"), [(3001, "packed_gather"), (3008, "shared_memory_gather")])
def test_only_rows_that_fit_no_vectors_are_packed(width, schedule):
    assert last(torch.index_select, meta(9999, width, dtype=BF16), 1, meta(width, dtype=I64)).name == schedule


@pytest.mark.parametrize(
    ("shape", "schedule"),
    [((999, 1001), "realigned_transpose"), ((1000, 1004), "tiled_transpose"), ((9999, 45), "tiled_transpose")],
)
def test_bytes_are_realigned_if_their_lines_are_odd_and_long(shape, schedule):
    assert last(torch.Tensor.contiguous, meta(*shape, dtype=torch.uint8).T).name == schedule


@pytest.mark.parametrize(("nodes", "width", "sorts"), [(10**5, 64, False), (10**5, 72, True), (10**6, 64, True)])
def test_edges_keep_their_own_order_beside_short_cached_rows(nodes, width, sorts):
    def gradient(x, index, weight):
        return torch.autograd.grad(restride.gather_reduce(x, index, index, nodes, weight), weight, x)

    step = last(gradient, meta(nodes, width), meta(10**7, dtype=I64), meta(10**7).requires_grad_())
    assert step.name == "edge_dot" and ("order" in step.arguments) == sorts


@pytest.mark.parametrize(("shared", "schedule"), [(True, "tiled_transpose"), (False, "flat_move")])
def test_a_transposed_table_is_read_in_squares_only_by_ids_that_rows_share(shared, schedule):
    index = meta(1 if shared else 9999, 200, dtype=I64).expand(9999, 200)
    assert last(torch.gather, meta(400, 9999).T, 1, index).name == schedule


@pytest.mark.parametrize(
    ("function", "schedule"), [(torch.index_add, "segmented_scan"), (torch.index_copy, "scatter_store")]
)
def test_many_short_fibers_with_one_index_are_not_compared_pair_by_pair(function, schedule):
    assert last(function, meta(10**7, 8), 1, meta(8, dtype=I64), meta(10**7, 8)).name == schedule


@pytest.mark.parametrize(("count", "rows", "width"), [(10**4, 10**4, 32), (10**6, 10**6, 8), (10**6, 10**4, 4)])
def test_a_transposed_source_is_summed_in_blocks_that_the_cache_holds(count, rows, width):
    arguments = meta(rows, 640), [meta(count, dtype=I64)], meta(640, count).T, True
    tiling = last(torch.ops.aten.index_put, *arguments).tiling
    assert (tiling.column_major, tiling.width) == (True, width)


@pytest.mark.parametrize(("count", "width", "streamed"), [(10**7, 16, True), (10**5, 16, False), (10**7, 15, False)])
def test_only_a_large_source_of_vectors_is_streamed(count, width, streamed):
    arguments = meta(10**5, width), 0, meta(count, dtype=I64), meta(count, width)
    [atomics] = [one for one in steps_of(torch.index_add, arguments, shipped("nvidia")) if one.name == "atomic_scatter"]
    assert atomics.constants["STREAMING"] == streamed
