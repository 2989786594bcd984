"""Direct calls under autograd."""

import pytest
import torch
from harness import assert_same, ids, rand, served
from torch.autograd import forward_ad

import restride
from restride.integrations.twins import twin


def unique(index):
    return torch.stack([index[0], (index[0] + 1) % 3])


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
    "scatter": lambda lib, i: (lambda x, s: lib.scatter(x, 0, unique(i), s), [(3,), (2,)]),
    "scatter_value": lambda lib, i: (lambda x: lib.scatter_(x * 1, 0, i[:1], 2.0), [(3,)]),
    "index_copy": lambda lib, i: (lambda x, s: lib.index_copy(x, 1, unique(i), s), [(2, 3), (2, 2)]),
    "index_copy_0d": lambda lib, i: (lambda x, s: lib.index_copy_(x * 1, 0, i[0], s), [(3,), ()]),
    "index_fill": lambda lib, i: (lambda x: lib.index_fill(x, 0, i[:1], 2.0), [(3, 2)]),
    "index_fill_tensor": lambda lib, i: (lambda x, v: lib.index_fill_(x * 1, -1, i, v), [(2, 4), ()]),
    "index_put": lambda lib, i: (lambda x, v: lib.index_put(x, (unique(i),), v), [(3, 2), (2,)]),
    "index_put_sum": lambda lib, i: (lambda x, v: lib.index_put_(x * 1, (i[:, None], i - 3), v, True), [(3, 3), (4,)]),
    "put": lambda lib, i: (lambda x, s: lib.put(x, unique(i), s), [(2, 2), (1, 2)]),
    "put_sum": lambda lib, i: (lambda x, s: lib.put_(x * 1, i.view(2, 2), s, True), [(3,), (4,)]),
    "index": lambda lib, i: (lambda x: lib.index(x, [i[:, None], None, i - 3]), [(3, 2, 3)]),
    "index_mask": lambda lib, i: (lambda x: lib.index(x, [i != 1]), [(4, 2)]),
    "index_mask_inside": lambda lib, i: (lambda x: lib.index(x, [None, i != 1]), [(2, 4)]),
    "take": lambda lib, i: (lambda x: lib.take(x.T, i.view(2, 2) - 1), [(2, 3)]),
    "masked_select": lambda lib, i: (lambda x: lib.masked_select(x, i != 1), [(2, 1)]),
    "masked_scatter": lambda lib, i: (lambda x, s: lib.masked_scatter(x, i != 1, s), [(2, 1), (3, 3)]),
    "masked_scatter_": lambda lib, i: (lambda x, s: lib.masked_scatter_(x * 1, i != 1, s), [(4,), (5,)]),
    "repeat_interleave": lambda lib, i: (lambda x: lib.repeat_interleave(x, i + 1, 1), [(2, 4)]),
    "repeat_interleave_number": lambda lib, i: (lambda x: lib.repeat_interleave(x, 2), [(2, 3)]),
    "flip": lambda lib, i: (lambda x: lib.flip(x, (0, -1)), [(2, 2, 3)]),
    "roll": lambda lib, i: (lambda x: lib.roll(x, (1, -2), (0, 1)), [(3, 5)]),
    "roll_flat": lambda lib, i: (lambda x: lib.roll(x.T, 4), [(3, 5)]),
    "pixel_shuffle": lambda lib, i: (lambda x: lib.pixel_shuffle(x, 2), [(4, 2, 3)]),
    "pixel_unshuffle": lambda lib, i: (lambda x: lib.pixel_unshuffle(x, 2), [(2, 2, 4)]),
    "channel_shuffle": lambda lib, i: (lambda x: lib.channel_shuffle(x, 2), [(2, 6, 2)]),
    "clone": lambda lib, i: (lambda x: lib.clone(x, memory_format=torch.channels_last), [(2, 3, 2, 2)]),
    "pad_constant": lambda lib, i: (lambda x: lib.pad(x, (2, -1), value=1.5), [(2, 3)]),
    "pad_reflect": lambda lib, i: (lambda x: lib.pad(x, (2, -1, 1, 1), "reflect"), [(1, 2, 3)]),
    "pad_replicate": lambda lib, i: (lambda x: lib.pad(x, (2, -1), "replicate"), [(2, 3)]),
    "pad_replicate_wide": lambda lib, i: (lambda x: lib.pad(x, (6, 1, 0, 5), "replicate"), [(1, 2, 3)]),
    "pad_circular": lambda lib, i: (lambda x: lib.pad(x, (2, -1), "circular"), [(2, 4)]),
    "repeat": lambda lib, i: (lambda x: lib.repeat(x, (2, 1, 3)), [(2, 2)]),
    "repeat_0d": lambda lib, i: (lambda x: lib.repeat(x, ()), [()]),
    "cat": lambda lib, i: (lambda *parts: lib.cat(parts, -1), [(2, 1), (0,), (2, 3)]),
    "vstack": lambda lib, i: (lambda *parts: lib.vstack(parts), [(3,), (2, 3)]),
}


class Stock:
    def __getattr__(self, name):
        return twin(name)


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


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
def test_gradients_of_reductions_with_ties_and_zeros_are_pytorchs(reduce, include_self, in_place):
    index, weights = ids(5, 9), rand(6, 4, dtype=torch.float64)
    base, source = ((ids(4, count, 4) - 1).double().requires_grad_() for count in (6, 9))
    calls = [("scatter_reduce", index[:, None].expand(9, 4)), ("scatter_reduce", ids(5, 9, 4)), ("index_reduce", index)]
    for name, index in calls[: 2 if reduce == "sum" else 3]:
        results = [
            getattr(library, name + "_" * in_place)(base * 1, 0, index, source, reduce, include_self=include_self)
            for library in (Stock(), restride)
        ]
        want = torch.autograd.grad(results[0], (base, source), weights)
        with served():
            torch.testing.assert_close(torch.autograd.grad(results[1], (base, source), weights), want)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("reduce", ["mean", "prod", "amax"])
def test_second_and_forward_derivatives_of_reductions_match_finite_differences(reduce, include_self):
    index = torch.tensor([0, 1, 0, 1, 2]).to(rand().device)
    base, source = rand(4, dtype=torch.float64), rand(5, dtype=torch.float64)
    if reduce == "prod":
        source[:2] = 0  # one zero in each of two products

    def function(base, source):
        return restride.index_reduce(base, 0, index, source, reduce, include_self=include_self)

    inputs, options = (base.requires_grad_(), source.requires_grad_()), {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, **options)


@pytest.mark.parametrize("by_frequency", [False, True])
def test_the_derivatives_of_an_embeddings_gradient_match_finite_differences(by_frequency):
    index, grad = ids(3, 2, 3), rand(2, 3, 2, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda grad: restride.embedding_dense_backward(grad, index, 4, 1, by_frequency),
        grad,
        check_forward_ad=True,
        fast_mode=True,
    )


def test_a_mean_over_a_hub_has_the_right_gradient_in_16_bits():
    source, index = rand(512, 8, dtype=torch.bfloat16).requires_grad_(), ids(1, 512, 1).expand(512, 8)
    restride.scatter_reduce(source[:1].detach(), 0, index, source, "mean", include_self=False).sum().backward()
    assert (source.grad == 1 / 512).all()


def test_a_leaf_is_not_reduced_in_place():
    leaf = rand(3).zero_().requires_grad_()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        restride.scatter_reduce_(leaf, 0, ids(3, 4), rand(4).abs(), "amax")
    assert not leaf.any()


def test_scatter_with_reduce_has_no_derivative_as_in_pytorch():
    for library in (Stock(), restride):
        result = library.scatter(rand(3).requires_grad_(), 0, ids(3, 2), 2.0, reduce="multiply")
        with pytest.raises(RuntimeError, match="derivative"):
            result.sum().backward()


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
