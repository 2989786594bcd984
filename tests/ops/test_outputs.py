"""Nodes with several outputs, and terms that are expressions, from an operator that exists only here."""

import pytest
import torch
from catalogue import SHORT_CHUNKS
from harness import DEVICE, assert_sum, exact, ids, profile, rand, served

from restride.backends import detect
from restride.compiler.pipeline import Config
from restride.ir.dtypes import FLOAT32
from restride.ir.nodes import Output, ScatterReduce
from restride.ir.reduction import Update
from restride.ir.terms import Apply, Read, Scalar
from restride.ir.views import ZEROS, Index
from restride.ops import OPERATORS
from restride.ops.operand import Lowering, result_of
from restride.runtime.call import Call

BINS = 6
SCALED = Apply("add", FLOAT32, (Apply("mul", FLOAT32, (Read(0), Read(1))), Scalar(0)))
TERMS = {"sum": SCALED, "mean": Apply("mul", FLOAT32, (Read(0), Read(0))), "amax": Read(0)}


def moments(out, x, weight, index):
    """For each id: the sum of `x * weight + 0.5`, the mean of the squares of x, and its largest."""
    count, width = x.shape
    result = result_of(out, (len(TERMS), BINS, width), x.dtype)
    targets = (result.view(result.strides[1:]).advanced(n * result.strides[0]) for n in range(len(TERMS)))
    outputs = tuple(
        Output(target, term, Update(reduction, include_self=False), target._replace(slot=ZEROS))
        for target, (reduction, term) in zip(targets, TERMS.items(), strict=True)
    )
    indices, sources = (Index(index.index_view((1, 0)), (BINS,)),), (x.view(), weight.view((1, 0)))
    return Lowering(result, [ScatterReduce((count, width, 1), 0, indices, outputs, sources, (0.5,))])


MOMENTS = OPERATORS["index_select"]._replace(name="moments", lower=moments)


@pytest.mark.profiles
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("count", "width"), [(12, 32), (90, 5)])
def test_one_pass_over_the_entries_fills_every_output(count, width, dtype):
    x, weight, index = rand(count, width, dtype=dtype), rand(count), ids(BINS - 1, count)
    with profile(**SHORT_CHUNKS), served() as lines:
        call = Call(MOMENTS, (x, weight, index), None, Config(detect.for_device(x.device))).ready()
        got = call.run()
    assert sum("segmented_reduce" in launch.kernel.name for launch in call.launcher.job.launches) == 1
    assert ("partial_reduce" in lines[0]) == (count > 16) and got.device.type == DEVICE
    x, weight, index = exact([x, weight, index[:, None].expand_as(x)])
    for result, reduction, terms in zip(got, TERMS, (x * weight[:, None] + 0.5, x * x, x), strict=True):
        assert_sum(result, x.new_zeros(BINS, width).scatter_reduce(0, index, terms, reduction, include_self=False))
