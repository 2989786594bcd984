"""Seeded random shapes, layouts and dtypes, through every operator."""

import random

import pytest
import torch
from catalogue import NO_ATOMICS, SORTED, TINY_CACHE
from harness import LAYOUTS, check_move, check_sum, ids, profile, rand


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


@pytest.mark.parametrize("seed", range(150))
def test_small(seed):
    draw = Draw(seed)
    with profile(**draw.choice([{}, TINY_CACHE | NO_ATOMICS, SORTED | {"chunk_length": 8}])):
        compare(draw, seed, draw.shape([1, 1, 2, 3, 4, 8, 17, 32, 40], 3000), draw.choice([1, 2, 9, 32]))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(600))
def test_many_tiles(seed):
    draw = Draw(seed)
    lengths = [1, 3, 8, 47, 64, 100, 256, 1001, 2048, 5000, 8192, 16384]
    with profile(**draw.choice([{}, {"cache_bytes": 1 << 18} | NO_ATOMICS, SORTED])):
        compare(draw, seed, draw.shape(lengths, 400_000), draw.choice(lengths))


def compare(draw, seed, shape, count):
    dim, dtype = draw.randrange(len(shape)), draw.choice([torch.uint8, torch.bfloat16, torch.float32, torch.complex64])

    def tensor(length):
        return draw.arranged(rand(*shape[:dim], length, *shape[dim + 1 :], dtype=dtype))

    source = tensor(shape[dim])
    count = min(count, max(2_000_000 * shape[dim] // source.numel(), 1))
    line = draw.arranged(ids(shape[dim], count, dtype=draw.choice([torch.int32, torch.int64])))
    full_shape = [count if axis == dim else draw.choice([n, n, max(n - 1, 1)]) for axis, n in enumerate(shape)]
    full = draw.arranged(ids(shape[dim], *(draw.choice([1, n, n]) for n in full_shape))).expand(full_shape)
    if seed % 6 == 0:
        check_move(torch.index_select, source, dim, line)
    elif seed % 6 == 1:
        check_move(torch.gather, source, dim, full)
    elif seed % 6 == 2:
        check_move(torch.Tensor.repeat, source, [draw.choice([1, 1, 2, 3]) for _ in shape])
    elif seed % 6 == 3:
        lengths = [draw.choice([1, 4, 7, count // 8 + 1]) for _ in range(draw.choice([2, 3, 12]))]
        check_move(torch.cat, [tensor(min(length, count)) for length in lengths], dim)
    elif seed % 6 == 4:
        check_sum(torch.index_add, source, dim, line, tensor(count), terms=count)
    else:
        check_sum(torch.scatter_add, source, dim, full, tensor(count), terms=count)
