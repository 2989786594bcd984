"""A call lets go of its tensors when it returns: device memory must not wait for the garbage collector."""

import contextlib
import gc
from functools import partial

import pytest
import torch
from harness import ids, rand
from test_gradients import CALLS, Stock
from test_graphs import whole_graph

import restride


def tensors_in_cycles(step):
    """How many tensors only the collector could free after a step."""
    while gc.collect():  # what the compiler left behind takes several passes
        pass
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step()
        gc.collect()
        return sum(issubclass(type(one), torch.Tensor) for one in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def train(function, shapes):
    inputs = [rand(*shape).requires_grad_() for shape in shapes]
    torch.autograd.grad(function(*inputs).sum(), inputs, materialize_grads=True)


def test_a_cycle_is_seen():
    def step():
        cycle = [rand(2)]
        cycle.append(cycle)

    assert tensors_in_cycles(step) == 1


@pytest.mark.parametrize("way", ["direct", "drop_in", "compiled", "verified"])
def test_no_tensor_is_left_in_a_cycle(way):
    names = CALLS if way in ("direct", "drop_in") else ["index_select", "index_add_", "cat"]
    torch.compiler.reset()
    steps = []
    for name in names:
        function, shapes = CALLS[name](Stock() if way == "drop_in" else restride, ids(3, 4))
        steps.append(partial(train, whole_graph(function) if way == "compiled" else function, shapes))
    with restride.use(min_bytes=0):
        with restride.record(verify=way == "verified") as calls:
            for step in steps:  # compiling and importing leave cycles of their own
                step()
        assert calls["index_select"].served
        with restride.record(verify=True) if way == "verified" else contextlib.nullcontext():
            assert tensors_in_cycles(lambda: [step() for step in steps]) == 0
