"""What chips that run PTX can do and Triton cannot say: addressing shared memory, and asking a warp's lanes.

Note [Inline PTX]
Each function is an instruction or two, and `ptx_twins.py` has its twin in plain Triton, which the interpreter runs.
Triton does not know what they do, so a kernel has two duties. It orders its accesses, by `sync_warp` within a warp and
by `tl.debug_barrier` across warps. And it passes tiles whose layout cannot vary: `equal_lanes` takes one element for
each thread, and `count_shared` at least one, since threads would otherwise hold copies, and count them too.
"""

import triton
import triton.language as tl


@triton.jit
def reserve(stand_in: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """The address, in bytes, of new shared memory. Only the twin needs the scratch that is to `stand_in` for it."""
    text: tl.constexpr = "{ .shared .align 16 .b8 own[$1]; mov.u32 $0, own; }"
    return tl.inline_asm_elementwise(text, "=r,n", [BYTES], tl.int32, False, 1)


@triton.jit
def load_shared(memory: tl.tensor, slot: tl.tensor, dtype: tl.constexpr, mask: tl.tensor = None) -> tl.tensor:
    """Of 4 or 8 bytes. What the mask leaves out is anything."""
    wanted = 1 if mask is None else mask.to(tl.int32)
    if dtype.primitive_bitwidth == 64:
        wide: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p ld.shared.b64 $0, [$1]; }"
        bits = tl.inline_asm_elementwise(wide, "=l,r,r", [memory + 8 * slot, wanted], tl.int64, False, 1)
    else:
        text: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p ld.shared.b32 $0, [$1]; }"
        bits = tl.inline_asm_elementwise(text, "=r,r,r", [memory + 4 * slot, wanted], tl.int32, False, 1)
    return bits.to(dtype, bitcast=True)


@triton.jit
def load_shared_byte(memory: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("ld.shared.u8 $0, [$1];", "=r,r", [memory + place], tl.int32, False, 1)


@triton.jit
def store_shared(memory: tl.tensor, slot: tl.tensor, values: tl.tensor, mask: tl.tensor = None) -> None:
    wanted = 1 if mask is None else mask.to(tl.int32)
    if values.dtype.primitive_bitwidth == 64:
        wide: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b64 [$1], $2; }"
        operands = memory + 8 * slot, values.to(tl.int64, bitcast=True), wanted
        tl.inline_asm_elementwise(wide, "=r,r,l,r", operands, tl.int32, False, 1)
    else:
        text: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b32 [$1], $2; }"
        operands = memory + 4 * slot, values.to(tl.int32, bitcast=True), wanted
        tl.inline_asm_elementwise(text, "=r,r,r,r", operands, tl.int32, False, 1)


@triton.jit
def count_shared(memory: tl.tensor, slot: tl.tensor) -> None:
    """Add 1 to an int32. The chip merges the lanes that name the same, so skew costs nothing."""
    tl.inline_asm_elementwise("red.shared.add.u32 [$1], 1;", "=r,r", [memory + 4 * slot], tl.int32, False, 1)


@triton.jit
def sync_warp() -> None:
    tl.inline_asm_elementwise("bar.warp.sync -1;", "=r", [], tl.int32, False, 1)


@triton.jit
def equal_lanes(values: tl.tensor, live: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A bit for each `live` lane of the warp with the same value. A vote for each bit is quicker than `match.any`."""
    vote: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; @!p not.b32 $0, $0; }"
    lanes = tl.where(live, tl.inline_asm_elementwise(vote, "=r,r", [live.to(tl.int32)], tl.uint32, False, 1), 0)
    for bit in tl.static_range(BITS):
        lanes &= tl.inline_asm_elementwise(vote, "=r,r", [values & (1 << bit)], tl.uint32, False, 1)
    return lanes


@triton.jit
def count_bits(bits: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [bits], tl.int32, True, 1)


@triton.jit
def highest_bit(bits: tl.tensor) -> tl.tensor:
    """Its position, or -1."""
    return tl.inline_asm_elementwise("bfind.u32 $0, $1;", "=r,r", [bits], tl.int32, True, 1)
