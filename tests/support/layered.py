"""Layers of PyTorch Geometric as users write them, and checks of a layer beside its own results without restride."""

import copy
import re

import torch
from fusing import assert_near
from harness import DEVICE, ids, needs_geometric, rand
from torch.utils._pytree import tree_leaves

import restride

needs_geometric()

from torch_geometric import nn as G  # noqa: E402

NODES, EDGES, WIDTH = 9, 53, 8
FUSED = "gather_reduce_fused"


class Layer(G.MessagePassing):
    """Its message is `function(self, x_i, x_j, edge_attr)`."""

    def __init__(self, function, aggr="sum", **attributes):
        super().__init__(aggr)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, edge_index, edge_attr=None):
        return self.propagate(edge_index, x=x, edge_attr=edge_attr)

    def message(self, x_i, x_j, edge_attr):
        return self.function(self, x_i, x_j, edge_attr)


def floats(*shape, dtype=torch.float32):
    return rand(*shape, dtype=dtype).requires_grad_()


def graph(nodes=NODES, edges=EDGES, dtype=torch.float32):
    """The last node has no edges."""
    return floats(nodes, WIDTH, dtype=dtype), ids(nodes - 1, 2, edges)


def passes(layer, *args, **kwargs):
    """Its float results, and the gradients of its arguments and weights, with the same random numbers each time."""
    weights = [one for one in layer.parameters() if one.requires_grad]
    tensors = [one for one in tree_leaves(args) if torch.is_tensor(one)]
    torch.manual_seed(1)
    found = [one for one in tree_leaves(layer(*args, **kwargs)) if one.is_floating_point()]
    tracked = [one for one in found if one.requires_grad]
    wanted = [one for one in (*tensors, *weights) if one.requires_grad]
    slopes = [(torch.arange(one.numel()) % 7 - 2.5).view(one.shape).to(one) for one in tracked]
    return [*found, *(torch.autograd.grad(tracked, wanted, slopes, materialize_grads=True) if tracked else ())]


def outcomes(calls):
    return {outcome for own in calls.layers.values() for outcome in own}


def compare(layer, *args, roundings=256, **kwargs):
    """With restride it gives what a copy of it does without. Returns the record."""
    want = passes(copy.deepcopy(layer.to(DEVICE)), *args, **kwargs)
    with restride.use(min_bytes=0), restride.record() as calls:
        got = passes(layer, *args, **kwargs)
    assert [(one.dtype, one.stride(), one.requires_grad) for one in got] == [
        (one.dtype, one.stride(), one.requires_grad) for one in want
    ]
    assert_near(got, want, roundings)
    return calls


def assert_fused(layer, *args, **kwargs):
    calls = compare(layer, *args, **kwargs)
    assert outcomes(calls) == {"fused"} and calls[FUSED].served, calls
    return calls


def assert_left(reason, layer, *args, **kwargs):
    calls = compare(layer, *args, **kwargs)
    assert len(found := outcomes(calls)) == 1 and re.search(reason, found.pop()) and FUSED not in calls, calls
