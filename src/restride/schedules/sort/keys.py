"""`make_keys`: checks each entry's id, and numbers its bin."""

from typing import NamedTuple

import triton.language as tl

from restride.codegen import Array, Coordinates, Ids, Step, Tiling, kernel
from restride.codegen.specializer import KernelSource
from restride.errors import Unsupported
from restride.ir.arithmetic import INT32_LIMIT
from restride.ir.dtypes import INT32, INT64
from restride.ir.nodes import Indexed, Sort
from restride.ir.views import View
from restride.schedules.plan import Plan
from restride.schedules.sort.bitonic import MAX_ENTRIES
from restride.schedules.tiles import flat_scalars


class Keys(NamedTuple):
    """Yet to be made. The strides of `numbering` turn an entry's place in the target into its key, below `bins`."""

    entries: Indexed
    numbering: tuple[int, ...]
    bins: int
    array: View

    @property
    def length(self) -> int:
        return self.entries.count(range(self.entries.rank))

    @property
    def bits(self) -> int:
        return max(_last_key(self.entries, self.bins).bit_length(), 1)

    @property
    def left_out(self) -> dict[str, int]:
        """Such entries get a key past the last bin's."""
        return {"no_bin": self.bins} if self.entries.leaves_entries_out else {}

    def made_by(self, source: KernelSource, tiling: Tiling) -> Step:
        step = Step(source, self.entries, tiling, reach=self.bins)
        return step.given(keys=self.array, numbering=self.array.strided(self.numbering), **self.left_out)


def keys_of(plan: Plan, entries: Indexed, numbering: tuple[int, ...], bins: int, kept: Sort | None = None) -> Keys:
    if (count := entries.count(range(entries.rank))) > MAX_ENTRIES:
        raise Unsupported(f"this call must sort its {count:,} indices, and the limit is {MAX_ENTRIES:,}")
    dtype = INT32 if _last_key(entries, bins) + 1 < INT32_LIMIT else INT64  # a search asks for the key after it
    return Keys(entries, numbering, bins, kept.target.strided(()) if kept else plan.scratch(dtype, count))


def plan_keys(plan: Plan, keys: Keys) -> View:
    step = keys.made_by(make_keys, flat_scalars(keys.entries.rank, plan.backend, peeled=True))
    plan.steps.append(step.given(ASCENDS=keys.entries.indices[0].ascends))
    return keys.array


def _last_key(entries: Indexed, bins: int) -> int:
    return bins if entries.leaves_entries_out else bins - 1


@kernel
def make_keys(
    tile: Coordinates, index: Ids, keys: tl.tensor, numbering: Array, no_bin: tl.tensor | None, ASCENDS: tl.constexpr
) -> None:
    row = tile.rows()
    ids, valid = index.load(row)
    if ASCENDS:
        earlier, _ = index.at(tl.maximum(row - 1, 0)).load(row)
        tl.device_assert(
            (earlier <= ids) | ~tile.has_row(row), "restride: the ids of a coalesced tensor are out of order"
        )
    key = numbering.at(ids).offset(row)
    tl.store(keys + row, key if no_bin is None else tl.where(valid, key, no_bin), mask=tile.has_row(row))
