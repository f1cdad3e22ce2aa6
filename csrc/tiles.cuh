// The pipeline, main loop and epilogues that all our wgmma GEMMs share.
//
// A thread block computes an output tile of 128 × 256, in steps of 64 along K. It is
// warp-specialized. Warpgroups 0 and 1 are the consumers: each multiplies 64 rows of the tile into
// its registers, and then stores them. The other threads are producers, which fill four pipeline
// stages in shared memory. How they do so is up to each kernel.
//
//      one stage (48 KiB)                       the output tile
//     +--------------+--------------+          +-------------------------+
//     | A [128, 64]  | B [256, 64]  |   -->    | warpgroup 0: [64, 256]  |
//     +--------------+--------------+          | warpgroup 1: [64, 256]  |
//                                              +-------------------------+
//
// Each stage has two mbarriers. The producers complete `full` once its operands have landed, and
// the consumers complete `empty` once their wgmmas have read them.
#pragma once
#include "layouts.cuh"

// The output tile has TILE rows.
constexpr int TILE_N = 2 * TILE;
constexpr int TILE_K = 64;
constexpr int STAGES = 4;
constexpr int A_BYTES = TILE * TILE_K * 2;  // which is also the size of each half of B
constexpr int STAGE_BYTES = 3 * A_BYTES;
constexpr int CONSUMER_WARPGROUPS = 2;
constexpr int CONSUMER_WARPS = 4 * CONSUMER_WARPGROUPS;

// Returns the warpgroup's index in its block. The shuffle tells the compiler that all lanes agree.
INLINE int uniform_warpgroup_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 128, 0); }

// Returns the first of the two rows of the tile that a consumer thread holds. The second one is 8
// rows further down.
INLINE int accumulator_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

// One thread's position in the circular buffer of stages. All addresses are in shared memory.
struct GemmPipeline {
    u32 buffers;
    u32 barriers;  // STAGES `full` barriers, and then STAGES `empty` ones
    u32 stage = 0;
    u32 parity = 0;  // flips on each lap

    INLINE GemmPipeline() {
        __shared__ u64 full_and_empty[2 * STAGES];
        buffers = (smem_address(dynamic_smem()) + 1023) & ~1023;  // as the swizzle requires
        barriers = smem_address(full_and_empty);
    }

    // One thread must call this, and the block or cluster must synchronize afterwards.
    INLINE void init_barriers(u32 full_arrivals, u32 empty_arrivals) const {
        for (int i = 0; i < 2 * STAGES; ++i)
            mbarrier_init(barriers + 8 * i, i < STAGES ? full_arrivals : empty_arrivals);
        mbarrier_init_fence();
    }

    INLINE u32 a() const { return buffers + stage * STAGE_BYTES; }
    INLINE u32 b() const { return a() + A_BYTES; }
    INLINE u32 full() const { return barriers + 8 * stage; }
    INLINE u32 empty() const { return full() + 8 * STAGES; }
    INLINE void wait_full() const { mbarrier_wait(full(), parity); }
    // This waits for the previous lap's consumers, so on the first lap it returns at once.
    INLINE void wait_empty() const { mbarrier_wait(empty(), parity ^ 1); }

    INLINE void advance(int steps = 1) {
        stage += steps;
        if (stage >= STAGES) {
            stage -= STAGES;
            parity ^= 1;
        }
    }
};

// Arrives once for this consumer warp at a stage's `empty` barrier, in every block of the cluster,
// since each of them writes to the stage.
template <int CLUSTER_SIZE> INLINE void release_stage(u32 empty_barrier) {
    const int lane = threadIdx.x % 32;
    if (lane < CLUSTER_SIZE) {
        if constexpr (CLUSTER_SIZE == 1) mbarrier_arrive(empty_barrier);
        else mbarrier_arrive_remote(empty_barrier, lane);
    }
}

// hopper.cuh describes the two layouts of an operand.
enum OperandLayout { BOTH_K_MAJOR, B_MN_MAJOR, BOTH_MN_MAJOR };

// Multiplies the next `steps` stages (at least one) into a consumer warpgroup's accumulators, and
// releases them. With `accumulate`, the result is added to what the accumulators already hold.
template <OperandLayout LAYOUT, int CLUSTER_SIZE, int COUNT>
INLINE void gemm_mainloop(
    float (&acc)[COUNT], GemmPipeline& pipe, int steps, int warpgroup, bool accumulate = false) {
    u32 previous_empty = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipe.advance()) {
        const u32 a_rows = pipe.a() + warpgroup * (A_BYTES / 2);
        pipe.wait_full();
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < TILE_K; k += 16) {
            const u64 a = wgmma_descriptor<LAYOUT == BOTH_MN_MAJOR>(a_rows, k);
            const u64 b = wgmma_descriptor<LAYOUT != BOTH_K_MAJOR>(pipe.b(), k);
            if constexpr (LAYOUT == B_MN_MAJOR) {
                wgmma_half<0>(acc, a, b, accumulate || step || k);
                const u64 b_right = wgmma_descriptor<true>(pipe.b() + A_BYTES, k);
                wgmma_half<1>(acc, a, b_right, accumulate || step || k);
            } else {
                wgmma<LAYOUT == BOTH_MN_MAJOR>(acc, a, b, accumulate || step || k);
            }
        }
        wgmma_commit();
        // This step's wgmmas stay in flight, so it is the previous stage that is free now.
        wgmma_wait<1>();
        if (step) release_stage<CLUSTER_SIZE>(previous_empty);
        previous_empty = pipe.empty();
    }
    wgmma_wait<0>();
    fence_accumulators(acc);
    release_stage<CLUSTER_SIZE>(previous_empty);
}

// ---- Epilogues. ROW is 0 or 1, for the first or the second of a thread's two rows. ----

// Multiplies both of a thread's rows by `scale`.
template <int COUNT> INLINE void apply_scale(float (&acc)[COUNT], float scale) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) acc[i] *= scale;
}

// Adds `bias(column)` to both of a thread's rows.
template <int COUNT, class Bias> INLINE void add_bias(float (&acc)[COUNT], Bias bias) {
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
        const float value = bias(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
        acc[i / 2 * 4 + i % 2] += value;
        acc[i / 2 * 4 + i % 2 + 2] += value;
    }
}

// Transposes the 2 × 2 matrix whose rows are the (low, high) of two lanes that are DISTANCE apart.
template <int DISTANCE> INLINE void transpose_2x2(u32& low, u32& high) {
    const bool upper_lane = threadIdx.x & DISTANCE;
    const u32 received = __shfl_xor_sync(ALL_LANES, upper_lane ? low : high, DISTANCE);
    low = upper_lane ? received : low;
    high = upper_lane ? high : received;
}

// Stores a row's first `columns` values (a multiple of 8) in 16 bits. The whole warp must call it.
// A row whose `dst` is null is skipped.
template <int ROW, int COUNT>
INLINE void store_row(const float (&acc)[COUNT], u16* dst, int columns) {
#pragma unroll
    for (int j = 0; j < COUNT / 4; j += 4) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
            pairs[i] = pack_floats(acc[4 * (j + i) + 2 * ROW], acc[4 * (j + i) + 2 * ROW + 1]);
        // A 4 × 4 transpose among the row's four lanes gives each of them 16 contiguous bytes.
        transpose_2x2<1>(pairs[0], pairs[1]);
        transpose_2x2<1>(pairs[2], pairs[3]);
        transpose_2x2<2>(pairs[0], pairs[2]);
        transpose_2x2<2>(pairs[1], pairs[3]);
        const int column = 8 * (j + threadIdx.x % 4);
        if (dst && column < columns)
            *(uint4*)(dst + column) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
}

// Stores a row's first `columns` values (a multiple of 8) in fp32, unless `dst` is null.
template <int ROW> INLINE void store_row(const float (&acc)[128], float* dst, int columns) {
#pragma unroll
    for (int j = 0; j < 32; ++j) {
        const int i = 4 * j + 2 * ROW;
        if (dst && 8 * j < columns)
            *(float2*)(dst + 8 * j + threadIdx.x % 4 * 2) = {acc[i], acc[i + 1]};
    }
}

// Adds a row's first `columns` values to the fp32 `dst`, unless it is null. With `red`, the thread
// does not wait for the old values. Each element gets one addition, so the result is deterministic.
template <int ROW> INLINE void accumulate_row(const float (&acc)[128], float* dst, int columns) {
#pragma unroll
    for (int j = 0; j < 32; ++j) {
        const int i = 4 * j + 2 * ROW;
        if (dst && 8 * j < columns)
            asm volatile("red.global.add.v2.f32 [%0], {%1, %2};"
                         ::"l"(dst + 8 * j + threadIdx.x % 4 * 2), "f"(acc[i]), "f"(acc[i + 1])
                         : "memory");
    }
}
