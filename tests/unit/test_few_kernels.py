"""However its sizes change from step to step, an operator takes few kernels and few executables."""

import random

import pytest
import torch
from harness import LAYOUTS, forget_plans

from restride.backends import shipped
from restride.compiler.pipeline import Config
from restride.ops import CONTRACT, FORMULA, OPERATORS, SORT, STATISTICS
from restride.ops.contract import sort_length
from restride.runtime import signature

NVIDIA = shipped("nvidia")


def meta(*shape, dtype=torch.bfloat16):  # which has four classes of alignment
    return torch.empty(shape, dtype=dtype, device="meta")


def ids(*shape):
    return meta(*shape, dtype=torch.int64)


def rows(n, m, *rest):
    return meta(n, 64), 0, ids(m), meta(m, 64), *rest


def expanded(n, m, *rest):
    return meta(n, 80), 0, ids(m, 1).expand(m, 80), meta(m, 80), *rest


def contraction(n, m):
    kept, factors = meta(sort_length(m, n), dtype=torch.int32), [meta(n, 64), meta(m)]
    return kept, ids(m), False, factors, "neighbour entry", 0, [m, n, 64], torch.bfloat16, "sum"


# The operator, the most kernels, and its arguments for two sizes.
RUNS = [
    ("gather", 1, lambda n, m: expanded(n, m)[:3]),
    ("gather", 14, lambda n, m: (meta(64, n), 1, ids(64, m))),
    ("index_select", 1, lambda n, m: rows(n, m)[:3]),
    ("index_select", 10, lambda n, m: (meta(2, n), 1, ids(m))),
    ("index", 1, lambda n, m: (meta(n, m), [ids(m), ids(m)])),
    ("take", 1, lambda n, m: (meta(n), ids(m))),
    ("masked_select", 3, lambda n, m: (meta(n), meta(n, dtype=torch.bool))),
    ("masked_scatter", 3, lambda n, m: (meta(n), meta(n, dtype=torch.bool), meta(m))),
    ("index_add", 6, rows),
    ("index_add", 10, lambda n, m: (meta(n), 0, ids(m), meta(m))),
    ("index_reduce", 12, lambda n, m: rows(n, m, "mean")),
    ("index_copy", 4, rows),
    ("index_fill", 4, lambda n, m: (*rows(n, m)[:3], 2.5)),
    ("scatter", 4, expanded),
    ("scatter_add", 10, lambda n, m: (meta(64, n), 1, ids(64, m), meta(64, m))),
    ("scatter_reduce", 6, lambda n, m: expanded(n, m, "amax", False)),
    ("index_put", 10, lambda n, m: (meta(n, 128), [ids(m)], meta(m, 128), True)),
    ("put", 12, lambda n, m: (meta(n), ids(m), meta(m), True)),
    ("embedding_dense_backward", 10, lambda n, m: (meta(m, 300), ids(m), n, -1, False)),
    ("repeat", 5, lambda n, m: (meta(n), [2 + m % 7, 1])),
    ("repeat_interleave", 2, lambda n, m: (ids(n), ids(n), ids(), [m])),
    ("cat", 4, lambda n, m: ([meta(n), meta(m)], 0)),
    ("flip", 5, lambda n, m: (meta(8, n), [1])),
    ("roll", 12, lambda n, m: (meta(8, n), [m % 99], [1])),
    ("pixel_shuffle", 4, lambda n, m: (meta(n, 16, 8, 8), 2)),
    ("pixel_unshuffle", 4, lambda n, m: (meta(n, 4, 16, 16), 2)),
    ("channel_shuffle", 5, lambda n, m: (meta(2, 16, n), 4)),
    ("pad", 16, lambda n, m: (meta(8, n), [0, 1 + m % 99], "constant", 0.0)),
    ("pad_backward", 8, lambda n, m: (meta(8, n + 4), meta(8, n), [2, 2], "reflect")),
    ("clone", 4, lambda n, m: (meta(n, 64).T, torch.contiguous_format)),
    ("copy_", 4, lambda n, m: (meta(64, n), meta(n, 64).T)),
    ("embedding_bag", 6, lambda n, m: (meta(n, 64), ids(m), ids(n // 8), False, 1)),
    ("embedding_bag_backward", 12, lambda n, m: (meta(99, 64), ids(m), ids(m), ids(99), ids(0), n, False, 0, None)),
    ("embedding_bag_weights_backward", 4, lambda n, m: (meta(99, 64), meta(n, 64), ids(m), ids(99), ids(m), 0)),
    ("segment_reduce", 6, lambda n, m: (meta(m, 64), "max", None, None, ids(n), 0, False, None)),
    ("segment_reduce_backward", 3, lambda n, m: (meta(n, 8), meta(n, 8), meta(m, 8), "sum", None, ids(n + 1), 0, None)),
    ("coalesce", 22, lambda n, m: (meta(m, 64), ids(m), n)),
    ("sparse_add", 6, lambda n, m: (meta(n, 64), [ids(m)], meta(m, 64), -0.5)),
    ("sparse_mm", 6, lambda n, m: (meta(m), ids(n + 1), ids(m), meta(n, 64), n, "csr")),
    ("bincount", 6, lambda n, m: (ids(m), None, n)),
    ("unique", 12, lambda n, m: (ids(m), n, True, False, 0)),
    ("nonzero", 3, lambda n, m: (meta(n, m, dtype=torch.bool),)),
    ("slice_scatter", 4, lambda n, m: (meta(n + m, 64), meta(m, 64), 0, n)),
    ("select_scatter", 4, lambda n, m: (meta(n, 3, 64), meta(n, 64), 1, m % 3)),
    ("diagonal_scatter", 1, lambda n, m: (meta(n, 3, 3), meta(n, 3), 0, 1, 2)),
    ("slice_backward", 4, lambda n, m: (meta(m, 64), [n + m, 64], 0, 0, m, 1)),
    ("select_backward", 4, lambda n, m: (meta(n), [n, 3], 1, m % 3)),
    ("diagonal_backward", 1, lambda n, m: (meta(n, 3), [n, 3, 3], 0, 1, 2)),
    ("tril", 4, lambda n, m: (meta(n, n),)),
    ("triu", 8, lambda n, m: (meta(8, n, m), 1)),
    ("im2col", 16, lambda n, m: (meta(2, 3, n // 64, m // 64), [3, 3], [1, 1], [1, 1], [1, 1])),
    ("col2im", 8, lambda n, m: (meta(2, 27, 8 * n), [8, n], [3, 3], [1, 1], [1, 1], [1, 1])),
    ("unfold_backward", 4, lambda n, m: (meta(8, n - 3, 4), [8, n], 1, 4, 1)),
    (STATISTICS, 4, lambda n, m: (contraction(n, m)[0], [meta(m, 8)], "logsumexp")),
    (FORMULA, 1, lambda n, m: (contraction(n, m)[0], [meta(m, 8)], [meta(n, 8)] * 2, "softmax")),
    (SORT, 7, lambda n, m: (ids(m), [n])),
    (CONTRACT, 4, contraction),
]


def taken(operator, calls):
    """The kernels, and the executables."""
    forget_plans()
    keys = ((args, signature.describe(operator, args, None, Config(NVIDIA))[2]) for args in calls)
    bounds = [signature.answer_for(operator, args, key) for args, key in keys]
    forget_plans()
    return {launch.kernel for bound in bounds for launch in bound.job.launches}, {one.executable for one in bounds}


def test_every_operator_has_a_run():
    assert {operator for operator, *_ in RUNS} >= OPERATORS.keys()


@pytest.mark.parametrize(("operator", "most", "arguments"), RUNS, ids=[getattr(run[0], "name", run[0]) for run in RUNS])
def test_sizes_that_double(operator, most, arguments):
    chance = random.Random(0)
    calls = (arguments(chance.randrange(10_000, 20_000), chance.randrange(10_000, 20_000)) for _ in range(200))
    kernels, executables = taken(OPERATORS.get(operator, operator), calls)
    assert 1 <= len(kernels) <= most and len(executables) <= 20


@pytest.mark.parametrize("rank", [1, 2, 4])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
def test_a_ragged_cat_takes_eight_kernels_whatever_its_axis_count_layouts_and_alignments(dtype, rank):
    chance = random.Random(0)

    def call():
        axis, unit, most = chance.randrange(rank), chance.choice([1, 1, 2, 4, 16]), chance.choice([2, 3, 70])
        shape, layouts = [chance.choice([1, 2, 8, 9]) for _ in range(rank)], chance.choice([["contiguous"], [*LAYOUTS]])
        lengths = (unit * chance.randrange(most) for _ in range(chance.choice([1, 2, 3, 5, 8, 9, 20])))
        inputs = (meta(*shape[:axis], length, *shape[axis + 1 :], dtype=dtype) for length in lengths)
        return [LAYOUTS[chance.choice(layouts)](one) for one in inputs], axis

    kernels, _ = taken(OPERATORS["cat"], (call() for _ in range(150)))
    assert 3 <= len(kernels) <= 8
