"""Random calls of the reads, reorderings, pads and copies, many of them invalid: PyTorch's result, or its error."""

import os
import random
import re

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_same, assert_sum, exact, ids, logged, rand

import restride

pytestmark = pytest.mark.profiles

DTYPES = [torch.uint8, torch.float16, torch.float32, torch.int64, torch.complex64, torch.complex128]
# More rounds are for a long hunt.
ROUNDS = int(os.environ.get("RANDOM_ROUNDS", "1"))


class Draw(random.Random):
    lengths, elements, calls = [0] + [1, 2, 3, 4, 5, 8] * 6, 10**5, 30

    def shape(self, least=0, most=4):
        while True:
            shape = [self.choice(self.lengths) for _ in range(self.randint(least, most))]
            if torch.Size(shape).numel() <= self.elements:
                return shape

    def laid_out(self, make, shape):
        """Permuted, sliced, stepped, expanded or misaligned; or channels-last, or plain."""
        rank, kind = len(shape), self.random()
        order = self.sample(range(rank), rank) if kind < 0.4 else list(range(rank))
        order = [0, *range(2, rank), 1] if kind > 0.75 and rank > 2 else order
        cuts = [self.choice([(0, 1)] * 8 + [(1, 1), (0, 2), (0, 0)]) for _ in shape]
        whole = [first + shape[axis] * step + (not step) for axis, (first, step) in zip(order, cuts, strict=True)]
        skip = self.choice([0, 0, 0, 1])
        tensor = make(torch.Size(whole).numel() + skip)[skip:].view(whole)
        tensor = tensor[tuple(slice(first, None, step or 1) for first, step in cuts)]
        return tensor.expand([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(rank)])

    def tensor(self, shape, dtype=None):
        dtype = dtype or self.choice(DTYPES)
        return self.laid_out(lambda count: rand(count, dtype=dtype), shape)

    def ids(self, bound, shape, dtype=torch.int64):
        return self.laid_out(lambda count: ids(2 * bound or 1, count, dtype=dtype) - bound, shape)

    def broadcasting(self, shape):
        return [self.choice([n, n, 1]) for n in shape[self.choice([0, 0, self.randint(0, len(shape))]) :]]

    def dims(self, rank):
        return [self.randint(-rank, max(rank - 1, 0)) for _ in range(self.randint(0, 3))]


class Large(Draw):
    """Several tiles, whole and ragged, mostly of narrow elements."""

    lengths, elements, calls = (1, 2, 3, 7, 16, 31, 64, 113, 128, 257, 500), 30_000 if DEVICE == "cpu" else 10**6, 10

    def tensor(self, shape, dtype=None):
        return super().tensor(shape, dtype or self.choice([torch.uint8, torch.float16, torch.float32]))


def index(draw):
    source, common = draw.tensor(draw.shape(1)), [min(length, 8) for length in draw.shape(0, 3)]
    common = common[: 1 if source.numel() > 1000 else None]
    kinds = [draw.choice([None, torch.int64, torch.int64, torch.int32]) for _ in source.shape]
    indices = [
        kind and draw.ids(n, draw.broadcasting(common), kind) for n, kind in zip(source.shape, kinds, strict=True)
    ]
    indices[0] = indices[0] if any(kinds) else draw.ids(len(source), common)
    return torch.ops.aten.index, source, indices


def index_by_mask(draw):
    source = draw.tensor(draw.shape(1))
    first = draw.choice([0, 0, draw.randrange(source.dim())])
    mask = draw.tensor(source.shape[first : draw.randint(first + 1, source.dim())], torch.bool)
    return torch.ops.aten.index, source, [*[None] * first, mask]


def take(draw):
    source = draw.tensor(draw.shape())
    return torch.take, source, draw.ids(source.numel(), draw.shape(0, 3))


def masked_select(draw):
    shape = draw.shape()
    return torch.masked_select, draw.tensor(draw.broadcasting(shape)), draw.tensor(draw.broadcasting(shape), torch.bool)


def masked_scatter(draw):
    shape, dtype = draw.shape(), draw.choice(DTYPES)
    room = [length or 1 for length in shape]
    source = draw.tensor(draw.choice([room, [torch.Size(room).numel() + 1]]), dtype)
    mask = draw.tensor(draw.broadcasting(shape), torch.bool)
    if draw.random() < 0.5:
        return torch.masked_scatter, draw.tensor(draw.broadcasting(shape), dtype), mask, source
    return lambda base, *args: base.clone().masked_scatter_(*args), draw.tensor(shape, dtype), mask, source


def repeat_interleave(draw):
    source = draw.tensor(draw.shape(1))
    dim = draw.randrange(source.dim())
    counts = draw.laid_out(lambda n: ids(4, n, dtype=draw.choice([torch.int32, torch.int64])), [source.shape[dim]])
    size = draw.choice([None, int(counts.sum())])
    return lambda x, counts: x.repeat_interleave(counts, dim, output_size=size), source, counts


def flip(draw):
    source = draw.tensor(draw.shape())
    return torch.flip, source, draw.dims(source.dim())


def roll(draw):
    source = draw.tensor(draw.shape(0, 5))
    dims = draw.dims(source.dim())
    return torch.roll, source, [draw.randint(-9, 9) for _ in dims or [0]], dims


def shuffle(draw):
    function, factor = (
        draw.choice([torch.pixel_shuffle, torch.pixel_unshuffle, torch.channel_shuffle]),
        draw.randint(1, 3),
    )
    shape = draw.shape(3, 5)
    for axis in {torch.pixel_shuffle: (-3,), torch.pixel_unshuffle: (-2, -1), torch.channel_shuffle: (1,)}[function]:
        shape[axis] = -(-shape[axis] // factor**2) * factor**2
    return function, draw.tensor(shape), factor


def pad(draw):
    mode, count = draw.choice(["constant", "reflect", "replicate", "circular"]), draw.randint(1, 3)
    shape = draw.shape(count + (mode != "constant"), count + 2)
    amounts = [draw.choice([-2, -1, 0, 0, 1, 1, 1, 2, 2, 4]) for _ in range(2 * count)]
    for axis in range(count if mode != "constant" else 0):  # PyTorch's gradient of an emptied axis is garbage
        amounts[2 * axis] = max(amounts[2 * axis], 1 - shape[-1 - axis] - amounts[2 * axis + 1])
    return F.pad, draw.tensor(shape), amounts, mode, draw.choice([None, 2.5]) if mode == "constant" else None


def pad_gradient(draw):
    _, source, amounts, mode, _ = pad(draw)
    source = draw.tensor(source.shape, draw.choice([torch.float32, torch.float64, torch.complex64]))
    shape = list(source.shape)
    for axis in range(len(amounts) // 2):
        shape[-1 - axis] = max(shape[-1 - axis] + sum(amounts[2 * axis : 2 * axis + 2]), 0)

    def gradient(source, grad):
        source = source.detach().requires_grad_()
        return torch.autograd.grad(F.pad(source, amounts, mode), source, grad)[0]

    gradient.__name__ = mode
    return gradient, source, draw.tensor(shape, source.dtype)


def clone(draw):
    formats = [torch.preserve_format, *[torch.contiguous_format] * 3, torch.channels_last, torch.channels_last_3d]
    chosen = draw.choice(formats)
    return lambda x: x.clone(memory_format=chosen), draw.tensor(draw.shape(2, 5))


def copy_(draw):
    shape = draw.shape(1)
    dtype = draw.choice(DTYPES)
    source = draw.tensor(draw.broadcasting(shape), draw.choice([dtype, dtype, torch.bool, torch.float16]))
    return lambda target, source: target.clone().copy_(source), draw.tensor(shape, dtype), source


def join(draw):
    shape, dtype = draw.shape(1, 3), draw.choice(DTYPES)
    dim = shape.index(max(shape)) if max(shape) > 8 else draw.randrange(len(shape))
    lengths = [draw.randint(0, 3) for _ in range(draw.choice([3, 9, 20]))]
    return torch.cat, [draw.tensor([*shape[:dim], n, *shape[dim + 1 :]], dtype) for n in lengths], dim


KINDS = [index, index_by_mask, take, masked_select, masked_scatter, repeat_interleave, flip, roll, shuffle]
KINDS += [pad, pad_gradient, clone, copy_, join]


def outcome(function, args):
    try:
        return function(*args)
    except (RuntimeError, IndexError, ValueError) as error:
        return error


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("size", [Draw, Large])
def test_random_calls(size, kind, seed):
    draw, ran = size(seed), 0
    for _ in range(draw.calls):
        function, *args = kind(draw)
        want = outcome(function, args)
        if isinstance(want, Exception) and re.search(
            "not implemented for|Unsupported memory format|view size is not", str(want)
        ):
            continue
        with restride.use(min_bytes=0, include="copy_" if kind is copy_ else None), logged() as lines:
            got = outcome(function, args)
        described = repr(
            [(arg.shape, arg.stride(), arg.dtype) if isinstance(arg, torch.Tensor) else arg for arg in args]
        )
        if isinstance(want, Exception):
            assert (type(got), str(got)) == (type(want), str(want)), described
            continue
        assert isinstance(got, torch.Tensor), (got, described)
        # A gradient's strides depend on the operators that it passed.
        assert got.stride() == want.stride() or function.__name__ == "circular", (described, lines)
        ran += bool(lines) and not any(": pytorch" in line for line in lines)
        if any("longer than what it copies" in line for line in lines):
            continue  # PyTorch wraps memory that it has not written
        if kind is pad_gradient:
            assert_sum(got, exact(want))
        else:
            assert_same(got, want)
    assert ran >= draw.calls // 10
