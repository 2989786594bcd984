"""Drawn calls of the reads, reorderings, pads and copies, many of them invalid: PyTorch's result, or its error."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from drawing import DTYPES, SEEDS, Draw, Large, drawn_cases
from harness import assert_same, assert_sum, exact, logged, outcome

import restride

pytestmark = pytest.mark.profiles


def looked_up(draw):
    """A source, one of its axes, and how many ids the result has room for."""
    source = draw.tensor(draw.shape(1, may_be_empty=False))
    dim = draw.randint(0, source.dim() - 1)
    return source, dim, draw.count_along(source, dim)


def index_select(draw):
    source, dim, count = looked_up(draw)
    return (
        torch.index_select,
        source,
        dim,
        draw.ids(source.shape[dim], [count], draw.choice([torch.int64, torch.int32])),
    )


def gather(draw):
    source, dim, count = looked_up(draw)
    shape = [count if axis == dim else draw.choice([n, n, max(n - 1, 1)]) for axis, n in enumerate(source.shape)]
    return torch.gather, source, dim, draw.shared_ids(source.shape[dim], shape)


def repeat(draw):
    source = draw.tensor(draw.shape())
    return torch.Tensor.repeat, source, [draw.choice([1, 2, 1, 3]) for _ in range(source.dim() + draw.one_in(4))]


def index(draw):
    source, common = draw.tensor(draw.shape(1)), [min(length, 8) for length in draw.shape(0, 3)]
    common = common[: 1 if source.numel() > 1000 else None]
    kinds = [draw.choice([None, torch.int64, torch.int64, torch.int32]) for _ in source.shape]
    indices = [
        kind and draw.ids(n, draw.broadcasting(common), kind, wraps=True)
        for n, kind in zip(source.shape, kinds, strict=True)
    ]
    indices[0] = indices[0] if any(kinds) else draw.ids(len(source), common)
    return torch.ops.aten.index, source, indices


def index_by_mask(draw):
    source = draw.tensor(draw.shape(1))
    first = draw.choice([0, 0, draw.randint(0, source.dim() - 1)])
    mask = draw.tensor(source.shape[first : draw.randint(first + 1, source.dim())], torch.bool)
    return torch.ops.aten.index, source, [*[None] * first, mask]


def take(draw):
    source = draw.tensor(draw.shape())
    return torch.take, source, draw.ids(source.numel(), draw.shape(0, 3), wraps=True)


def masked_select(draw):
    shape = draw.shape()
    return torch.masked_select, draw.tensor(draw.broadcasting(shape)), draw.tensor(draw.broadcasting(shape), torch.bool)


def masked_scatter(draw):
    shape, dtype = draw.shape(), draw.choice(DTYPES)
    room = [length or 1 for length in shape]
    source = draw.tensor(draw.choice([room, [torch.Size(room).numel() + 1]]), dtype)
    mask = draw.tensor(draw.broadcasting(shape), torch.bool)
    if draw.one_in(2):
        return torch.masked_scatter, draw.tensor(draw.broadcasting(shape), dtype), mask, source
    return lambda base, *args: base.clone().masked_scatter_(*args), draw.tensor(shape, dtype), mask, source


def repeat_interleave(draw):
    source = draw.tensor(draw.shape(1))
    dim = draw.randint(0, source.dim() - 1)
    counts = draw.ids(4, [source.shape[dim]], draw.choice([torch.int32, torch.int64]))
    size = draw.choice([None, int(counts.sum())])
    return lambda x, counts: x.repeat_interleave(counts, dim, output_size=size), source, counts


def flip(draw):
    source = draw.tensor(draw.shape())
    return torch.flip, source, draw.dims(source.dim())


def roll(draw):
    source = draw.tensor(draw.shape())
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
    formats = [*[torch.contiguous_format] * 3, torch.preserve_format, torch.channels_last, torch.channels_last_3d]
    chosen = draw.choice(formats)
    return lambda x: x.clone(memory_format=chosen), draw.tensor(draw.shape(2)).transpose(0, draw.choice([-1, 1, 0]))


def copy_(draw):
    shape = draw.shape(1)
    dtype = draw.choice(DTYPES)
    source = draw.tensor(draw.broadcasting(shape), draw.choice([dtype, dtype, torch.bool, torch.float16]))
    return lambda target, source: target.clone().copy_(source), draw.tensor(shape, dtype), source


def join(draw):
    shape, dtype = draw.shape(1), draw.choice(DTYPES)
    dim = shape.index(max(shape)) if max(shape) > 8 else draw.randint(0, len(shape) - 1)
    lengths = [draw.choice([1, 0, 2, 3, shape[dim] // 8 + 1]) for _ in range(draw.choice([3, 2, 9, 20]))]
    return torch.cat, [draw.tensor([*shape[:dim], n, *shape[dim + 1 :]], dtype) for n in lengths], dim


KINDS = [index_select, gather, index, index_by_mask, take, masked_select, masked_scatter, repeat, repeat_interleave]
KINDS += [flip, roll, shuffle, pad, pad_gradient, clone, copy_, join]


def is_view(result, args):
    return result.numel() > 0 and any(result.data_ptr() == arg.data_ptr() for arg in args if torch.is_tensor(arg))


def check(kind, draw):
    """Whether a kernel ran."""
    function, *args = kind(draw)
    want = outcome(function, *args)
    if isinstance(want, Exception) and re.search("not implemented for|Unsupported memory format|view size", str(want)):
        return False
    with draw.planning(), restride.use(min_bytes=0, include="copy_" if kind is copy_ else None), logged() as lines:
        got = outcome(function, *args)
    if isinstance(want, Exception):
        assert (type(got), str(got)) == (type(want), str(want))
        return False
    assert isinstance(got, torch.Tensor), got
    assert is_view(got, args) == is_view(want, args), lines
    # A gradient's strides depend on the operators that it passed.
    assert got.stride() == want.stride() or function.__name__ == "circular", lines
    if any("longer than what it copies" in line for line in lines):
        return False  # PyTorch wraps memory that it has not written
    if kind is pad_gradient:
        assert_sum(got, exact(want))
    else:
        assert_same(got, want)
    return bool(lines) and not any(": pytorch" in line for line in lines)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize(("size", "count"), [(Draw, 30), (Large, 10)])
def test_drawn_moves(size, count, kind, seed):
    ran = drawn_cases(partial(check, kind), count, f"{kind.__name__} {seed}", size)
    assert sum(ran) >= count // 10
