"""PyTorch's own samples of the operators that the pass looks at, with their odd ranks and empty tensors."""

import pytest
import torch
from fusing import Fused, assert_near, results
from harness import DEVICE
from torch.utils._pytree import tree_flatten, tree_unflatten

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

NAMES = ["index_add", "index_put", "scatter_add", "scatter_reduce.sum", "scatter_reduce.amax", "scatter_reduce.mean"]
NAMES += ["index_reduce.amin", "index_reduce.mean", "gather", "index_select", "nn.functional.embedding", "__getitem__"]
NAMES += ["take", "take_along_dim"]
MOST = 30


@pytest.mark.parametrize("name", NAMES)
def test_the_pass_changes_no_value_or_gradient(name):
    from torch.testing._internal.common_methods_invocations import op_db

    [info], outcomes = [info for info in op_db if info.full_name == name], set()
    samples = list(info.sample_inputs(DEVICE, torch.float32, requires_grad=True))
    for number, sample in enumerate(samples[:: -(-len(samples) // MOST)]):
        if sample.kwargs.get("sparse") or sample.kwargs.get("max_norm"):
            continue
        leaves, layout = tree_flatten(((sample.input, *sample.args), sample.kwargs))

        def call(*leaves, layout=layout):
            args, kwargs = tree_unflatten(leaves, layout)
            return info.op(*args, **kwargs)

        options = {"decomposed": bool(number % 2), "fullgraph": False}
        want, compiled = results(Fused(call, operators=(), **options), *leaves), Fused(call, **options)
        assert_near(results(compiled, *leaves), want)
        outcomes.update(compiled.outcomes)
    assert outcomes & {"fused", "served"}
