"""Calls of every operator, and the variants that each is tried in. They ask little of the device's own PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

import restride
from restride.fused import terms
from restride.ir.notation import ARITIES

aten = torch.ops.aten

# Limits under which a small call takes the schedules that are meant for large ones.
AS_IF_LARGE = {
    "cache_bytes": 8192,
    "max_index_scan_entries": 0,
    "max_rank_sort_entries": 0,
    "min_block_sort_entries": 0,
    "min_queue_length": 0,
    "min_sorted_bytes": 0,
    "chunk_length": 8,
}
EVERY_OPERATION = "0.5:float32 " + " ".join(
    f"#0 abs:float32 {'#1 #2 '[: 3 * arity - 3]}{name}:float32 add:float32" for name, arity in ARITIES.items()
)


class Variant(NamedTuple):
    dtype: torch.dtype
    layout: str = "contiguous"
    as_if_large: bool = False
    deterministic: bool = False

    def __str__(self) -> str:
        flags = ["as if large"] * self.as_if_large + ["deterministic"] * self.deterministic
        return ", ".join([str(self.dtype).removeprefix("torch."), self.layout, *flags])


VARIANTS = (
    Variant(torch.float32),
    Variant(torch.bfloat16, "transposed"),
    Variant(torch.int8, "odd"),
    Variant(torch.float64),
    Variant(torch.float32, as_if_large=True),
    Variant(torch.float16, as_if_large=True, deterministic=True),
)


@dataclass
class Maker:
    """Draws on the CPU, so that two makers with one seed give the same tensors on any two devices."""

    variant: Variant
    device: torch.device
    rows: int
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def width(self) -> int:
        return 47 if self.variant.layout == "odd" else 64

    def values(self, *shape: int) -> Tensor:
        return self._placed(shape, lambda whole: (torch.rand(whole, generator=self.generator) - 0.5) * 250)

    def terms(self, *shape: int) -> Tensor:
        """Small integers: their sum is exact in any order in fp32, and soon stalls in 16 bits."""
        return self._placed(shape, lambda whole: torch.randint(-3, 14, whole, generator=self.generator))

    def ids(self, bound: int, *shape: int, least: int = 0, dtype: torch.dtype = torch.int64) -> Tensor:
        """Half of them are one id, so that an update that loses a race shows."""
        drawn = torch.randint(2 * least - bound, bound, shape, generator=self.generator)
        return drawn.clamp(min=least).to(dtype).to(self.device)

    def distinct(self, bound: int, *shape: int) -> Tensor:
        """No id comes twice along the last axis, so no writes collide."""
        drawn = torch.rand(*shape[:-1], bound, generator=self.generator).argsort()[..., : shape[-1]]
        return drawn.contiguous().to(self.device)

    def pairs(self) -> Tensor:
        """An id for each row, and each of them twice."""
        return self.distinct(self.rows, self.rows) // 2

    def mask(self, *shape: int) -> Tensor:
        return (torch.rand(shape, generator=self.generator) < 0.4).to(self.device)

    def _placed(self, shape: tuple[int, ...], draw: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        def drawn(*whole: int) -> Tensor:
            return draw(whole).to(self.variant.dtype).to(self.device)

        if self.variant.layout == "transposed":
            return drawn(*shape[::-1]).permute(*reversed(range(len(shape))))
        return drawn(*shape[:-1], shape[-1] + 2)[..., 1:-1] if self.variant.layout == "odd" else drawn(*shape)


class Case(NamedTuple):
    operator: str
    build: Callable[[Maker], tuple[Any, ...]]
    keyword: Mapping[str, Any] = {}
    only_floats: bool = False
    function: str = ""  # PyTorch's name for it, if that is not the operator's
    program: Callable[..., Tensor] | None = None  # for an operator with no direct call: this runs under the drop-in


def _rows(make: Maker, *more: Any) -> tuple[Any, ...]:
    return make.terms(20, make.width), 0, make.ids(20, make.rows), make.terms(make.rows, make.width), *more


def _columns(make: Maker) -> tuple[Any, ...]:
    return make.terms(16, 40), 1, make.ids(40, make.rows), make.terms(16, make.rows)


def _elements(make: Maker, length: int, *more: Any) -> tuple[Any, ...]:
    lines = make.rows // 16
    return make.terms(lines, 40), 1, make.ids(40, lines, length), make.terms(lines, length), *more


def _factors(make: Maker) -> tuple[Any, ...]:
    """Two for each row, so that every product is exact."""
    ids = make.pairs()
    return make.terms(make.rows // 2, 2), 0, ids, make.terms(make.rows, 2), "prod"


def _table(make: Maker) -> Tensor:
    return make.values(make.rows, make.width)


def _images(make: Maker) -> Tensor:
    return make.values(make.rows // 32, 8, 6, 10)


def _bags(make: Maker, *more: Any) -> tuple[Any, ...]:
    """Of eight ids each, so that a mean is exact, and one that is empty."""
    starts = torch.arange(0, make.rows + 1, 8).to(make.device)
    return make.terms(20, make.width), make.ids(20, make.rows), starts, *more


def _pooled(table: Tensor, ids: Tensor, starts: Tensor, mode: str, weights: Tensor | None = None) -> Tensor:
    return F.embedding_bag(ids, table, starts, mode=mode, per_sample_weights=weights)


def _segments(make: Maker, reduce: str) -> tuple[Any, ...]:
    return make.terms(make.rows, make.width), torch.tensor([1, 3, 3, 67, make.rows]).to(make.device), reduce


def _reduced(data: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    return torch.segment_reduce(data, reduce, offsets=offsets)


def _gradient(function: Callable[..., Tensor], place: int = 0) -> Callable[..., Tensor]:
    """For one argument, of a sum with small whole weights."""

    def gradient(*args: Any) -> Tensor:
        result = function(*args[:place], leaf := args[place].detach().requires_grad_(), *args[place + 1 :])
        weights = (torch.arange(result.numel()) % 3 - 1).view(result.shape).to(result)
        return cast(Tensor, torch.autograd.grad(result, leaf, weights)[0])

    return gradient


def _sparse(ids: Tensor, values: Tensor, *shape: int) -> Tensor:
    return torch.sparse_coo_tensor(ids, values, shape, check_invariants=False)


def _sparse_rows(make: Maker) -> tuple[Any, ...]:
    return make.ids(20, 1, make.rows), make.terms(make.rows, make.width), 20, make.width


def _inlaid(make: Maker, view: str, *options: int) -> tuple[Any, ...]:
    whole = make.values(make.rows // 8, 8, 8).clone()
    return whole, make.values(*getattr(aten, view)(whole, *options).shape), *options


def _dropped_in(
    operator: str, program: Callable[..., Tensor], build: Callable[[Maker], tuple[Any, ...]], only_floats: bool = True
) -> Case:
    return Case(operator, build, only_floats=only_floats, program=program)


def over_groups(make: Maker, dtype: torch.dtype) -> Tensor:
    """Each group has two equal entries, so every result is exact."""
    x, ids = make.terms(make.rows // 2, make.width).to(dtype), make.pairs()
    x, size = x[ids], make.rows // 2
    shares = _gradient(restride.scatter_softmax)(x, ids, 0, size)
    results = shares, restride.scatter_std(x, ids, 0, size), restride.scatter_max(x, ids, 0, size)[0]
    return torch.cat([tensor.cpu().flatten() for tensor in results])


def with_gradients(function: Callable[..., Tensor], reduce: str, make: Maker, dtype: torch.dtype) -> Tensor:
    """`gather_reduce` or its like. An extreme is of two edges, so that a tie's shares are exact."""
    size = 20 if reduce == "sum" else make.rows // 2
    target = make.ids(size, make.rows) if reduce == "sum" else make.pairs()
    # All positive, since PyTorch shares an extreme of 0 with the zeros that it starts from. Products fit 8 bits.
    x, weight = (terms.to(dtype).abs().clamp(min=1) for terms in (make.terms(20, make.width), make.terms(make.rows)))
    result = function(x.requires_grad_(), make.ids(20, make.rows), target, size, weight.requires_grad_(), reduce)
    grads = torch.autograd.grad(result, (x, weight), make.terms(size, make.width).to(dtype))
    return torch.cat([tensor.detach().cpu().flatten() for tensor in (result, *grads)])


def every_operation(make: Maker, dtype: torch.dtype) -> Tensor:
    """A fused node that adds them all up, on operands that each have an index of their own."""
    tables = [((make.terms(20, make.width).abs() + 1) / 16).to(dtype) for _ in range(3)]
    kept, further = (terms.sort(make.ids(20, make.rows), [20], False) for _ in range(2))
    ends, sizes = (kept, make.ids(20, make.rows), False, [further]), [make.rows, make.width]
    return cast(
        Tensor, terms.fused(*ends, tables, "neighbour 0 key", EVERY_OPERATION, None, "mean", False, sizes, 0, dtype)
    )


CASES = (
    Case("gather", lambda m: (_table(m), 1, m.ids(m.width, m.rows, 40))),
    Case("gather", lambda m: (_table(m), 0, m.ids(m.rows, 40, m.width))),
    Case("index_select", lambda m: (_table(m), 0, m.ids(m.rows, 2 * m.rows, dtype=torch.int32))),
    Case("index_select", lambda m: (_table(m), 1, m.ids(m.width, 50))),
    Case("index_select", lambda m: (m.values(m.rows, 131), 1, m.ids(131, 150))),
    Case("index_select", lambda m: (m.values(40, 4 * m.width), 0, m.ids(40, m.rows))),
    Case("index", lambda m: (_table(m), [m.ids(m.rows, 70, least=-m.rows)])),
    Case("index", lambda m: (_images(m), [None, m.ids(8, 9, 1), m.ids(6, 5)])),
    Case("take", lambda m: (_table(m), m.ids(m.rows * m.width, 300))),
    Case("masked_select", lambda m: (_table(m), m.mask(m.rows, m.width))),
    Case("masked_scatter", lambda m: (_table(m), m.mask(m.rows, m.width), m.values(m.rows * m.width))),
    Case("index_add", _rows),
    Case("index_add", _columns, {"alpha": 2}),
    Case("index_add", lambda m: _rows(replace(m, rows=9))),
    Case("index_reduce", lambda m: _rows(m, "amax"), {"include_self": False}),
    Case("index_reduce", _factors),
    Case("index_copy", lambda m: (_table(m), 0, m.distinct(m.rows, 50), m.values(50, m.width))),
    Case("index_fill", lambda m: (_table(m), 0, m.ids(m.rows, 30), 5)),
    Case("scatter", lambda m: (m.values(9, 90), 1, m.distinct(90, 9, 40), m.values(9, 40))),
    Case("scatter_add", lambda m: _elements(m, 150)),
    Case("scatter_add", lambda m: _elements(m, 6)),
    Case("scatter_add", lambda m: (m.terms(2, 9000), 1, m.ids(9000, 2, m.rows), m.terms(2, m.rows))),
    Case("scatter_reduce", lambda m: _elements(m, 70, "mean"), only_floats=True),
    Case("index_put", lambda m: (m.terms(9, 7, 8), [m.ids(9, m.rows), m.ids(7, m.rows)], m.terms(m.rows, 8), True)),
    Case("put", lambda m: (m.terms(9, 20), m.ids(180, m.rows), m.terms(m.rows), True)),
    Case("embedding_dense_backward", lambda m: (m.terms(m.rows, m.width), m.ids(12, m.rows), 12, 2, False), {}, True),
    Case("repeat", lambda m: (_table(m), [2, 1])),
    Case("repeat_interleave", lambda m: (m.ids(9, m.rows),)),
    Case("cat", lambda m: ([m.values(n, m.width) for n in (m.rows, 3, 17, 1, 40)], 0)),
    Case("cat", lambda m: ([m.values(30, n % 3 + 1) for n in range(12)], 1)),
    Case("cat", lambda m: ([m.values(n % 3 + 1, m.width) for n in range(33)], 0)),
    Case("flip", lambda m: (_table(m), [0, 1])),
    Case("roll", lambda m: (_table(m), [5, -3], [0, 1])),
    Case("pixel_shuffle", lambda m: (_images(m), 2)),
    Case("pixel_unshuffle", lambda m: (_images(m), 2)),
    Case("channel_shuffle", lambda m: (_images(m), 4)),
    Case("pad", lambda m: (_images(m), [1, 2, -1, 3], "constant", 3.0)),
    Case("pad", lambda m: (_images(m), [3, 2, 1, 1], "reflect", 0.0)),
    Case(
        "pad_backward",
        lambda m: (m.terms(9, 8, 25), m.terms(9, 4, 20), [3, 2, 2, 2]),
        {},
        True,
        "reflection_pad2d_backward",
    ),
    Case("clone", lambda m: (_table(m).T,), {"memory_format": torch.contiguous_format}),
    Case("clone", lambda m: (m.values(163, 121).T,), {"memory_format": torch.contiguous_format}),
    _dropped_in("embedding_bag", _pooled, lambda m: _bags(m, "mean")),
    _dropped_in("embedding_bag", _pooled, lambda m: _bags(m, "max")),
    _dropped_in("embedding_bag_backward", _gradient(_pooled), lambda m: _bags(m, "mean")),
    _dropped_in("embedding_bag_weights_backward", _gradient(_pooled, 4), lambda m: _bags(m, "sum", m.terms(m.rows))),
    _dropped_in("segment_reduce", _reduced, lambda m: _segments(m, "sum")),
    _dropped_in("segment_reduce", _reduced, lambda m: _segments(m, "min")),
    _dropped_in("segment_reduce_backward", _gradient(_reduced), lambda m: _segments(m, "sum")),
    _dropped_in("coalesce", lambda *rows: _sparse(*rows).coalesce().values(), _sparse_rows),
    _dropped_in(
        "sparse_add", lambda base, *rows: base + _sparse(*rows), lambda m: (m.terms(20, m.width), *_sparse_rows(m))
    ),
    _dropped_in(
        "sparse_mm",
        lambda x, *parts: _sparse(*parts) @ x,
        lambda m: (m.terms(20, m.width), m.ids(20, 2, m.rows), m.terms(m.rows), 20, 20),
    ),
    _dropped_in("bincount", torch.bincount, lambda m: (m.ids(50, m.rows),)),
    _dropped_in("unique", lambda ids: torch.cat(ids.unique(True, True, True)), lambda m: (m.ids(50, m.rows),)),
    _dropped_in("unique", lambda ids: torch.cat(ids.unique(True, True, True)), lambda m: (m.ids(2**30, m.rows),)),
    _dropped_in("nonzero", torch.nonzero, lambda m: (m.mask(m.rows, m.width),)),
    _dropped_in("slice_scatter", torch.slice_scatter, lambda m: _inlaid(m, "slice", 1, 2, 7), False),
    _dropped_in("select_scatter", torch.select_scatter, lambda m: _inlaid(m, "select", 2, 3), False),
    _dropped_in("diagonal_scatter", torch.diagonal_scatter, lambda m: _inlaid(m, "diagonal", 1, 1, 2), False),
    _dropped_in("slice_backward", _gradient(lambda x: x[:, 3:-4]), lambda m: (_table(m),)),
    _dropped_in("select_backward", _gradient(lambda x: x[:, 3]), lambda m: (_images(m),)),
    _dropped_in("diagonal_backward", _gradient(lambda x: x.diagonal(-1, 2, 3)), lambda m: (_images(m),)),
    _dropped_in("tril", torch.tril, lambda m: (_table(m), -3), False),
    _dropped_in("triu", torch.triu, lambda m: (_images(m), 1), False),
    _dropped_in("im2col", F.unfold, lambda m: (_images(m), 3, 1, 1, 2)),
    _dropped_in("col2im", _gradient(F.unfold), lambda m: (_images(m), 3, 2, 1, 1)),
    _dropped_in("unfold_backward", _gradient(Tensor.unfold), lambda m: (_table(m), 1, 5, 2)),
)
