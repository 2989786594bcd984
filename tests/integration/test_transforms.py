"""Direct calls and `gather_reduce` under `torch.func` and the tracers, and the hooks that force a backward pass."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import ids, logged, rand, served
from test_gather_reduce import formula
from test_gradients import CALLS, Stock
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import restride

F64 = torch.float64


def message_passing(reduce):
    def build(library, index):
        function = restride.gather_reduce if library is restride else formula
        return lambda x, weight: function(x, index, index.flip(0), 4, weight, reduce), [(3, 2), (4,)]

    return build


CASES = CALLS | {f"gather_reduce_{reduce}": message_passing(reduce) for reduce in ("sum", "mean", "amax")}
CASES["index_reduce"] = lambda lib, i: (lambda x, s: lib.index_reduce(x, 0, i, s, "amax"), [(3, 2), (4, 2)])
CASES["scatter_reduce"] = lambda lib, i: (lambda x, s: lib.scatter_reduce(x, 0, i, s, "mean"), [(3,), (4,)])


def both(name):
    """PyTorch's function, ours, and a maker of inputs."""
    index = ids(3, 4)
    (stock, shapes), (ours, _) = (CASES[name](library, index) for library in (Stock(), restride))
    return stock, ours, lambda *batch: [rand(*batch, *shape, dtype=F64) for shape in shapes]


TRANSFORMS = {
    "grad": lambda f, count: func.grad(lambda *xs: f(*xs).pow(3).sum(), tuple(range(count))),
    "jacrev": lambda f, count: func.jacrev(f, tuple(range(count))),
    "jacfwd": lambda f, count: func.jacfwd(f, tuple(range(count))),
    "vmap": lambda f, count: func.vmap(f),
    "per_sample": lambda f, count: func.vmap(TRANSFORMS["grad"](f, count)),
}
FAIL_IN_PYTORCH = {
    "jacfwd": ("clone", "index_reduce", "index_select_0d_index"),
    "vmap": ("clone",),
    "per_sample": ("clone", "index_select_0d_index"),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_a_transform_gives_pytorchs_result_by_our_kernels(name, transform):
    stock, ours, make = both(name)
    inputs = make(2) if transform in ("vmap", "per_sample") else make()
    try:
        want = TRANSFORMS[transform](stock, len(inputs))(*inputs)
    except RuntimeError as error:
        if name not in FAIL_IN_PYTORCH.get(transform, ()):
            raise
        pytest.skip(f"PyTorch's own operator fails there: {error}")
    with served():
        got = TRANSFORMS[transform](ours, len(inputs))(*inputs)
    torch.testing.assert_close(got, want)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, inputs):
    return torch.export.export(Module(function), tuple(inputs))


def jit_traced(function, inputs):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    return torch.jit.trace(function, tuple(inputs), check_trace=False)


TRACERS = {
    "make_fx": lambda function, inputs: make_fx(function)(*inputs),
    "export": lambda function, inputs: exported(function, inputs).module(),
    "jit": jit_traced,
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_a_traced_graph_runs_our_kernels_on_new_inputs_in_both_passes(name, tracer):
    stock, ours, make = both(name)
    graph, inputs = TRACERS[tracer](ours, make()), [x.requires_grad_() for x in make()]

    def passes(function):
        result = function(*inputs)
        return result, torch.autograd.grad(result.pow(3).sum(), inputs, materialize_grads=True)

    want = passes(stock)
    with served():
        got = passes(graph)
    torch.testing.assert_close(got, want)


def test_an_exported_program_is_saved_and_loaded_with_plain_arguments():
    def function(x, index):
        rows = restride.pad(restride.index_select(x, 0, index), (1, 2), "reflect")
        return restride.gather_reduce(restride.index_add(rows, 0, index, rows, alpha=2), index, index, 5)

    inputs, file = (rand(5, 4), ids(5, 5)), io.BytesIO()
    program = exported(function, inputs).run_decompositions()
    texts = {arg for node in program.graph.nodes for arg in node.args if isinstance(arg, str)}
    assert texts == {"neighbour", "sum"}
    torch.export.save(program, file)
    want, loaded = function(*inputs), torch.export.load(io.BytesIO(file.getvalue())).module()
    with served():
        torch.testing.assert_close(loaded(*inputs), want)


def operators(lines):
    return [line.partition(":")[0] for line in lines]


def test_only_the_direct_calls_own_nodes_are_forced():
    x, index = rand(5, 4).requires_grad_(), ids(5, 9)
    loss = restride.index_select(x.flip(0), 0, index).roll(1, 0).sum()
    with logged() as lines, ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    assert operators(lines) == ["index_add"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_checkpoint_runs_again_is_not_forced(reentrant):
    x, index = rand(5, 4).requires_grad_(), ids(5, 9, 4)
    loss = checkpoint(lambda x: restride.gather(x.flip(0), 0, index + 0), x, use_reentrant=reentrant).sum()
    with logged() as lines:
        loss.backward()
    assert set(operators(lines)) - {"gather"} == {"scatter_add"}
    torch.testing.assert_close(x.grad, torch.autograd.grad(x.flip(0).gather(0, index).sum(), x)[0])


def test_a_backward_pass_that_raises_leaves_nothing_forced():
    x, index = rand(5, 4).requires_grad_(), ids(5, 9)
    loss = restride.index_select(x, 0, index).sum()
    index.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with logged() as lines:
        x.flip(0).sum().backward()
    assert not lines


@pytest.mark.parametrize("select", [lambda x, i: restride.index_select(x, 0, i), lambda x, i: restride.index(x, [i])])
def test_a_gradient_is_added_into_its_zeros_without_a_copy(select):
    loss = select(rand(500, 4).requires_grad_(), ids(500, 9)).sum()
    with served() as lines:
        loss.backward()
    assert len(lines) == 1 and "flat_move" not in lines[0]
