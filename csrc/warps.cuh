// Warp-level helpers: the indices of a lane and a warp, and a prefix sum over the lanes.
#pragma once
#include "hopper.cuh"

INLINE int lane_id() { return threadIdx.x % 32; }

// Returns the warp's index in its block. The shuffle tells the compiler that all lanes agree, so it
// can keep whatever is computed from the index in uniform registers.
INLINE int uniform_warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

INLINE void add_to(float4& sum, float4 term) {
    sum.x += term.x;
    sum.y += term.y;
    sum.z += term.z;
    sum.w += term.w;
}

// Returns the sum of this lane's integer and those of all lower lanes. The whole warp must call it.
template <class Integer> INLINE Integer warp_inclusive_sum(Integer sum) {
#pragma unroll
    for (int delta = 1; delta < 32; delta *= 2) {
        if constexpr (sizeof(Integer) == 4) {
            sum = shfl_up_add(sum, delta);
        } else {
            const Integer below = __shfl_up_sync(ALL_LANES, sum, delta);
            if (lane_id() >= delta) sum += below;
        }
    }
    return sum;
}
