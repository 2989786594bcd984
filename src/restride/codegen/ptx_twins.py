"""`ptx.py` for the interpreter. That runs one program at a time, so all share one array of scratch."""

import triton
import triton.language as tl


@triton.jit
def reserve(stand_in: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    return stand_in


@triton.jit
def load_shared(memory: tl.tensor, slot: tl.tensor, dtype: tl.constexpr, mask: tl.tensor = None) -> tl.tensor:
    return tl.load(memory.to(tl.pointer_type(dtype)) + slot, mask=mask)


@triton.jit
def load_shared_byte(memory: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.load(memory.to(tl.pointer_type(tl.uint8)) + place).to(tl.int32)


@triton.jit
def store_shared(memory: tl.tensor, slot: tl.tensor, values: tl.tensor, mask: tl.tensor = None) -> None:
    tl.store(memory.to(tl.pointer_type(values.dtype)) + slot, values, mask=mask)


@triton.jit
def count_shared(memory: tl.tensor, slot: tl.tensor) -> None:
    tl.atomic_add(memory.to(tl.pointer_type(tl.int32)) + slot, 1)


@triton.jit
def sync_warp() -> None:
    pass


@triton.jit
def equal_lanes(values: tl.tensor, live: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    by_warp = tl.reshape(tl.where(live, values & ((1 << BITS) - 1), -1), (values.numel // 32, 32))
    same = (by_warp[:, :, None] == by_warp[:, None, :]) & (by_warp[:, :, None] >= 0)
    return tl.reshape(tl.sum(same.to(tl.uint32) << tl.arange(0, 32).to(tl.uint32)[None, None, :], 2), values.shape)


@triton.jit
def count_bits(bits: tl.tensor) -> tl.tensor:
    return tl.sum((tl.expand_dims(bits, -1) >> tl.arange(0, 32).to(tl.uint32)) & 1, -1).to(tl.int32)


@triton.jit
def highest_bit(bits: tl.tensor) -> tl.tensor:
    return tl.sum((tl.expand_dims(bits, -1) >> tl.arange(0, 32).to(tl.uint32) != 0).to(tl.int32), -1) - 1
