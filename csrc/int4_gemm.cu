// A W4A16 GEMM for a batch or a short prefill, y = x weightᵀ + bias, and the kernel that expands
// the weight for longer ones. int4.cuh describes the weight, and defines strips, lines and slices.
//
//   x [tokens, columns], weight [rows, columns]   -->   y [tokens, rows]
//
// A *job* is one strip for one *pass* of up to 8 × TOKEN_OCTETS tokens. In one step a block takes
// 128 of a job's columns, which are 16 KiB of contiguous codes. A warp takes two chunks of each of
// its lines, and so has 64 rows:
//
//                  K -->
//     M  | warp 0 | warp 4 |     one step, with WARPS_K = 2
//     |  | warp 1 | warp 5 |
//     v  | warp 2 | warp 6 |
//        | warp 3 | warp 7 |
//
// Every block gets an equal share of the steps, regardless of where the jobs begin and end
// (stream-K, as in spmm.cu). It writes fp32 partial sums for each job that it touches, into the
// slot block + job. `add_slots` then adds up a job's slots in a fixed order, so the result is
// deterministic. Both kernels use PDL.
//
// Defines, besides those of int4.cuh:
//   WARPS_K          The warps of a block along K: 1, 2 or 4.
//   STAGES           The steps that shared memory holds.
//   TOKEN_OCTETS     The tokens of a pass / 8.
//   PREFETCH_STEPS   The steps whose codes go to L2 while the previous kernel still runs.
#include "int4.cuh"
#include "slot_sums.cuh"

constexpr int WARPS_M = CHUNKS / 2;
constexpr int THREADS = 32 * WARPS_M * WARPS_K;
constexpr int STEP = 128;
constexpr int PASS_TOKENS = 8 * TOKEN_OCTETS;
// The columns of a step that are sure to lie in one group.
constexpr int SPAN = GROUP % 128 == 0 ? 128 : GROUP % 64 == 0 ? 64 : 32;

// A stage holds a step's lines, then x as two tiles [PASS_TOKENS, 64], and then each span's group.
// The lines and the tiles are swizzled. After the stages comes the scratch of `store_partial_sums`.
constexpr int X_OFFSET = STEP * LINE_BYTES;
constexpr int X_TILE_BYTES = PASS_TOKENS * 128;
constexpr int GROUPS_OFFSET = X_OFFSET + 2 * X_TILE_BYTES;
constexpr int STAGE_BYTES = GROUPS_OFFSET + STEP / SPAN * GROUP_BYTES;

using WarpSums = ChunkSums[TOKEN_OCTETS][2];

// How the work is cut into steps, and how the steps are shared among the blocks. A strip's passes
// are consecutive jobs.
struct JobSchedule {
    u32 passes;
    u32 steps_per_job;
    u32 steps;

    INLINE JobSchedule(u32 tokens, u32 rows, u32 columns)
        : passes((tokens + PASS_TOKENS - 1) / PASS_TOKENS),
          steps_per_job((columns + STEP - 1) / STEP),
          steps((rows + STRIP - 1) / STRIP * passes * steps_per_job) {}

    INLINE u32 first_step(u32 block, u32 blocks) const { return u64(block) * steps / blocks; }
    INLINE u32 block_of(u32 step, u32 blocks) const { return (u64(step + 1) * blocks - 1) / steps; }
};

// Where a step lies.
struct JobCursor {
    u32 strip;
    u32 pass;
    u32 column;

    INLINE JobCursor(const JobSchedule& schedule, u32 step)
        : strip(step / schedule.steps_per_job / schedule.passes),
          pass(step / schedule.steps_per_job % schedule.passes),
          column(step % schedule.steps_per_job * STEP) {}

    INLINE bool ends_job(const JobSchedule& schedule) const {
        return column + STEP == schedule.steps_per_job * STEP;
    }

    INLINE void advance(const JobSchedule& schedule) {
        const bool next_job = ends_job(schedule);
        column = next_job ? 0 : column + STEP;
        if (next_job && ++pass == schedule.passes) {
            pass = 0;
            ++strip;
        }
    }
};

// Starts to copy a step into a stage. Past the last column, x is zero, which cancels whatever codes
// the stage still has there.
INLINE void load_step(
    u32 stage, const Int4Weight& weight, const u16* x, u32 tokens, const JobCursor& at, int warp) {
    const uint4* const codes = keep_in_register(weight.line(at.strip, at.column) + threadIdx.x);
    const u32 chunks = (weight.columns - at.column) * CHUNKS;
#pragma unroll
    for (int first = 0; first < STEP * CHUNKS; first += THREADS) {
        if (first + threadIdx.x < chunks)
            cp_async_streaming(stage + swizzle(16 * threadIdx.x) + 16 * first, codes + first);
    }

    // Sixteen threads copy the inputs of each token.
    const u32 column = at.column + threadIdx.x % 16 * 8;
    const u32 tile = stage + X_OFFSET + threadIdx.x % 16 / 8 * X_TILE_BYTES;
#pragma unroll
    for (int first = 0; first < PASS_TOKENS; first += THREADS / 16) {
        const u32 row = first + threadIdx.x / 16;
        const u32 token = at.pass * PASS_TOKENS + row;
        const bool valid = token < tokens && column < weight.columns;
        if (PASS_TOKENS % (THREADS / 16) == 0 || row < PASS_TOKENS) {
            cp_async(tile + swizzle(row * 128 + threadIdx.x % 8 * 16),
                     valid ? x + u64(token) * weight.columns + column : x, valid);
        }
    }

    if (warp < STEP / SPAN) {
        const u32 group = min(at.column + warp * SPAN, weight.columns - 1) / GROUP;
        weight.load_group(stage + GROUPS_OFFSET + warp * GROUP_BYTES, at.strip, group);
    }
}

// Multiplies the warp's part of a step, two slices at a time.
INLINE void multiply_step(WarpSums& sums, const u8* stage, int warp) {
    const int pair = warp % WARPS_M;
    Dequantizer dequantizers[2];
#pragma unroll
    for (int done = 0; done < STEP / WARPS_K; done += 2 * SLICE) {
        const int column = warp / WARPS_M * (STEP / WARPS_K) + done;
        if (done % SPAN == 0) {
            const u8* const group = stage + GROUPS_OFFSET + column / SPAN * GROUP_BYTES;
            dequantizers[0].read(group, 2 * pair);
            dequantizers[1].read(group, 2 * pair + 1);
        }
        uint4 inputs[TOKEN_OCTETS];
        const u8* const tile = stage + X_OFFSET + column / 64 * X_TILE_BYTES;
        const u32 offset = swizzle(lane_id() % 8 * 128 + column % 64 * 2 + lane_id() / 8 * 16);
#pragma unroll
        for (int n = 0; n < TOKEN_OCTETS; ++n) inputs[n] = ldmatrix_x4(tile + n * 1024 + offset);
        ChunkCodes codes[2][2];
#pragma unroll
        for (int slice = 0; slice < 2; ++slice)
            read_chunk_pair(codes[slice], stage + (column + slice * SLICE) * LINE_BYTES, pair);

#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int slice = i / 4;
            const int chunk = i / 2 % 2;
            const int half = i % 2;
            const uint4 a = dequantizers[chunk].operand(codes[slice][chunk], half);
#pragma unroll
            for (int n = 0; n < TOKEN_OCTETS; ++n) {
                const uint4 b = inputs[n];
                mma_dense(sums[n][chunk][half], a, slice ? uint2{b.z, b.w} : uint2{b.x, b.y});
            }
        }
    }
}

// Adds up the warps' sums along K, writes those of the first `tokens` tokens into `slot`
// [PASS_TOKENS, STRIP], and zeroes them all. The whole block must call it.
INLINE void store_partial_sums(WarpSums& sums, float4* slot, u32 tokens, int warp) {
    // The scratch holds [WARPS_K - 1, 4, the threads at one K], for 8 tokens at a time.
    constexpr int TEAM = 32 * WARPS_M;
    float4* const scratch = (float4*)(dynamic_smem() + STAGES * STAGE_BYTES) + threadIdx.x % TEAM;
    const int warp_k = warp / WARPS_M;
#pragma unroll
    for (int n = 0; n < TOKEN_OCTETS; ++n) {
        if (n) __syncthreads();
        float4 values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            values[i] = four_rows(sums[n][i / 2], i % 2);
            if (warp_k) scratch[(4 * (warp_k - 1) + i) * TEAM] = values[i];
        }
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[n][i / 8][i / 4 % 2][i % 4] = 0;
        __syncthreads();
        if (warp_k) continue;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
#pragma unroll
            for (int other = 0; other < WARPS_K - 1; ++other)
                add_to(values[i], scratch[(4 * other + i) * TEAM]);
            const u32 token = 8 * n + lane_id() % 4 * 2 + i % 2;
            const int chunk = 2 * warp + i / 2;
            if (token < tokens) slot[token * (STRIP / 4) + 8 * chunk + lane_id() / 4] = values[i];
        }
    }
}

// The grid must have no more blocks than there are steps.
extern "C" __global__ void __launch_bounds__(THREADS, 1) int4_gemm_hopper(
    const u16* x,        // [tokens, columns]
    const uint4* codes,  // this and the next two are the fields of an `Int4Weight`
    const uint4* scales,
    const uint4* zero_points,
    float4* partial_sums,  // out: [slots, PASS_TOKENS, STRIP]
    u32 tokens,
    u32 rows,
    u32 columns) {
    const Int4Weight weight = {codes, scales, zero_points, columns};
    const JobSchedule schedule(tokens, rows, columns);
    // Below, `step` counts from this block's first step.
    const u32 first_step = schedule.first_step(blockIdx.x, gridDim.x);
    const u32 steps = schedule.first_step(blockIdx.x + 1, gridDim.x) - first_step;
    const int warp = uniform_warp_id();
    JobCursor loading(schedule, first_step);
    JobCursor computing = loading;

    const auto stage = [](u32 step) { return dynamic_smem() + step % STAGES * STAGE_BYTES; };
    // Starts a step's copies, as one cp.async group. Past the last step, that group is empty.
    const auto load_next = [&](u32 step) {
        if (step < steps) {
            load_step(smem_address(stage(step)), weight, x, tokens, loading, warp);
            loading.advance(schedule);
        }
        cp_async_commit();
    };

    // 1. While the previous kernel still runs, prefetch the first steps, one in each warp.
    if (warp < min(steps, u32(PREFETCH_STEPS)) && lane_id() == 0) {
        const JobCursor early(schedule, first_step + warp);
        weight.prefetch(early.strip, early.column, min(u32(STEP), columns - early.column));
    }
    pdl_wait();
    pdl_launch_dependents();

    // 2. Fill the pipeline.
#pragma unroll 1
    for (u32 step = 0; step < STAGES - 1; ++step) load_next(step);

    WarpSums sums = {};
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, computing.advance(schedule)) {
        // 3. Wait for this step's copies. All warps have then finished the previous step, so its
        //    stage can be refilled.
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        load_next(step + STAGES - 1);
        multiply_step(sums, stage(step), warp);

        // 4. At the end of a job, or of the block's share, write the partial sums.
        if (computing.ends_job(schedule) || step + 1 == steps) {
            const u64 slot = blockIdx.x + computing.strip * schedule.passes + computing.pass;
            store_partial_sums(sums, partial_sums + slot * (PASS_TOKENS * STRIP / 4),
                               tokens - computing.pass * PASS_TOKENS, warp);
        }
    }
}

constexpr int ADD_THREADS = 256;

// The stream-K reduction. A thread adds up four rows of one token, over the blocks that worked on
// their job.
extern "C" __global__ void __launch_bounds__(ADD_THREADS) add_slots_hopper(
    const float4* partial_sums,  // [slots, PASS_TOKENS, STRIP]
    const u16* bias,             // [rows], or null
    uint2* y,                    // out: [tokens, rows rounded up to a multiple of 4]
    u32 tokens,
    u32 rows,
    u32 columns,
    u32 blocks) {  // the grid of the first kernel
    const JobSchedule schedule(tokens, rows, columns);
    const u64 index = u64(blockIdx.x) * ADD_THREADS + threadIdx.x;
    const u32 threads_per_token = (rows + 3) / 4;
    const u32 token = index / threads_per_token;
    const u32 row = index % threads_per_token * 4;
    const u32 job = row / STRIP * schedule.passes + token / PASS_TOKENS;
    const u32 first_block = schedule.block_of(job * schedule.steps_per_job, blocks);
    const u32 last_block = schedule.block_of((job + 1) * schedule.steps_per_job - 1, blocks);
    partial_sums += (token % PASS_TOKENS * STRIP + row % STRIP) / 4;
    pdl_launch_dependents();
    pdl_wait();
    if (token >= tokens) return;

    y[index] = four_outputs<8>(bias, row, rows, first_block, last_block, [&](u32 block) {
        return partial_sums[u64(block + job) * (PASS_TOKENS * STRIP / 4)];
    });
}

constexpr int EXPAND_WARPS = 4;
constexpr int EXPAND_LINES = 16;

// Writes the dense weight, column by column. A warp takes EXPAND_LINES consecutive lines, and a
// lane the word of each that holds its 8 rows.
extern "C" __global__ void __launch_bounds__(32 * EXPAND_WARPS) int4_expand_hopper(
    const uint4* codes,  // this and the next two are the fields of an `Int4Weight`
    const uint4* scales,
    const uint4* zero_points,
    uint4* dense,  // out: [columns, strips × STRIP]
    u32 strips,
    u32 columns) {
    const Int4Weight weight = {codes, scales, zero_points, columns};
    const u32 warp = blockIdx.x * EXPAND_WARPS + threadIdx.x / 32;
    const u32 strip = warp % strips;
    const u32 column = warp / strips * EXPAND_LINES;
    if (column >= columns) return;

    u32 words[EXPAND_LINES];
#pragma unroll
    for (int i = 0; i < EXPAND_LINES; ++i)
        words[i] = ((const u32*)weight.line(strip, column + i))[lane_id()];
    const uint4 eight_scales = weight.group_scales(strip, column / GROUP)[lane_id()];
    const u32 scale_pairs[] = {eight_scales.x, eight_scales.y, eight_scales.z, eight_scales.w};
    const u32 zero_word =
        ZERO_POINTS ? ((const u32*)weight.group_zero_points(strip, column / GROUP))[lane_id()]
                    : 0x88888888;

    // Moves the two codes in a byte of a word to the low bits of the two halves.
    const auto spread = [](u32 word, int byte) { return ((word >> (8 * byte)) & 0xff) * 0x1001; };
#pragma unroll
    for (int i = 0; i < EXPAND_LINES; ++i) {
        u32 pairs[4];
#pragma unroll
        for (int byte = 0; byte < 4; ++byte) {
            const u32 biased = and_or(spread(words[i], byte), LOW_CODES, MAGIC);
            const u32 offsets = and_or(spread(zero_word, byte), LOW_CODES, MAGIC | SIGNS);
            pairs[byte] = fma_pairs(fma_pairs(biased, ONES, offsets), scale_pairs[byte], SIGNS);
        }
        dense[(u64(column + i) * strips + strip) * 32 + lane_id()] = {
            pairs[0], pairs[1], pairs[2], pairs[3]};
    }
}
