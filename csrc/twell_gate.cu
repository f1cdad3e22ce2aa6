// The gate GEMM of the sparse FFN: g = relu(x weightᵀ + bias), packed as TwELL straight from the
// accumulators, so that no dense activation reaches memory.
//
//   x [tokens, hidden], weight [neurons, hidden]   -->   g as a `Twell`, and firing [neurons]
//
// The kernel is persistent, and uses the pipeline of tiles.cuh. A job is 256 tokens × 256 neurons,
// and a cluster of two blocks takes one job at a time:
//
//                  256 neurons
//               +---------------+
//    128 tokens |    block 0    |    Each block loads its own tokens by TMA. It also loads half
//    128 tokens |    block 1    |    of the weight rows, and multicasts them to both blocks.
//               +---------------+
//
//   warpgroups 0, 1   Consumers. They do not wait for each other, so one can multiply while the
//                     other packs its result.
//   warpgroup 2       The producer, of which one thread works. It runs several steps into the next
//                     job while the consumers pack.
//
// With FP8, x and the weight are E4M3, and `hidden` counts pairs of their values. The epilogue
// multiplies by both scales before it adds the bias. The result is in 16 bits either way.
#include "tiles.cuh"

// The jobs are ordered in bands of this many rows of jobs. A band walks through the weight
// together, so that its clusters share their loads in L2.
constexpr int BAND_ROWS = 8;

struct GateOutput {
    Twell twell;
    int* firing;
    const bool* token_mask;
    int tokens;
    int neurons;
};

// The grid of jobs. A row is two token tiles, and a column is 256 neurons.
struct GateScheduler {
    int rows;
    int columns;

    INLINE int job_count() const { return rows * columns; }

    // Finds this block's part of a job. The jobs of a band run down each column in turn.
    INLINE void locate(int job, int& token_tile, int& first_neuron) const {
        const int band_start = job / (BAND_ROWS * columns) * BAND_ROWS;
        const int job_in_band = job - band_start * columns;
        const int band_rows = min(BAND_ROWS, rows - band_start);
        token_tile = 2 * (band_start + job_in_band % band_rows) + cluster_rank();
        first_neuron = job_in_band / band_rows * TILE_N;
    }
};

// Returns values[index % COUNT]. Registers cannot be indexed, so this is a tree of selects.
template <int COUNT> INLINE u32 select_register(const u32* values, int index) {
    if constexpr (COUNT == 1) {
        return values[0];
    } else {
        const u32 low = select_register<COUNT / 2>(values, index);
        const u32 high = select_register<COUNT / 2>(values + COUNT / 2, index);
        return index & (COUNT / 2) ? high : low;
    }
}

// The epilogue, which applies the ReLU and stores the non-zeros as TwELL.
//
// A thread's accumulators cover two tokens in each of two TwELL tiles. Segment s is the token
// first_token + 8 (s % 2) in the tile s / 2. The four lanes of a quad share these four segments,
// and each lane holds 32 of a segment's 128 values.
INLINE void store_twell(
    const float (&acc)[128], const GateOutput& out, int first_token, int first_neuron) {
    const int quad_lane = threadIdx.x % 4;

    // 1. Round the values, and note in one word per segment which of them fired. Bit 16 e + j
    //    stands for the tile's column 8 j + 2 quad_lane + e.
    u32 pairs[4][16];
    u32 fired[4];
    u32 counts = 0;  // one byte per segment
#pragma unroll
    for (int segment = 0; segment < 4; ++segment) {
        const int base = segment / 2 * 64 + segment % 2 * 2;
        fired[segment] = 0;
#pragma unroll
        for (int j = 0; j < 16; ++j) {
            pairs[segment][j] = pack_floats(acc[base + 4 * j], acc[base + 4 * j + 1]);
            fired[segment] |= positive_mask(pairs[segment][j]) & (0x10001u << j);
        }
        // TMA fills in zeros past the matrices' edges, but a bias or a NaN would make those fire.
        const int neurons_left = out.neurons - (first_neuron + segment / 2 * TILE + 2 * quad_lane);
        if (neurons_left < TILE) {
            const u32 even_columns = (1u << (max(neurons_left + 7, 0) / 8)) - 1;
            const u32 odd_columns = (1u << (max(neurons_left + 6, 0) / 8)) - 1;
            fired[segment] &= even_columns | odd_columns << 16;
        }
        if (first_token + segment % 2 * 8 >= out.tokens) fired[segment] = 0;
        counts |= __popc(fired[segment]) << (8 * segment);
    }

    // 2. A prefix sum over the quad tells each lane where its slots end, in all four segments.
    u32 slot_ends = counts;
#pragma unroll
    for (int delta = 1; delta < 4; delta *= 2) {
        const u32 below = __shfl_up_sync(ALL_LANES, slot_ends, delta, 4);
        if (quad_lane >= delta) slot_ends += below;
    }

    // 3. Store the counts and the non-zeros, visiting only the bits that are set.
#pragma unroll
    for (int segment = 0; segment < 4; ++segment) {
        const int token = first_token + segment % 2 * 8;
        const int tile_start = first_neuron + segment / 2 * TILE;
        if (quad_lane == 3 && token < out.tokens)
            out.twell.count(token, tile_start / TILE) = slot_ends >> (8 * segment);
        if (!fired[segment]) continue;
        const bool unmasked = !out.token_mask || out.token_mask[token];
        u32* slots = out.twell.first_slot(token, tile_start / TILE);
        u32 remaining = fired[segment];
        for (u32 slot = ((slot_ends - counts) >> (8 * segment)) & 255; remaining; ++slot) {
            const u32 bit = 31 - __clz(remaining);
            const u32 neuron = tile_start + bit % 16 * 8 + 2 * quad_lane + bit / 16;
            remaining ^= 1u << bit;
            slots[out.twell.slot_offset(slot)] =
                neuron << 16 | ((select_register<16>(pairs[segment], bit) >> (bit & 16)) & 0xffff);
            if (unmasked) atomicAdd(out.firing + neuron, 1);
        }
    }
}

// The grid must have no more clusters than there are jobs.
extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(2, 1, 1) twell_gate_hopper(
    const __grid_constant__ TensorMap x,       // [tokens, hidden], in boxes of 128 × 64
    const __grid_constant__ TensorMap weight,  // [neurons, hidden], in boxes of 128 × 64
    const float* bias,                         // [neurons], or null
    u32* words,                                // out: `Twell::words`
    u8* counts,                                // out: `Twell::counts`
    int* firing,                               // [neurons]: zeros, to which each firing adds 1
    const bool* token_mask,                    // [tokens]: which count in `firing`; null for all
    int tokens,
    int hidden,
    int neurons,
    const float* x_scale,                      // this and the next are scalars, or null without FP8
    const float* weight_scale) {
    const GateOutput out{{words, counts, neurons}, firing, token_mask, tokens, neurons};
    const GateScheduler scheduler{ceil_div(tokens, 2 * TILE), ceil_div(neurons, TILE_N)};
    const int first_job = blockIdx.x / 2;
    const int clusters = gridDim.x / 2;
    const int steps = ceil_div(hidden, TILE_K);
    const int warpgroup = uniform_warpgroup_id();

    // A stage is empty only once the consumers of both blocks have released it.
    GemmPipeline pipe;
    if (threadIdx.x == 0) pipe.init_barriers(1, 2 * CONSUMER_WARPS);
    cluster_sync();

    int token_tile;
    int first_neuron;
    if (warpgroup == CONSUMER_WARPGROUPS) {
        // The producer.
        setmaxnreg_dec<40>();
        if (threadIdx.x % 128 == 0) {
            const u32 half = cluster_rank();
            for (int job = first_job; job < scheduler.job_count(); job += clusters) {
                scheduler.locate(job, token_tile, first_neuron);
                for (int step = 0; step < steps; ++step, pipe.advance()) {
                    pipe.wait_empty();
                    mbarrier_arrive_expect_tx(pipe.full(), STAGE_BYTES);
                    tma_load(pipe.a(), x, 0, token_tile * TILE, step * TILE_K, pipe.full());
                    tma_load_multicast(0b11, pipe.b() + half * A_BYTES, weight, 0,
                                       first_neuron + half * TILE, step * TILE_K, pipe.full());
                }
            }
        }
    } else {
        // The consumers.
        setmaxnreg_inc<232>();
        const float scale = FP8 ? *x_scale * *weight_scale : 1;
        float acc[128];
        for (int job = first_job; job < scheduler.job_count(); job += clusters) {
            scheduler.locate(job, token_tile, first_neuron);
            gemm_mainloop<BOTH_K_MAJOR, 2>(acc, pipe, steps, warpgroup);
            if constexpr (FP8) apply_scale(acc, scale);
            if (bias) {
                add_bias(acc, [&](int column) {
                    return bias[min(first_neuron + column, neurons - 1)];
                });
            }
            store_twell(acc, out, token_tile * TILE + accumulator_row(), first_neuron);
        }
    }
    cluster_sync();  // neither block may exit while the other can still arrive at its barriers
}
