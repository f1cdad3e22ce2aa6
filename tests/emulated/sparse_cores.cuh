// Replaces csrc/sparse_cores.cuh, which describes the layouts of the fragments.
#pragma once
#include "ampere.cuh"

inline uint4 ldmatrix_x4(const u8* row) {
    const u64* rows = warp_all_gather(u64(row));
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    const auto word = [&](int matrix) { return ((const u32*)rows[8 * matrix + g])[t]; };
    const uint4 fragment = {word(0), word(1), word(2), word(3)};
    __syncwarp();
    return fragment;
}

template <int SELECTOR> void mma_sparse(float (&acc)[4], uint4 a, uint4 b, u32 metadata) {
    // 1. Every lane publishes its fragments, in the set that belongs to the warp's current phase.
    struct LaneFragments {
        u16 a[8];
        u16 b[8];
        u32 metadata;
    };
    static LaneFragments fragments[32][2][32];
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    LaneFragments* lanes = fragments[warp][warp_barriers[warp].phase % 2];
    memcpy(lanes[lane].a, &a, 16);
    memcpy(lanes[lane].b, &b, 16);
    lanes[lane].metadata = metadata;
    __syncwarp();

    // 2. Each of its four results is a sum over the eight groups of one row of A.
    const int g = lane / 4;
    for (int i = 0; i < 4; ++i) {
        const int h = i / 2;
        const int column = lane % 4 * 2 + i % 2;
        for (int group = 0; group < 8; ++group) {
            const int c = group / 4;
            const int t = group % 4;
            const u32 code = (lanes[4 * g + 2 * SELECTOR + c].metadata >> (16 * h + 4 * t)) & 15;
            if ((code & 3) >= (code >> 2)) abort();  // the metadata must be ordered
            for (int slot = 0; slot < 2; ++slot) {
                const int k = 4 * group + ((code >> (2 * slot)) & 3);
                const u16 a_value = lanes[4 * g + t].a[4 * c + 2 * h + slot];
                const u16 b_value = lanes[4 * column + k % 8 / 2].b[k / 8 * 2 + k % 2];
                acc[i] += to_float(a_value) * to_float(b_value);
            }
        }
    }
}

inline uint4 ldmatrix_x4_transposed(const u8* row) {
    if (u64(row - dynamic_smem()) % 16) abort();
    const u64* rows = warp_all_gather(u64(row));
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    const auto element = [&](int row) { return u32(((const u16*)rows[row])[g]); };
    const auto word = [&](int matrix) {
        return element(8 * matrix + 2 * t) | element(8 * matrix + 2 * t + 1) << 16;
    };
    const uint4 fragment = {word(0), word(1), word(2), word(3)};
    __syncwarp();
    return fragment;
}

inline void mma_dense(float (&acc)[4], uint4 a, uint2 b) {
    struct LaneFragments {
        u16 a[8];
        u16 b[4];
    };
    static LaneFragments fragments[32][2][32];
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    LaneFragments* lanes = fragments[warp][warp_barriers[warp].phase % 2];
    memcpy(lanes[lane].a, &a, 16);
    memcpy(lanes[lane].b, &b, 8);
    __syncwarp();

    for (int i = 0; i < 4; ++i) {
        const int h = i / 2;
        const int column = lane % 4 * 2 + i % 2;
        for (int k = 0; k < 16; ++k) {
            const int c = k / 8;
            const int t = k % 8 / 2;
            const u16 a_value = lanes[lane / 4 * 4 + t].a[4 * c + 2 * h + k % 2];
            acc[i] += to_float(a_value) * to_float(lanes[4 * column + t].b[2 * c + k % 2]);
        }
    }
}
