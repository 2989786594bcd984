"""Shapes, layouts and ids drawn by Hypothesis, and guard bytes around every buffer of a case."""

import os
from math import prod
from unittest import mock

import hypothesis
import torch
from catalogue import CATALOGUE, NO_ATOMICS, ROUTES, SORTED
from harness import DEVICE, TALLY, bits, ids, profile, rand
from hypothesis import strategies as st

from restride.runtime import launcher

SEEDS = range(int(os.environ.get("SEEDS", "1")))  # more are for a long hunt
DTYPES = [torch.float32, torch.uint8, torch.float16, torch.int64, torch.complex64, torch.complex128]
GUARD, POISON = 256, 0x7B  # a multiple of 16, so that alignments stay


def around(*powers):
    """The sides of tiles and the schedules' thresholds are powers of two."""
    return [power + step for power in powers for step in (0, -1, 1)]


class Draw:
    """The first of any options is the plainest, which is where Hypothesis starts and what it shrinks to."""

    lengths, elements, dtypes = (2, 1, 3, 1, 4, 5, 8, 2, *around(8, 32)), 3000, DTYPES
    limits = (*ROUTES.values(), *{repr(entry.limits): entry.limits for entry in CATALOGUE.values()}.values())

    def __init__(self, data):
        self._draw, self._inputs, self._made = data.draw, [], []

    def choice(self, options):
        return self._draw(st.sampled_from(options))

    def randint(self, low, high):
        return self._draw(st.integers(low, high))

    def one_in(self, count):
        return self.choice([False] * (count - 1) + [True])

    def order(self, count):
        return self._draw(st.permutations(range(count)))

    def planning(self):
        return profile(**self.choice(self.limits))

    def shape(self, least=0, most=8, may_be_empty=True):
        shape = []
        for _ in range(self.choice([rank for rank in (2, 1, 3, 2, 4, 3, 0, 5, 6, 7, 8) if least <= rank <= most])):
            shape.append(self.choice([n for n in self.lengths if n * prod(shape) <= self.elements]))
        if shape and may_be_empty and self.one_in(16):
            shape[0] = 0
        return [shape[axis] for axis in self.order(len(shape))]

    def laid_out(self, make, shape, writable=False):
        """Plain, channels-last or permuted; then sliced, stepped or expanded along some axes; perhaps misaligned."""
        rank, kind = len(shape), self.choice(["plain", "permuted", "channels-last"])
        order = self.order(rank) if kind == "permuted" else list(range(rank))
        order = [0, *range(2, rank), 1] if kind == "channels-last" and rank > 2 else order
        cuts = [self.choice([(0, 1)] * 8 + [(1, 1), (0, 2), (0, int(writable))]) for _ in shape]
        whole = [first + shape[axis] * step + (not step) for axis, (first, step) in zip(order, cuts, strict=True)]
        skip = GUARD + self.one_in(4)
        buffer = make(skip + prod(whole) + GUARD)
        view = buffer[skip:-GUARD].view(whole)[tuple(slice(first, None, step or 1) for first, step in cuts)]
        self._inputs.append((buffer, buffer.clone(), view))
        return view.expand([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(rank)])

    def tensor(self, shape, dtype=None, writable=False):
        dtype = dtype or self.choice(self.dtypes)
        return self.laid_out(lambda count: rand(count, dtype=dtype), shape, writable)

    def ids(self, bound, shape, dtype=torch.int64, wraps=False):
        """Uniform, or with some or all of them on one."""
        low, hot, share = -bound * wraps, self.randint(0, max(bound - 1, 0)), self.choice([0, 0, 0.5, 1])

        def make(count):
            return (ids(bound - low or 1, count, dtype=dtype) + low).masked_fill(
                (torch.rand(count) < share).to(DEVICE), hot
            )

        return self.laid_out(make, shape)

    def count_along(self, tensor, dim):
        """How many ids a call on that axis has room for."""
        return min(self.choice(self.lengths), max(4 * self.elements * tensor.shape[dim] // tensor.numel(), 1))

    def shared_ids(self, bound, shape):
        """Perhaps the same along some axes."""
        return self.ids(bound, [self.choice([n, n, 1]) for n in shape]).expand(shape)

    def broadcasting(self, shape):
        return [self.choice([n, n, 1]) for n in shape[self.choice([0, 0, self.randint(0, len(shape))]) :]]

    def dims(self, rank):
        return [self.randint(-rank, max(rank - 1, 0)) for _ in range(self.randint(0, 3))]

    def allocate(self, shape, strides, dtype, device, _):
        """Results and scratch, poisoned, and between guards."""
        buffer = torch.full((prod(shape) * dtype.itemsize + 2 * GUARD,), POISON, dtype=torch.uint8, device=device)
        self._made.append(buffer)
        empty = torch.empty(0, dtype=dtype, device=device)
        return empty.set_(buffer.untyped_storage(), GUARD // dtype.itemsize, shape, strides)

    def check_guards(self):
        for buffer in self._made:
            assert (torch.cat([buffer[:GUARD], buffer[-GUARD:]]) == POISON).all(), "a write beside a new buffer"
        for buffer, before, view in self._inputs:
            view.detach().copy_(before.as_strided(view.shape, view.stride(), view.storage_offset()))
            assert torch.equal(bits(buffer), bits(before)), "a write beside or between an operand's elements"


class Large(Draw):
    """Several tiles, whole and ragged, mostly of narrow elements."""

    lengths = (3, 1, 2, 7, 47, 100, 1001, *around(16, 64, 256, 1024, 2048, 4096, 8192))
    elements, dtypes = 30_000 if DEVICE == "cpu" else 400_000, DTYPES[:3]
    limits = ({}, {"cache_bytes": 1 << 18}, {"cache_bytes": 1 << 18} | NO_ATOMICS, SORTED)


def drawn_cases(check, count, seed, size=Draw, shrinks=True):
    """Run `check` on so many draws, and return what it did. It returns False if no kernel ran."""
    returned, phases = [], [hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * shrinks

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        phases=phases,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def run(data):
        draw = size(data)
        torch.manual_seed(0)
        torch.use_deterministic_algorithms(False)
        with mock.patch.object(launcher, "allocate", draw.allocate):
            returned.append(check(draw))
        draw.check_guards()

    run()
    TALLY.update(drawn=len(returned), served=sum(one is not False for one in returned))
    return returned
