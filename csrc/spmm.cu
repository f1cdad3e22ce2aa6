// y = x wᵀ for a few tokens, with w in three layers. Each tile is multiplied twice on sparse tensor cores: once as it
// was kept, and once as its surplus.
//
// In one step a block takes BANDS × DEPTHS tiles, a warp each. The steps run along a strip of BANDS × 64 rows, and
// then along the next strip. Every block gets an equal share of them, wherever that begins and ends:
//
//     strip 0   | 0 0 0 0 0 1 1 |      A block leaves fp32 sums for each strip that it touches, in the slot
//     strip 1   | 1 1 1 2 2 2 2 |      block + strip. A second kernel adds a strip's slots up, in a fixed order.
//     strip 2   | 2 3 3 3 3 3 3 |
//
// Defined: BANDS, DEPTHS, STAGES (steps in shared memory), and OCTETS (of tokens).
#include "three_layer.cuh"

constexpr int AHEAD = 2;  // steps whose tiles are asked for while the kernel before still runs
constexpr int WARPS = BANDS * DEPTHS, STRIP = BANDS * SIDE, TOKENS = 8 * OCTETS;
constexpr int X_BYTES = TOKENS * SIDE * 2, STAGE_BYTES = WARPS * TILE_BYTES + DEPTHS * X_BYTES;
using Sums = float[4][OCTETS][4];

struct Work {
    int bands, depths, per_strip, steps;

    INLINE Work(int rows, int columns)
        : bands((rows + SIDE - 1) / SIDE), depths((columns + SIDE - 1) / SIDE), per_strip((depths + DEPTHS - 1) / DEPTHS),
          steps((bands + BANDS - 1) / BANDS * per_strip) {}

    INLINE int first_step(int block, int blocks) const { return i64(block) * steps / blocks; }
    INLINE int block_of(int step, int blocks) const { return (i64(step + 1) * blocks - 1) / steps; }
};

// A step, and this warp's part in it.
struct Place {
    int strip, along, warp;

    INLINE Place(const Work& work, int step, int warp) : strip(step / work.per_strip), along(step % work.per_strip), warp(warp) {}
    INLINE void advance(const Work& work) {
        if (++along == work.per_strip) along = 0, ++strip;
    }
    INLINE int depth() const { return along * DEPTHS + warp / BANDS; }
    // Negative outside the matrix.
    INLINE int tile(const Work& work) const {
        const int band = strip * BANDS + warp % BANDS;
        return band < work.bands && depth() < work.depths ? band * work.depths + depth() : -1;
    }
};

INLINE u8* own_tile(u8* stage, int warp) { return stage + warp * TILE_BYTES; }
INLINE u8* own_x(u8* stage, int warp) { return stage + WARPS * TILE_BYTES + warp / BANDS * X_BYTES; }
INLINE u8* surplus_of(int warp) { return dynamic_memory() + STAGES * STAGE_BYTES + warp * MATRIX_BYTES; }
INLINE uint2 from_lane(uint2 pair, int from) {
    return {__shfl_sync(WHOLE_WARP, pair.x, from), __shfl_sync(WHOLE_WARP, pair.y, from)};
}

// The warps at one depth share it.
INLINE void fetch_x(u8* to, const u16* x, int tokens, int columns, int depth) {
#pragma unroll
    for (int first = 0; first < 8 * TOKENS; first += 32 * BANDS) {
        const int chunk = first + threadIdx.x % (32 * BANDS), token = chunk / 8, column = depth * SIDE + chunk % 8 * 8;
        const bool real = token < tokens && column < columns;
        if (token < TOKENS) copy_chunk(shared_address(to) + swizzled(16 * chunk), real ? x + i64(token) * columns + column : x, real);
    }
}

template <int HALF> INLINE void multiply(Sums& sums, const u8* tile, const u8* surplus, const u8* x, const u32 (&positions)[4]) {
    uint4 b[OCTETS];
#pragma unroll
    for (int n = 0; n < OCTETS; ++n) b[n] = load_fragment(x + n * 1024 + swizzled(lane() % 8 * 128 + HALF * 64 + lane() / 8 * 16));
#pragma unroll
    for (int m = 0; m < 4; ++m) {
        const uint4 kept = load_fragment(tile + (2 * m + HALF) * SWEEP + 16 * lane());
#pragma unroll
        for (int n = 0; n < OCTETS; ++n) multiply_sparse<HALF>(sums[m][n], kept, b[n], positions[m]);
    }
#pragma unroll
    for (int m = 0; m < 4; ++m) {
        const uint4 more = load_fragment(surplus + (2 * m + HALF) * SWEEP + 16 * lane());
#pragma unroll
        for (int n = 0; n < OCTETS; ++n) multiply_sparse<0>(sums[m][n], more, b[n], SURPLUS_POSITIONS);
    }
}

// Adds the warps' sums over their depths into `slot` [tokens, STRIP]. They meet in the surplus, 16 tokens at a time.
INLINE void hand_over(Sums& sums, float4* slot, int tokens, int warp) {
    float* own = (float*)surplus_of(warp);
#pragma unroll
    for (int first = 0; first < OCTETS; first += 2) {
        __syncwarp();
#pragma unroll
        for (int at = 0; at < (first + 1 < OCTETS ? 32 : 16); ++at) {
            const int n = at / 16, m = at / 4 % 4, i = at % 4, t = lane() % 4;
            own[(8 * n + 2 * t + i % 2) * SIDE + (16 * m + i / 2 * 8 + lane() / 4 ^ 8 * t)] = sums[m][first + n][i];
            sums[m][first + n][i] = 0;
        }
        __syncthreads();
        for (int at = threadIdx.x; at < 16 * STRIP / 4; at += 32 * WARPS) {
            const int token = at / (STRIP / 4), band = at / 16 % BANDS, four = 16 * token + (at % 16 ^ token & 6);
            float4 sum = {};
#pragma unroll
            for (int depth = 0; depth < DEPTHS; ++depth) {
                float4& part = ((float4*)surplus_of(depth * BANDS + band))[four];
                add(sum, part), part = float4{};
            }
            if (8 * first + token < tokens) slot[8 * first * (STRIP / 4) + at] = sum;
        }
        __syncthreads();
    }
}

// x [tokens, columns] has rows of a multiple of 16 bytes. There are no more blocks than steps.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) spmm_hopper(
    const u16* x, const uint4* values, const uint4* positions, const uint4* distances, const uint4* residual,
    const uint2* starts, float4* slots, int tokens, int rows, int columns) {
    const ThreeLayer weight = {values, positions, distances, residual, starts};
    const Work work(rows, columns);
    const int first = work.first_step(blockIdx.x, gridDim.x), count = work.first_step(blockIdx.x + 1, gridDim.x) - first;
    const int warp = find_warp();
    u8* const surplus = surplus_of(warp);
    Place ahead(work, first, warp), place = ahead;
    uint2 start = {}, end = {};  // of the runs of 32 steps' tiles, one in each lane

    const auto stage = [](int step) { return dynamic_memory() + u32(step) % STAGES * STAGE_BYTES; };
    const auto fetch = [&](int step) {
        if (step < count) {
            if (step % 32 == 0)
                if (const int tile = Place(work, first + step + lane(), warp).tile(work); tile >= 0)
                    start = starts[tile], end = starts[tile + 1];
            const int tile = ahead.tile(work);
            if (tile >= 0) fetch_two_of_four(own_tile(stage(step), warp), weight, tile);
            fetch_x(own_x(stage(step), warp), x, tokens, columns, ahead.depth());
            if (tile >= 0) fetch_runs(own_tile(stage(step), warp), weight, from_lane(start, step % 32), from_lane(end, step % 32));
            ahead.advance(work);
        }
        commit_chunks();
    };

    if (const int tile = Place(work, first + lane(), warp).tile(work); lane() < min(count, AHEAD) && tile >= 0) prefetch_tile(weight, tile);
    clear(surplus);
    await_last_kernel();
    let_next_kernel_start();
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) fetch(step);
    Sums sums = {};
#pragma unroll 1
    for (int step = 0; step < count; ++step, place.advance(work)) {
        await_batches<STAGES - 2>();
        sync_some(1 + warp / BANDS, 32 * BANDS);
        fetch(step + STAGES - 1);
        if (const int index = place.tile(work); index >= 0) {
            u8* const tile = own_tile(stage(step), warp);
            const uint4 words = ((const uint4*)(tile + POSITIONS))[lane()];
            const u32 columns_kept[] = {words.x, words.y, words.z, words.w};
            separate(tile, surplus, weight, index);
            multiply<0>(sums, tile, surplus, own_x(stage(step), warp), columns_kept);
            multiply<1>(sums, tile, surplus, own_x(stage(step), warp), columns_kept);
            __syncwarp();
            clear(surplus);
        }
        if (place.along + 1 == work.per_strip || step + 1 == count)
            hand_over(sums, slots + i64(blockIdx.x + place.strip) * tokens * (STRIP / 4), tokens, warp);
    }
}

// y [tokens, rows rounded up to 4]. A thread takes four rows of one token. `blocks` is the first kernel's.
extern "C" __global__ void __launch_bounds__(256) add_slots_hopper(
    const float4* slots, const u16* bias, uint2* y, int tokens, int rows, int columns, int blocks) {
    const Work work(rows, columns);
    const u32 at = blockIdx.x * 256 + threadIdx.x, fours = (rows + 3) / 4;
    const int token = at / fours, row = at % fours * 4, strip = row / STRIP;
    const int first = work.block_of(strip * work.per_strip, blocks), last = work.block_of((strip + 1) * work.per_strip - 1, blocks);
    let_next_kernel_start();
    await_last_kernel();
    if (token >= tokens) return;
    const auto offset = [&](int i) { return bias && row + i < rows ? widened(bias[row + i]) : 0.0f; };
    float4 sum = {offset(0), offset(1), offset(2), offset(3)};
    constexpr int TOGETHER = 4;  // loads under way
#pragma unroll 1
    for (int block = first; block <= last; block += TOGETHER) {
        float4 parts[TOGETHER] = {};
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i)
            if (block + i <= last) parts[i] = slots[(i64(block + i + strip) * tokens + token) * (STRIP / 4) + row % STRIP / 4];
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) add(sum, parts[i]);
    }
    y[at] = {narrow_pair(sum.x, sum.y), narrow_pair(sum.z, sum.w)};
}
