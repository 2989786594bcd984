"""`check="raise"`: finding on the host, before a call starts, what would fail an assert on the device."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from restride.engine.arguments import tensors_in
from restride.engine.call import is_capturing, lower
from restride.engine.memory import is_stored, unexpanded
from restride.errors import BadIndex, EmptyAxis
from restride.ir.transfer import Index, Transfer
from restride.ops import Operator


def check(operator: Operator, args: Sequence[Any], out: Tensor | None) -> None:
    """The lowering knows each index's bound, so this knows no operator. Waits for the device."""
    tensors = tensors_in(args)
    if not tensors or is_capturing(tensors[0].device):
        return
    if not all(map(is_stored, tensors)):  # which the call itself reports
        return
    try:
        transfers = lower(operator, args, out).transfers
    except EmptyAxis as empty:
        problems = [_bad_id(tensors[empty.slot - 1], 0)]
    else:
        slots = [tensors[0], *tensors]  # no index lies in the result's
        given = (index for t in transfers for index in (*t.indices, t.product and t.product.far))
        indices: dict[int, Index] = {index.view.slot: index for index in given if index and not index.trusted}
        problems = [_bad_id(slots[slot], prod(one.lengths), one.wraps, one.ignored) for slot, one in indices.items()]
        problems += [_bad_count(transfer, slots) for transfer in transfers]
    if problem := next(filter(None, problems), None):
        raise BadIndex(f"{operator.name}(): {problem}")


def _bad_id(ids: Tensor, bound: int, wraps: bool = False, ignored: int | None = None) -> str | None:
    least, stored = -bound * wraps, unexpanded(ids)  # the first bad id lies at 0 on the axes that are left out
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


def _bad_count(transfer: Transfer, slots: Sequence[Tensor]) -> str | None:
    if runs := transfer.runs:
        counts, total = slots[1], int(slots[runs.ends.slot][-1])
        if int(slots[runs.least.slot]) < 0:
            position = first_true(counts < 0)
            return f"count {int(counts[position])} at position {list(position)} is negative"
        if total != transfer.shape[0]:
            return f"the counts add up to {total}, and output_size is {transfer.shape[0]}"
    if transfer.mask and transfer.mask.capacity is not None:
        mask, source = slots[transfer.mask.view.slot], slots[-1]
        chosen = int(mask.count_nonzero()) * prod(transfer.shape[:-1]) // max(mask.numel(), 1)
        if chosen > source.numel():
            return f"the mask chooses {chosen} elements, and the source has {source.numel()}"
    return None


def first_true(flags: Tensor) -> tuple[int, ...]:
    return tuple(map(int, torch.unravel_index(flags.flatten().byte().argmax(), flags.shape)))
