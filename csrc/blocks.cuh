// What the kernels that build indices share. Their blocks are as large as can be, and work in shared memory.
#pragma once
#include "layouts.cuh"
#include "warps.cuh"

constexpr int THREADS = TILE * READERS;

// The sum of the earlier threads' values. The whole block calls it.
template <class Number> INLINE Number sum_before(Number value, Number& total) {
    __shared__ Number warps[THREADS / 32];
    const Number own = running_sum(value);
    __syncthreads();
    if (lane() == 31) warps[threadIdx.x / 32] = own;
    __syncthreads();
    const Number warp = warps[lane()], ends = running_sum(warp);
    total = __shfl_sync(WHOLE_WARP, ends, 31);
    return __shfl_sync(WHOLE_WARP, ends - warp, threadIdx.x / 32) + own - value;
}

// `visit(word)` for this thread's share of a token's entries.
template <class Visit> INLINE void each_word(const Twell& twell, int token, int neurons, Visit visit) {
    constexpr int CELLS = 6;  // whose loads are under way together
    for (int cell = threadIdx.x % READERS; cell * TILE < neurons; cell += CELLS * READERS) {
        int counts[CELLS], most = 0;
#pragma unroll
        for (int i = 0; i < CELLS; ++i) {
            counts[i] = (cell + i * READERS) * TILE < neurons ? twell.count(token, cell + i * READERS) : 0;
            most = max(most, counts[i]);
        }
        for (int slot = 0; slot < most; slot += 4) {
            const uint4* first = (const uint4*)(twell.first(token, cell) + twell.offset(slot));
            uint4 fours[CELLS];
#pragma unroll
            for (int i = 0; i < CELLS; ++i) fours[i] = slot < counts[i] ? first[i * READERS] : uint4{};
#pragma unroll
            for (int i = 0; i < CELLS; ++i) {
                if (slot < counts[i]) visit(fours[i].x);
                if (slot + 1 < counts[i]) visit(fours[i].y);
                if (slot + 2 < counts[i]) visit(fours[i].z);
                if (slot + 3 < counts[i]) visit(fours[i].w);
            }
        }
    }
}
