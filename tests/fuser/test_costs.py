"""The cost rule, on graphs of real sizes that are traced and never run."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from fusing import inductors_decompositions
from test_spellings import wide
from torch.fx.experimental.proxy_tensor import make_fx

from restride.backends import shipped
from restride.fuser import graph_pass
from restride.runtime.settings import BY_DEFAULT

BF16 = torch.bfloat16


def verdicts(function, nodes, edges, width, dtype=torch.float32, min_bytes=None, backend="nvidia", mode="fake"):
    """`function` takes the nodes' rows, the edges' own, and both ends."""
    ends = (torch.empty(edges, dtype=torch.int64, device="meta") for _ in range(2))
    arguments = *(torch.empty(rows, width, dtype=dtype, device="meta") for rows in (nodes, edges)), *ends
    with torch.fx.traceback.preserve_node_meta():
        graph = make_fx(function, inductors_decompositions(), mode)(*arguments).graph
    profile = replace(shipped(backend), device_type="meta")
    return [f"{one.outcome}: {one.detail}" for one in graph_pass.fuse(graph, profile, BY_DEFAULT, min_bytes)]


def summed(x, messages, target):
    return torch.zeros_like(x).scatter_add(0, wide(target, x), messages)


def passing(x, own, source, target):
    return summed(x, x[source], target)


def by_element(x, own, source, target):
    return torch.zeros_like(x).scatter_add(0, own.long(), own)


ARXIV, CORA = (170_000, 2_300_000), (2708, 10_556)
CASES = {
    "a large graph": (passing, *ARXIV, 256, torch.float32, "fused"),
    "a small graph": (passing, *CORA, 64, torch.float32, "left: it would be no faster"),
    "a small graph in 16 bits": (passing, *CORA, 64, BF16, "widened"),
    "single numbers": (passing, *ARXIV, 1, torch.float32, "left: it would be no faster"),
    "a gain less than the sort": (passing, *ARXIV, 32, torch.float32, "left: it would not repay a sort"),
    "a few rows of a large base": (lambda x, m, s, t: x.index_add(0, t, m), 10**7, 10**5, 128, torch.float32, "left"),
    "the same in 16 bits": (lambda x, m, s, t: x.index_put((t,), m, True), 10**7, 10**5, 128, BF16, "served"),
    "a message that no term holds": (
        lambda x, m, s, t: summed(x, x[s].atan(), t),
        *ARXIV,
        256,
        torch.float32,
        "left: a tensor",
    ),
    "a product's result": (lambda x, m, s, t: summed(x, x[s] @ x[:256], t), *ARXIV, 256, torch.float32, "fused"),
    "an id for each element": (by_element, *ARXIV, 16, torch.float32, "served"),
    "a few bins": (
        lambda x, m, s, t: x[:, 0].contiguous().index_add(0, t, m[:, 0] * 2),
        64,
        10**7,
        1,
        torch.float32,
        "served",
    ),
    "along the last axis": (
        lambda x, m, s, t: x.view(64, -1).index_add(1, t, m.view(64, -1)),
        *ARXIV,
        64,
        torch.float32,
        "served",
    ),
    "few of those": (by_element, *CORA, 16, torch.float32, "left"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict(name):
    *arguments, wanted = CASES[name]
    [verdict] = verdicts(*arguments)
    assert verdict.startswith(wanted)


def test_layers_share_the_price_of_a_sort():
    def layers(x, own, source, target):
        for _ in range(12):
            x = passing(x, own, source, target)
        return x

    assert [verdict[:5] for verdict in verdicts(layers, *ARXIV, 32)] == ["fused"] * 12


def test_dynamic_shapes_are_judged_by_the_traced_call():
    def scaled(x, own, source, target):
        return summed(x, x[source] / source.shape[0], target)

    assert [verdicts(scaled, *sizes, 256, mode="symbolic")[0][:4] for sizes in (ARXIV, CORA)] == ["fuse", "left"]


def test_plain_copies_and_writes_are_not_ours():
    def moves(x, own, source, target):
        return F.embedding(source, x) * 2, x.index_copy(0, target, own), x.scatter(0, wide(target, x), own)

    assert verdicts(moves, *ARXIV, 256, min_bytes=0) == []


def test_min_bytes_replaces_the_rule():
    size = CORA[1] * 64 * 4
    assert verdicts(passing, *CORA, 64, min_bytes=size)[0].startswith("fused")
    assert verdicts(passing, *CORA, 64, min_bytes=size + 1) == ["left: below min_bytes"]


def test_deterministic_mode_would_sort_anyway():
    torch.use_deterministic_algorithms(True)
    assert verdicts(passing, *ARXIV, 4)[0].startswith("fused")


def test_a_back_end_without_float64():
    assert "no float64" in verdicts(passing, *ARXIV, 256, torch.float64, backend="generic")[0]
    assert (
        "no float64"
        in verdicts(lambda x, m, s, t: summed(x, (x[s].double() * 3).float(), t), *ARXIV, 256, backend="generic")[0]
    )
