// The loops of the split-K reductions, which end the kernels for pruned and 4-bit weights.
//
// Each thread block of such a kernel leaves its partial sums in a slot. A second kernel adds the
// slots in a fixed order, so results repeat. BATCH loads are in flight together.
#pragma once
#include "warps.cuh"

// Returns `sum` plus the first value of each of `slots` slots, which are STRIDE values apart.
template <int BATCH, int STRIDE, class Index>
INLINE float add_slots(float sum, const float* partial_sums, Index slots) {
#pragma unroll 1
    for (Index slot = 0; slot < slots; slot += BATCH) {
        float terms[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            terms[i] = slot + i < slots ? partial_sums[(slot + i) * STRIDE] : 0.0f;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) sum += terms[i];
    }
    return sum;
}

// Returns the four outputs from `row` on, in 16 bits: their bias, if there is one, plus
// `load(block)` for each block from the first to the last.
template <int BATCH, class Index, class Load>
INLINE uint2 four_outputs(
    const u16* bias, Index row, Index rows, Index first_block, Index last_block, Load load) {
    const auto bias_of = [&](int i) {
        return bias && row + i < rows ? to_float(bias[row + i]) : 0.0f;
    };
    float4 sum = {bias_of(0), bias_of(1), bias_of(2), bias_of(3)};
#pragma unroll 1
    for (Index block = first_block; block <= last_block; block += BATCH) {
        float4 terms[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (block + i <= last_block) terms[i] = load(block + i);
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) add_to(sum, terms[i]);
    }
    return {pack_floats(sum.x, sum.y), pack_floats(sum.z, sum.w)};
}
