"""Direct calls under autograd."""

import pytest
import torch
from harness import assert_same, ids, rand, served
from torch.autograd import forward_ad

import restride

# Each takes the namespace to call, and returns a function with its differentiable inputs' shapes.
CALLS = {
    "gather": lambda lib, i: (lambda x: lib.gather(x, 0, i[:, None].expand(4, 2)), [(3, 2)]),
    "index_select": lambda lib, i: (lambda x: lib.index_select(x, -1, i), [(2, 3)]),
    "index_select_0d": lambda lib, i: (lambda x: lib.index_select(x, 0, i[:1] * 0), [()]),
    "index_select_0d_index": lambda lib, i: (lambda x: lib.index_select(x, 0, i[0]), [(3, 2)]),
    "index_add": lambda lib, i: (lambda x, s: lib.index_add(x, 0, i, s, alpha=1.5), [(3, 2), (4, 2)]),
    "index_add_": lambda lib, i: (lambda x, s: lib.index_add_(x * 1, 0, i, s), [(3, 2), (4, 2)]),
    "index_add_view": lambda lib, i: (lambda x, s: (lib.index_add_((y := x * 1)[1], 0, i, s), y)[1], [(2, 3), (4,)]),
    "scatter_add": lambda lib, i: (lambda x, s: lib.scatter_add(x, 0, i, s), [(3,), (4,)]),
    "scatter_add_": lambda lib, i: (lambda x, s: lib.scatter_add_(x * 1, 0, i, s), [(3,), (4,)]),
    "repeat": lambda lib, i: (lambda x: lib.repeat(x, (2, 1, 3)), [(2, 2)]),
    "repeat_0d": lambda lib, i: (lambda x: lib.repeat(x, ()), [()]),
    "cat": lambda lib, i: (lambda *parts: lib.cat(parts, -1), [(2, 1), (0,), (2, 3)]),
    "vstack": lambda lib, i: (lambda *parts: lib.vstack(parts), [(3,), (2, 3)]),
}


class Stock:
    def __getattr__(self, name):
        return getattr(torch, name, None) or getattr(torch.Tensor, name)


def derivatives(library, name, dtype):
    torch.manual_seed(0)
    function, shapes = CALLS[name](library, ids(3, 4))
    inputs = [rand(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    first = torch.autograd.grad(function(*inputs).abs().pow(3).sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(grad.abs().square().sum() for grad in first), inputs, materialize_grads=True)
    with forward_ad.dual_level():
        plain = [x.detach() for x in inputs]
        duals = [forward_ad.make_dual(x, rand(*x.shape, dtype=dtype)) for x in plain]
        tangents = [forward_ad.unpack_dual(function(*xs)).tangent for xs in (duals, [*plain[:-1], duals[-1]])]
    return first, second, tangents


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", CALLS)
def test_first_second_and_forward_derivatives_are_pytorchs(name, dtype):
    want = derivatives(Stock(), name, dtype)
    with served():
        torch.testing.assert_close(derivatives(restride, name, dtype), want)


def test_backward_runs_our_kernels_and_sums_in_fp32():
    source = rand(2, 8, dtype=torch.bfloat16).requires_grad_()
    with served() as lines:
        restride.index_select(source, 0, ids(1, 1000)).sum().backward()
        restride.gather(source, 0, ids(1, 1000, 8) + 1).sum().backward()
    assert [line.split(":")[0] for line in lines] == ["index_select", "index_add", "gather", "scatter_add"]
    assert (source.grad == 1000).all()


def test_gradients_of_mixed_dtypes():
    inputs = [rand(2, dtype=dtype).requires_grad_() for dtype in (torch.float16, torch.complex64)]
    got, want = (torch.autograd.grad(cat(inputs).abs().sum(), inputs) for cat in (restride.cat, torch.cat))
    torch.testing.assert_close(got, want)


def test_the_gradient_under_a_complex_alpha_matches_finite_differences():
    base, index, source = rand(2, dtype=torch.complex128), ids(2, 2), rand(2, dtype=torch.complex128).requires_grad_()
    assert torch.autograd.gradcheck(lambda s: restride.index_add(base, 0, index, s, alpha=1 - 2j), source)


def test_a_sparse_gradient_on_request():
    source, index = rand(3, 2).requires_grad_(), ids(3, 4, 2)
    got, want = (
        torch.autograd.grad(f(source, 0, index, sparse_grad=True).sum(), source)[0]
        for f in (restride.gather, torch.gather)
    )
    assert got.is_sparse
    assert_same(got.to_dense(), want.to_dense())


@pytest.mark.parametrize("how", ["in place", "in place, tracked", "out", "index"])
def test_changing_a_saved_tensor_fails_in_backward(how):
    weight, saved, index = rand(3).requires_grad_(), rand(3), ids(3, 3)
    loss = restride.index_select(weight * saved, 0, index).sum()
    {
        "in place": lambda: restride.index_add_(saved, 0, index, rand(3)),
        "in place, tracked": lambda: restride.index_add_(saved, 0, index, weight),
        "out": lambda: restride.index_select(rand(3), 0, index, out=saved),
        "index": index.zero_,
    }[how]()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_are_updated_only_in_inference_mode():
    index, ones = ids(1, 2), rand(2).fill_(1)
    with torch.inference_mode():
        total = restride.index_add_(rand(1).zero_(), 0, index, ones)
    with pytest.raises(RuntimeError, match="inference tensor"):
        restride.index_add_(total, 0, index, ones)
    assert total.item() == 2


def test_a_conjugated_tensor_is_updated_in_place():
    got, index, source = (
        rand(3, dtype=torch.complex64),
        torch.arange(3).to(rand().device),
        rand(3, dtype=torch.complex64),
    )
    want = got + source.conj()
    restride.index_add_(got.conj(), 0, index, source)
    assert_same(got, want)
