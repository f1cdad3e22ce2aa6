"""Small Triton device functions that several kernels share."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""Whether kernels run in Triton's interpreter, which cannot execute inline PTX."""
EVERY_BYTE = tl.constexpr(0x01010101)
"""A word with a one in each byte. Multiplying by it gives the prefix sums of a word's bytes."""


@triton.jit
def popcount(bits: tl.tensor) -> tl.tensor:
    """Return the number of set bits in each uint32 of `bits`."""
    if INTERPRETED:
        bits -= (bits >> 1) & 0x55555555
        bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
        count = (((bits + (bits >> 4)) & 0x0F0F0F0F) * EVERY_BYTE) >> 24
    else:
        count = tl.inline_asm_elementwise(
            "popc.b32 $0, $1;", "=r,r", [bits], dtype=tl.uint32, is_pure=True, pack=1
        )
    return count


@triton.jit
def zero_fill(out_ptr: tl.tensor, size: tl.tensor, CHUNK: tl.constexpr) -> None:
    """Write zeros to the `size` elements at `out_ptr`, CHUNK at a time."""
    for start in range(0, size, CHUNK):
        offset = tl.multiple_of(start, CHUNK) + tl.arange(0, CHUNK)
        tl.store(out_ptr + offset, 0, offset < size)
