"""The scatters and gradients of views, triangles, and sliding windows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from restride.bench.case import Case
from restride.bench.inputs import BF16, F32, rand

aten = torch.ops.aten
PEERS = ("eager", "compile")


def scattered(view: str, base: Tensor, *options: int) -> Case:
    part = torch.randn_like(getattr(aten, view)(base, *options), memory_format=torch.contiguous_format)
    return Case(
        lambda *both: getattr(aten, f"{view}_scatter")(*both, *options), (base, part), 2 * base.nbytes, peers=PEERS
    )


def gradient(view: str, whole: Tensor, *options: int) -> Case:
    grad, shape = getattr(aten, view)(whole, *options).contiguous(), list(whole.shape)
    return Case(
        lambda grad: getattr(aten, f"{view}_backward")(grad, shape, *options),
        (grad,),
        sums=view == "unfold",
        peers=PEERS,
    )


def triangle(function: Callable[[Tensor], Tensor], x: Tensor) -> Case:
    return Case(function, (x,), 3 * x.nbytes // 2, peers=PEERS)


def unfolded(dtype: torch.dtype, *shape: int, **window: Any) -> Case:
    return Case(partial(F.unfold, **window), (rand(*shape, dtype=dtype),), peers=PEERS)


def folded(case: Case) -> Case:
    assert isinstance(case.call, partial)
    call = partial(F.fold, output_size=case.args[0].shape[-2:], **case.call.keywords)
    return replace(case, call=call, args=(case.call(*case.args),), sums=True)


INLAYS: dict[str, Callable[[], Case]] = {
    "inlay.slice_scatter": lambda: scattered("slice", rand(64, 1024, 1024), 1, 256, 768),
    "inlay.slice_scatter_last": lambda: scattered("slice", rand(32768, 4096, dtype=BF16), 1, 1, 2048),
    "inlay.slice_backward": lambda: gradient("slice", rand(32768, 3072, dtype=BF16), 1, 1024, 2048, 1),
    "inlay.slice_backward_shifted": lambda: gradient("slice", rand(65536, 1025, dtype=BF16), 1, 1, 1025, 1),
    "inlay.slice_backward_little": lambda: gradient("slice", rand(65536, 1023, dtype=BF16), 1, 5, 8, 1),
    "inlay.select_scatter": lambda: scattered("select", rand(16384, 3, 1024), 1, 1),
    "inlay.select_backward": lambda: gradient("select", rand(16_000_000, 3), 1, 2),
    "inlay.select_backward_token": lambda: gradient("select", rand(256, 512, 768, dtype=BF16), 1, 0),
    "inlay.diagonal_scatter": lambda: scattered("diagonal", rand(262_144, 16, 16), 0, 1, 2),
    "inlay.diagonal_backward": lambda: gradient("diagonal", rand(4_000_000, 3, 3), 0, 1, 2),
    "inlay.diagonal_backward_bf16": lambda: gradient("diagonal", rand(262_144, 16, 16, dtype=BF16), 0, 1, 2),
    "inlay.diagonal_backward_large": lambda: gradient("diagonal", rand(8192, 8192), 0, 0, 1),
    "inlay.tril": lambda: triangle(torch.tril, rand(8192, 8192)),
    "inlay.triu_batched": lambda: triangle(torch.triu, rand(512, 512, 512, dtype=BF16)),
    "inlay.tril_odd": lambda: triangle(torch.tril, rand(2048, 197, 197, dtype=BF16)),
    "slide.unfold": lambda: unfolded(F32, 32, 64, 56, 56, kernel_size=3, padding=1),
    "slide.unfold_image": lambda: unfolded(BF16, 1, 64, 512, 512, kernel_size=3, padding=1),
    "slide.unfold_patches": lambda: unfolded(BF16, 256, 3, 224, 224, kernel_size=16, stride=16),
    "slide.fold": lambda: folded(INLAYS["slide.unfold"]()),
    "slide.fold_patches": lambda: folded(INLAYS["slide.unfold_patches"]()),
    "slide.frames_backward": lambda: gradient("unfold", rand(64, 480_000), 1, 400, 160),
    "slide.windows_backward": lambda: gradient("unfold", rand(64, 1024, 256), 1, 4, 1),
}
