"""A small call for each way through the planner. Several test files walk this list."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from harness import ids, rand

BF16, I32 = torch.bfloat16, torch.int32
NO_ATOMICS = {"atomic_types": frozenset()}
SORTED = {**NO_ATOMICS, "max_owner_entries": 0, "max_pairwise_length": 0}
TINY_CACHE = {"cache_bytes": 4096}


class Entry(NamedTuple):
    schedule: str
    operator: str
    build: Callable  # takes makers of values and of ids, so that a caller can choose the device
    limits: dict = {}  # noqa: RUF012
    in_place: bool = False

    def arguments(self, **device):
        return self.build(lambda *s, **k: rand(*s, **k, **device), lambda *s, **k: ids(*s, **k, **device))

    @property
    def function(self):
        return torch.cat if self.operator == "cat" else getattr(torch.Tensor, self.operator + "_" * self.in_place)

    @property
    def sums(self):
        return self.operator.endswith("_add")


def rows_sum(bound, count, width, dtype=torch.float32):
    return lambda r, i: (r(bound, width, dtype=dtype), 0, i(bound, count), r(count, width, dtype=dtype))


CATALOGUE = {
    "strided_vectors": Entry("strided", "repeat", lambda r, i: (r(5, 40), (13, 3))),
    "strided_scalars": Entry("strided", "index_select", lambda r, i: (r(9, 47), 0, i(9, 60))),
    "strided_lookup_vectors": Entry("strided", "index_select", lambda r, i: (r(9, 20), 0, i(9, 160, dtype=I32))),
    "strided_join": Entry("strided", "cat", lambda r, i: ([r(50, n) for n in (13, 64, 3)], 1)),
    "rows": Entry("rows", "index_select", lambda r, i: (r(3, 9, 256, dtype=BF16), 1, i(9, 21))),
    "slabs": Entry("slabs", "index_select", lambda r, i: (r(2, 20, 104), 1, i(20, 70)), TINY_CACHE),
    "slabs_per_element": Entry("slabs", "gather", lambda r, i: (r(20, 104), 0, i(20, 40, 104)), TINY_CACHE),
    "repeated": Entry("repeated", "repeat", lambda r, i: (r(30, 64), (5, 1)), TINY_CACHE),
    "transposing": Entry("transposing", "repeat", lambda r, i: (r(72, 136, dtype=BF16).T, (2, 1))),
    "transposing_join": Entry("transposing", "cat", lambda r, i: ([r(72, n).T for n in (40, 24, 80)], 0)),
    "staged_last_axis": Entry("staged", "gather", lambda r, i: (r(3, 20, 100), 2, i(100, 3, 19, 300))),
    "staged_shared_index": Entry("staged", "index_select", lambda r, i: (r(20, 512, dtype=BF16), 1, i(512, 256))),
    "staged_outer_axis": Entry("staged", "gather", lambda r, i: (r(2, 40, 70), 1, i(40, 2, 90, 70))),
    "table_vectors": Entry("table", "cat", lambda r, i: ([r(n % 5 * 9 + 1, 64) for n in range(40)], 0)),
    "table_inner_axis": Entry("table", "cat", lambda r, i: ([r(3, n % 7 + 1, 5) for n in range(40)], 1)),
    "converting": Entry("strided", "cat", lambda r, i: ([r(40, 30, dtype=BF16), i(9, 50, 30), r(3, 30)], 0)),
    "real_into_complex": Entry("strided", "cat", lambda r, i: ([r(40, 30), r(9, 30, dtype=torch.complex64)], 0)),
    "atomics_rows": Entry("strided+atomics", "index_add", rows_sum(7, 90, 32)),
    "atomics_per_element": Entry("atomics", "scatter_add", lambda r, i: (r(9, 8), 1, i(8, 9, 70), r(9, 70)), {}, True),
    "atomics_in_copy": Entry(
        "strided+atomics", "scatter_add", lambda r, i: (r(9, 8, dtype=BF16), 1, i(8, 9, 70), r(9, 70, dtype=BF16))
    ),
    "owners_dense": Entry("owners", "index_add", rows_sum(7, 300, 300, BF16)),
    "owners_sparse": Entry("owners", "index_add", rows_sum(30, 20, 24, BF16), {}, True),
    "pairwise": Entry(
        "pairwise", "scatter_add", lambda r, i: (r(70, 12, dtype=BF16), 1, i(12, 70, 8), r(70, 8, dtype=BF16)), {}, True
    ),
    "pairwise_rows": Entry(
        "strided+pairwise",
        "scatter_add",
        lambda r, i: (r(9, 4, 24, dtype=BF16), 1, i(4, 9, 6, 1).expand(9, 6, 24), r(9, 6, 24, dtype=BF16)),
    ),
    "segments_dense": Entry("keys+count+edges+segments", "index_add", rows_sum(9, 50, 72, BF16), SORTED),
    "segments_sparse": Entry("keys+count+edges+segments", "index_add", rows_sum(60, 40, 47), SORTED, True),
    "segments_in_chunks": Entry(
        "keys+sort+edges+chunks+segments",
        "index_add",
        rows_sum(3, 200, 256),
        {**SORTED, "chunk_length": 8, "max_counted_entries": 0},
    ),
    "segments_per_element": Entry(
        "keys+count+edges+segments", "scatter_add", lambda r, i: (r(5, 30), 1, i(30, 5, 20), r(5, 20)), SORTED
    ),
    "scanned": Entry(
        "keys+count+edges+scanned", "index_add", lambda r, i: (r(17, 40), 1, i(40, 50), r(17, 50)), SORTED
    ),
    "scanned_per_line": Entry(
        "keys+count+edges+scanned",
        "scatter_add",
        lambda r, i: (r(16, 2, 9, dtype=BF16), 2, i(9, 2, 24).expand(16, 2, 24), r(16, 2, 24, dtype=BF16)),
        SORTED,
        True,
    ),
}


# Which operands get stride 0, and on which axes. Loads then shrink, and tile shapes that only happened
# to agree no longer do.
BROADCASTS = [(who, axes) for who in ("index", "data", "both") for axes in ("all", "outer", "last")]


def broadcast(entry, arguments, who, axes):
    def change(value, is_index):
        if isinstance(value, list):
            return [change(item, is_index) for item in value]
        if not isinstance(value, torch.Tensor) or who == ("data" if is_index else "index"):
            return value
        *outer, last = value.stride()
        return value.as_strided(value.shape, [*(s * (axes == "last") for s in outer), last * (axes == "outer")])

    return [value if entry.in_place and n == 0 else change(value, n == 2) for n, value in enumerate(arguments)]
