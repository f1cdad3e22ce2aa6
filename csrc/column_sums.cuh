// How a warp of spmspv.cu fetches strips of columns, and adds them to sums that it has to itself.
#pragma once
#include "rlc_csc.cuh"

constexpr u32 ROUND = 32 * UNITS;
constexpr int STAGE_BYTES = 16 * ROUND + (PACKED ? 4 * ROUND + 16 : 0);

// As much of a column's strip as a warp takes at once.
struct Round {
    u32 start, units;
    float x;
    bool first;
};

// A lane's stretch of a round. Its last units may be garbage.
struct Piece {
    uint4 values[UNITS];
    u32 runs[UNITS];
};

// A warp's room in shared memory for DEPTH rounds.
struct Ring {
    const uint4* values;
    const u32* runs;
    u8* stages;
    u32 to[UNITS], from[UNITS];

    // So that lanes read their stretches without meeting in a bank.
    INLINE static u32 turned(u32 unit) { return UNITS % 2 ? unit : unit ^ unit >> 3 & UNITS - 1; }

    INLINE Ring(const uint4* all_values, const u32* all_runs, u8* own)
        : values(held(all_values + lane())), runs(held(all_runs + 4 * lane())), stages(own) {
#pragma unroll
        for (int i = 0; i < UNITS; ++i)
            to[i] = held(shared_address(own) + 16 * turned(32 * i + lane())), from[i] = held(16 * turned(UNITS * lane() + i));
    }

    INLINE void fetch(int slot, Round round) const {
#pragma unroll
        for (int i = 0; i < UNITS; ++i)
            if (32 * i + lane() < round.units) stream_chunk(to[i] + slot * STAGE_BYTES, values + round.start + 32 * i);
        // Runs are copied from a multiple of 16 bytes on.
#pragma unroll
        for (int first = 0; PACKED && first <= ROUND; first += 128)
            if (round.units && first + 4 * lane() < round.units + round.start % 4)
                stream_chunk(shared_address(stages) + slot * STAGE_BYTES + 16 * (ROUND + lane()) + 4 * first, runs + (round.start & ~3u) + first);
        commit_chunks();
    }

    INLINE Piece take(int slot, Round round) const {
        const u8* const stage = stages + slot * STAGE_BYTES;
        Piece piece;
        await_batches<DEPTH - 1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < UNITS; ++i) {
            piece.runs[i] = PACKED ? ((const u32*)(stage + 16 * ROUND))[round.start % 4 + UNITS * lane() + i] : 0;
            piece.values[i] = *(const uint4*)(stage + from[i]);
        }
        __syncwarp();
        return piece;
    }
};

// A lane's stretch covers some 32 rows or more. So that lanes seldom meet in a bank, the sum of a row lies at the row's
// 10 bits turned around by five.
INLINE int row_at(int place) { return place % 32 * 32 + place / 32; }

#if PACKED
// No two entries of a round have the same row, so the lanes do not race.
struct Sums {
    u8* place;
    u32 reached = 0;  // the row of this lane's last entry

    INLINE explicit Sums(float* own) : place((u8*)own) {
#pragma unroll
        for (int at = 0; at < STRIP / 4; at += 32) ((float4*)own)[at + lane()] = float4{};
    }

    INLINE void add(const Piece& piece, Round round) {
        Steps steps[UNITS];
        u32 own = 0;
#pragma unroll
        for (int i = 0; i < UNITS; ++i) steps[i] = Steps::of(piece.runs[i]), own = steps[i].added_to(own);
        const u32 last_row = __ballot_sync(WHOLE_WARP, !round.first) ? __shfl_sync(WHOLE_WARP, reached, 31) : ~0u;
        reached = last_row + running_sum(own);
        u32 cursor = (reached - own) * 8;  // which gives each five bits of a row a byte of their own
#pragma unroll
        for (int i = 0; i < UNITS; ++i) {
            u32 rows[UNIT];
            float old[UNIT];
            steps[i].walk<8>(cursor, rows);
            const auto sum = [&](int at) { return (float*)(place + __dp4a(rows[at], 4u << 8 | 16, 0u)); };
            if (UNITS * lane() + i < round.units) {
#pragma unroll
                for (int at = 0; at < UNIT; ++at) old[at] = *sum(at);
#pragma unroll
                for (int at = 0; at < UNIT; ++at) *sum(at) = old[at] + round.x * wide_entry(piece.values[i], at);
            }
        }
    }
    INLINE void finish() {}
};
#else
// A round is a whole strip, so each lane keeps its own rows in registers.
struct Sums {
    float *place, sums[UNITS * UNIT] = {};

    INLINE explicit Sums(float* own) : place(own) {}
    INLINE void add(const Piece& piece, Round round) {
#pragma unroll
        for (int at = 0; at < UNITS * UNIT; ++at) sums[at] += round.x * wide_entry(piece.values[at / UNIT], at % UNIT);
    }
    INLINE void finish() {
#pragma unroll
        for (int at = 0; at < UNITS * UNIT; ++at) place[32 * at + lane()] = sums[at];
    }
};
#endif
