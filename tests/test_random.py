"""Seeded random shapes, layouts and dtypes, through every operator."""

import random
from functools import partial

import pytest
import torch
from catalogue import NO_ATOMICS, ROUTES, SORTED, TINY_CACHE
from harness import LAYOUTS, check_move, check_sum, check_write, ids, profile, rand

pytestmark = pytest.mark.profiles


class Draw(random.Random):
    def shape(self, lengths, most):
        while True:
            shape = [self.choice(lengths) for _ in range(self.randint(1, 4))]
            if torch.Size(shape).numel() <= most:
                return shape

    def arranged(self, tensor):
        order = self.sample(range(tensor.dim()), tensor.dim()) if self.random() < 0.3 else list(range(tensor.dim()))
        arrange = LAYOUTS[self.choice([*LAYOUTS, *["contiguous"] * 5])]
        return arrange(tensor.permute(order).contiguous()).permute([order.index(axis) for axis in range(tensor.dim())])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(240))
def test_small(seed):
    draw = Draw(seed)
    with profile(**draw.choice([limits | draw.choice([{}, TINY_CACHE]) for limits in ROUTES.values()])):
        compare(draw, seed, draw.shape([1, 1, 2, 3, 4, 8, 17, 32, 40], 3000), draw.choice([1, 2, 9, 32]), 10_000)


@pytest.mark.gpu
@pytest.mark.own_profile
@pytest.mark.parametrize("seed", range(720))
def test_many_tiles(seed):
    draw = Draw(seed)
    lengths = [1, 3, 8, 47, 64, 100, 256, 1001, 2048, 5000, 8192, 16384]
    with profile(**draw.choice([{}, {"cache_bytes": 1 << 18}, {"cache_bytes": 1 << 18} | NO_ATOMICS, SORTED])):
        compare(draw, seed, draw.shape(lengths, 400_000), draw.choice(lengths), 2_000_000)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(36))
def test_many_tiles_under_each_profile(seed):
    test_many_tiles(seed)


def compare(draw, seed, shape, count, most):
    dim, dtype = draw.randrange(len(shape)), draw.choice([torch.uint8, torch.bfloat16, torch.float32, torch.complex64])

    def tensor(length):
        return draw.arranged(rand(*shape[:dim], length, *shape[dim + 1 :], dtype=dtype))

    source = tensor(shape[dim])
    count = min(count, max(most * shape[dim] // source.numel(), 1))
    line = draw.arranged(ids(shape[dim], count, dtype=draw.choice([torch.int32, torch.int64])))
    full_shape = [count if axis == dim else draw.choice([n, n, max(n - 1, 1)]) for axis, n in enumerate(shape)]
    full = draw.arranged(ids(shape[dim], *(draw.choice([1, n, n]) for n in full_shape))).expand(full_shape)
    kind, include_self = seed % 12, draw.random() < 0.5
    reduce = "mean" if dtype.is_complex else draw.choice(["mean", "amax", "amin"])
    if kind == 0:
        check_move(torch.index_select, source, dim, line)
    elif kind == 1:
        check_move(torch.gather, source, dim, full)
    elif kind == 2:
        check_move(torch.Tensor.repeat, source, [draw.choice([1, 1, 2, 3]) for _ in shape])
    elif kind == 3:
        lengths = [draw.choice([1, 4, 7, count // 8 + 1]) for _ in range(draw.choice([2, 3, 12]))]
        check_move(torch.cat, [tensor(min(length, count)) for length in lengths], dim)
    elif kind == 4:
        check_sum(torch.index_add, source, dim, line, tensor(count), terms=count)
    elif kind == 5:
        check_sum(torch.scatter_add, source, dim, full, tensor(count), terms=count)
    elif kind == 6:
        function = partial(torch.scatter_reduce, include_self=include_self)
        check_sum(function, source, dim, full, tensor(count), reduce, terms=count)
    elif kind == 7:
        check_move(torch.index_fill, source, dim, line.long() - draw.choice([0, shape[dim]]), 3)
    elif kind == 8:
        torch.use_deterministic_algorithms(include_self)
        check_write(torch.index_copy, source, dim, line.long(), tensor(count), last_wins=include_self)
    elif kind == 9:
        torch.use_deterministic_algorithms(include_self)
        values = draw.arranged(rand(*full_shape, dtype=dtype))
        check_write(torch.scatter, source, dim, full, values, last_wins=include_self)
    elif kind == 10:
        indices = [
            line if axis == dim else draw.choice([None, ids(n, count), ids(n, 2, 1)]) for axis, n in enumerate(shape)
        ]
        values = draw.arranged(rand(*torch.ops.aten.index(source, indices).shape, dtype=dtype))
        check_sum(torch.ops.aten.index_put, source, indices, values, True, terms=2 * count)
    else:
        flat = draw.arranged(ids(source.numel(), 3, count))
        check_sum(torch.put, source, flat, draw.arranged(rand(3, count, dtype=dtype)), True, terms=3 * count)
