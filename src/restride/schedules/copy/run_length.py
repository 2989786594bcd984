"""`run_length_decode`: numbering each point by its run, with a load-balancing search.

The counts [2, 0, 3] end at [2, 2, 5], and give [0, 0, 2, 2, 2]. A tile first finds the runs that it touches, and each
point searches only those, so a long run is no cliff.
"""

import triton.language as tl

from restride.codegen import Array, Coordinates, Step, kernel
from restride.codegen.helpers import run_of
from restride.ir.arithmetic import power_below
from restride.ir.nodes import RunLengthDecode
from restride.schedules.plan import Plan
from restride.schedules.tiles import flat_scalars


def plan_run_length_decode(plan: Plan, node: RunLengthDecode) -> None:
    step = Step(run_length_decode, node, flat_scalars(1, plan.backend, peeled=True))
    plan.steps.append(
        step.given(ends=node.ends, shortest=node.shortest, runs=node.runs, first_step=power_below(node.runs))
    )


@kernel
def run_length_decode(
    tile: Coordinates, target: Array, ends: tl.tensor, shortest: tl.tensor, runs: tl.tensor, first_step: tl.tensor
) -> None:
    row = tile.rows()
    valid = (tl.load(shortest) >= 0) & (tl.load(ends + (runs - 1)) == tile.row_count)
    tl.device_assert(valid, "restride: a count is negative, or output_size is not their sum")
    target.store(row, None, run_of(ends, runs, first_step, tile.number * tile.height, row), tile.has_row(row))
