"""Kernels of a back end's own, which are shown a node as a `Work`."""

from restride.backends.extension import Array, Work
from restride.backends.profile import Backend
from restride.codegen import Step, Tiling
from restride.errors import BadSetting
from restride.ir.dtypes import accumulator
from restride.ir.nodes import Copy, Gather, Indexed, Node, ScatterReduce
from restride.ir.reduction import SUM
from restride.ir.terms import Read, Scalar, product


def own_kernel(node: Node, backend: Backend) -> Step | None:
    if not backend.schedules or (work := _as_work(node)) is None:
        return None
    for name, schedule in backend.schedules.items():
        if (kernel := schedule(work)) is None:
            continue
        if not (1 <= kernel.programs <= backend.max_programs and 1 <= kernel.warps <= backend.max_warps):
            asked = f"{kernel.programs:,} programs of {kernel.warps} warps"
            raise BadSetting(f"the schedule {name!r} asks for {asked}, which is outside {backend.name}'s limits")
        return Step(kernel, node, Tiling((), (), 1, 1, kernel.warps), alias=name)
    return None


def _as_work(node: Node) -> Work | None:
    """Only what a `Work` says in full, so that no schedule is handed a feature that it has never heard of."""
    dtype = node.target.dtype
    if [view.dtype for view in node.views("source")] != [dtype]:
        return None
    arrays = [Array(view.dtype.name, view.strides, view.alignment) for view in node.views("")]
    if isinstance(node, Copy) and not node.windows:
        return Work("copy", node.shape, arrays[0], arrays[1])
    if not isinstance(node, Indexed) or [index.steps for index in node.indices] != [(1,)] or node.leaves_entries_out:
        return None
    is_sum = isinstance(node, ScatterReduce) and _is_plain_sum(node)
    if not (isinstance(node, Gather) or (is_sum and accumulator(dtype) == dtype)):
        return None
    target, source, ids = arrays
    return Work(
        "sum" if is_sum else "lookup", node.shape, target, source, ids, node.axis, node.bound, node.indices[0].wraps
    )


def _is_plain_sum(node: ScatterReduce) -> bool:
    """Of the source, or of the source times an `alpha` of 1."""
    term = product(node.target.dtype, [Read(0), Scalar(0)]) if node.scalars == (1,) else Read(0)
    return [(output.term, output.update) for output in node.outputs] == [(term, SUM)]
