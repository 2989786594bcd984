"""The catalogue with strides that carry its offsets past 2³¹ elements. Little of the buffer is ever touched."""

from functools import partial
from itertools import count

import pytest
import torch
from catalogue import CATALOGUE
from harness import DEVICE, assert_same, assert_sum, exact, profile, served
from torch.utils._pytree import tree_map_only

import restride
from restride.ir.arithmetic import ceil_div

# `broadcast_copy` needs long rows, which the catalogue's have only because their axes merge.
ENTRIES = CATALOGUE | {"broadcast": CATALOGUE["broadcast"]._replace(build=lambda r, i: (r(3, 1024), (5, 1)))}
# Other entries cover their own schedules.
REPLANNED = {"blocked_two_indices": "flat_move", "sorted_ids_two_indices": "row_gather"}
REPLANNED |= {"batched_vectors": "strided_concat", "table_of_copies": "atomic_scatter"}
SPAN, ROOM = 4 * 2**31, 1 << 16  # bytes: to reach across, and for one operand's row
PERIOD = 64 * ROOM  # all rows of an operand start at the same place in this, so that none lands on another's
MOST_ROWS = 1024  # each may add a period to the span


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
def test_strides_past_2_to_the_31(much_memory):
    buffer = torch.empty(SPAN + (MOST_ROWS + 1) * PERIOD, dtype=torch.uint8, device=DEVICE)
    for name, entry in ENTRIES.items():
        places = count()
        arguments = tree_map_only(torch.Tensor, partial(stretched, buffer, places), compact := entry.arguments())
        assert next(places), name
        if not entry.operator.startswith("pad"):
            entry.check(arguments, REPLANNED.get(name, entry.schedule))
            continue
        # On a GPU, PyTorch refuses most pads of such a tensor.
        with profile(**entry.limits), restride.use(min_bytes=0), served(entry.schedule):
            got = entry.function(*arguments)
        if entry.operator == "pad":
            assert_same(got, entry.function(*compact))
        else:
            assert_sum(got, entry.function(*exact(compact)))
