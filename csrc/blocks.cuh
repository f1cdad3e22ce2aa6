// Block-level helpers for the kernels that build the sparse FFN's indices (orders.cu, unions.cu).
//
// Their thread blocks have the most threads possible, 1024, and work in shared memory. Where a
// block reads a tile of 128 tokens, 8 consecutive threads share each token.
#pragma once
#include "layouts.cuh"
#include "warps.cuh"

constexpr int THREADS = TILE * THREADS_PER_TOKEN;

// Returns the sum of the values of all lower threads, and sets `total` to the whole block's sum.
// The whole block must call it.
template <class Integer> INLINE Integer block_exclusive_sum(Integer value, Integer& total) {
    __shared__ Integer warp_totals[THREADS / 32];
    const Integer within_warp = warp_inclusive_sum(value);
    __syncthreads();  // an earlier call may still be reading `warp_totals`
    if (lane_id() == 31) warp_totals[threadIdx.x / 32] = within_warp;
    __syncthreads();

    // Every warp scans the 32 totals, one in each lane.
    const Integer warp_total = warp_totals[lane_id()];
    const Integer warp_end = warp_inclusive_sum(warp_total);
    total = __shfl_sync(ALL_LANES, warp_end, 31);
    return __shfl_sync(ALL_LANES, warp_end - warp_total, threadIdx.x / 32) + within_warp - value;
}

// Calls `visit(word)` for this thread's share of a token's non-zeros, which is every 8th of the
// token's TwELL tiles.
template <class Visit>
INLINE void for_each_word(const Twell& twell, int token, int neurons, Visit visit) {
    constexpr int BATCH = 6;  // tiles whose loads are in flight together
    constexpr int STRIDE = THREADS_PER_TOKEN;
    for (int tile = threadIdx.x % STRIDE; tile * TILE < neurons; tile += BATCH * STRIDE) {
        int counts[BATCH];
        int max_count = 0;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const bool in_bounds = (tile + i * STRIDE) * TILE < neurons;
            counts[i] = in_bounds ? twell.count(token, tile + i * STRIDE) : 0;
            max_count = max(max_count, counts[i]);
        }
        // One load of 16 bytes brings four slots of a tile.
        for (int slot = 0; slot < max_count; slot += 4) {
            const uint4* src =
                (const uint4*)(twell.first_slot(token, tile) + twell.slot_offset(slot));
            uint4 words[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) words[i] = slot < counts[i] ? src[i * STRIDE] : uint4{};
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (slot < counts[i]) visit(words[i].x);
                if (slot + 1 < counts[i]) visit(words[i].y);
                if (slot + 2 < counts[i]) visit(words[i].z);
                if (slot + 3 < counts[i]) visit(words[i].w);
            }
        }
    }
}
