// How a warp fetches one tile of formats.ThreeLayer, and turns it into two 2:4 matrices in shared memory.
#pragma once
#include "sparse_cores.cuh"
#include "warps.cuh"

constexpr int SIDE = 64;
constexpr int MATRIX_BYTES = SIDE * SIDE;
constexpr int SWEEP = 32 * 16;  // bytes that a warp copies at once

// A tile in shared memory: its values, and then a sweep of each of these. A longer residual is read where it lies.
constexpr int POSITIONS = MATRIX_BYTES, DISTANCES = POSITIONS + SWEEP, RESIDUAL = DISTANCES + SWEEP;
constexpr int TILE_BYTES = RESIDUAL + SWEEP;

constexpr u32 SURPLUS_POSITIONS = 0xeeeeeeee;  // columns 2 and 3 of every group

struct ThreeLayer {
    const uint4 *values, *positions, *distances, *residual;
    const uint2* starts;
};

INLINE void prefetch_tile(const ThreeLayer& weight, int tile) {
    prefetch(weight.starts + (tile & ~1), 16);
    prefetch(weight.values + i64(tile) * (MATRIX_BYTES / 16), MATRIX_BYTES);
    prefetch(weight.positions + i64(tile) * 32, SWEEP);
}

INLINE void fetch_two_of_four(u8* to, const ThreeLayer& weight, int tile) {
    const u32 own = shared_address(to) + 16 * lane();
    const uint4* values = weight.values + i64(tile) * (MATRIX_BYTES / 16) + lane();
#pragma unroll
    for (int i = 0; i < MATRIX_BYTES / SWEEP; ++i) copy_chunk(own + i * SWEEP, values + 32 * i, true);
    copy_chunk(own + POSITIONS, weight.positions + i64(tile) * 32 + lane(), true);
}

INLINE void fetch_runs(u8* to, const ThreeLayer& weight, uint2 start, uint2 end) {
    const u32 own = shared_address(to) + 16 * lane(), moves = start.x + lane(), listed = start.y + lane();
    copy_chunk(own + DISTANCES, moves < end.x ? weight.distances + moves : weight.values, moves < end.x);
    copy_chunk(own + RESIDUAL, listed < end.y ? weight.residual + listed : weight.values, listed < end.y);
}

INLINE void clear(u8* matrix) {
#pragma unroll
    for (int i = 0; i < MATRIX_BYTES / SWEEP; ++i) ((uint4*)matrix)[32 * i + lane()] = uint4{};
}

// Distances count slots bank by bank, so that lanes far apart in the run seldom meet. Memory holds them register by
// register, so a slot's address is its 11 bits turned around by five. A cursor holds them twice, side by side.
struct Cursor {
    static constexpr u32 TWICE = 1 << 11 | 1;
    u32 twice;

    INLINE explicit Cursor(u32 passed) : twice((passed - 1) * TWICE) {}
    template <int BYTE> INLINE u32 advance(u32 distances) {
        twice = dot_halves<BYTE / 2>(TWICE << BYTE % 2 * 16, distances, twice);
        return twice >> 4 & 0xffe;
    }
    INLINE void advance(u32 distances, u32* offsets) {
        offsets[0] = advance<0>(distances), offsets[1] = advance<1>(distances);
        offsets[2] = advance<2>(distances), offsets[3] = advance<3>(distances);
    }
};

// Each lane decodes WORDS words of the run, from the sum of all earlier lanes' distances.
template <int WORDS> INLINE void move_filled(u8* tile, u8* surplus, const u32 (&words)[WORDS]) {
    constexpr u32 ONES = 0x01010101;
    u32 low[WORDS], high[WORDS], lows = 0, highs = 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) lows += low[i] = words[i] & 15 * ONES, highs += high[i] = words[i] >> 4 & 15 * ONES;
    const u32 own = lows * ONES >> 24 | highs * ONES >> 24 << 16, sums = running_sum(own);
    Cursor holding((sums - own) & 0xffff), belonging((sums - own) >> 16);
    u32 sources[4 * WORDS], targets[4 * WORDS];
    u16 values[4 * WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) holding.advance(low[i], sources + 4 * i), belonging.advance(high[i], targets + 4 * i);
#pragma unroll
    for (int at = 0; at < 4 * WORDS; ++at) values[at] = *(const u16*)(tile + sources[at]);
    __syncwarp();
#pragma unroll
    for (int at = 0; at < 4 * WORDS; ++at) {
        const u32 neither_is_zero = (low[at / 4] + 127 * ONES) & (high[at / 4] + 127 * ONES);
        if (neither_is_zero & 128u << at % 4 * 8) *(u16*)(tile + sources[at]) = 0, *(u16*)(surplus + targets[at]) = values[at];
    }
}

// A shorter run is spread over the lanes more thinly. Only its padding has bytes of zero.
INLINE void move_filled(u8* tile, u8* surplus) {
    const u32* const run = (const u32*)(tile + DISTANCES);
    const uint4 four = ((const uint4*)run)[lane()];
    const uint2 two = ((const uint2*)run)[lane()];
    const u32 used = __ballot_sync(WHOLE_WARP, four.x);
    if (used >> 24) move_filled<4>(tile, surplus, {four.x, four.y, four.z, four.w});
    else if (used >> 16) move_filled<3>(tile, surplus, {run[3 * lane()], run[3 * lane() + 1], run[3 * lane() + 2]});
    else if (used) move_filled<2>(tile, surplus, {two.x, two.y});
}

INLINE void place_listed(uint4 records, u8* surplus) {
    const u32 words[] = {records.x, records.y, records.z, records.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (words[i]) *(u16*)(surplus + (words[i] >> 15 & 0xffe)) = words[i];
}

// Leaves only what was kept in `tile`, and puts all else into `surplus`, which must be clear.
INLINE void separate(u8* tile, u8* surplus, const ThreeLayer& weight, int index) {
    const uint4 records = ((const uint4*)(tile + RESIDUAL))[lane()];
    move_filled(tile, surplus);
    place_listed(records, surplus);
    if (__shfl_sync(WHOLE_WARP, records.w, 31)) {
        const u32 end = weight.starts[index + 1].y;
        for (u32 at = weight.starts[index].y + 32 + lane(); at < end; at += 32) place_listed(weight.residual[at], surplus);
    }
    __syncwarp();
}
