// Thin wrappers of the PTX with which one warp drives the tensor cores, both sparse (2:4) and
// dense. Everything here compiles for Ampere and later.
#pragma once
#include "ampere.cuh"

// Loads four 8 × 8 matrices from shared memory. Lane 8 j + g points to row g of matrix j, which is
// 16 bytes long. Word t of that row arrives in register j of lane 4 g + t.
INLINE uint4 ldmatrix_x4(const u8* row) {
    uint4 fragment;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment.x), "=r"(fragment.y), "=r"(fragment.z), "=r"(fragment.w)
                 : "r"(smem_address(row))
                 : "memory");
    return fragment;
}

// Computes acc [16, 8] += A [16, 32] Bᵀ, where A is 2:4 sparse and B is [8, 32]. In lane 4 g + t:
//   register 2 c + h of a   holds the two values of A's group at row 8 h + g and k = 16 c + 4 t,
//   register j of b         holds B's row g at k = 8 j + 2 t and the next k,
//   acc[2 h + e]            is the element at row 8 h + g and column 2 t + e.
// The columns of that group's two values are the 4 bits from bit 16 h + 4 t on, in the `metadata`
// of lane 4 g + 2 SELECTOR + c.
template <int SELECTOR> INLINE void mma_sparse(float (&acc)[4], uint4 a, uint4 b, u32 metadata) {
    asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." PTX_DTYPE "." PTX_DTYPE
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w),
          "r"(metadata), "n"(SELECTOR));
}

// Loads as `ldmatrix_x4` does, but transposes each matrix. Register j of lane 4 g + t then holds
// the 16-bit element g of the rows 2 t and 2 t + 1, with the first in its lower half.
INLINE uint4 ldmatrix_x4_transposed(const u8* row) {
    uint4 fragment;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment.x), "=r"(fragment.y), "=r"(fragment.z), "=r"(fragment.w)
                 : "r"(smem_address(row))
                 : "memory");
    return fragment;
}

// Computes acc [16, 8] += A [16, 16] Bᵀ, where A is dense and B is [8, 16]. In lane 4 g + t,
// register 2 c + h of a holds A's row 8 h + g at k = 8 c + 2 t and the next k. b and acc are as for
// `mma_sparse`.
INLINE void mma_dense(float (&acc)[4], uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_DTYPE "." PTX_DTYPE
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}
