// Sorts the tokens and the neurons so that neighbours fire alike, which makes their unions small.
// The order affects only the speed: any order gives exact results.
//
//   order_keys    g as a `Twell`, firing [neurons]   -->   what the two sorts go by
//   order_parts   those keys                         -->   token_order, neuron_order
//
// A sort key has 14 bits: a coarse class of firing rates, and then 10 bits of an index.
//
// A token's key names the rarest of the common neurons that it fired, where a common neuron fires
// at least once per 128 tokens. The same word in a similar context tends to get the same key. Busy
// tokens, with over 1.5 times the mean number of non-zeros, have more in common with their
// neighbours in the text. They all get the key 0, and so keep the order of the text.
//
// A neuron's key is roughly how often it fired, and then the tile of the text in which it fired
// most. In both orders the tiles with the longest unions come first.
#include "blocks.cuh"

constexpr int KEYS = 1 << 14;
constexpr u32 LAST_KEY = KEYS - 1;
constexpr int INDEX_BITS = 10;
constexpr u32 INDEX_MASK = (1 << INDEX_BITS) - 1;
// Each window of this many tokens or neurons is sorted separately, so that the time grows only
// linearly with the tokens.
constexpr int WINDOW = 16384;

// Returns the key that a neuron offers to the tokens that fired it. A token takes the lowest.
INLINE u32 offered_token_key(int neuron, int firing, int tokens) {
    const float firings_per_tile = float(firing) * TILE / tokens;
    if (firings_per_tile < 1) return LAST_KEY;
    // The float's exponent and its first mantissa bit give two classes per doubling of the rate.
    const u32 rate_class = (__float_as_uint(firings_per_tile) - __float_as_uint(1)) >> 22;
    return (rate_class << INDEX_BITS | (neuron & INDEX_MASK)) + 1;
}

// Returns a neuron's own key, with one class per quadrupling of its firing count.
INLINE u32 neuron_key(int firing, u32 peak) {
    const int rarity_class = max(__clz(firing) - 2, 0) / 2;
    return rarity_class << INDEX_BITS | (peak & INDEX_MASK);
}

// Computes the tokens' keys and the neurons' peaks. A block takes 128 consecutive tokens of the
// text. Dynamic shared memory has 12 bytes for every four neurons, rounded up.
extern "C" __global__ void __launch_bounds__(THREADS) order_keys_hopper(
    u32* words,             // `Twell::words`
    u8* counts,             // `Twell::counts`
    const int* firing,      // [neurons]
    u16* token_keys,        // out: [tokens]
    u32* peaks,             // [neurons]: zeros, or null if the neurons will not be sorted. Each
                            // becomes the maximum over the blocks of firings << 10 | block % 1024.
    FfnCounters* counters,  // out: zeroed for the kernels that follow
    int tokens,
    int neurons) {
    u32* block_firing = (u32*)dynamic_smem();  // one byte per neuron, four to a word
    u16* offered_keys = (u16*)(block_firing + ceil_div(neurons, 4));

    // 1. Tabulate the key that each neuron offers, and count the firings of all tokens.
    u64 thread_firing = 0;
    u64 total_firing;
    for (int neuron = threadIdx.x; neuron < neurons; neuron += THREADS) {
        offered_keys[neuron] = offered_token_key(neuron, firing[neuron], tokens);
        thread_firing += firing[neuron];
        if (neuron % 4 == 0) block_firing[neuron / 4] = 0;
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) *counters = {};
    block_exclusive_sum(thread_firing, total_firing);  // which also synchronizes the block

    // 2. Find each token's lowest key and its number of non-zeros.
    const int token = blockIdx.x * TILE + threadIdx.x / THREADS_PER_TOKEN;
    u32 key = LAST_KEY;
    u32 nonzeros = 0;
    if (token < tokens) {
        for_each_word(Twell(words, counts, neurons), token, neurons, [&](u32 word) {
            key = min(key, u32(offered_keys[word >> 16]));
            ++nonzeros;
            // This adds 1 to the byte neuron % 4 of the word neuron / 4.
            if (peaks) atomicAdd(block_firing + (word >> 18), 1 << ((word >> 13) & 24));
        });
    }
#pragma unroll
    for (int distance = 1; distance < THREADS_PER_TOKEN; distance *= 2) {
        key = min(key, __shfl_xor_sync(ALL_LANES, key, distance));
        nonzeros += __shfl_xor_sync(ALL_LANES, nonzeros, distance);
    }
    if (token < tokens && threadIdx.x % THREADS_PER_TOKEN == 0) {
        const bool busy = 2ull * nonzeros * tokens > 3 * total_firing;
        token_keys[token] = busy ? 0 : key;
    }

    // 3. Make this block the peak of each neuron that fired more often here than elsewhere.
    if (!peaks) return;
    __syncthreads();
    for (int neuron = threadIdx.x; neuron < neurons; neuron += THREADS) {
        const u32 firings = (block_firing[neuron / 4] >> (neuron % 4 * 8)) & 255;
        if (firings) atomicMax(peaks + neuron, firings << INDEX_BITS | (blockIdx.x & INDEX_MASK));
    }
}

// A thread of `order_parts` takes this many of a window's items, and as many bins of the histogram.
constexpr int PER_THREAD = WINDOW / THREADS;
static_assert(KEYS == WINDOW);

// The positions [start, end) of the sorted window, which hold all the items with one key.
struct KeyRange {
    int key;
    int start;
    int end;
};

// A stable counting sort of each window, in which no block waits for another. Every block builds
// the histogram of its whole window, but writes only its own part of the result: one token tile,
// or, for the blocks after those, one neuron group. An *item* is a token or a neuron accordingly.
//
//     the sorted window   | . . | low key   | keys between | high key    | . . |
//     this block's part               |------------------------|
//
// Dynamic shared memory has 6 bytes per item of a window.
extern "C" __global__ void __launch_bounds__(THREADS, 2) order_parts_hopper(
    const u16* token_keys,  // [tokens]
    const int* firing,      // [neurons]
    const u32* peaks,       // [neurons]
    int* token_order,       // out: [tokens], the token in each sorted row
    int* neuron_order,      // out: [neurons], the neuron at each sorted position
    u16* sorted_neurons,    // out: [neurons], the inverse of `neuron_order`
    int tokens,
    int neurons) {
    __shared__ KeyRange low, high;  // which contain the part's first and last position
    u32* histogram = (u32*)dynamic_smem();
    u16* item_keys = (u16*)(histogram + KEYS);

    // A block that sorts tokens has a negative `group`.
    const int group = int(blockIdx.x) - ceil_div(tokens, TILE);
    const int first_position = group < 0 ? blockIdx.x * TILE : group * GROUP;
    const int window_start = first_position / WINDOW * WINDOW;
    const int window_size = min((group < 0 ? tokens : neurons) - window_start, WINDOW);
    const int part_start = first_position - window_start;
    const int part_end = min(part_start + (group < 0 ? TILE : GROUP), window_size);
    const int thread_start = threadIdx.x * PER_THREAD;

    // 1. Load the window's keys, and build their histogram. Items past the end get the key KEYS.
    for (int i = threadIdx.x; i < KEYS / 4; i += THREADS) ((uint4*)histogram)[i] = {};
    u32 loaded_keys[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        const int item = window_start + i * THREADS + threadIdx.x;
        loaded_keys[i] = item >= window_start + window_size ? KEYS
                         : group < 0                        ? token_keys[item]
                                                            : neuron_key(firing[item], peaks[item]);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        const u16 key = loaded_keys[i];
        item_keys[i * THREADS + threadIdx.x] = key;
        if (key < KEYS) atomicAdd(histogram + loaded_keys[i], 1);
    }
    __syncthreads();

    // 2. Scan the histogram to find the low and the high key. The lanes read their bins in rotated
    //    orders, which avoids bank conflicts.
    int bin_sum = 0;
    int total_items;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
        bin_sum += histogram[thread_start + (i + threadIdx.x / 2) % PER_THREAD];
    KeyRange range{thread_start, block_exclusive_sum(bin_sum, total_items)};
    const int bins_end = range.start + bin_sum;
    while (range.start < min(part_end, bins_end) && part_start < bins_end) {
        range.end = range.start + histogram[range.key];
        if (range.start <= part_start && part_start < range.end) low = range;
        if (part_end <= range.end) high = range;
        ++range.key;
        range.start = range.end;
    }
    __syncthreads();

    // 3. Count this thread's items in three 16-bit fields of one word: those with the low key, all
    //    those between, and those with the high key. The ones between all belong to this part, so
    //    they need no order among themselves.
    const int low_key = low.key;
    const int high_key = high.key;
    const auto field_shift = [&](int key) {
        if (key == low_key) return 0;
        return key < high_key ? 16 : 32;
    };
    alignas(16) u32 key_pairs[PER_THREAD / 2];
    u32 candidates = 0;  // one bit per item
    for (int i = 0; i < PER_THREAD / 8; ++i)
        ((uint4*)key_pairs)[i] = ((const uint4*)(item_keys + thread_start))[i];
    u64 field_counts = 0;
    u64 field_totals;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        const int key = u16(key_pairs[i / 2] >> (i % 2 * 16));
        if (low_key <= key && key <= high_key) {
            candidates |= 1 << i;
            field_counts += 1ull << field_shift(key);
        }
    }

    // 4. One prefix sum gives the thread's next position in all three fields. Write the items whose
    //    positions fall in this block's part.
    u64 next_positions = block_exclusive_sum(field_counts, field_totals);
    next_positions += low.start | u64(low.end) << 16 | u64(high.start) << 32;
    for (int item = thread_start; candidates; ++item, candidates >>= 1) {
        if (candidates % 2 == 0) continue;
        const int shift = field_shift(item_keys[item]);
        const int position = u16(next_positions >> shift);
        next_positions += 1ull << shift;
        if (position < part_start || position >= part_end) continue;
        (group < 0 ? token_order : neuron_order)[window_start + position] = window_start + item;
        if (group >= 0) sorted_neurons[window_start + item] = window_start + position;
    }
}
