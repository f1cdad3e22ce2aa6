// What a single warp needs to feed sparse tensor cores, as plain PTX. All of it runs from Ampere on.
#pragma once
#include "ampere.cuh"

// Lane 8 j + g names 16 bytes. Their word t arrives in part j of lane 4 g + t.
INLINE uint4 load_fragment(const u8* line) {
    uint4 parts;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(parts.x), "=r"(parts.y), "=r"(parts.z), "=r"(parts.w) : "r"(shared_address(line)) : "memory");
    return parts;
}

// sums [16, 8] += a bᵀ over a depth of 32, where a is 2:4. In lane 4 g + t:
//   a's part 2 c + h  is the group of row 8 h + g at depth 16 c + 4 t,
//   b's part j        is row g at depths 8 j + 2 t and the next,
//   sums[2 h + e]     is row 8 h + g and column 2 t + e.
// A group's columns are in bits 16 h + 4 t on, of the `positions` of lane 4 g + 2 PAIR + c.
template <int PAIR> INLINE void multiply_sparse(float (&sums)[4], uint4 a, uint4 b, u32 positions) {
    asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." NARROW "." NARROW ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w), "r"(positions), "n"(PAIR));
}
