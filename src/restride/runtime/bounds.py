"""`check="raise"`: finding on the host, before a call starts, what would fail an assert on the device."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from restride.backends import detect
from restride.compiler.pipeline import Config
from restride.errors import BadIndex, EmptyAxis
from restride.ir.nodes import Expand, Indexed, Node, OverSegments, Partition, RunLengthDecode
from restride.ops import Operator
from restride.runtime import memory, signature


def check(operator: Operator, args: Sequence[Any], out: Tensor | None, config: Config) -> None:
    """The nodes know each index's bound, so this knows no operator. Waits for the device."""
    tensors, _, key = signature.describe(operator, args, out, config)
    if detect.is_capturing(tensors[0].device) or not all(map(memory.is_stored, tensors)):  # the call reports that
        return
    if out is not None:
        memory.overlapping(operator, tensors, out)  # PyTorch's error for that comes first
    try:
        nodes = signature.lowered(operator, args, key).nodes
    except EmptyAxis as empty:
        problems = [bad_id(tensors[empty.slot - 1], 0)]
    else:
        slots = [tensors[0], *tensors]  # no index lies in the result's
        given = [index for node in nodes if isinstance(node, Indexed) for index in node.indices]
        given += [node.neighbours for node in nodes if isinstance(node, OverSegments) and node.neighbours]
        indices = {index.view.slot: index for index in given if not index.trusted}
        problems = [bad_id(slots[slot], prod(one.lengths), one.wraps, one.ignored) for slot, one in indices.items()]
        problems += [_bad_count(node, slots) for node in nodes]
    if problem := next(filter(None, problems), None):
        raise BadIndex(f"{operator.name}(): {problem}")


def bad_id(ids: Tensor, bound: int, wraps: bool = False, ignored: int | None = None) -> str | None:
    least, stored = -bound * wraps, memory.unexpanded(ids)  # the first bad id lies at 0 on the axes that are left out
    if not stored.numel():
        return None
    lowest, highest = torch.stack(torch.aminmax(stored)).tolist()
    if least <= lowest and highest < bound:
        return None
    stored = stored.long()
    is_bad = (stored < least) | (stored >= bound)
    if ignored is not None and not is_bad.logical_and_(stored != ignored).any():
        return None
    position = first_true(is_bad)
    return f"index {int(stored[position])} at position {list(position)} is out of bounds for a size of {bound}"


def bad_offset(offsets: Tensor, entries: int) -> str | None:
    """They must ascend along their last axis, from 0 or more to `entries` or less."""
    is_outside = (offsets < 0) | (offsets > entries)
    is_bad = is_outside | (offsets.diff(prepend=offsets[..., :1]) < 0)
    if not is_bad.any():
        return None
    position = first_true(is_bad)
    fault = f"out of bounds for {entries} entries" if is_outside[position] else "less than the one before it"
    return f"offset {int(offsets[position])} at position {list(position)} is {fault}"


def _bad_count(node: Node, slots: Sequence[Tensor]) -> str | None:
    if isinstance(node, Partition):
        return bad_offset(slots[node.starts.slot][: node.segment_count + (not node.covers)], node.shape[0])
    if isinstance(node, RunLengthDecode):
        counts, total = slots[1], int(slots[node.ends.slot][-1])
        if int(slots[node.shortest.slot]) < 0:
            position = first_true(counts < 0)
            return f"count {int(counts[position])} at position {list(position)} is negative"
        if total != node.shape[0]:
            return f"the counts add up to {total}, and output_size is {node.shape[0]}"
    if isinstance(node, Expand):
        mask, source = slots[node.mask.slot], slots[-1]
        chosen = int(mask.count_nonzero()) * prod(node.shape[:-1]) // max(mask.numel(), 1)
        if chosen > source.numel():
            return f"the mask chooses {chosen} elements, and the source has {source.numel()}"
    return None


def first_true(flags: Tensor) -> tuple[int, ...]:
    return tuple(map(int, torch.unravel_index(flags.flatten().byte().argmax(), flags.shape)))
