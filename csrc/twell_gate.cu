// relu(x Wᵀ + b), written as TwELL from the tensor cores' registers.
//
// A cluster of two blocks takes two tiles of tokens by 256 neurons at a time. Each block loads its own tokens, and
// half of the weights for both. The loads run several steps into the next job while the sums are packed. A block's two
// multiplying groups do not wait for each other, so one can multiply while the other packs.
#include "tiles.cuh"

constexpr int PAIRS_PER_BAND = 8;  // pairs of token tiles that walk the weights together, to share them in L2

struct Output {
    Twell twell;
    int* firing;
    const bool* counted;
    int tokens, neurons;
};

struct Jobs {
    int pairs, columns;

    INLINE int count() const { return pairs * columns; }

    INLINE void place(int job, int& tile, int& neuron) const {
        const int band = job / (PAIRS_PER_BAND * columns) * PAIRS_PER_BAND, within = job - band * columns;
        const int height = min(PAIRS_PER_BAND, pairs - band);
        tile = 2 * (band + within % height) + rank_in_cluster();
        neuron = within / height * WIDTH;
    }
};

// Registers cannot be indexed, so this is a tree of selections.
template <int COUNT> INLINE u32 pick(const u32* values, int index) {
    if constexpr (COUNT == 1) return values[0];
    else {
        const u32 low = pick<COUNT / 2>(values, index), high = pick<COUNT / 2>(values + COUNT / 2, index);
        return index & COUNT / 2 ? high : low;
    }
}

// A lane has 32 values of each of two tokens in each of two tiles. It notes each 32 signs in a word, learns
// from its three neighbours where its slots start, and then works only on the bits that are set.
INLINE void pack(const float (&sums)[128], const Output& out, int first_token, int first_neuron) {
    const int lane = threadIdx.x % 4;
    u32 pairs[4][16], bits[4], counts = 0;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
        const int at = word / 2 * 64 + word % 2 * 2;
        bits[word] = 0;
#pragma unroll
        for (int j = 0; j < 16; ++j) {
            pairs[word][j] = narrow_pair(sums[at + 4 * j], sums[at + 4 * j + 1]);
            bits[word] |= positive_halves(pairs[word][j]) & 0x10001u << j;
        }
        // Zeros stand in for what lies past the edges, but a bias or a NaN would make them fire.
        const int room = out.neurons - (first_neuron + word / 2 * TILE + 2 * lane);
        if (room < TILE) bits[word] &= (1u << max(room + 7, 0) / 8) - 1 | ((1u << max(room + 6, 0) / 8) - 1) << 16;
        if (first_token + word % 2 * 8 >= out.tokens) bits[word] = 0;
        counts |= __popc(bits[word]) << 8 * word;
    }
    u32 running = counts;
#pragma unroll
    for (int step = 1; step < 4; step *= 2) {
        const u32 before = __shfl_up_sync(WHOLE_WARP, running, step, 4);
        if (lane >= step) running += before;
    }
#pragma unroll
    for (int word = 0; word < 4; ++word) {
        const int token = first_token + word % 2 * 8, start = first_neuron + word / 2 * TILE;
        if (lane == 3 && token < out.tokens) out.twell.count(token, start / TILE) = running >> 8 * word;
        if (!bits[word]) continue;
        const bool counted = !out.counted || out.counted[token];
        u32* cell = out.twell.first(token, start / TILE);
        for (u32 left = bits[word], slot = (running - counts) >> 8 * word & 255; left; ++slot) {
            const u32 bit = 31 - __clz(left), neuron = start + bit % 16 * 8 + 2 * lane + bit / 16;
            left ^= 1u << bit;
            cell[out.twell.offset(slot)] = neuron << 16 | pick<16>(pairs[word], bit) >> (bit & 16) & 0xffff;
            if (counted) atomicAdd(out.firing + neuron, 1);
        }
    }
}

// `firing` starts as zeros. There are no more clusters than jobs.
extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(2, 1, 1) twell_gate_hopper(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const float* bias, u32* words,
    u8* counts, int* firing, const bool* counted, int tokens, int hidden, int neurons) {
    const Output out{{words, counts, neurons}, firing, counted, tokens, neurons};
    const Jobs jobs{parts(tokens, 2 * TILE), parts(neurons, WIDTH)};
    const int first_job = blockIdx.x / 2, clusters = gridDim.x / 2, steps = parts(hidden, DEPTH), group = warp_group();
    Stages ring;
    if (threadIdx.x == 0) ring.init(1, 2 * MULTIPLYING_WARPS);
    sync_cluster();
    int tile, neuron;
    if (group == MULTIPLYING_GROUPS) {
        give_up_registers<40>();
        if (threadIdx.x % 128 == 0) {
            const u32 half = rank_in_cluster();
            for (int job = first_job; job < jobs.count(); job += clusters) {
                jobs.place(job, tile, neuron);
                for (int step = 0; step < steps; ++step, ring.advance()) {
                    ring.await_empty();
                    arrive_expecting(ring.full(), STAGE_BYTES);
                    copy_tile(ring.a(), x, 0, tile * TILE, step * DEPTH, ring.full());
                    copy_tile_to(0b11, ring.b() + half * TILE_BYTES, weight, 0, neuron + half * TILE, step * DEPTH, ring.full());
                }
            }
        }
    } else {
        claim_registers<232>();
        float sums[128];
        for (int job = first_job; job < jobs.count(); job += clusters) {
            jobs.place(job, tile, neuron);
            multiply<STRAIGHT, 2>(sums, ring, steps, group);
            if (bias) add_bias(sums, [&](int column) { return bias[min(neuron + column, neurons - 1)]; });
            pack(sums, out, tile * TILE + first_row(), neuron);
        }
    }
    sync_cluster();  // neither block may end while the other can still arrive at its barriers
}
