// Stands in for csrc/sparse_cores.cuh.
#pragma once
#include "ampere.cuh"

inline uint4 load_fragment(const u8* line) {
    const u64* lines = of_all_lanes(u64(line));
    const auto part = [&](int j) { return ((const u32*)lines[8 * j + threadIdx.x % 32 / 4])[threadIdx.x % 4]; };
    const uint4 parts = {part(0), part(1), part(2), part(3)};
    __syncwarp();
    return parts;
}

template <int PAIR> void multiply_sparse(float (&sums)[4], uint4 a, uint4 b, u32 positions) {
    struct Operands { u16 a[8], b[8]; u32 positions; };
    static Operands of_warps[32][2][32];
    Operands* lanes = of_warps[threadIdx.x / 32][each_warp[threadIdx.x / 32].phase % 2];
    Operands& own = lanes[threadIdx.x % 32];
    memcpy(own.a, &a, 16), memcpy(own.b, &b, 16), own.positions = positions;
    __syncwarp();
    for (int i = 0; i < 4; ++i)
        for (int group = 0; group < 8; ++group) {
            const int g = threadIdx.x % 32 / 4, h = i / 2, column = threadIdx.x % 4 * 2 + i % 2, c = group / 4, t = group % 4;
            const u32 code = lanes[4 * g + 2 * PAIR + c].positions >> 16 * h + 4 * t & 15;
            if ((code & 3) >= code >> 2) abort();
            for (int slot = 0; slot < 2; ++slot) {
                const int depth = 4 * group + (code >> 2 * slot & 3);
                sums[i] += widened(lanes[4 * g + t].a[4 * c + 2 * h + slot]) * widened(lanes[4 * column + depth % 8 / 2].b[depth / 8 * 2 + depth % 2]);
            }
        }
}
