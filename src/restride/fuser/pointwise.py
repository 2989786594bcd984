"""ATen's pointwise operators, as terms. A truth value is 0 or 1, and 16-bit arithmetic is done in fp32."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch.fx import Node

from restride.fuser import nodes, private
from restride.fuser.nodes import is_tensor, name_of, value
from restride.ir.dtypes import FLOAT32, FLOATS, DType, accumulator
from restride.ir.terms import Apply, Maths, Term

Rule = Callable[..., Term | None]  # takes a `Maths`, and then the operator's arguments in their order

GELU_CUBIC = 0.044715


def _plain(operation: str, m: Maths, *operands: Term) -> Term:
    return cast(Term, getattr(m, operation)(*operands))


def _scaled(m: Maths, x: Term, alpha: Any) -> Term:
    return x if alpha == 1 else m.mul(alpha, x)


def _clamp(m: Maths, x: Term, low: Any, high: Any) -> Term:
    x = x if low is None else m.maximum(x, low)
    return x if high is None else m.minimum(x, high)


def _power(m: Maths, x: Term, exponent: Any) -> Term | None:
    if not isinstance(exponent, (int, float)) or abs(exponent) not in (0.5, 1, 2, 3):
        return None
    power = {0.5: m.sqrt(x), 1: x, 2: m.mul(x, x), 3: m.mul(m.mul(x, x), x)}[abs(exponent)]
    return power if exponent > 0 else m.div(1, power)


def _sigmoid(m: Maths, x: Term) -> Term:
    return m.div(1, m.add(1, m.exp(m.mul(x, -1))))


def _sign(m: Maths, x: Term) -> Term:
    return m.sub(m.less(0, x), m.less(x, 0))


def _gelu(m: Maths, x: Term, approximate: str) -> tuple[Term, Term]:
    """The share of x that passes, and that share's slope."""
    square = m.mul(x, x)
    if approximate == "none":
        odd, slope = m.erf(m.mul(x, math.sqrt(0.5))), m.exp(m.mul(square, -0.5))
    else:
        odd = m.tanh(m.mul(m.mul(x, math.sqrt(2 / math.pi)), m.add(1, m.mul(square, GELU_CUBIC))))
        slope = m.mul(m.sub(1, m.mul(odd, odd)), m.add(1, m.mul(square, 3 * GELU_CUBIC)))
    return m.mul(m.add(1, odd), 0.5), m.mul(slope, 1 / math.sqrt(math.tau))


def _gelu_backward(m: Maths, grad: Term, x: Term, approximate: str) -> Term:
    share, slope = _gelu(m, x, approximate)
    return m.mul(grad, m.add(share, m.mul(x, slope)))


def _elu(m: Maths, x: Term, alpha: Any, scale: Any, inner: Any) -> Term:
    return m.mul(scale, m.where(m.less(0, x), x, m.mul(alpha, m.expm1(m.mul(x, inner)))))


def _elu_backward(m: Maths, grad: Term, alpha: Any, scale: Any, inner: Any, is_result: bool, x: Term) -> Term:
    limit = m.mul(alpha, scale)
    below = m.add(x, limit) if is_result else m.mul(limit, m.exp(m.mul(x, inner)))
    return m.mul(grad, m.where(m.at_most(x, 0), m.mul(inner, below), scale))


def _softplus(m: Maths, x: Term, beta: Any, threshold: Any) -> Term:
    return m.where(m.less(threshold, steep := m.mul(x, beta)), x, m.div(m.log1p(m.exp(steep)), beta))


def _softplus_backward(m: Maths, grad: Term, x: Term, beta: Any, threshold: Any) -> Term:
    return m.mul(grad, m.where(m.less(threshold, steep := m.mul(x, beta)), 1, _sigmoid(m, steep)))


SAME_NAME = ("abs", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "mul", "maximum", "minimum")
ARITHMETIC: dict[str, Rule] = {
    **{name: partial(_plain, name) for name in (*SAME_NAME, "where")},
    "add": lambda m, x, y, alpha: m.add(x, _scaled(m, y, alpha)),
    "sub": lambda m, x, y, alpha: m.sub(x, _scaled(m, y, alpha)),
    "rsub": lambda m, x, y, alpha: m.sub(y, _scaled(m, x, alpha)),
    "div": lambda m, x, y, rounding=None: None if rounding else m.div(x, y),
    "fma": lambda m, x, y, z: m.add(m.mul(x, y), z),
    "neg": lambda m, x: m.mul(x, -1),
    "reciprocal": lambda m, x: m.div(1, x),
    "rsqrt": lambda m, x: m.div(1, m.sqrt(x)),
    "pow": _power,
    "sign": _sign,
    "sigmoid": _sigmoid,
    "relu": lambda m, x: m.maximum(x, 0),
    "clamp": _clamp,
    "clamp_min": lambda m, x, low: m.maximum(x, low),
    "clamp_max": lambda m, x, high: m.minimum(x, high),
}
# A compiler has taken these apart. An eager graph keeps them whole, since each is one kernel where it is not fused.
ARITHMETIC |= {
    "sgn": _sign,
    "masked_fill": lambda m, x, mask, fill: m.where(mask, fill, x),
    "addcmul": lambda m, x, y, z, factor: m.add(x, _scaled(m, m.mul(y, z), factor)),
    "threshold_backward": lambda m, grad, x, threshold: m.where(m.at_most(x, threshold), 0, grad),
    "leaky_relu": lambda m, x, slope: m.where(m.less(0, x), x, m.mul(x, slope)),
    "leaky_relu_backward": lambda m, grad, x, slope, _: m.mul(grad, m.where(m.less(0, x), 1, slope)),
    "hardtanh": _clamp,
    "hardtanh_backward": lambda m, grad, x, low, high: m.where(
        m.maximum(m.at_most(x, low), m.at_most(high, x)), 0, grad
    ),
    "sigmoid_backward": lambda m, grad, y: m.mul(grad, m.mul(y, m.sub(1, y))),
    "tanh_backward": lambda m, grad, y: m.mul(grad, m.sub(1, m.mul(y, y))),
    "silu": lambda m, x: m.mul(x, _sigmoid(m, x)),
    "silu_backward": lambda m, grad, x: m.mul(m.mul(grad, y := _sigmoid(m, x)), m.add(1, m.mul(x, m.sub(1, y)))),
    "gelu": lambda m, x, approximate: m.mul(x, _gelu(m, x, approximate)[0]),
    "gelu_backward": _gelu_backward,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
}
COMPARISONS: dict[str, Rule] = {
    "eq": lambda m, x, y: m.equal(x, y),
    "ne": lambda m, x, y: m.equal(m.equal(x, y), 0),
    "lt": lambda m, x, y: m.less(x, y),
    "gt": lambda m, x, y: m.less(y, x),
    "le": lambda m, x, y: m.at_most(x, y),
    "ge": lambda m, x, y: m.at_most(y, x),
    "isnan": lambda m, x: m.equal(m.equal(x, x), 0),
    "isinf": lambda m, x: m.equal(m.abs(x), math.inf),
}
CONNECTIVES: dict[str, Rule] = {
    "and": partial(_plain, "minimum"),
    "or": partial(_plain, "maximum"),
    "not": lambda m, x: m.equal(x, 0),
}
LOGIC = {f"{kind}_{name}": rule for kind in ("logical", "bitwise") for name, rule in CONNECTIVES.items()}
HELD = frozenset((*ARITHMETIC, *COMPARISONS, *LOGIC, *nodes.CASTS, "clone"))


def float_type(dtype: torch.dtype) -> DType | None:
    return FLOATS.get(str(dtype).removeprefix("torch."))


def rounded(term: Term, dtype: DType) -> Term:
    return Apply("cast", dtype, (term,))


def term_for(node: Node, term_of: Callable[[Node], Term]) -> Term | None:
    """None if it is no operator that a term can hold. `term_of` gives each of its tensors'."""
    name, result = name_of(node), value(node)
    if name not in HELD:
        return None
    tensors = [value(one) for one in node.all_input_nodes if is_tensor(one)]
    if not all(float_type(one.dtype) or one.dtype in (torch.bool, torch.int32, torch.int64) for one in tensors):
        return None
    given, own = list(private.arguments(node).values()), float_type(result.dtype)
    if name in (*nodes.CASTS, "clone"):
        if tensors[0].device != result.device or not (own or nodes.is_widening(node)):
            return None
        return rounded(term_of(given[0]), own) if own and not nodes.is_widening(node) else term_of(given[0])
    if any(isinstance(one, complex) for one in given):
        return None

    def operands(finish: Callable[[Any], Any] = lambda one: one) -> list[Any]:
        return [finish(term_of(one) if isinstance(one, Node) else one) for one in given]

    if name in ARITHMETIC:
        return ARITHMETIC[name](Maths(accumulator(own)), *operands()) if own else None
    if name in LOGIC:
        is_logic = all(one.dtype == torch.bool for one in tensors) and all(map(is_tensor, given))
        return LOGIC[name](Maths(FLOAT32), *operands()) if is_logic else None
    values = [one.meta["val"] if is_tensor(one) else 1 if isinstance(one, Node) else one for one in given]
    if not (common := float_type(torch.result_type(values[0], values[-1]))):
        return None
    # What is compared must be what PyTorch would have stored.
    maths = Maths(accumulator(common))
    return COMPARISONS[name](maths, *operands(lambda one: rounded(maths.term(one), common) if common.size < 4 else one))
