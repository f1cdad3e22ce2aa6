// The sparse FFN's elementwise work on its non-zeros, between the GEMMs. layouts.cuh defines the
// terms.
//
//   entries_forward    h = g u, and Σ|h|. It saves g and u for backward.
//   entries_backward   dg = dh u and du = dh g, where dh includes the gradient of Σ|h|.
//
// Both kernels are persistent. A block of 128 threads takes one bucket of a token tile at a time,
// and a thread takes every 128th entry of it. They read u and dh from the results of
// union_sample.cu, which are [sorted rows, capacity], and write entries with these 16-bit fields:
//
//                               gated                       not gated
//   forward                     coordinate, h               coordinate, h
//   backward, token tiles       coordinate, dg, du, (h)     coordinate, dg
//   backward, neuron groups     coordinate, dg, du, h       coordinate, dg, h, (0)
//
// Nothing reads the fields in parentheses.
//
// Defines:
//   GATED     1 for h = g u, and 0 for an FFN without u, where h = g.
//   SQUARED   1 for squared ReLU: h = g² u, dg = 2 g dh u and du = dh g². The square exists only in
//             fp32, and g itself is what is saved.
#include "layouts.cuh"

constexpr int THREADS = 128;
constexpr int BATCH = 4;  // entries whose loads one thread has in flight together

// One bucket of a token tile. Its methods map an entry's coordinate to indices of other arrays.
struct TokenBucket {
    int index;
    int first_row;       // the first sorted row of its tile
    int first_position;  // its first position in the tile's union
    int capacity;

    // Returns where the bucket starts in an array of entries.
    INLINE i64 first_slot() const { return i64(index) * (TILE * BUCKET_WIDTH); }
    INLINE int sorted_row(u16 coordinate) const { return first_row + coordinate / BUCKET_WIDTH; }
    // Returns the index into an array [tiles, capacity], such as the unions.
    INLINE i64 union_index(u16 coordinate) const {
        return i64(index) * BUCKET_WIDTH + coordinate % BUCKET_WIDTH;
    }
    // Returns the index into a result of union_sample.cu.
    INLINE i64 sample_index(u16 coordinate) const {
        return i64(sorted_row(coordinate)) * capacity + first_position + coordinate % BUCKET_WIDTH;
    }
};

// Calls `visit(bucket)` for this block's share of the buckets in use. Each span counts as four
// jobs, some of which may be empty. The spans are taken from the end of their list.
template <class Visit>
INLINE void for_each_bucket(
    const BucketSpan* spans, const FfnCounters* counters, int capacity, Visit visit) {
    const int span_count = counters->span_counts[ALL_TILES];
    const int tile_buckets = capacity / BUCKET_WIDTH;
    for (int job = blockIdx.x; job < 4 * span_count; job += gridDim.x) {
        const BucketSpan span = spans[span_count - 1 - job / 4];
        const int index = span.first() + job % 4;
        if (job % 4 < span.count()) {
            const int first_row = index / tile_buckets * TILE;
            const int first_position = index % tile_buckets * BUCKET_WIDTH;
            visit(TokenBucket{index, first_row, first_position, capacity});
        }
    }
}

// If `saved_starts` is null, the kernel prepares nothing for backward, and uses none of the
// pointers from `union_sorted_neurons` on.
extern "C" __global__ void __launch_bounds__(THREADS) entries_forward_hopper(
    u32* entries,                     // [buckets, 128 × 64]: each g is replaced by h
    const u16* up,                    // [sorted rows, capacity]: u
    const bool* token_mask,           // [tokens]: which count in Σ|h|; null for all
    const int* token_order,           // [tokens]
    const int* bucket_sizes,          // [buckets]
    const BucketSpan* spans,
    FfnCounters* counters,            // Σ|h| is added to its `l1`
    const u16* union_sorted_neurons,  // [tiles, capacity]
    const i64* saved_starts,          // [buckets]: where each is saved, or -1 if it is not
    u32* group_counts,                // bytes [groups, sorted rows]: zeros; each entry adds 1
    u32* saved_entries,               // out: the entries as they came, with g
    u16* saved_up,                    // out: their u
    int sorted_rows,
    int capacity) {
    // The entries come in any order. Summing in fp64 hides that order from the fp32 result.
    double l1 = 0;
    for_each_bucket(spans, counters, capacity, [&](const TokenBucket& bucket) {
        const int size = bucket_sizes[bucket.index];
        const i64 saved_start = saved_starts ? saved_starts[bucket.index] : -1;
        u32* bucket_entries = entries + bucket.first_slot();
        for (int first = threadIdx.x; first < size; first += BATCH * THREADS) {
            u32 entry[BATCH];
            u32 u[BATCH];
            u32 sorted_neuron[BATCH];

            // 1. Load a batch of entries, and then what their coordinates point to.
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                if (first + i * THREADS < size) entry[i] = bucket_entries[first + i * THREADS];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (GATED && first + i * THREADS < size) u[i] = up[bucket.sample_index(entry[i])];
                if (saved_starts && first + i * THREADS < size)
                    sorted_neuron[i] = union_sorted_neurons[bucket.union_index(entry[i])];
            }

            // 2. Compute h, and record what backward needs.
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const int slot = first + i * THREADS;
                if (slot >= size) break;
                const int row = bucket.sorted_row(entry[i]);
                const float g = to_float(entry[i] >> 16);
                const float h = g * (GATED ? to_float(u[i]) : 1) * (SQUARED ? g : 1);  // Activation
                if (GATED || SQUARED) bucket_entries[slot] = pack_floats(0, h) | u16(entry[i]);
                if (!token_mask || token_mask[token_order[row]]) l1 += fabsf(h);
                if (saved_starts) {
                    const i64 byte = i64(sorted_neuron[i] / GROUP) * sorted_rows + row;
                    atomicAdd(group_counts + byte / 4, 1 << (row % 4 * 8));
                }
                if (saved_start >= 0) saved_entries[saved_start + slot] = entry[i];
                if (GATED && saved_start >= 0) saved_up[saved_start + slot] = u[i];
            }
        }
    });

    // 3. Reduce Σ|h| over the block, so that one atomic add suffices.
    __shared__ double warp_sums[THREADS / 32];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
        l1 += __shfl_xor_sync(ALL_LANES, l1, distance);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = l1;
    __syncthreads();
    if (threadIdx.x) return;
    for (int warp = 1; warp < THREADS / 32; ++warp) l1 += warp_sums[warp];
    if (l1 != 0) atomicAdd(&counters->l1, l1);
}

#if GATED
using TileEntry = u64;
#else
using TileEntry = u32;
#endif

// Returns value × sign(x), where the sign of 0 and of NaN is 0.
INLINE float times_sign(float value, float x) {
    if (x > 0) return value;
    return x < 0 ? -value : 0;
}

// Writes each non-zero's gradients twice: into its token tile's buckets, which get the same sizes
// as in forward, for dx, and into its neuron group's buckets, for the weight gradients.
//
// A bucket that was not saved is recomputed: the block scans all its coordinates in `gate`.
extern "C" __global__ void __launch_bounds__(THREADS) entries_backward_hopper(
    TileEntry* tile_entries,          // out: [buckets, 128 × 64], or null
    u64* group_entries,               // out: [groups, sorted rows / 64, 64 × 64], or null
    u64* cursors,                     // [groups, sorted rows]: see `neuron_unions` in unions.cu
    const u16* gate,                  // [sorted rows, capacity]: x gateᵀ, for recomputed tiles
    const u16* up,                    // [sorted rows, capacity]: u, for recomputed tiles
    const u16* d_hidden,              // [sorted rows, capacity]: dy down
    const float* d_l1,                // [1]: the gradient with respect to Σ|h|
    const bool* token_mask,           // [tokens]: which count in Σ|h|; null for all
    const int* token_order,           // [tokens]
    const int* union_lengths,         // [tiles]
    const int* bucket_sizes,          // [buckets]
    const BucketSpan* spans,
    const FfnCounters* counters,
    const u16* union_sorted_neurons,  // [tiles, capacity]
    const i64* saved_starts,          // [buckets]: where each is saved, or -1 if it is not
    const u32* saved_entries,
    const u16* saved_up,
    int tokens,
    int capacity) {
    __shared__ int recomputed_size;  // the entries found so far in a recomputed bucket
    const i64 sorted_rows = ceil_div(tokens, TILE) * TILE;
    const float l1_gradient = *d_l1;
    for_each_bucket(spans, counters, capacity, [&](const TokenBucket& bucket) {
        // The loop below runs over a saved bucket's entries, or over a recomputed one's
        // coordinates.
        const i64 saved_start = saved_starts[bucket.index];
        int end = bucket_sizes[bucket.index];
        int columns = 0;
        if (saved_start < 0) {
            end = min(TILE, tokens - bucket.first_row) * BUCKET_WIDTH;
            columns = union_lengths[bucket.first_row / TILE] - bucket.first_position;
            __syncthreads();
            if (threadIdx.x == 0) recomputed_size = 0;
            __syncthreads();
        }
        for (int first = threadIdx.x; first < end; first += BATCH * THREADS) {
            u32 entry[BATCH];  // 0 stands for no entry, since a real one's g is never 0
            u32 u[BATCH];
            u32 dh[BATCH];
            u32 sorted_neuron[BATCH];
            u64 cursor[BATCH];

            // 1. Load a batch of saved entries, or of recomputed gate values.
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const int index = first + i * THREADS;
                entry[i] = 0;
                if (index < end && saved_start >= 0) {
                    entry[i] = saved_entries[saved_start + index];
                    u[i] = GATED ? saved_up[saved_start + index] : 0;
                } else if (index < end && index % BUCKET_WIDTH < columns) {
                    entry[i] = gate[bucket.sample_index(index)] << 16 | index;
                }
            }

            // 2. Apply the ReLU, and load what the remaining coordinates point to.
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (to_float(entry[i] >> 16) <= 0) entry[i] = 0;
                if (entry[i]) {
                    dh[i] = d_hidden[bucket.sample_index(entry[i])];
                    sorted_neuron[i] = union_sorted_neurons[bucket.union_index(entry[i])];
                }
                if (GATED && entry[i] && saved_start < 0) u[i] = up[bucket.sample_index(entry[i])];
            }

            // 3. Claim a slot for each entry in its neuron group's buckets.
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (entry[i] && group_entries) {
                    u64* group_cursors = cursors + sorted_neuron[i] / GROUP * sorted_rows;
                    cursor[i] =
                        atomicAdd(group_cursors + bucket.sorted_row(entry[i]), u64(BUCKET_WIDTH));
                }
            }

            // 4. Compute the gradients, and write both entries.
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (!entry[i]) continue;
                const float g = to_float(entry[i] >> 16);
                const float u_value = GATED ? to_float(u[i]) : 1;
                float l1_weight = 0;
                if (!token_mask || token_mask[token_order[bucket.sorted_row(entry[i])]])
                    l1_weight = l1_gradient;
                // The gradient of |h| is the sign of h, which is the sign of u because g > 0.
                const float dh_total = to_float(dh[i]) + times_sign(l1_weight, u_value);
                // Activation derivative: ReLU's is 1 because g > 0, and its square's is 2 g.
                const u32 dg_field = pack_floats(0, dh_total * u_value * (SQUARED ? 2 * g : 1));
                const float du = dh_total * g * (SQUARED ? g : 1);
                const float h = g * u_value * (SQUARED ? g : 1);
                u64 upper_fields = entry[i] >> 16;
                if (GATED || SQUARED) upper_fields = GATED ? pack_floats(du, h) : pack_floats(h, 0);
                upper_fields <<= 32;
                if (tile_entries) {
                    const TileEntry tile_entry = upper_fields | dg_field | u16(entry[i]);
                    tile_entries[bucket.first_slot() + (saved_start < 0
                                                            ? atomicAdd(&recomputed_size, 1)
                                                            : first + i * THREADS)] = tile_entry;
                }
                if (group_entries) {
                    const u32 row = sorted_neuron[i] % GROUP;
                    const u64 group_entry =
                        upper_fields | dg_field | (row * BUCKET_WIDTH + cursor[i] % BUCKET_WIDTH);
                    const i64 group_start = sorted_neuron[i] / GROUP * sorted_rows * GROUP;
                    group_entries[group_start + cursor[i] / BUCKET_WIDTH] = group_entry;
                }
            }
        }
    });
}
