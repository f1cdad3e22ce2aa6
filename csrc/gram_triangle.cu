// The Gram matrix XᵀX (a SYRK). Only the tiles on and below the diagonal are computed, and each is
// stored on both sides, so the result is exactly symmetric.
//
//   x [matrices, tokens, features]   -->   out [matrices, features, features], in fp32 or x's dtype
//
// The kernel is persistent, and uses the pipeline of tiles.cuh, with K running along the tokens.
// kernels/gram/jobs.py builds its table of jobs. A job is a tile of 256 × 256, over all of K or,
// with split-K, over a part of it. A cluster of two blocks takes one job at a time:
//
//     +---+
//     | 0 |                   256 columns
//     +---+---+            +---------------+    Each block loads the features of its own rows by
//     | 1 | 3 |        128 |    block 0    |    TMA. It also loads half of the columns' features,
//     +---+---+---+    128 |    block 1    |    and multicasts them to both blocks.
//     | 2 | 4 | 5 |        +---------------+
//     +---+---+---+
//
//   warpgroups 0, 1   Consumers.
//   warpgroup 2       The producer, of which one thread works.
//
// Defines:
//   ROW_MAJOR     1 if x lies in memory as above, and 0 if it is [matrices, features, tokens].
//   ACCUMULATE    1 to add to `out`, and 0 to overwrite it.
//   ROUNDED       1 if `out` has x's dtype, and 0 if it is fp32. With 1, a multiple of a
//                 symmetric `addend` can be added, and ACCUMULATE must be 0.
//   CARRY_STEPS   The steps along K between two calls of `carry_high_bits`.
#include "tiles.cuh"

// A job's part of K is given as a fraction with this denominator, as in jobs.py.
constexpr int K_SHARES = 1 << 12;
constexpr int JOB_FIELDS = 6;  // in a row of the table
constexpr int BOX = 64;        // features in one TMA load
constexpr int BOX_BYTES = BOX * TILE_K * 2;

#if ROUNDED
using Output = u16;
#else
using Output = float;
#endif
static_assert(!(ROUNDED && ACCUMULATE));

// This block's half of a job.
struct GramJob {
    int matrix;
    int row;
    int column;
    int first_step;
    int steps;
    int slot;       // in `partial_sums`, or -1 if the job covers all of K
    bool is_first;  // among its tile's jobs

    INLINE GramJob(const int* fields, int tokens)
        : matrix(fields[0]), row(fields[1]), column(fields[2]), slot(fields[5]) {
        is_first = fields[3] == 0;
        const i64 all_steps = ceil_div(tokens, TILE_K);
        first_step = all_steps * fields[3] / K_SHARES;
        steps = all_steps * fields[4] / K_SHARES - first_step;
        row += cluster_rank() * TILE;
    }
};

// These read either half of a word as the upper 16 bits of a float.
INLINE float low_half(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_half(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// Moves the upper 16 bits of each sum from its accumulator into `carried`, two to a register.
//
// Tensor cores truncate where they should round, so their error grows with the magnitude of the
// accumulator. Infinities stay in the accumulator, because subtracting one would leave NaN.
INLINE void carry_high_bits(float (&acc)[128], u32 (&carried)[64]) {
    const auto bits_if_finite = [](float sum) {
        return fabsf(sum) <= 3.4e38f ? __float_as_uint(sum) : 0;
    };
#pragma unroll
    for (int i = 0; i < 64; ++i) {
        const float even = acc[2 * i] + low_half(carried[i]);
        const float odd = acc[2 * i + 1] + high_half(carried[i]);
        carried[i] = __byte_perm(bits_if_finite(even), bits_if_finite(odd), 0x7632);
        acc[2 * i] = even - low_half(carried[i]);
        acc[2 * i + 1] = odd - high_half(carried[i]);
    }
}

// Adds `beta` times a thread's elements of `addend` to its accumulators. `features` must be even.
INLINE void add_multiple(
    float (&acc)[128], const u16* addend, float beta, const GramJob& job, int features) {
    const int row = job.row + accumulator_row();
    const int column = job.column + threadIdx.x % 4 * 2;
    const u16* first = addend + (i64(job.matrix) * features + row) * features + column;
#pragma unroll
    for (int i = 0; i < 64; ++i) {
        u32 pair = 0;
        if (row + i % 2 * 8 < features && column + i / 2 * 8 < features)
            pair = *(const u32*)(first + i64(i % 2 * 8) * features + i / 2 * 8);
        acc[2 * i] += beta * to_float(pair);
        acc[2 * i + 1] += beta * to_float(pair >> 16);
    }
}

// No other thread adds to the same element, so the result is deterministic. `red` flushes subnormal
// numbers to zero.
INLINE void store_or_add(float* dst, float value) {
    if (ACCUMULATE) {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(dst), "f"(value) : "memory");
    } else {
        *dst = value;
    }
}

INLINE void store_or_add(float* dst, float first, float second) {
    if (ACCUMULATE) {
        asm volatile("red.global.add.v2.f32 [%0], {%1, %2};"
                     ::"l"(dst), "f"(first), "f"(second) : "memory");
    } else {
        *(float2*)dst = {first, second};
    }
}

INLINE void store_or_add(u16* dst, float value) { *dst = pack_floats(value, 0); }

// These two store a tile and its transpose without masks. `below` and `above` are where the
// thread's first accumulator goes. The rows must start at multiples of ALIGNED_BYTES.
constexpr int ALIGNED_BYTES = ROUNDED ? 16 : 8;

INLINE void store_unmasked(const float (&acc)[128], float* below, float* above, int features) {
#pragma unroll
    for (int i = 0; i < 64; ++i)
        store_or_add(below + i64(i % 2 * 8) * features + i / 2 * 8, acc[2 * i], acc[2 * i + 1]);
#pragma unroll
    for (int i = 0; i < 128; ++i)
        store_or_add(above + i64(i / 4 * 8 + i % 2) * features + i / 2 % 2 * 8, acc[i]);
}

INLINE void store_unmasked(const float (&acc)[128], u16* below, u16* above, int features) {
    u16* row_start = below - threadIdx.x % 4 * 2;
    store_row<0>(acc, row_start, TILE_N);
    store_row<1>(acc, row_start + i64(8) * features, TILE_N);

    // Lanes that are four apart hold adjacent rows. They transpose their 2 × 2 values, so that the
    // even row's lane stores both rows of the first column, and the other lane those of the second.
    const bool odd_row = threadIdx.x & 4;
    if (odd_row) above += features - 1;
#pragma unroll
    for (int i = 0; i < 64; ++i) {
        const u32 own = pack_floats(acc[2 * i], acc[2 * i + 1]);
        const u32 other = __shfl_xor_sync(ALL_LANES, own, 4);
        *(u32*)(above + i64(i / 2 * 8) * features + i % 2 * 8) =
            __byte_perm(own, other, odd_row ? 0x3276 : 0x5410);
    }
}

// Stores a thread's accumulators below the diagonal, and their transpose above it. Accumulators
// that lie above the diagonal are dropped, so both sides get exactly the same numbers.
INLINE void store_mirrored(const float (&acc)[128], Output* out, const GramJob& job, int features) {
    const int row = job.row + accumulator_row();
    const int column = job.column + threadIdx.x % 4 * 2;
    Output* below = out + i64(row) * features + column;
    Output* above = out + i64(column) * features + row;

    // A tile that touches neither the diagonal nor the edge needs no masks.
    if (job.column + TILE_N <= job.row && job.row + TILE <= features &&
        features % (ALIGNED_BYTES / int(sizeof(Output))) == 0 && u64(out) % ALIGNED_BYTES == 0) {
        store_unmasked(acc, below, above, features);
        return;
    }
#pragma unroll
    for (int i = 0; i < 128; ++i) {
        const int row_offset = i / 2 % 2 * 8;
        const int column_offset = i / 4 * 8 + i % 2;
        if (row + row_offset < features && column + column_offset <= row + row_offset)
            store_or_add(below + i64(row_offset) * features + column_offset, acc[i]);
        if (row + row_offset < features && column + column_offset < row + row_offset)
            store_or_add(above + i64(column_offset) * features + row_offset, acc[i]);
    }
}

extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(2, 1, 1) gram_triangle_hopper(
    const __grid_constant__ TensorMap x,  // in boxes of 64 × 64
    const int* job_table,                 // [jobs, 6]
    Output* out,                          // out: [matrices, features, features]
    float* partial_sums,                  // out: [slots, 256, 256], from the split-K jobs
    const u16* addend,                    // in the shape of `out`, or null
    int beta_bits,                        // the factor of `addend`, as the bits of a float
    int jobs,
    int features,
    int tokens) {
    const int clusters = gridDim.x / 2;
    const int warpgroup = uniform_warpgroup_id();

    // A stage is empty only once the consumers of both blocks have released it.
    GemmPipeline pipe;
    if (threadIdx.x == 0) pipe.init_barriers(1, 2 * CONSUMER_WARPS);
    cluster_sync();

    if (warpgroup == CONSUMER_WARPGROUPS) {
        // The producer.
        setmaxnreg_dec<24>();
        if (threadIdx.x % 128 == 0) {
            const int half = cluster_rank();
            for (int number = blockIdx.x / 2; number < jobs; number += clusters) {
                const GramJob job(job_table + JOB_FIELDS * number, tokens);
#pragma unroll 1
                for (int k = job.first_step * TILE_K; k < (job.first_step + job.steps) * TILE_K;
                     k += TILE_K, pipe.advance()) {
                    pipe.wait_empty();
                    mbarrier_arrive_expect_tx(pipe.full(), STAGE_BYTES);
#pragma unroll
                    for (int box = 0; box < TILE / BOX; ++box) {
                        const int row = job.row + box * BOX;
                        const int column = job.column + half * TILE + box * BOX;
                        const u32 a = pipe.a() + box * BOX_BYTES;
                        const u32 b = pipe.b() + half * A_BYTES + box * BOX_BYTES;
                        if constexpr (ROW_MAJOR) {
                            tma_load(a, x, job.matrix, k, row, pipe.full());
                            tma_load_multicast(0b11, b, x, job.matrix, k, column, pipe.full());
                        } else {
                            tma_load(a, x, job.matrix, row, k, pipe.full());
                            tma_load_multicast(0b11, b, x, job.matrix, column, k, pipe.full());
                        }
                    }
                }
            }
        }
    } else {
        // The consumers.
        setmaxnreg_inc<240>();
        constexpr OperandLayout LAYOUT = ROW_MAJOR ? BOTH_MN_MAJOR : BOTH_K_MAJOR;
        for (int number = blockIdx.x / 2; number < jobs; number += clusters) {
            float acc[128] = {};
            u32 carried[64] = {};

            // 1. Multiply, and carry after each run of steps. Warpgroup 1's first run is shorter,
            //    so that one warpgroup can multiply while the other carries.
            int steps_left =
                __shfl_sync(ALL_LANES, GramJob(job_table + JOB_FIELDS * number, tokens).steps, 0);
            int run_steps = CARRY_STEPS - warpgroup * min(STAGES, CARRY_STEPS / 2);
            while (steps_left > 0) {
                gemm_mainloop<LAYOUT, 2>(acc, pipe, min(run_steps, steps_left), warpgroup, true);
                if (steps_left > run_steps) carry_high_bits(acc, carried);
                steps_left -= run_steps;
                run_steps = CARRY_STEPS;
            }

            // 2. Add the carried bits back.
#pragma unroll
            for (int i = 0; i < 64; ++i) {
                acc[2 * i] += low_half(carried[i]);
                acc[2 * i + 1] += high_half(carried[i]);
            }

            // 3. Store the tile, or leave its partial sums for `gram_pieces_kernel` to add up.
            const GramJob job(job_table + JOB_FIELDS * number, tokens);
            if (ROUNDED && addend && job.is_first)
                add_multiple(acc, addend, __int_as_float(beta_bits), job, features);
            if (job.slot < 0) {
                store_mirrored(acc, out + i64(job.matrix) * features * features, job, features);
            } else {
                const i64 row = i64(job.slot) * TILE_N + cluster_rank() * TILE + accumulator_row();
                float* dst = partial_sums + row * TILE_N;
                store_row<0>(acc, dst, TILE_N);
                store_row<1>(acc, dst + 8 * TILE_N, TILE_N);
            }
        }
    }
    cluster_sync();  // neither block may exit while the other can still arrive at its barriers
}
