// XᵀX from one triangle of 256 × 256 tiles, each stored on both sides of the diagonal. A cluster of two blocks takes
// a tile: each has half of its rows, and loads half of its columns for both. jobs.py lays out the table of jobs.
#include "tiles.cuh"

constexpr int WHOLE = 1 << 12;  // the shares in which a job's part of the depth is counted
constexpr int BOX = 64, BOX_BYTES = BOX * DEPTH * 2;

struct Job {
    int matrix, row, column, first, steps, slot;

    INLINE Job(const int* job, int depth) : matrix(job[0]), row(job[1]), column(job[2]), slot(job[5]) {
        const i64 all = parts(depth, DEPTH);
        first = all * job[3] / WHOLE, steps = all * job[4] / WHOLE - first;
        row += rank_in_cluster() * TILE;
    }
};

INLINE float low_half(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_half(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// Tensor cores cut off where they should round, so their error grows with what the accumulator holds. This moves the
// upper 16 bits of each sum out of it, two to a register. Infinity stays: taking it out would leave NaN.
INLINE void carry(float (&sums)[128], u32 (&carried)[64]) {
    const auto finite = [](float sum) { return fabsf(sum) <= 3.4e38f ? __float_as_uint(sum) : 0; };
#pragma unroll
    for (int i = 0; i < 64; ++i) {
        const float low = sums[2 * i] + low_half(carried[i]), high = sums[2 * i + 1] + high_half(carried[i]);
        carried[i] = __byte_perm(finite(low), finite(high), 0x7632);
        sums[2 * i] = low - low_half(carried[i]), sums[2 * i + 1] = high - high_half(carried[i]);
    }
}

// No other thread adds to the same place, so results repeat. The addition takes subnormal numbers as zero.
INLINE void put(float* to, float value) {
    if (ADD) asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
    else *to = value;
}

INLINE void put(float* to, float low, float high) {
    if (ADD) asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(low), "f"(high) : "memory");
    else *(float2*)to = {low, high};
}

// What lies above the diagonal is left out, so both sides get the very same numbers.
INLINE void store_mirrored(const float (&sums)[128], float* out, const Job& job, int size) {
    const int row = job.row + first_row(), column = job.column + threadIdx.x % 4 * 2;
    float *below = out + i64(row) * size + column, *above = out + i64(column) * size + row;
    if (job.column + WIDTH <= job.row && job.row + TILE <= size && size % 2 == 0 && u64(out) % 8 == 0) {
#pragma unroll
        for (int i = 0; i < 64; ++i) put(below + i64(i % 2 * 8) * size + i / 2 * 8, sums[2 * i], sums[2 * i + 1]);
#pragma unroll
        for (int i = 0; i < 128; ++i) put(above + i64(i / 4 * 8 + i % 2) * size + i / 2 % 2 * 8, sums[i]);
        return;
    }
#pragma unroll
    for (int i = 0; i < 128; ++i) {
        const int down = i / 2 % 2 * 8, across = i / 4 * 8 + i % 2;
        if (row + down < size && column + across <= row + down) put(below + i64(down) * size + across, sums[i]);
        if (row + down < size && column + across < row + down) put(above + i64(across) * size + down, sums[i]);
    }
}

// With BY_ROW, x is [matrices, depth, size], and else [matrices, size, depth]. A split tile's parts go to `pieces`.
// The sums are carried every CARRY steps.
extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(2, 1, 1) gram_triangle_hopper(
    const __grid_constant__ TensorMap x, const int* table, float* out, float* pieces, int jobs, int size, int depth) {
    const int clusters = gridDim.x / 2, group = warp_group();
    Stages ring;
    if (threadIdx.x == 0) ring.init(1, 2 * MULTIPLYING_WARPS);
    sync_cluster();
    if (group == MULTIPLYING_GROUPS) {
        give_up_registers<24>();
        if (threadIdx.x % 128 == 0) {
            const int half = rank_in_cluster();
            for (int number = blockIdx.x / 2; number < jobs; number += clusters) {
                const Job job(table + 6 * number, depth);
#pragma unroll 1
                for (int k = job.first * DEPTH; k < (job.first + job.steps) * DEPTH; k += DEPTH, ring.advance()) {
                    ring.await_empty();
                    arrive_expecting(ring.full(), STAGE_BYTES);
#pragma unroll
                    for (int box = 0; box < TILE / BOX; ++box) {
                        const int row = job.row + box * BOX, column = job.column + half * TILE + box * BOX;
                        const u32 a = ring.a() + box * BOX_BYTES, b = ring.b() + half * TILE_BYTES + box * BOX_BYTES;
                        copy_tile(a, x, job.matrix, BY_ROW ? k : row, BY_ROW ? row : k, ring.full());
                        copy_tile_to(0b11, b, x, job.matrix, BY_ROW ? k : column, BY_ROW ? column : k, ring.full());
                    }
                }
            }
        }
    } else {
        claim_registers<240>();
        for (int number = blockIdx.x / 2; number < jobs; number += clusters) {
            float sums[128] = {};
            u32 carried[64] = {};
            // The two groups carry at different steps, so that one can multiply meanwhile.
            int left = __shfl_sync(WHOLE_WARP, Job(table + 6 * number, depth).steps, 0);
            for (int run = CARRY - group * min(STAGES, CARRY / 2); left > 0; left -= run, run = CARRY) {
                multiply<BY_ROW ? BOTH_TURNED : STRAIGHT, 2>(sums, ring, min(run, left), group, true);
                if (left > run) carry(sums, carried);
            }
#pragma unroll
            for (int i = 0; i < 64; ++i) sums[2 * i] += low_half(carried[i]), sums[2 * i + 1] += high_half(carried[i]);
            const Job job(table + 6 * number, depth);
            if (job.slot < 0) store_mirrored(sums, out + i64(job.matrix) * size * size, job, size);
            else {
                float* row = pieces + (i64(job.slot) * WIDTH + rank_in_cluster() * TILE + first_row()) * WIDTH;
                store_row<0>(sums, row, WIDTH);
                store_row<1>(sums, row + 8 * WIDTH, WIDTH);
            }
        }
    }
    sync_cluster();  // neither block may end while the other can still arrive at its barriers
}
