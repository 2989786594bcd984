"""Seeded random shapes, layouts and dtypes, through every operator."""

import random

import pytest
import torch
from catalogue import NO_ATOMICS, SORTED, TINY_CACHE
from harness import LAYOUTS, check_move, check_sum, ids, profile, rand


class Draw(random.Random):
    def shape(self):
        while True:
            shape = [self.choice([1, 1, 2, 3, 4, 8, 17, 32, 40]) for _ in range(self.randint(1, 4))]
            if torch.Size(shape).numel() <= 3000:
                return shape

    def arranged(self, tensor):
        order = self.sample(range(tensor.dim()), tensor.dim()) if self.random() < 0.3 else list(range(tensor.dim()))
        arrange = LAYOUTS[self.choice([*LAYOUTS, *["contiguous"] * 5])]
        return arrange(tensor.permute(order).contiguous()).permute([order.index(axis) for axis in range(tensor.dim())])


@pytest.mark.parametrize("seed", range(150))
def test_against_pytorch(seed):
    draw = Draw(seed)
    shape = draw.shape()
    dim, dtype = draw.randrange(len(shape)), draw.choice([torch.uint8, torch.bfloat16, torch.float32, torch.complex64])

    def tensor(length):
        return draw.arranged(rand(*shape[:dim], length, *shape[dim + 1 :], dtype=dtype))

    source, count = tensor(shape[dim]), draw.choice([1, 2, 9, 32])
    line = draw.arranged(ids(shape[dim], count, dtype=draw.choice([torch.int32, torch.int64])))
    full_shape = [count if axis == dim else draw.choice([n, n, max(n - 1, 1)]) for axis, n in enumerate(shape)]
    full = draw.arranged(ids(shape[dim], *(draw.choice([1, n, n]) for n in full_shape))).expand(full_shape)
    pieces = [tensor(draw.choice([1, 1, 4, 7])) for _ in range(draw.choice([2, 3, 12]))]
    check, *call = [
        (check_move, torch.index_select, source, dim, line),
        (check_move, torch.gather, source, dim, full),
        (check_move, torch.Tensor.repeat, source, [draw.choice([1, 1, 2, 3]) for _ in shape]),
        (check_move, torch.cat, pieces, dim),
        (check_sum, torch.index_add, source, dim, line, tensor(count)),
        (check_sum, torch.scatter_add, source, dim, full, tensor(count)),
    ][seed % 6]
    with profile(**draw.choice([{}, TINY_CACHE | NO_ATOMICS, SORTED | {"chunk_length": 8}])):
        check(*call)
