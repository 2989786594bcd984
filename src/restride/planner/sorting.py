"""Sorting an update's entries into one run per owner. See Note [Entries, owners and features]."""

from dataclasses import replace
from typing import NamedTuple

from restride.errors import Unsupported
from restride.ir.arithmetic import INT32_LIMIT, power_below
from restride.ir.dtypes import INT32, INT64, word
from restride.ir.transfer import Transfer, View
from restride.planner.entries import entry_axes, numbering, owner_count
from restride.planner.plan import Launch, Plan, Sort, Tiling
from restride.planner.tiles import threads

MAX_ENTRIES = INT32_LIMIT - 2**16  # positions are int32, and a loop may overshoot the last one
COUNTED_TILE = (8, 512)  # keys ranked by one program, and keys compared with them at a time


class Runs(NamedTuple):
    keys: View  # sorted
    order: View  # the entry at each sorted position
    edges: View  # dense: where each owner's run starts, and the last ends; else where the run starting here ends


def plan_runs(plan: Plan, transfer: Transfer, dense: bool) -> Runs:
    """Check the index, sort it stably and find its runs, in scratch proportional to the index."""
    backend, axes, owners = plan.backend, entry_axes(transfer), owner_count(transfer)
    count, rule = transfer.count(axes), backend.scalars
    if count > MAX_ENTRIES:
        raise Unsupported(f"this call must sort its {count:,} indices, and the limit is {MAX_ENTRIES:,}")
    counted = count <= backend.max_counted_entries
    # A radix sort takes a pass per byte of key. One more than the largest key must fit too.
    key_type = next(word(size) for size in (4 if counted else 2, 4, 8) if owners < 2 ** (8 * size - 1))
    unsorted, keys = plan.scratch(key_type, count), plan.scratch(key_type, count)
    order = plan.scratch(INT32 if counted else INT64, count)

    entries = transfer.along(axes)
    every = tuple(range(entries.rank))
    tiling = Tiling(every, (), threads(backend, rule) * rule.depth, 1, rule.warps)
    numbered = replace(entries, target=unsorted.strided(numbering(entries, every)), sources=(), base=None, scalar=None)
    plan.steps.append(Launch("keys", "keys", numbered, tiling))

    def over(name: str, length: int, height: int, target: View, **views: View) -> Launch:
        line = Transfer((length,), target.strided((1,)), ())
        return Launch(name, name, line, Tiling((0,), (), height, 1, rule.warps), views, {"entry_count": count})

    if counted:
        ranks = over("count", count, COUNTED_TILE[0], keys, unsorted=unsorted, order=order)
        plan.steps.append(replace(ranks, options={"window": COUNTED_TILE[1]}))
    else:
        plan.steps.append(Sort(unsorted, keys, order, count))

    length = owners + 1 if dense else count
    edges = plan.scratch(INT32, length)
    search = over("edges", length, threads(backend, rule), edges, keys=keys)
    numbers = {**search.numbers, "first_step": power_below(count)}
    plan.steps.append(replace(search, numbers=numbers, options={"dense": dense}))
    return Runs(keys, order, edges)
