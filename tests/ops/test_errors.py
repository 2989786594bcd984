"""An invalid call raises what PyTorch raises, through the drop-in and directly, and writes nothing."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, bits, ids, logged, rand

import restride
from restride.integrations.twins import twin

HOMES = (torch, torch.Tensor, F, torch.ops.aten)


def shared(start, *shape):
    return shared.buffer[start : start + torch.Size(shape).numel()].view(shape)


def same_twice():
    x = rand(3, 3)
    return (x, 0, ids(3, 3)), {"out": x}


INVALID = {
    "gather:dim": lambda: ((rand(3, 3), 2, ids(3, 3, 3)), {}),
    "gather:float index": lambda: ((rand(3), 0, rand(3)), {}),
    "gather:rank": lambda: ((rand(3, 3), 0, ids(3, 3)), {}),
    "gather:index too large": lambda: ((rand(3, 3), 0, ids(3, 3, 4)), {"out": rand(3, 4)}),
    "gather:out dtype": lambda: ((rand(3), 0, ids(3, 3)), {"out": rand(3).double()}),
    "gather:expanded out": lambda: ((rand(3), 0, ids(3, 3)), {"out": rand(1).expand(3)}),
    "gather:out overlaps": lambda: ((shared(0, 4), 0, ids(4, 4)), {"out": shared(2, 4)}),
    "index_select:dim": lambda: ((rand(3, 3), -3, ids(3, 3)), {}),
    "index_select:2-d index": lambda: ((rand(3, 3), 0, ids(3, 2, 2)), {}),
    "index_select:int16 index": lambda: ((rand(3, 3), 0, ids(3, 2, dtype=torch.int16)), {}),
    "index_select:0-d, two ids": lambda: ((rand(), 0, ids(1, 2)), {}),
    "index_select:expanded out to resize": lambda: ((rand(3), 0, ids(3, 3)), {"out": rand(1).expand(2)}),
    "index_select:out is the input": same_twice,
    "index_select:out wants a gradient": lambda: ((rand(3).requires_grad_(), 0, ids(3, 3)), {"out": rand(3)}),
    "index_select:not a tensor": lambda: ((rand(3), 0, [0]), {}),
    "index_select:float dim": lambda: ((rand(3), 0.0, ids(3, 3)), {}),
    "index_add_:count": lambda: ((rand(3, 2), 0, ids(3, 4), rand(5, 2)), {}),
    "index_add_:width": lambda: ((rand(3, 2), 0, ids(3, 4), rand(4, 1)), {}),
    "index_add_:dtype": lambda: ((rand(3, 2), 0, ids(3, 4), rand(4, 2).half()), {}),
    "index_add_:2-d index": lambda: ((rand(3, 2), 0, ids(3, 4, 1), rand(4, 2)), {}),
    "index_add_:expanded": lambda: ((rand(1, 2).expand(3, 2), 0, ids(3, 4), rand(4, 2)), {}),
    "index_add_:source overlaps": lambda: ((shared(0, 4), 0, ids(4, 4), shared(3, 4)), {}),
    "index_add_:complex alpha": lambda: ((rand(3), 0, ids(3, 4), rand(4)), {"alpha": 1j}),
    "index_add_:alpha overflows": lambda: ((rand(3).char(), 0, ids(3, 4), rand(4).char()), {"alpha": 300}),
    "index_add_:text alpha": lambda: ((rand(3), 0, ids(3, 4), rand(4)), {"alpha": "2"}),
    "index_add_:leaf": lambda: ((rand(3).requires_grad_(), 0, ids(3, 4), rand(4)), {}),
    "index_add:out overlaps the input": lambda: ((shared(0, 4), 0, ids(4, 4), rand(4)), {"out": shared(1, 4)}),
    "scatter_add_:source too small": lambda: ((rand(3, 2), 0, ids(3, 4, 2), rand(3, 2)), {}),
    "scatter_add_:index too wide": lambda: ((rand(3, 2), 0, ids(3, 4, 3), rand(4, 3)), {}),
    "scatter_add_:expanded": lambda: ((rand(1).expand(3), 0, ids(3, 4), rand(4)), {}),
    "scatter_:dtype": lambda: ((rand(3), 0, ids(3, 4), rand(4).half()), {}),
    "scatter_:dtype, empty index": lambda: ((rand(3), 0, ids(3, 0), rand(4).half()), {}),
    "scatter_:value overflows": lambda: ((rand(3).char(), 0, ids(3, 4), 300), {}),
    "scatter_:complex value": lambda: ((rand(3), 0, ids(3, 4), 1j), {}),
    "scatter_:reduce": lambda: ((rand(3), 0, ids(3, 4), rand(4)), {"reduce": "sum"}),
    "scatter_:no source": lambda: ((rand(3), 0, ids(3, 4)), {}),
    "scatter:out dtype": lambda: ((rand(3), 0, ids(3, 4), 1.0), {"out": rand(3).double()}),
    "scatter_reduce_:reduce": lambda: ((rand(3), 0, ids(3, 4), rand(4), "add"), {}),
    "scatter_reduce_:rank": lambda: ((rand(3, 2), 0, ids(3, 4), rand(4), "sum"), {}),
    "scatter_reduce_:source overlaps": lambda: ((shared(0, 4), 0, ids(4, 4), shared(3, 4), "amax"), {}),
    "scatter_reduce_:include_self": lambda: ((rand(3), 0, ids(3, 4), rand(4), "sum"), {"include_self": "no"}),
    "scatter_reduce:complex amax": lambda: ((rand(3).cfloat(), 0, ids(3, 4), rand(4).cfloat(), "amax"), {}),
    "scatter_reduce:bool mean": lambda: ((rand(3) > 0, 0, ids(3, 4), rand(4) > 0, "mean"), {}),
    "index_reduce_:sum": lambda: ((rand(3), 0, ids(3, 4), rand(4), "sum"), {}),
    "index_reduce_:count": lambda: ((rand(3), 0, ids(3, 4), rand(5), "mean"), {}),
    "index_copy_:int32 index": lambda: ((rand(3), 0, ids(3, 2, dtype=torch.int32), rand(2)), {}),
    "index_copy_:count": lambda: ((rand(3, 2), 0, ids(3, 2), rand(3, 2)), {}),
    "index_copy_:width": lambda: ((rand(3, 2), 0, ids(3, 2), rand(2, 1)), {}),
    "index_copy_:expanded": lambda: ((rand(1).expand(3), 0, ids(3, 2), rand(2)), {}),
    "index_fill_:2-d index": lambda: ((rand(3), 0, ids(3, 2, 2), 1.0), {}),
    "index_fill_:1-d value": lambda: ((rand(3), 0, ids(3, 2), rand(1)), {}),
    "index_fill_:value overflows": lambda: ((rand(3).char(), 0, ids(3, 2), 300), {}),
    "index_fill_:tensor overflows": lambda: ((rand(3).char(), 0, ids(3, 2), ids(1) + 300), {}),
    "index_fill_:complex value": lambda: ((rand(3), 0, ids(3, 2), 1j), {}),
    "index_put_:too many": lambda: ((rand(3), (ids(3, 2), ids(3, 2)), rand(2)), {}),
    "index_put_:indices differ": lambda: ((rand(3, 3), (ids(3, 2), ids(3, 4)), rand(1)), {}),
    "index_put_:values": lambda: ((rand(3, 3), (ids(3, 2),), rand(2, 2)), {}),
    "index_put_:dtype": lambda: ((rand(3), (ids(3, 2),), rand(2).half()), {}),
    "index_put_:float index": lambda: ((rand(3), (rand(2),), rand(2)), {}),
    "index_put_:mask shape": lambda: ((rand(3), (rand(4) > 0,), rand(2)), {}),
    "index_put_:empty axis": lambda: ((rand(0, 2), (ids(1, 2),), rand(2)), {}),
    "index_put_:values overlap": lambda: ((shared(0, 4), (ids(4, 2),), shared(3, 2)), {}),
    "put_:count": lambda: ((rand(3), ids(3, 2), rand(3)), {}),
    "put_:int32 index": lambda: ((rand(3), ids(3, 2, dtype=torch.int32), rand(2)), {}),
    "put_:empty": lambda: ((rand(0), ids(1, 2), rand(2)), {}),
    "embedding_dense_backward:count": lambda: ((rand(3, 2), ids(3, 4), 3, -1, False), {}),
    "embedding_dense_backward:float index": lambda: ((rand(3, 2), rand(3), 3, -1, False), {}),
    "index:too many": lambda: ((rand(3), [ids(3, 2), ids(3, 2)]), {}),
    "index:indices differ": lambda: ((rand(3, 3), [ids(3, 2), ids(3, 4)]), {}),
    "index:float index": lambda: ((rand(3), [rand(2)]), {}),
    "index:mask shape": lambda: ((rand(3, 2), [rand(3, 3) > 0]), {}),
    "index:empty axis": lambda: ((rand(0, 2), [ids(1, 2)]), {}),
    "take:int32 index": lambda: ((rand(3), ids(3, 2, dtype=torch.int32)), {}),
    "take:empty": lambda: ((rand(0), ids(1, 2)), {}),
    "take:out overlaps": lambda: ((shared(0, 4), ids(4, 4)), {"out": shared(2, 4)}),
    "masked_select:byte mask": lambda: ((rand(3), ids(2, 3).byte()), {}),
    "masked_select:shapes": lambda: ((rand(3), rand(4) > 0), {}),
    "masked_scatter_:dtype": lambda: ((rand(3), rand(3) > 0, rand(3).half()), {}),
    "masked_scatter_:mask too large": lambda: ((rand(3), rand(2, 3) > 0, rand(6)), {}),
    "masked_scatter_:expanded": lambda: ((rand(1).expand(3), rand(3) > 0, rand(3)), {}),
    "repeat_interleave:negative number": lambda: ((rand(3), -1), {}),
    "repeat_interleave:negative count": lambda: ((rand(3), torch.tensor([2, -1, 2], device=DEVICE)), {}),
    "repeat_interleave:length": lambda: ((rand(3), ids(3, 2)), {}),
    "repeat_interleave:float counts": lambda: ((rand(3), rand(3)), {}),
    "repeat_interleave:output_size": lambda: ((rand(3), 2), {"output_size": 5}),
    "repeat_interleave:dim": lambda: ((rand(3), 2, 1), {}),
    "flip:repeated": lambda: ((rand(3, 3), (1, -1)), {}),
    "flip:dim": lambda: ((rand(3, 3), (2,)), {}),
    "roll:no shifts": lambda: ((rand(3), ()), {}),
    "roll:lengths": lambda: ((rand(3, 3), (1, 2), (0,)), {}),
    "roll:dim": lambda: ((rand(3, 3), 1, 2), {}),
    "pixel_shuffle:channels": lambda: ((rand(6, 2, 2), 2), {}),
    "pixel_shuffle:factor": lambda: ((rand(4, 2, 2), 0), {}),
    "pixel_unshuffle:width": lambda: ((rand(1, 2, 3), 2), {}),
    "channel_shuffle:groups": lambda: ((rand(1, 5, 3), 2), {}),
    "pad:odd": lambda: ((rand(3), (1,)), {}),
    "pad:too many": lambda: ((rand(3), (1, 1, 1, 1)), {}),
    "pad:crops too much": lambda: ((rand(3), (-4, 5)), {}),
    "pad:value overflows": lambda: ((rand(3).char(), (1, 1), "constant", 300), {}),
    "pad:mode": lambda: ((rand(2, 3), (1, 1), "mirror"), {}),
    "pad:value with a mode": lambda: ((rand(2, 3), (1, 1), "reflect", 2.0), {}),
    "pad:reflects too far": lambda: ((rand(2, 3), (3, 0), "reflect"), {}),
    "pad:wraps twice": lambda: ((rand(2, 3), (4, 0), "circular"), {}),
    "pad:rank": lambda: ((rand(3), (1, 1), "replicate"), {}),
    "clone:format": lambda: ((rand(3, 3),), {"memory_format": torch.channels_last}),
    "repeat:too few": lambda: ((rand(3, 2), (2,)), {}),
    "repeat:negative": lambda: ((rand(3), (-1,)), {}),
    "repeat:overflow": lambda: ((rand(3), (2**40, 2**40)), {}),
    "cat:nothing": lambda: (([],), {}),
    "cat:0-d": lambda: (([rand(), rand()],), {}),
    "cat:shapes": lambda: (([rand(2, 3), rand(2, 4)],), {"out": rand(4, 3)}),
    "cat:ranks": lambda: (([rand(2, 3), rand(2)], 1), {}),
    "cat:dim": lambda: (([rand(2, 3)], 2), {}),
    "cat:lossy out": lambda: (([rand(2)],), {"out": ids(3, 2)}),
    "cat:out overlaps": lambda: (([rand(2), shared(3, 2)],), {"out": shared(0, 4)}),
    "cat:no promotion": lambda: (([rand(2), rand(2).to(torch.float8_e5m2)],), {}),
    "cat:a bare tensor": lambda: ((rand(2, 2),), {}),
    "vstack:nothing": lambda: (([],), {}),
    "vstack:widths": lambda: (([rand(2), rand(3)],), {}),
}
if DEVICE != "cpu":
    INVALID["index_select:index on the CPU"] = lambda: ((rand(3), 0, ids(3, 3).cpu()), {})
    INVALID["cat:one on the CPU"] = lambda: (([rand(3), rand(3).cpu()],), {})


@pytest.mark.parametrize("case", INVALID)
def test_pytorchs_error_and_nothing_written(case):
    shared.buffer, name = rand(16), case.split(":")[0]
    stock = twin(name) if name == "index" else next(getattr(home, name) for home in HOMES if hasattr(home, name))
    args, kwargs = INVALID[case]()
    with pytest.raises(Exception) as expected:
        stock(*args, **kwargs)
    for function in (stock, getattr(restride, name)):
        args, kwargs = INVALID[case]()
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        before = [bits(tensor.detach()) for tensor in tensors]
        with restride.use(min_bytes=0), logged() as lines, pytest.raises(expected.type) as raised:
            function(*args, **kwargs)
        assert raised.type is expected.type
        assert all(": pytorch" in line for line in lines)
        assert all(torch.equal(bits(tensor.detach()), old) for tensor, old in zip(tensors, before, strict=True))


def test_views_that_interleave_without_touching_are_served():
    buffer, index = rand(4, 6), ids(4, 4)
    want = buffer[:, :3][index]
    restride.index_select(buffer[:, :3], 0, index, out=buffer[:, 3:])
    assert torch.equal(buffer[:, 3:], want)


def test_a_direct_call_names_what_it_cannot_take():
    with pytest.raises(NotImplementedError, match="dense tensors"):
        restride.index_select(rand(3, 3).to_sparse(), 0, ids(3, 2))
    with pytest.raises(NotImplementedError, match=f"serves {DEVICE} tensors"):
        restride.repeat(torch.empty(3, device="meta"), 2)
