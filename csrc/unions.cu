// Builds the unions of the token tiles and of the neuron groups. layouts.cuh defines the terms.
//
//   token_unions    g as a `Twell`   -->   each token tile's union, and its buckets filled with g
//   neuron_unions   group_counts     -->   each neuron group's union, and its buckets' layout
//
// A block of 1024 threads takes one token tile or one neuron group, and compacts its union with
// prefix sums in shared memory. Each union is padded with zeros to a whole number of buckets.
//
// Both kernels write a zero after the last of the `bucket_sizes`. union_products.cu uses it as the
// counter of its work queue.
#include "blocks.cuh"

// Each thread of `token_unions` owns 64 neurons of the bit set, and one bucket.
constexpr int MAX_NEURONS = 64 * THREADS;

INLINE void pad_union(int* indices, int length) {
    const u32 padding = -length % u32(BUCKET_WIDTH);
    if (threadIdx.x < padding) indices[length + threadIdx.x] = 0;
}

// Covers a tile's buckets with spans of nearly equal size, and appends those to `list`. The whole
// block must call it.
INLINE void append_spans(BucketSpan* list, int* list_length, int first_bucket, int buckets) {
    __shared__ int list_start;
    const int spans = ceil_div(buckets, 4);
    const int span = threadIdx.x;
    __syncthreads();
    if (span == 0) list_start = atomicAdd(list_length, spans);
    __syncthreads();
    if (span < spans) {
        const int start = span * buckets / spans;
        list[list_start + span] =
            BucketSpan::of(first_bucket + start, (span + 1) * buckets / spans - start);
    }
}

// A block takes one token tile, with 8 threads for each token. If `sorted_neurons` is null, the
// kernel prepares nothing for backward, and the last three pointers are unused.
extern "C" __global__ void __launch_bounds__(THREADS) token_unions_hopper(
    u32* words,                 // `Twell::words`
    u8* counts,                 // `Twell::counts`
    u32* entries,               // out: [buckets, 128 × 64], each g << 16 | coordinate
    const u16* sorted_neurons,  // [neurons]: each neuron's sorted position
    const int* token_order,     // [tokens]: the token in each sorted row
    int* union_indices,         // out: [tiles, capacity], each union's neurons in ascending order
    int* union_lengths,         // out: [tiles]
    int* bucket_sizes,          // out: [buckets + 1]
    BucketSpan* spans,          // out: both `SpanList`s
    FfnCounters* counters,
    u16* union_sorted_neurons,  // out: [tiles, capacity], the sorted positions of `union_indices`
    i64* saved_starts,          // out: [buckets], where each is saved, or -1 if it is recomputed
    u32* group_counts,          // out: bytes [groups, sorted rows], zeroed for `entries_forward`
    int tokens,
    int neurons,
    i64 saved_capacity) {  // how many entries can be saved for backward
    // For every 32 neurons, x has a bit for each that fired, and y counts the bits before them.
    __shared__ uint2 fired[MAX_NEURONS / 32];
    __shared__ int bucket_fill[THREADS];
    __shared__ i64 saved_start;
    const int tile = blockIdx.x;
    const int thread = threadIdx.x;
    const int row = thread / THREADS_PER_TOKEN;
    const int sorted_row = tile * TILE + row;
    const int capacity = ceil_div(neurons, TILE) * TILE;
    const int tile_buckets = capacity / BUCKET_WIDTH;
    const int token = sorted_row < tokens ? token_order[sorted_row] : -1;
    const Twell twell(words, counts, neurons);

    // 1. Mark the neurons that any of the tile's tokens fired.
    fired[2 * thread].x = fired[2 * thread + 1].x = bucket_fill[thread] = 0;
    __syncthreads();
    if (token >= 0) {
        for_each_word(twell, token, neurons, [&](u32 word) {
            atomicOr(&fired[(word >> 16) / 32].x, 1u << ((word >> 16) % 32));
        });
    }
    __syncthreads();

    // 2. A prefix sum over the bit counts gives each marked neuron its position in the union.
    int length;
    const int low_bits = __popc(fired[2 * thread].x);
    const int bits_before = block_exclusive_sum(low_bits + __popc(fired[2 * thread + 1].x), length);
    fired[2 * thread].y = bits_before;
    fired[2 * thread + 1].y = bits_before + low_bits;
    __syncthreads();
    const auto position_of = [&](u32 neuron) {
        const uint2 bits = fired[neuron / 32];
        return bits.y + __popc(bits.x & ((1u << (neuron % 32)) - 1));
    };

    // 3. Read the non-zeros again, and append each to its bucket.
    entries += i64(tile) * capacity * TILE;
    union_indices += i64(tile) * capacity;
    if (token >= 0) {
        for_each_word(twell, token, neurons, [&](u32 word) {
            const u32 position = position_of(word >> 16);
            const u32 bucket = position / BUCKET_WIDTH;
            entries[bucket * (TILE * BUCKET_WIDTH) + atomicAdd(bucket_fill + bucket, 1)] =
                word << 16 | (row * BUCKET_WIDTH + position % BUCKET_WIDTH);
        });
    }

    // 4. Write the union, its spans and its buckets' sizes.
    for (int neuron = thread; neuron < neurons; neuron += THREADS) {
        if (!((fired[neuron / 32].x >> (neuron % 32)) & 1)) continue;
        union_indices[position_of(neuron)] = neuron;
        if (sorted_neurons) {
            union_sorted_neurons[i64(tile) * capacity + position_of(neuron)] =
                sorted_neurons[neuron];
        }
    }
    pad_union(union_indices, length);
    append_spans(spans, counters->span_counts + ALL_TILES, tile * tile_buckets,
                 ceil_div(length, BUCKET_WIDTH));  // which also synchronizes the block
    if (thread < tile_buckets) bucket_sizes[tile * tile_buckets + thread] = bucket_fill[thread];
    if (thread == 0) union_lengths[tile] = length;
    if (thread == 0 && tile == 0) bucket_sizes[gridDim.x * tile_buckets] = 0;
    if (!sorted_neurons) return;

    // 5. For backward, zero the tile's 128 bytes of each group's counts, and reserve room to save
    //    the tile's entries. A tile that does not fit is listed to be recomputed.
    for (int group = thread / 32; group * GROUP < neurons; group += THREADS / 32)
        group_counts[(i64(group) * gridDim.x + tile) * 32 + thread % 32] = 0;
    int tile_entries;
    const int bucket_offset = block_exclusive_sum(bucket_fill[thread], tile_entries);
    if (thread == 0) saved_start = atomicAdd(&counters->saved_entries, u64(tile_entries));
    __syncthreads();
    const bool fits = saved_start + tile_entries <= saved_capacity;
    if (thread < tile_buckets)
        saved_starts[tile * tile_buckets + thread] = fits ? saved_start + bucket_offset : -1;
    if (!fits) {
        append_spans(spans + gridDim.x * ceil_div(tile_buckets, 4),
                     counters->span_counts + RECOMPUTED_TILES, tile * tile_buckets,
                     ceil_div(length, BUCKET_WIDTH));
    }
}

// A block takes one neuron group. It scans the sorted rows in chunks of 16384, of which a thread
// takes 16. Dynamic shared memory has 6 bytes per row of a chunk.
//
// The buckets are filled later, by `entries_backward`, through one cursor for each token of the
// union. A cursor is slot × 64 + column. The slot is where the token's next entry goes, counted
// through all the group's buckets, and the column is the token's position within its bucket.
extern "C" __global__ void __launch_bounds__(THREADS) neuron_unions_hopper(
    const u8* group_counts,  // [groups, sorted rows]: how many of the group's neurons fired
    const int* token_order,  // [tokens]: the token in each sorted row
    int* union_indices,      // out: [groups, sorted rows], each union's tokens in sorted order
    int* union_lengths,      // out: [groups]
    int* bucket_sizes,       // out: [buckets + 1]
    u64* cursors,            // out: [groups, sorted rows]
    int sorted_rows) {       // the tokens, rounded up to whole tiles
    constexpr int PER_THREAD = 16;
    constexpr int CHUNK = PER_THREAD * THREADS;
    // For each token that a chunk adds to the union, these hold where its entries end, counted
    // through the whole group, and its row within the chunk.
    u32* entry_ends = (u32*)dynamic_smem();
    u16* chunk_rows = (u16*)(entry_ends + CHUNK);

    const i64 group = blockIdx.x;
    if (group == 0 && threadIdx.x == 0)
        bucket_sizes[i64(gridDim.x) * (sorted_rows / BUCKET_WIDTH)] = 0;
    group_counts += group * sorted_rows;
    union_indices += group * sorted_rows;
    cursors += group * sorted_rows;
    bucket_sizes += group * (sorted_rows / BUCKET_WIDTH);
    if (threadIdx.x == 0) bucket_sizes[0] = 0;  // an empty union still has one bucket that is read

    int length = 0;             // of the union so far
    u32 entries = 0;            // so far
    u32 open_bucket_start = 0;  // the entries before the bucket that the last chunk left unfinished
    for (int chunk_start = 0; chunk_start < sorted_rows; chunk_start += CHUNK) {
        // 1. Count this thread's rows that belong to the union, and their entries.
        const int thread_start = threadIdx.x * PER_THREAD;
        const uint4 loaded = chunk_start + thread_start < sorted_rows
                                 ? *(const uint4*)(group_counts + chunk_start + thread_start)
                                 : uint4{};
        const u32 packed_counts[] = {loaded.x, loaded.y, loaded.z, loaded.w};
        u32 thread_rows = 0;
        u32 thread_entries = 0;
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) {
            thread_rows += ((packed_counts[i / 4] >> (i % 4 * 8)) & 255) != 0;
            thread_entries += (packed_counts[i / 4] >> (i % 4 * 8)) & 255;
        }

        // 2. Scan both counts at once, in the halves of one word, and compact the rows.
        u64 totals;
        const u64 before = block_exclusive_sum(u64(thread_entries) << 32 | thread_rows, totals);
        u32 next = u32(before);
        u32 entry_end = entries + (before >> 32);
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) {
            const u32 count = (packed_counts[i / 4] >> (i % 4 * 8)) & 255;
            if (count) {
                entry_end += count;
                entry_ends[next] = entry_end;
                chunk_rows[next++] = thread_start + i;
            }
        }
        __syncthreads();

        // 3. Append the rows to the union, and write their cursors and their buckets' sizes.
        const int added = int(totals);
        const auto entries_before = [&](int position) {
            if (position > length) return entry_ends[position - length - 1];
            // The only earlier position that is ever asked for starts the unfinished bucket.
            return position == length ? entries : open_bucket_start;
        };
        for (int i = threadIdx.x; i < added; i += THREADS) {
            const int position = length + i;
            const int bucket = position / BUCKET_WIDTH;
            const int sorted_row = chunk_start + chunk_rows[i];
            const u32 bucket_start = entries_before(bucket * BUCKET_WIDTH);
            union_indices[position] = token_order[sorted_row];
            const u64 slot =
                u64(bucket) * (GROUP * BUCKET_WIDTH) + (entries_before(position) - bucket_start);
            cursors[sorted_row] = slot * BUCKET_WIDTH + position % BUCKET_WIDTH;
            if (position % BUCKET_WIDTH == BUCKET_WIDTH - 1 || i == added - 1)
                bucket_sizes[bucket] = entry_ends[i] - bucket_start;
        }
        open_bucket_start = entries_before((length + added) / BUCKET_WIDTH * BUCKET_WIDTH);
        length += added;
        entries += totals >> 32;
    }
    pad_union(union_indices, length);
    if (threadIdx.x == 0) union_lengths[group] = length;
}
