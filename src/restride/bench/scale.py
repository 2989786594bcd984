"""A call of each main schedule at a usual size and at ten times that, named `scale.operator.call.x1` and `.x10`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from restride.bench.case import Case
from restride.bench.inputs import BF16, F16, ids, rand, zipf
from restride.bench.workloads import EDGES, NODES, add, concat, gather, on, repeat, scatter_add, select

# Tables grow with their ids, so that a call cannot keep to the cache what it did before.
CALLS: dict[str, Callable[[int], Case]] = {
    "gather.last_axis": lambda n: gather(rand(8192 * n, 4096), 1, ids(4096, 8192 * n, 4096)),
    "index_select.embedding": lambda n: select(rand(50_000 * n, 4096, dtype=BF16), 0, ids(50_000 * n, 32_768 * n)),
    "index_select.graph": lambda n: select(rand(NODES * n, 128), 0, ids(NODES * n, EDGES * n)),
    "repeat.matrix": lambda n: repeat(rand(4096 * n, 1024), 4, 4),
    "cat.features": lambda n: concat(torch.cat, [rand(500_000 * n, width) for width in (13, 64, 3, 47)], 1),
    "clone.transpose": lambda n: on(lambda x: x.T.contiguous(), rand(8192 * n, 8192, dtype=BF16)),
    "pad.images": lambda n: on(lambda x: F.pad(x, (1, 1, 1, 1)), rand(64 * n, 128, 112, 112, dtype=F16)),
    "masked_select.half": lambda n: on(torch.masked_select, rand(4096 * n, 8192), rand(4096 * n, 8192) > 0),
    "index_add.graph": lambda n: add(rand(NODES * n, 128, dtype=BF16), 0, ids(NODES * n, EDGES * n)),
    "index_add.skewed": lambda n: add(rand(NODES * n, 64), 0, zipf(NODES * n, EDGES * n, 0.7)),
    "index_add.narrow_rows": lambda n: add(rand(500_000 * n, 16), 0, ids(500_000 * n, 4_000_000 * n)),
    "index_add.last_axis": lambda n: add(rand(8192 * n, 4096), 1, ids(4096, 4096)),
    "scatter_add.last_axis": lambda n: scatter_add(rand(8192 * n, 4096), 1, ids(4096, 8192 * n, 4096)),
}


def build(call: str, times: int) -> Case:
    return replace(CALLS[call](times), peers=("eager",))


SCALE: dict[str, Callable[[], Case]] = {
    f"scale.{call}.x{times}": partial(build, call, times) for call in CALLS for times in (1, 10)
}
