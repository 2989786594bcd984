"""The catalogue with strides that carry its offsets past 2³¹ elements. Little of the buffer is ever touched."""

from functools import partial
from itertools import count

import pytest
import torch
from catalogue import CATALOGUE
from harness import DEVICE
from torch.utils._pytree import tree_map_only

from restride.ir.arithmetic import ceil_div

# On a GPU, PyTorch refuses most pads of such a tensor, so there would be nothing to compare with.
ENTRIES = [pair for pair in CATALOGUE.items() if DEVICE == "cpu" or not pair[1].operator.startswith("pad")]
PARTS = 2  # each holds a buffer
SPAN, ROOM = 4 * 2**31, 1 << 16  # bytes: to reach across, and for one operand's row
PERIOD = 64 * ROOM  # all rows of an operand start at the same place in this, so that none lands on another's
MOST_ROWS = 1024  # each may add a period to the span
REPLANNED = ("repeated", "slabs_two_indices")  # their schedules need axes that merge


def stretched(buffer, places, tensor):
    """The same values, with the outermost axis spread over 2³¹ elements, or over as many as the buffer has."""
    axis = max(range(tensor.dim()), key=lambda axis: tensor.stride(axis) * (tensor.shape[axis] > 1))
    strides, steps = list(tensor.stride()), tensor.shape[axis] - 1
    if not 0 < steps <= MOST_ROWS or 0 in strides:
        return tensor
    assert strides[axis] * tensor.itemsize <= ROOM
    strides[axis] = ceil_div(min(2**31 * tensor.itemsize, SPAN), steps * PERIOD) * PERIOD // tensor.itemsize
    start = next(places) * ROOM // tensor.itemsize
    return buffer.view(tensor.dtype).as_strided(tensor.shape, strides, start).copy_(tensor)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_strides_past_2_to_the_31(part):
    buffer = torch.empty(SPAN + (MOST_ROWS + 1) * PERIOD, dtype=torch.uint8, device=DEVICE)
    for name, entry in ENTRIES[part::PARTS]:
        places = count()
        arguments = tree_map_only(torch.Tensor, partial(stretched, buffer, places), entry.arguments())
        assert next(places), name
        entry.check(arguments, None if name in REPLANNED else entry.schedule)
