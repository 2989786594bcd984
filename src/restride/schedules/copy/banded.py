"""`banded_copy`: a flat move of the points that lie within some bands, such as a triangle or an image's unpadded part.

For `x.tril(1)`, the band holds the points whose column less their row is at most 1. The others get the base, here 0.
"""

import triton.language as tl

from restride.codegen import Array, Coordinates, Step, kernel
from restride.codegen.helpers import is_below
from restride.ir.nodes import Banded
from restride.ir.simplify import simplify
from restride.ir.views import VECTOR_BYTES
from restride.schedules.plan import Plan
from restride.schedules.tiles import flat


def plan_banded(plan: Plan, node: Banded) -> None:
    node = simplify(node)
    starts, lengths = zip(*node.bands, strict=True)
    # A source that starts before its tensor is never read in whole vectors.
    tiled = flat(node, plan.backend, max_lanes=VECTOR_BYTES if node.shift is None else 1, peeled=True)
    step = Step(banded_copy, *tiled).given(starts=starts, lengths=lengths)
    plan.steps.append(step if node.shift is None else step.given(shift=node.shift))


@kernel
def banded_copy(
    tile: Coordinates,
    target: Array,
    source: Array,
    base: Array,
    gauges: tuple[Array, ...],
    starts: tuple[tl.tensor, ...],
    lengths: tuple[tl.tensor, ...],
    shift: tl.tensor | None,
) -> None:
    row, column = tile.rows(), tile.columns()
    mask = tile.mask(row, column)
    banded = mask
    for n in tl.static_range(len(starts)):
        banded &= is_below(
            gauges[2 * n].offset(row, column) - gauges[2 * n + 1].offset(row, column) - starts[n], lengths[n]
        )
    if shift is not None:
        values = source.load_from(source + (source.offset(row, column) - shift), banded)
    elif tile.has_columns:  # a vector is read whole, if any of it is wanted
        values = source.load(row, column, tl.max(banded.to(tl.int32), 1, keep_dims=True) > 0)
    else:
        values = source.load(row, column, banded)
    target.store(row, column, tl.where(banded, values, 0 if base.is_zeros else base.load(row, column, mask)), mask)
