"""Starting to compile a graph's fused kernels, so that the workers have them by the time the graph first runs."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from restride.backends import detect
from restride.compiler import pipeline
from restride.compiler.executable import Job
from restride.errors import Pending, Refused
from restride.fused import terms
from restride.fuser import private
from restride.fuser.nodes import is_tensor, value
from restride.ir.views import VECTOR_BYTES
from restride.ops import FUSED, SORT
from restride.ops.operand import Operand
from restride.runtime import loader


def start_compiling(graph: Graph) -> Callable[[], bool]:
    """For the traced layouts. If the real ones differ, the first run only has to wait. Gives a test for their end."""
    seen, loads = set(), []
    for target, operator in ((terms.sort, SORT), (terms.fused, FUSED)):
        for node in graph.find_nodes(op="call_function", target=target):
            device, slots = value(node).device, count(1)
            if not (backend := detect.for_device(device)) or backend.is_interpreted:
                continue
            args = [
                list(arg) if isinstance(arg, list) else arg for arg in map_arg(node.args, _describer(slots.__next__))
            ]
            if repr(args) not in seen:
                seen.add(repr(args))
                config = pipeline.Config(
                    backend, forced=True, deterministic=torch.are_deterministic_algorithms_enabled()
                )
                job = pipeline.compile(operator, args, None, config, symbolic=False).bind(pipeline.sizes_of(args, None))
                loads.append(partial(loader.loaded, job.launches if isinstance(job, Job) else (), backend, device))

    def is_done() -> bool:
        loads[:] = filter(_is_pending, loads)
        return not loads

    is_done()
    return is_done


def _is_pending(load: Callable[..., object]) -> bool:
    try:
        load(wait=False)
    except Refused as refusal:
        return isinstance(refusal, Pending)
    return False


def _describer(next_slot: Callable[[], int]) -> Callable[[Node], Any]:
    def described(node: Node) -> Any:
        if not is_tensor(node):
            return private.estimate(node.meta["val"], {})
        tensor = value(node)
        shape, strides = (tuple(private.estimate(n, {}) for n in own) for own in (tensor.shape, tensor.stride()))
        excess = private.estimate(tensor.storage_offset(), {}) * tensor.itemsize % VECTOR_BYTES
        return Operand(next_slot(), shape, strides, tensor.dtype, tensor.device, excess)

    return described
