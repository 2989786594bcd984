"""torch.compile: around the drop-in, and through direct calls."""

import warnings

import pytest
import torch
from functorch.compile import make_boxed_func
from harness import DEVICE, LAYOUTS, assert_same, ids, python, rand
from test_fits import network
from test_gradients import CALLS, Stock
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

import restride

# Inductor would take minutes over its C++ for the CPU.
BACKEND = "aot_eager" if DEVICE == "cpu" else "inductor"


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def whole_graph(function):
    """On torch 2.9 a size that depends on values must be allowed, for PyTorch's own operators too."""
    compiled = torch.compile(function, fullgraph=True, backend=BACKEND)
    if torch.__version__ >= "2.10":
        return compiled
    return torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)(compiled)


@pytest.mark.parametrize("backend", ["eager", BACKEND])
def test_the_drop_in_adds_no_graph_and_no_warning(backend):
    x, index = rand(6, 8).requires_grad_(), ids(6, 6)

    def model(x):
        y = network(x, index)
        return torch.compiler.disable(lambda y: y.repeat(2, 1))(y).flip(0)

    def observe():
        torch.compiler.reset()
        counter = CompileCounterWithBackend(backend)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compiled = torch.compile(model, backend=counter)
            result = [compiled(x), compiled(x)][1]
            results = result, torch.autograd.grad(result.square().sum(), x)
        return results, (counter.frame_count, counter.op_count), {str(one.message) for one in caught}

    want, graphs, said = observe()
    with restride.use(min_bytes=0), restride.record() as calls:
        got, our_graphs, we_said = observe()
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert our_graphs == graphs and we_said <= said and calls["repeat"].served


def test_turning_it_on_does_not_recompile():
    counter, x, index = CompileCounterWithBackend("eager"), rand(6, 8), ids(6, 6)
    compiled = torch.compile(network, backend=counter, fullgraph=True)
    want = compiled(x, index)
    with restride.use(min_bytes=0):
        torch.testing.assert_close(compiled(x, index), want)
    assert counter.frame_count == 1


COMPILE_AFTER_DISABLE = """
import torch, restride
from harness import DEVICE
from torch._dispatch.python import enable_python_dispatcher

def work():
    x = torch.ones(4, 2, 2, device=DEVICE, requires_grad=True)
    torch.compiler.reset()
    torch.compile(torch.sin, backend="aot_eager")(x)
    with enable_python_dispatcher():
        return x.clone().sum() + x.repeat(2, 1, 1).sum() + torch.nn.functional.pad(x, (1, 1), "circular").sum()

with restride.use(min_bytes=0):
    print(work().item())
print(work().item())
"""


def test_compiling_after_disable_finds_pytorchs_kernels():
    """In a process of its own, where the compiler first meets these operators overridden. A stale route segfaults."""
    done = python("-c", COMPILE_AFTER_DISABLE)
    assert (done.returncode, done.stdout.split()) == (0, ["80.0", "80.0"]), done.stderr


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CALLS)
def test_a_direct_call_compiles_whole_and_runs_our_kernels_in_both_passes(name):
    index = ids(3, 4)
    (stock, shapes), (ours, _) = (CALLS[name](library, index) for library in (Stock(), restride))
    inputs = [rand(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]

    def passes(function):
        with restride.record() as forward:
            result = function(*inputs)
        with restride.record() as backward:
            grads = torch.autograd.grad(result.pow(3).sum(), inputs, materialize_grads=True)
        return (result, grads), [{name for name in calls if calls[name].served} for calls in (forward, backward)]

    want, (_, eager_operators) = passes(stock)[0], passes(ours)
    got, operators = passes(whole_graph(ours))
    torch.testing.assert_close(got, want)
    assert operators[0] and operators[1] <= eager_operators[0] | eager_operators[1]
    assert bool(operators[1]) == bool(eager_operators[1])


@pytest.mark.parametrize(("shape", "dim"), [((3, 2), 0), ((2, 3, 2), -2), ((), 0)])
def test_the_gradient_of_a_fills_value_needs_no_count_of_distinct_ids(shape, dim):
    """Inductor gets that count wrong in torch 2.11."""
    index, inputs = ids(shape[dim] if shape else 1, 4), [rand(*own).requires_grad_() for own in (shape, ())]
    operators = set()

    def noted(graph, _):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    def both(function):
        result = function(inputs[0], dim, index, inputs[1])
        return result, torch.autograd.grad(result.pow(3).sum(), inputs)

    got = both(torch.compile(restride.index_fill, fullgraph=True, backend=aot_autograd(fw_compiler=noted)))
    torch.testing.assert_close(got, both(torch.index_fill))
    assert "restride.served_index_fill.int_Scalar" in operators and not any("unique" in name for name in operators)


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax"])
def test_reductions_and_their_gradients(reduce):
    index, inputs = ids(5, 9, 4), [rand(n, 4, dtype=torch.float64).requires_grad_() for n in (5, 9)]

    def both(function):
        result = function(inputs[0], 0, index, inputs[1], reduce, include_self=False)
        return result, torch.autograd.grad(result.square().sum(), inputs)

    got = both(torch.compile(restride.scatter_reduce, fullgraph=True, backend=BACKEND))
    torch.testing.assert_close(got, both(torch.scatter_reduce))


def test_sizes_stay_dynamic():
    counter = CompileCounterWithBackend(BACKEND)

    def grow(library, x, index):
        rows = library.index_select(library.cat([x, x], 0), 0, index)
        return library.pad(library.repeat(rows, (1, x.shape[0])), (0, index.shape[0]))

    compiled = torch.compile(grow, fullgraph=True, dynamic=True, backend=counter)
    for rows, count in [(3, 7), (5, 9), (11, 6)]:
        x, index = rand(rows, 4), ids(rows, count)
        assert_same(compiled(restride, x, index), grow(Stock(), x, index))
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["eager", BACKEND])
@pytest.mark.parametrize(("dtype", "alpha"), [(torch.float32, 0.5), (torch.complex64, 0.5 + 1j)])
def test_writes_land_in_the_callers_tensors(backend, dtype, alpha):
    def write(library, base, out, index, source):
        library.index_add_(base[1:], 0, index, source, alpha=alpha)
        library.scatter_(base, 0, index[:1, None], value=True)
        return library.index_select(base, 0, index, out=out)

    index, source = torch.arange(3, device=DEVICE), rand(3, 4, dtype=dtype)
    got, want = ([torch.ones_like(source).repeat(2, 1), torch.zeros_like(source)] for _ in range(2))
    write(restride, *want, index, source)
    with restride.record() as calls, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
        torch.compile(write, fullgraph=True, backend=backend)(restride, *got, index, source)
    torch.testing.assert_close(got, want)
    assert {name: tally.served for name, tally in calls.items()} == {"index_add": 1, "scatter": 1, "index_select": 1}


@pytest.mark.parametrize("layout", ["transposed", "sliced", "channels_last"])
def test_results_have_the_strides_that_the_graph_expects(layout):
    def moves(x, index):
        results = restride.cat([x, x], 1), restride.roll(x, 1, 2), restride.index_add(x, 0, index, x), restride.clone(x)
        results += (restride.pixel_shuffle(x, 2),)
        return results, [result.permute(result.dim_order()).view(-1) for result in results]

    x = rand(2, 4, 3, 5)
    x = x.contiguous(memory_format=torch.channels_last) if layout == "channels_last" else LAYOUTS[layout](x)
    index = torch.arange(2, device=DEVICE)
    with restride.record() as calls:
        results, flat = torch.compile(moves, fullgraph=True, backend=BACKEND)(x, index)
    assert [tally.served for tally in calls.values()] == [1] * 5
    torch.testing.assert_close(results, moves(x, index)[0])
    torch.testing.assert_close(flat, [result.permute(result.dim_order()).flatten() for result in results])


def test_a_compiled_sum_keeps_its_accuracy():
    ones, zeros = torch.ones(1000, device=DEVICE).bfloat16(), torch.zeros(1000, dtype=torch.int64, device=DEVICE)
    table = ones[:1].clone().requires_grad_()
    torch.compile(restride.index_select, fullgraph=True, backend=BACKEND)(table, 0, zeros).backward(ones)
    assert table.grad.item() == 1000
