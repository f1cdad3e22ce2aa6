// SpMM for decoding: y = x weightᵀ + bias for a few tokens, with the weight in the three-layer
// format (see three_layer.cuh). Each 64 × 64 tile is decoded into two 2:4 matrices, Sparse-TC and
// surplus, and the sparse tensor cores multiply both.
//
//   x [tokens, columns], weight [rows, columns]   -->   y [tokens, rows]
//
// M runs along the weight's rows, K along its columns, and N along the tokens. In one step a block
// takes WARPS_M × WARPS_K tiles, one per warp. Every warp loads, decodes and multiplies its own
// tile. The warps at the same K share their tile of x.
//
//               K -->
//     M  | warp 0 | warp 2 | warp 4 | warp 6 |     one step, with WARPS_M = 2 and WARPS_K = 4
//     v  | warp 1 | warp 3 | warp 5 | warp 7 |
//
// The steps run along a *strip* of WARPS_M × 64 rows, and then along the next strip. Every block
// gets an equal share of the steps, regardless of where the strips begin and end (stream-K):
//
//     strip 0   | 0 0 0 0 0 1 1 |     the block that takes each step
//     strip 1   | 1 1 1 2 2 2 2 |
//     strip 2   | 2 3 3 3 3 3 3 |
//
// A block writes fp32 partial sums for each strip that it touches, into the slot block + strip.
// `add_slots` then adds up a strip's slots in a fixed order, so the result is deterministic. Both
// kernels use PDL.
//
// One *pass* over the weight multiplies up to 64 tokens. Each pass has blocks of its own, and all
// run at once, so that a tile which one of them has read is in L2 for the others.
//
// Defines:
//   WARPS_M, WARPS_K   The warps of a block along M and along K.
//   STAGES             The steps that shared memory holds.
//   TOKEN_OCTETS       The tokens of a pass / 8, rounded up to a power of two.
#include "slot_sums.cuh"
#include "three_layer.cuh"

constexpr int PREFETCH_STEPS = 2;  // whose tiles go to L2 while the previous kernel still runs
constexpr int WARPS = WARPS_M * WARPS_K;
constexpr int STRIP = WARPS_M * SIDE;
constexpr int PADDED_TOKENS = 8 * TOKEN_OCTETS;
constexpr int X_TILE_BYTES = PADDED_TOKENS * SIDE * 2;
constexpr int STAGE_BYTES = WARPS * TILE_BYTES + WARPS_K * X_TILE_BYTES;

// A warp's [64, PADDED_TOKENS] result, as one mma.sp fragment per 16 rows and 8 tokens.
using Accumulators = float[4][TOKEN_OCTETS][4];

// How the weight is cut into steps, and how the steps are shared among the blocks.
struct StreamKSchedule {
    int m_tiles;
    int k_tiles;
    int steps_per_strip;
    int steps;

    INLINE StreamKSchedule(int rows, int columns)
        : m_tiles((rows + SIDE - 1) / SIDE),
          k_tiles((columns + SIDE - 1) / SIDE),
          steps_per_strip((k_tiles + WARPS_K - 1) / WARPS_K),
          steps((m_tiles + WARPS_M - 1) / WARPS_M * steps_per_strip) {}

    INLINE int first_step(int block, int blocks) const { return i64(block) * steps / blocks; }
    INLINE int block_of(int step, int blocks) const { return (i64(step + 1) * blocks - 1) / steps; }
};

// A step, and the tile that one warp takes in it.
struct StepCursor {
    int strip;
    int step_in_strip;
    int warp;

    INLINE StepCursor(const StreamKSchedule& schedule, int step, int warp)
        : strip(step / schedule.steps_per_strip),
          step_in_strip(step % schedule.steps_per_strip),
          warp(warp) {}

    INLINE void advance(const StreamKSchedule& schedule) {
        if (++step_in_strip == schedule.steps_per_strip) {
            step_in_strip = 0;
            ++strip;
        }
    }

    INLINE int k_tile() const { return step_in_strip * WARPS_K + warp / WARPS_M; }

    // Returns the index of the warp's tile, or -1 if that lies outside the weight.
    INLINE int tile_index(const StreamKSchedule& schedule) const {
        const int m_tile = strip * WARPS_M + warp % WARPS_M;
        return m_tile < schedule.m_tiles && k_tile() < schedule.k_tiles
                   ? m_tile * schedule.k_tiles + k_tile()
                   : -1;
    }
};

// Dynamic shared memory holds the stages, and then a surplus matrix for each warp. A stage holds a
// weight tile for each warp, and then WARPS_K tiles of x.
INLINE u8* weight_tile(u8* stage, int warp) { return stage + warp * TILE_BYTES; }
INLINE u8* x_tile(u8* stage, int warp) {
    return stage + WARPS * TILE_BYTES + warp / WARPS_M * X_TILE_BYTES;
}
INLINE u8* surplus_matrix(int warp) {
    return dynamic_smem() + STAGES * STAGE_BYTES + warp * MATRIX_BYTES;
}

INLINE uint2 read_lane(uint2 pair, int lane) {
    return {__shfl_sync(ALL_LANES, pair.x, lane), __shfl_sync(ALL_LANES, pair.y, lane)};
}

// Starts to copy x's [PADDED_TOKENS, 64] at `k_tile`, swizzled and padded with zeros. The WARPS_M
// warps that will read it each copy a part.
INLINE void load_x(u8* dst, const u16* x, int tokens, int columns, int k_tile) {
#pragma unroll
    for (int first = 0; first < 8 * PADDED_TOKENS; first += 32 * WARPS_M) {
        const int chunk = first + threadIdx.x % (32 * WARPS_M);  // of 16 bytes
        const int token = chunk / 8;
        const int column = k_tile * SIDE + chunk % 8 * 8;
        const bool valid = token < tokens && column < columns;
        if (token < PADDED_TOKENS) {
            cp_async(smem_address(dst) + swizzle(16 * chunk),
                     valid ? x + i64(token) * columns + column : x, valid);
        }
    }
}

// Multiplies the left or right HALF of a decoded tile, which is 32 columns, with x.
template <int HALF>
INLINE void multiply_half_tile(
    Accumulators& acc, const u8* tile, const u8* surplus, const u8* x, const u32 (&positions)[4]) {
    uint4 b[TOKEN_OCTETS];
#pragma unroll
    for (int n = 0; n < TOKEN_OCTETS; ++n) {
        const u32 offset = swizzle(lane_id() % 8 * 128 + HALF * 64 + lane_id() / 8 * 16);
        b[n] = ldmatrix_x4(x + n * 1024 + offset);
    }
#pragma unroll
    for (int m = 0; m < 4; ++m) {
        const uint4 a = ldmatrix_x4(tile + (2 * m + HALF) * WARP_COPY_BYTES + 16 * lane_id());
#pragma unroll
        for (int n = 0; n < TOKEN_OCTETS; ++n) mma_sparse<HALF>(acc[m][n], a, b[n], positions[m]);
    }
#pragma unroll
    for (int m = 0; m < 4; ++m) {
        const uint4 a = ldmatrix_x4(surplus + (2 * m + HALF) * WARP_COPY_BYTES + 16 * lane_id());
#pragma unroll
        for (int n = 0; n < TOKEN_OCTETS; ++n) mma_sparse<0>(acc[m][n], a, b[n], SURPLUS_POSITIONS);
    }
}

// Adds up the warps' accumulators along K into `slot` [tokens, STRIP], and zeroes them. The whole
// block must call it. The surplus matrices serve as scratch, 16 tokens at a time, and end as zeros.
INLINE void store_partial_sums(Accumulators& acc, float4* slot, int tokens, int warp) {
    float* scratch = (float*)surplus_matrix(warp);
#pragma unroll
    for (int octet = 0; octet < TOKEN_OCTETS; octet += 2) {
        // 1. Each warp writes [16 tokens, 64 rows]. The XOR avoids bank conflicts.
        __syncwarp();
#pragma unroll
        for (int element = 0; element < (octet + 1 < TOKEN_OCTETS ? 32 : 16); ++element) {
            const int n = element / 16;
            const int m = element / 4 % 4;
            const int i = element % 4;
            const int t = lane_id() % 4;
            const int token = 8 * n + 2 * t + i % 2;
            scratch[token * SIDE + ((16 * m + i / 2 * 8 + lane_id() / 4) ^ (8 * t))] =
                acc[m][octet + n][i];
            acc[m][octet + n][i] = 0;
        }
        __syncthreads();

        // 2. Each thread adds up four rows of one token over the WARPS_K warps that hold them.
        for (int i = threadIdx.x; i < 16 * STRIP / 4; i += 32 * WARPS) {
            const int token = i / (STRIP / 4);
            const int warp_m = i / 16 % WARPS_M;
            const int scratch_index = 16 * token + ((i % 16) ^ (token & 6));
            float4 sum = {};
#pragma unroll
            for (int warp_k = 0; warp_k < WARPS_K; ++warp_k) {
                float4& term = ((float4*)surplus_matrix(warp_k * WARPS_M + warp_m))[scratch_index];
                add_to(sum, term);
                term = float4{};
            }
            if (8 * octet + token < tokens) slot[8 * octet * (STRIP / 4) + i] = sum;
        }
        __syncthreads();
    }
}

// The grid has `blocks` for each pass.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) spmm_hopper(
    const u16* x,         // [tokens, columns]
    const uint4* values,  // this and the next four are the fields of a `ThreeLayerWeight`
    const uint4* positions,
    const uint4* distances,
    const uint4* residual,
    const uint2* starts,
    float4* partial_sums,  // out: [slots, tokens, STRIP]
    int tokens,
    int rows,
    int columns,   // a multiple of 8
    int blocks) {  // no more than there are steps
    const ThreeLayerWeight weight = {values, positions, distances, residual, starts};
    const StreamKSchedule schedule(rows, columns);
    const int block = blockIdx.x % blocks;
    const int first_token = blockIdx.x / blocks * PADDED_TOKENS;
    const int pass_tokens = min(tokens - first_token, PADDED_TOKENS);
    x += i64(first_token) * columns;
    // Below, `step` counts from this block's first step.
    const int first_step = schedule.first_step(block, blocks);
    const int steps = schedule.first_step(block + 1, blocks) - first_step;
    const int warp = uniform_warp_id();
    u8* const surplus = surplus_matrix(warp);
    StepCursor loading(schedule, first_step, warp);
    StepCursor computing = loading;
    // The `starts` of this warp's tiles are read 32 steps at a time, one step in each lane.
    uint2 start = {};
    uint2 end = {};

    const auto stage = [](int step) { return dynamic_smem() + u32(step) % STAGES * STAGE_BYTES; };
    // Starts a step's copies, as one cp.async group. Past the last step, the group is empty.
    const auto load_step = [&](int step) {
        if (step < steps) {
            if (step % 32 == 0) {
                const StepCursor lane_step(schedule, first_step + step + lane_id(), warp);
                const int lane_tile = lane_step.tile_index(schedule);
                if (lane_tile >= 0) {
                    start = starts[lane_tile];
                    end = starts[lane_tile + 1];
                }
            }
            const int tile_index = loading.tile_index(schedule);
            if (tile_index >= 0) load_sparse_tc(weight_tile(stage(step), warp), weight, tile_index);
            load_x(x_tile(stage(step), warp), x, pass_tokens, columns, loading.k_tile());
            if (tile_index >= 0) {
                load_surplus_records(weight_tile(stage(step), warp), weight,
                                     read_lane(start, step % 32), read_lane(end, step % 32));
            }
            loading.advance(schedule);
        }
        cp_async_commit();
    };

    // 1. While the previous kernel still runs, prefetch the first tiles, one in each lane.
    const int early_tile = StepCursor(schedule, first_step + lane_id(), warp).tile_index(schedule);
    if (lane_id() < min(steps, PREFETCH_STEPS) && early_tile >= 0)
        prefetch_tile(weight, early_tile);
    zero_matrix(surplus);
    pdl_wait();
    pdl_launch_dependents();

    // 2. Fill the pipeline.
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) load_step(step);

    Accumulators acc = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, computing.advance(schedule)) {
        // 3. Wait for this step's copies, also those of the warps that share the tile of x. All of
        //    them have then finished the previous step, so its stage can be refilled.
        cp_async_wait<STAGES - 2>();
        named_barrier_sync(1 + warp / WARPS_M, 32 * WARPS_M);
        load_step(step + STAGES - 1);

        // 4. Decode the warp's tile, and multiply it.
        const int tile_index = computing.tile_index(schedule);
        if (tile_index >= 0) {
            u8* const tile = weight_tile(stage(step), warp);
            const uint4 words = ((const uint4*)(tile + POSITIONS_OFFSET))[lane_id()];
            const u32 metadata[] = {words.x, words.y, words.z, words.w};
            decode_tile(tile, surplus, weight, tile_index);
            multiply_half_tile<0>(acc, tile, surplus, x_tile(stage(step), warp), metadata);
            multiply_half_tile<1>(acc, tile, surplus, x_tile(stage(step), warp), metadata);
            __syncwarp();
            zero_matrix(surplus);
        }

        // 5. At the end of a strip, or of the block's share, write the partial sums.
        if (computing.step_in_strip + 1 == schedule.steps_per_strip || step + 1 == steps) {
            const i64 slot = block + computing.strip;
            store_partial_sums(acc, partial_sums + (slot * tokens + first_token) * (STRIP / 4),
                               pass_tokens, warp);
        }
    }
}

constexpr int ADD_THREADS = 256;

// The stream-K reduction. A thread adds up four rows of one token, over the blocks that worked on
// their strip.
extern "C" __global__ void __launch_bounds__(ADD_THREADS) add_slots_hopper(
    const float4* partial_sums,  // [slots, tokens, STRIP]
    const u16* bias,             // [rows], or null
    uint2* y,                    // out: [tokens, rows rounded up to a multiple of 4]
    int tokens,
    int rows,
    int columns,
    int blocks) {  // of one pass of the first kernel
    const StreamKSchedule schedule(rows, columns);
    const u64 index = u64(blockIdx.x) * ADD_THREADS + threadIdx.x;
    const u32 threads_per_token = (rows + 3) / 4;
    const int token = index / threads_per_token;
    const int row = index % threads_per_token * 4;
    const int strip = row / STRIP;
    const int first_block = schedule.block_of(strip * schedule.steps_per_strip, blocks);
    const int last_block = schedule.block_of((strip + 1) * schedule.steps_per_strip - 1, blocks);
    pdl_launch_dependents();
    pdl_wait();
    if (token >= tokens) return;

    y[index] = four_outputs<4>(bias, row, rows, first_block, last_block, [&](int block) {
        const i64 slot = block + strip;
        return partial_sums[(slot * tokens + token) * (STRIP / 4) + row % STRIP / 4];
    });
}
