"""Drawn calls of the operators that write through an index, in place or not, against the exact result."""

from functools import partial

import pytest
import torch
from drawing import SEEDS, Draw, Large, drawn_cases
from harness import DEVICE, check_move, check_sum, check_write

from restride.integrations.twins import twin

pytestmark = pytest.mark.profiles


class Update:
    """A target, and what may be sent to it along one axis."""

    def __init__(self, draw, dtypes):
        self.draw, self.in_place, self.shape = draw, draw.one_in(2), draw.shape(1, may_be_empty=False)
        self.dtype = draw.choice(dtypes)
        self.target = draw.tensor(self.shape, self.dtype, writable=self.in_place)
        self.dim = draw.randint(0, len(self.shape) - 1)
        self.bound = self.shape[self.dim]
        self.count = draw.count_along(self.target, self.dim)
        self.sent = [*self.shape[: self.dim], self.count, *self.shape[self.dim + 1 :]]

    def operator(self, name, **keyword):
        """In place only on the target itself: the references run on copies, whose layouts may overlap."""
        return lambda target, *args: twin(name + "_" * (self.in_place and target is self.target))(
            target, *args, **keyword
        )

    def line(self, dtype=None, wraps=False):
        return self.draw.ids(self.bound, [self.count], dtype or self.draw.choice([torch.int64, torch.int32]), wraps)

    def full(self):
        """An id for each element, or for nearly each, perhaps shared along some axes."""
        shape = [self.draw.choice([n, n, max(n - 1, 1)]) for n in self.sent]
        return self.draw.shared_ids(self.bound, shape)

    def source(self, shape=None):
        return self.draw.tensor(self.sent if shape is None else shape, self.dtype)

    def reduces(self, name, index):
        reduce = "mean" if self.dtype.is_complex else self.draw.choice(["mean", "amax", "amin"])
        self.adds(name, self.dim, index, self.source(), reduce, include_self=self.draw.one_in(2))

    def adds(self, name, *args, **keyword):
        check_sum(self.operator(name, **keyword), self.target, *args, terms=3 * self.count)

    def writes(self, name, index, source):
        torch.use_deterministic_algorithms(ordered := self.draw.one_in(2))
        check_write(self.operator(name), self.target, self.dim, index, source, last_wins=ordered)


def index_put(u):
    indices = [u.line(wraps=True) if axis == u.dim else None for axis in range(len(u.shape))]
    for axis, length in enumerate(u.shape):
        if axis != u.dim and (shape := u.draw.choice([None, [u.count], [2, 1]])):
            indices[axis] = u.draw.ids(length, shape, wraps=True)
    u.adds("index_put", indices, u.source(torch.ops.aten.index(u.target, indices).shape), True)


KINDS = {
    "index_add": lambda u: u.adds("index_add", u.dim, u.line(), u.source()),
    "scatter_add": lambda u: u.adds("scatter_add", u.dim, u.full(), u.source()),
    "index_reduce": lambda u: u.reduces("index_reduce", u.line()),
    "scatter_reduce": lambda u: u.reduces("scatter_reduce", u.full()),
    "index_fill": lambda u: check_move(torch.index_fill, u.target, u.dim, u.line(torch.int64, wraps=True), 3),
    "index_copy": lambda u: u.writes("index_copy", u.line(torch.int64), u.source()),
    "scatter": lambda u: u.writes("scatter", index := u.full(), u.source(index.shape)),
    "index_put": index_put,
    "put": lambda u: u.adds(
        "put", u.draw.ids(u.target.numel(), [3, u.count], wraps=True), u.source([3, u.count]), True
    ),
}


def check(kind, draw):
    dtypes = [torch.float32, torch.bfloat16, torch.uint8] + [torch.complex64] * (kind != "index_reduce")
    with draw.planning():
        KINDS[kind](Update(draw, dtypes))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [Draw, pytest.param(Large, marks=pytest.mark.gpu)])
def test_drawn_updates(size, kind, seed):
    drawn_cases(partial(check, kind), 10 if DEVICE == "cpu" else 20, f"{kind} {seed}", size)
