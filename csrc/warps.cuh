// What the lanes of a warp work out together.
#pragma once
#include "hopper.cuh"

INLINE int lane() { return threadIdx.x % 32; }
// The shuffle tells the compiler that all lanes agree, which moves what follows from it to the uniform registers.
INLINE int find_warp() { return __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0); }

INLINE void add(float4& sum, float4 more) { sum.x += more.x, sum.y += more.y, sum.z += more.z, sum.w += more.w; }

// Of this lane's integer and all earlier ones.
template <class Number> INLINE Number running_sum(Number sum) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        if constexpr (sizeof(Number) == 4) sum = plus_earlier(sum, step);
        else if (const Number earlier = __shfl_up_sync(WHOLE_WARP, sum, step); lane() >= step) sum += earlier;
    }
    return sum;
}
