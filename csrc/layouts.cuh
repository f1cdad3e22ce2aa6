// The terms and data layouts that the sparse FFN's kernels share. kernels/ffn/hopper_indices.py
// allocates the arrays.
//
// The FFN is y = (g ⊙ u) downᵀ, where g = relu(x gateᵀ), u = x upᵀ and h = g ⊙ u. A neuron *fires*
// on a token where g is not zero.
//
//   sorted row     A token's position after orders.cu has sorted the tokens.
//   sorted neuron  A neuron's position after orders.cu has sorted the neurons.
//   token tile     128 consecutive sorted rows.
//   neuron group   64 consecutive sorted neurons. Where either is meant, it too is called a tile.
//   union          The indices that a tile's GEMMs gather. For a token tile they are the neurons
//                  that any of its tokens fired, and for a neuron group they are the tokens on
//                  which any of its neurons fired.
//   capacity       The length of the longest possible union, rounded up to a multiple of 128.
//   bucket         The list of a tile's non-zeros in 64 consecutive positions of its union. Buckets
//                  are numbered through all tiles, with capacity / 64 numbers for each tile.
//   entry          One non-zero in a bucket. Its low 16 bits are its coordinate, row × 64 + column,
//                  and one to three 16-bit values follow.
//
//                      union:  3  17  40 ...  911 | 930 ... 2047 | 2051 ... 0 0
//     the tile's rows        |  .   a   .      .  |  .        c  |   .          |
//                            |  b   .   .      .  |  d        .  |   e          |
//                               bucket 0: a, b     bucket 1: c, d  bucket 2: e
//
// A bucket has room for all its coordinates, so it cannot overflow. Its entries come in any order.
#pragma once
#include "hopper.cuh"

constexpr int TILE = 128;             // tokens in a token tile, and neurons in a TwELL tile
constexpr int GROUP = 64;             // neurons in a neuron group
constexpr int BUCKET_WIDTH = 64;      // positions of a union that share a bucket
constexpr int THREADS_PER_TOKEN = 8;  // threads that read one token's TwELL tiles side by side

INLINE int ceil_div(int size, int divisor) { return (size + divisor - 1) / divisor; }

// The gate's activations in TwELL, which packs a token's non-zeros separately in each TwELL tile of
// 128 neurons. The number of those tiles is padded to a multiple of THREADS_PER_TOKEN.
//
//   words   [tokens, 32, tiles, 4]   A word is neuron << 16 | value.
//   counts  [tokens, tiles]          How many slots of each tile are used.
//
// Slot s of a tile is words[token, s / 4, tile, s % 4]. Most tiles use only a few slots, so this
// puts the first four slots of all a token's tiles next to each other.
struct Twell {
    u32* words;
    u8* counts;
    int tiles;

    INLINE Twell(u32* words, u8* counts, int neurons)
        : words(words),
          counts(counts),
          tiles(ceil_div(neurons, TILE * THREADS_PER_TOKEN) * THREADS_PER_TOKEN) {}

    INLINE u8& count(int token, int tile) const { return counts[i64(token) * tiles + tile]; }
    INLINE u32* first_slot(int token, int tile) const {
        return words + i64(token) * tiles * TILE + 4 * tile;
    }
    // Returns the distance in words from a tile's first slot to `slot`.
    INLINE u32 slot_offset(u32 slot) const { return (slot & ~3) * tiles + (slot & 3); }
};

// One to four consecutive buckets of one token tile, which are one job for union_sample.cu.
struct BucketSpan {
    int code;

    INLINE static BucketSpan of(int first, int count) { return {first << 2 | (count - 1)}; }
    INLINE int first() const { return code >> 2; }
    INLINE int count() const { return (code & 3) + 1; }
};

// There are two lists of spans. The second covers only the token tiles whose entries did not fit in
// the buffer saved for backward, so that backward must recompute their g and u.
enum SpanList { ALL_TILES, RECOMPUTED_TILES };

// The counters of one call of the FFN. orders.cu zeroes them.
struct FfnCounters {
    double l1;           // Σ|h|
    u64 saved_entries;   // the entries that tiles have asked to save, whether or not they fit
    int span_counts[2];  // the length of each SpanList
    u32 jobs_taken;      // the work queue of union_sample.cu, which is zero again after a launch
};
