// The shape that all our products share. A block's warp groups 0 and 1 multiply, each into 64 rows of a tile of
// 128 × 256, and then store them. Its other threads fill a ring of stages, each with a step of 64 in depth.
#pragma once
#include "layouts.cuh"

constexpr int WIDTH = 2 * TILE, DEPTH = 64, STAGES = 4;
constexpr int TILE_BYTES = TILE * DEPTH * 2, STAGE_BYTES = 3 * TILE_BYTES;
constexpr int MULTIPLYING_GROUPS = 2, MULTIPLYING_WARPS = 4 * MULTIPLYING_GROUPS;

INLINE int warp_group() { return __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0); }

// Of a multiplying thread's two rows in the tile. The other is 8 further.
INLINE int first_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

// One thread's place in the ring. A stage holds a [128, 64] and then b [256, 64].
struct Stages {
    u32 memory, barriers, stage = 0, parity = 0;

    INLINE Stages() {
        __shared__ u64 full_and_empty[2 * STAGES];
        memory = (shared_address(dynamic_memory()) + 1023) & ~1023, barriers = shared_address(full_and_empty);
    }

    // By one thread, before the block meets.
    INLINE void init(u32 fillers, u32 emptiers) const {
        for (int at = 0; at < 2 * STAGES; ++at) init_barrier(barriers + 8 * at, at < STAGES ? fillers : emptiers);
        publish_barriers();
    }

    INLINE u32 a() const { return memory + stage * STAGE_BYTES; }
    INLINE u32 b() const { return a() + TILE_BYTES; }
    INLINE u32 full() const { return barriers + 8 * stage; }
    INLINE u32 empty() const { return full() + 8 * STAGES; }
    INLINE void await_full() const { await(full(), parity); }
    INLINE void await_empty() const { await(empty(), parity ^ 1); }

    INLINE void advance(int steps = 1) {
        if ((stage += steps) >= STAGES) stage -= STAGES, parity ^= 1;
    }
};

// Each warp frees a stage, in every block of the cluster that wrote to it.
template <int BLOCKS> INLINE void release(u32 empty) {
    const int lane = threadIdx.x % 32;
    if (lane < BLOCKS) BLOCKS == 1 ? arrive(empty) : arrive_at(empty, lane);
}

enum Operands { STRAIGHT, B_TURNED, BOTH_TURNED };

// The sums over the next `steps` stages, at least one. With `add`, on top of what they hold.
template <Operands HELD, int BLOCKS, int COUNT>
INLINE void multiply(float (&sums)[COUNT], Stages& ring, int steps, int group, bool add = false) {
    u32 previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
        const u32 a = ring.a() + group * (TILE_BYTES / 2);
        ring.await_full();
        begin_products();
#pragma unroll
        for (int k = 0; k < DEPTH; k += 16) {
            const u64 left = describe<HELD == BOTH_TURNED>(a, k), right = describe<HELD != STRAIGHT>(ring.b(), k);
            if constexpr (HELD == B_TURNED) {
                multiply_half<0>(sums, left, right, add || step || k);
                multiply_half<1>(sums, left, describe<true>(ring.b() + TILE_BYTES, k), add || step || k);
            } else multiply_whole<HELD == BOTH_TURNED>(sums, left, right, add || step || k);
        }
        commit_products();
        await_products<1>();
        if (step) release<BLOCKS>(previous);
        previous = ring.empty();
    }
    await_products<0>();
    settle(sums);
    release<BLOCKS>(previous);
}

// `bias(column)` is added to both rows.
template <int COUNT, class Bias> INLINE void add_bias(float (&sums)[COUNT], Bias bias) {
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
        const float value = bias(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
        sums[i / 2 * 4 + i % 2] += value;
        sums[i / 2 * 4 + i % 2 + 2] += value;
    }
}

// Lanes that are `STEP` apart swap the halves of a 2 × 2 matrix.
template <int STEP> INLINE void exchange(u32& low, u32& high) {
    const bool upper = threadIdx.x & STEP;
    const u32 got = __shfl_xor_sync(WHOLE_WARP, upper ? low : high, STEP);
    low = upper ? got : low, high = upper ? high : got;
}

// One of the thread's two rows, as far as `columns`, a multiple of 8. A whole warp calls it; `row` may be null.
template <int HALF, int COUNT> INLINE void store_row(const float (&sums)[COUNT], u16* row, int columns) {
#pragma unroll
    for (int j = 0; j < COUNT / 4; j += 4) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = narrow_pair(sums[4 * (j + i) + 2 * HALF], sums[4 * (j + i) + 2 * HALF + 1]);
        // Turned among four lanes, each has 16 bytes in a row.
        exchange<1>(pairs[0], pairs[1]), exchange<1>(pairs[2], pairs[3]);
        exchange<2>(pairs[0], pairs[2]), exchange<2>(pairs[1], pairs[3]);
        const int column = 8 * (j + threadIdx.x % 4);
        if (row && column < columns) *(uint4*)(row + column) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
}

template <int HALF> INLINE void store_row(const float (&sums)[128], float* row, int columns) {
#pragma unroll
    for (int j = 0; j < 32; ++j)
        if (row && 8 * j < columns)
            *(float2*)(row + 8 * j + threadIdx.x % 4 * 2) = {sums[4 * j + 2 * HALF], sums[4 * j + 2 * HALF + 1]};
}

// Onto what the row holds. Nothing waits for the old values, and since each gets one sum, no order matters.
template <int HALF> INLINE void add_row(const float (&sums)[128], float* row, int columns) {
#pragma unroll
    for (int j = 0; j < 32; ++j)
        if (row && 8 * j < columns)
            asm volatile("red.global.add.v2.f32 [%0], {%1, %2};"
                         ::"l"(row + 8 * j + threadIdx.x % 4 * 2), "f"(sums[4 * j + 2 * HALF]), "f"(sums[4 * j + 2 * HALF + 1]) : "memory");
}
