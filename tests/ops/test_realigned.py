"""Transposes of bytes in whole words, with lines that start at every place in one."""

import pytest
import torch
from harness import DEVICE, assert_same, check_move, rand, served

import restride

U8 = torch.uint8


@pytest.mark.parametrize(("height", "width"), [(65, 124), (68, 123), (163, 121), (164, 247), (257, 250), (289, 373)])
@pytest.mark.parametrize("late", range(4))
def test_each_alignment_of_the_source(height, width, late):
    x = rand(2 * height * width + late, dtype=U8)[late:].view(2, height, width)
    check_move(lambda x: x.mT.contiguous(), x, schedule="realigned_transpose")


@pytest.mark.parametrize("margin", range(1, 5))
def test_a_target_within_a_larger_tensor_is_all_that_is_written(margin):
    x, whole = rand(271, 101, dtype=U8), torch.full((103, 271 + 2 * margin + 3), 7, dtype=U8, device=DEVICE)
    want = whole.clone()
    want[1:-1, margin : margin + 271] = x.T
    with restride.use(min_bytes=0, include=["copy_"]), served("realigned_transpose"):
        whole[1:-1, margin : margin + 271].copy_(x.T)
    assert_same(whole, want)


def test_a_source_that_is_expanded_and_permuted():
    x = rand(3, 1, 67, 103, dtype=torch.int8).expand(3, 2, 67, 103).permute(3, 1, 0, 2)
    check_move(torch.Tensor.contiguous, x, schedule="realigned_transpose")
