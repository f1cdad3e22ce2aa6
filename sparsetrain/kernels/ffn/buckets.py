"""The sparse operand of a product, as lists of entries: one for each 64 members of an owner's union.

An entry holds four 16-bit fields, or two if it has one value: its place, row × 64 + the member's position among
the 64, and then its values. A row is one of the owner's tokens or neurons. Entries come in any order. Every bucket
has room for all its places, and what is not used is never touched.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.kernels.ffn.unions import Unions, clear

MEMBERS = tl.constexpr(64)
_PROGRAMS_PER_OWNER = 32


class Buckets(NamedTuple):
    entries: Tensor
    """[owners, capacity / MEMBERS, rows × MEMBERS], int32 or int64."""
    sizes: Tensor
    """One for each bucket, int32."""

    @property
    def rows(self) -> int:
        return self.entries.shape[2] // MEMBERS.value


def empty_buckets(unions: Unions, rows: int, values: int) -> Buckets:
    owners, capacity = unions.members.shape
    shape = owners, capacity // MEMBERS.value, rows * MEMBERS.value
    entries = unions.members.new_empty(shape, dtype=torch.int32 if values == 1 else torch.int64)
    return Buckets(entries, unions.members.new_zeros(shape[0] * shape[1]))


@triton.jit
def drop(
    entries: tl.tensor,
    sizes: tl.tensor,
    member: tl.tensor,
    row: tl.tensor,
    values: tl.tuple,
    live: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Add entries. `member` is owner × capacity + position, in int64, and `values` are 16-bit."""
    entry = (row * MEMBERS + member % MEMBERS).to(entries.dtype.element_ty)
    for at in tl.static_range(len(values)):
        entry |= values[at].to(tl.uint16, bitcast=True).to(entry.dtype) << 16 * (at + 1)
    slot = tl.atomic_add(sizes + member // MEMBERS, 1, live, sem="relaxed")
    tl.store(entries + member // MEMBERS * (ROWS * MEMBERS) + slot, entry, live)


@triton.jit
def expand_kernel(
    entries: tl.tensor,
    sizes: tl.tensor,
    lengths: tl.tensor,
    blocks: tl.tensor,
    buckets_per_owner: tl.tensor,
    ROWS: tl.constexpr,
    VALUES: tl.constexpr,
    B: tl.constexpr,
) -> None:
    owner = tl.program_id(0).to(tl.int64)
    for step in range(
        tl.program_id(1), tl.cdiv(tl.load(lengths + owner), MEMBERS), tl.num_programs(1)
    ):
        bucket = owner * buckets_per_owner + step
        block, size = blocks + bucket * (MEMBERS * VALUES * ROWS), tl.load(sizes + bucket)
        clear(block, MEMBERS * VALUES * ROWS, 0, 1, 4096)
        tl.debug_barrier()
        for first in range(0, size, B):
            at = first + tl.arange(0, B)
            entry = tl.load(entries + bucket * (ROWS * MEMBERS) + at, at < size, 0)
            place = (entry & 0xFFFF).to(tl.int32)
            to = block + place % MEMBERS * (VALUES * ROWS) + place // MEMBERS
            for value in tl.static_range(VALUES):
                bits = (entry >> 16 * (value + 1)).to(tl.int16)
                tl.store(
                    to + value * ROWS, bits.to(blocks.dtype.element_ty, bitcast=True), at < size
                )


def expand(buckets: Buckets, unions: Unions, values: int, dtype: torch.dtype) -> Tensor:
    """Return dense blocks [owners, capacity, values × rows], written as far as each union's last bucket."""
    owners, count = buckets.entries.shape[:2]
    blocks = buckets.entries.new_empty(
        owners, count * MEMBERS.value, values * buckets.rows, dtype=dtype
    )
    grid = owners, min(count, _PROGRAMS_PER_OWNER)
    expand_kernel[grid](*buckets, unions.lengths, blocks, count, buckets.rows, values, 256)
    return blocks
