"""A back end for an imaginary chip, with a schedule of its own and a replaced operator. See docs/backends.md."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from restride.backends import Backend, Kernel, Tile, Work

MAX_PROGRAMS, MAX_WIDTH = 4096, 1024


@triton.jit
def select_rows(
    target: tl.tensor,
    source: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    bound: tl.tensor,
    block: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    while row < rows:
        chosen = tl.load(ids + row).to(tl.int64)
        inside = column < tl.where((chosen >= 0) & (chosen < bound), width, 0)
        tl.store(target + row * width + column, tl.load(source + chosen * width + column, mask=inside), mask=inside)
        row += tl.num_programs(0)


def short_rows(work: Work) -> Kernel | None:
    """Takes lookups of short, dense rows, and leaves all else to restride."""
    if work.ids is None or work.kind != "lookup" or work.wraps or work.axis != 0 or work.ids.strides != (1, 0):
        return None
    rows, width = work.shape
    if width > MAX_WIDTH or not work.target.strides == work.source.strides == (width, 1):
        return None
    return Kernel(select_rows, min(rows, MAX_PROGRAMS), (rows, width, work.bound, triton.next_power_of_2(width)))


def flip(input: torch.Tensor, dims: Sequence[int], *, out: torch.Tensor) -> None:
    """A real one would call the chip's own library."""
    out.copy_(torch.flip(input, dims))


PROFILE = Backend(
    name="acme",
    is_present=lambda: hasattr(torch, "acme") and torch.acme.device_count() > 0,
    device_type="acme",
    dispatch_key="PrivateUse1",
    max_programs=MAX_PROGRAMS,
    atomic_types=frozenset({"float32", "int32"}),
    vectors=Tile(warps=2, depth=4),
    schedules={"short_rows": short_rows},
    operators={"flip": flip},
)
