"""Padding in every mode, and its gradient."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    DTYPES,
    FLOATS,
    LAYOUTS,
    WRITABLE,
    assert_same,
    assert_sum,
    check_move,
    exact,
    logged,
    rand,
    served,
)
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import restride

pytestmark = pytest.mark.profiles

MODES = ["constant", "reflect", "replicate", "circular"]
AMOUNTS = [(2, 3), (-1, 2), (4, 4, 0, 0), (1, -2, 3, 3), (0, 0, 0, 0), (-1, -1, -2, 0), (1, 0, 2, -1, 2, 2)]


def shaped(amounts, dtype=torch.float32):
    return rand(2, 3, *(3, 4, 8)[3 - len(amounts) // 2 :], dtype=dtype)


def gradient(function, source, grad):
    source = source.detach().requires_grad_()
    return torch.autograd.grad(function(source), source, grad)[0]


@pytest.mark.parametrize("amounts", AMOUNTS)
@pytest.mark.parametrize("mode", MODES)
def test_any_pads_on_any_layout(mode, amounts):
    for arrange in (*LAYOUTS.values(), lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1)):
        check_move(F.pad, arrange(shaped(amounts)), amounts, mode)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    source = rand(2, 4, 8, dtype=dtype)
    check_move(F.pad, source, (4, 4, 1, 0), "constant", 3)
    check_move(F.pad, source, (1, 2), "circular")
    with served():  # PyTorch lacks some of these kernels
        assert_same(restride.pad(source, (2, 1), "reflect"), source[..., [2, 1, *range(8), 6]])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float16, -0.0),
        (torch.bfloat16, float("-inf")),
        (torch.int64, 2**62 + 1),
        (torch.complex128, 1 - 2j),
        (torch.uint8, 255),
    ],
)
def test_the_fill_is_exact(dtype, value):
    check_move(torch.constant_pad_nd, rand(3, 8, dtype=dtype), (8, 8, 1, 0), value)


def test_a_negative_pad_crops():
    with served():
        assert restride.pad(torch.tensor([1, 2, 3, 4], device=DEVICE), (-1, 2)).tolist() == [2, 3, 4, 0, 0]
    check_move(F.pad, rand(2, 4), (-4, 2), "constant", 7)
    check_move(F.pad, rand(0, 4), (1, 1, 2, 0), "constant", 7)
    check_move(F.pad, rand(0, 2, 4), (1, 1), "reflect")


@pytest.mark.parametrize("layout", WRITABLE)
def test_out_and_grad_input_are_written_in_place(layout):
    source, aten = rand(2, 3, 5), torch.ops.aten
    out, grad_input = LAYOUTS[layout](rand(2, 3, 8)), LAYOUTS[layout](rand(2, 3, 5))
    with restride.use(min_bytes=0), served():
        assert aten.reflection_pad1d(source, (1, 2), out=out) is out
        assert aten.replication_pad1d_backward(out, source, (2, 1), grad_input=grad_input) is grad_input
    assert torch.equal(out, F.pad(source, (1, 2), "reflect"))
    assert_sum(grad_input, aten.replication_pad1d_backward(exact(out), exact(source), (2, 1)))


@pytest.mark.parametrize("amounts", AMOUNTS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128])
def test_gradients_round_once(dtype, mode, amounts):
    source, pad = shaped(amounts, dtype), lambda x: F.pad(x, amounts, mode)
    grad = LAYOUTS["sliced"](rand(*pad(source).shape, dtype=dtype))
    want = gradient(pad, exact(source), exact(grad))
    with restride.use(min_bytes=0), served() as lines:
        assert_sum(gradient(pad, source, grad), want)
    assert len(lines) >= 2


@pytest.mark.parametrize(("amount", "folded"), [(26, True), (27, False), (1000, False)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_wide_border_does_not_stall(dtype, amount, folded):
    source = rand(2, 5, dtype=dtype)
    with restride.use(min_bytes=0), served() as lines:
        got = torch.ops.aten.replication_pad1d_backward(source.new_ones(2, 6 + amount), source, (amount, 1))
    assert got.tolist() == [torch.tensor([amount + 1, 1, 1, 1, 2], dtype=dtype).tolist()] * 2
    assert (lines == ["pad_backward: window_sum"]) == folded


@pytest.mark.parametrize(("mode", "amount"), [("reflect", 3), ("replicate", 1), ("replicate", 9), ("circular", 3)])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_gradients_repeat_in_deterministic_mode(axes, mode, amount):
    source, pad = rand(2, 2, *[4] * axes), lambda x: torch.ops.aten.pad(x, [amount] * 2 * axes, mode)
    grad = rand(*pad(source).shape)
    want = gradient(pad, exact(source), exact(grad))
    torch.use_deterministic_algorithms(True)
    with restride.use(min_bytes=0 if mode == "circular" else 2**40), logged() as lines:
        first, *others = (gradient(pad, source, grad) for _ in range(2 if DEVICE == "cpu" else 20))
    assert lines[-1].startswith("pad_backward") and "pytorch" not in lines[-1] and "atomic_scatter" not in lines[-1]
    assert_sum(first, want, terms=1000)
    assert all(torch.equal(first, other) for other in others)


def wrapped(x):
    return F.pad(x, (2, -1, 1, 2), "circular")


def tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(wrapped(forward_ad.make_dual(x, x * 2))).tangent


def inferred(x):
    with torch.inference_mode():
        return wrapped(x * 1)


TRANSFORMS = {
    "inference mode": inferred,
    "forward mode": tangent,
    "vmap": lambda x: torch.vmap(wrapped)(torch.stack([x, -x])),
    "jacrev": torch.func.jacrev(wrapped),
    "batched gradients": lambda x: torch.autograd.functional.jacobian(wrapped, x, vectorize=True),
    "hessian": lambda x: torch.autograd.functional.hessian(lambda x: wrapped(x).pow(3).sum(), x, vectorize=True),
    "functionalize": torch.func.functionalize(wrapped),
    "traced": lambda x: make_fx(wrapped)(x * 0)(x),
    "compiled": lambda x: gradient(
        torch.compile(lambda x: wrapped(x).sum(), backend="aot_eager", fullgraph=True), x, None
    ),
    "conjugated": lambda x: wrapped(torch.complex(x, x).conj()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_circular_padding_keeps_all_that_a_composite_has(name):
    source = rand(1, 3, 4, dtype=torch.float64)
    want = TRANSFORMS[name](source)
    torch.compiler.reset()
    with restride.use(min_bytes=0), logged() as lines:
        torch.testing.assert_close(TRANSFORMS[name](source), want)
    assert ({"pad: flat_move", "pad: persistent_move"} & set(lines)) or name not in (
        "inference mode",
        "batched gradients",
        "hessian",
    )


@pytest.mark.own_profile
def test_explain_sees_circular_padding():
    assert restride.explain(lambda x: wrapped(x).sum().backward(), rand(1, 3, 4).requires_grad_()).startswith(
        "pad: flat_move"
    )
