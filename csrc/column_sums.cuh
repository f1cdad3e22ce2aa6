// The inner loop of spmspv.cu: one warp's cp.async pipeline for strips of columns, and its fp32
// accumulators for the strip's 1024 rows. spmspv.cu lists the defines.
//
// A warp takes a column's strip in *chunks* of up to 32 × UNITS_PER_LANE units. The lanes copy a
// chunk interleaved, so that the loads coalesce, but each decodes consecutive units. With two units
// per lane:
//
//     unit          0  1  2  3  4  5  ...  31 32 33 ...
//     copied by     0  1  2  3  4  5  ...  31  0  1 ...
//     decoded by    0  0  1  1  2  2  ...  15 16 16 ...
#pragma once
#include "rlc_csc.cuh"

constexpr u32 CHUNK_UNITS = 32 * UNITS_PER_LANE;
// A stage holds a chunk's values, and then its runs, with 16 bytes to spare for their alignment.
constexpr int STAGE_BYTES = 16 * CHUNK_UNITS + (PACKED ? 4 * CHUNK_UNITS + 16 : 0);

// Consecutive units of one column's strip.
struct ColumnChunk {
    u32 start;
    u32 units;
    float x;  // the column's input
    bool starts_strip;
};

// The units of a chunk that one lane decodes. Those past the chunk's end are garbage.
struct LaneUnits {
    uint4 values[UNITS_PER_LANE];
    u32 runs[UNITS_PER_LANE];
};

// One warp's STAGES stages in shared memory, each of which holds one chunk.
struct ChunkPipeline {
    const uint4* values;
    const u32* runs;
    u8* stages;
    u32 write_addresses[UNITS_PER_LANE];  // of the units that this lane copies, in stage 0
    u32 read_offsets[UNITS_PER_LANE];     // of the units that this lane decodes, within a stage

    // Returns a unit's index in its stage. The XOR lets the lanes read their consecutive units
    // without bank conflicts, which an odd stride avoids by itself.
    INLINE static u32 swizzle_unit(u32 unit) {
        return UNITS_PER_LANE % 2 ? unit : unit ^ ((unit >> 3) & (UNITS_PER_LANE - 1));
    }

    INLINE ChunkPipeline(const uint4* all_values, const u32* all_runs, u8* smem)
        : values(keep_in_register(all_values + lane_id())),
          runs(keep_in_register(all_runs + 4 * lane_id())),
          stages(smem) {
#pragma unroll
        for (int i = 0; i < UNITS_PER_LANE; ++i) {
            write_addresses[i] =
                keep_in_register(smem_address(smem) + 16 * swizzle_unit(32 * i + lane_id()));
            read_offsets[i] = keep_in_register(16 * swizzle_unit(UNITS_PER_LANE * lane_id() + i));
        }
    }

    // Starts to copy a chunk into a stage, as one cp.async group. The chunk may be empty.
    INLINE void load(int stage, ColumnChunk chunk) const {
#pragma unroll
        for (int i = 0; i < UNITS_PER_LANE; ++i) {
            if (32 * i + lane_id() < chunk.units) {
                cp_async_streaming(
                    write_addresses[i] + stage * STAGE_BYTES, values + chunk.start + 32 * i);
            }
        }
        // A copy holds the runs of four units, and must start at a multiple of 16 bytes. So up to
        // three units before the chunk come along.
#pragma unroll
        for (int first = 0; PACKED && first <= CHUNK_UNITS; first += 128) {
            if (chunk.units && first + 4 * lane_id() < chunk.units + chunk.start % 4) {
                const u32 dst = smem_address(stages) + stage * STAGE_BYTES +
                                16 * (CHUNK_UNITS + lane_id()) + 4 * first;
                cp_async_streaming(dst, runs + (chunk.start & ~3u) + first);
            }
        }
        cp_async_commit();
    }

    // Waits for the oldest chunk, and returns this lane's units of it. The stage is then free.
    INLINE LaneUnits read(int stage, ColumnChunk chunk) const {
        const u8* const smem = stages + stage * STAGE_BYTES;
        const u32* const stage_runs = (const u32*)(smem + 16 * CHUNK_UNITS);
        LaneUnits units;
        cp_async_wait<STAGES - 1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < UNITS_PER_LANE; ++i) {
            units.runs[i] =
                PACKED ? stage_runs[chunk.start % 4 + UNITS_PER_LANE * lane_id() + i] : 0;
            units.values[i] = *(const uint4*)(smem + read_offsets[i]);
        }
        __syncwarp();
        return units;
    }
};

// A warp's 1024 sums lie in shared memory as a transposed 32 × 32 matrix, so each 32 consecutive
// rows share a bank. A lane's units cover about 32 rows or more, so lanes seldom conflict. This
// returns the row whose sum lies at `index`.
INLINE int row_of_sum(int index) { return index % 32 * 32 + index / 32; }

#if PACKED
// A warp's sums for RLC-CSC columns, in shared memory. No two entries of a chunk have the same row,
// so the lanes do not race, and need no atomics.
struct StripAccumulator {
    u8* sums;
    u32 last_row = 0;  // the row of this lane's last entry

    INLINE explicit StripAccumulator(float* smem) : sums((u8*)smem) {
#pragma unroll
        for (int i = 0; i < STRIP / 4; i += 32) ((float4*)smem)[i + lane_id()] = float4{};
    }

    // Adds chunk.x times each entry to the sum of its row. The whole warp must call it.
    INLINE void add(const LaneUnits& units, ColumnChunk chunk) {
        // 1. Find the row before this lane's first entry. A strip starts from row -1, and a later
        //    chunk from where lane 31 ended.
        RowDeltas deltas[UNITS_PER_LANE];
        u32 lane_rows = 0;
#pragma unroll
        for (int i = 0; i < UNITS_PER_LANE; ++i) {
            deltas[i] = RowDeltas::from_runs(units.runs[i]);
            lane_rows = deltas[i].sum(lane_rows);
        }
        const bool continues_strip = __ballot_sync(ALL_LANES, !chunk.starts_strip);
        const u32 previous_row = continues_strip ? __shfl_sync(ALL_LANES, last_row, 31) : ~0u;
        last_row = previous_row + warp_inclusive_sum(lane_rows);

        // 2. Walk through the entries. The cursor is 8 × row, which puts 8 × (row % 32) in its
        //    first byte and row / 32 in its second, so one dp4a gives the transposed byte offset.
        u32 cursor = (last_row - lane_rows) * 8;
#pragma unroll
        for (int i = 0; i < UNITS_PER_LANE; ++i) {
            u32 cursors[UNIT];
            float old_sums[UNIT];
            deltas[i].walk<8>(cursor, cursors);
            const auto sum_of = [&](int entry) {
                return (float*)(sums + __dp4a(cursors[entry], 4u << 8 | 16, 0u));
            };
            if (UNITS_PER_LANE * lane_id() + i < chunk.units) {
#pragma unroll
                for (int j = 0; j < UNIT; ++j) old_sums[j] = *sum_of(j);
#pragma unroll
                for (int j = 0; j < UNIT; ++j)
                    *sum_of(j) = old_sums[j] + chunk.x * unit_value_as_float(units.values[i], j);
            }
        }
    }

    // The sums are in shared memory already.
    INLINE void write_to_smem() {}
};
#else
// A warp's sums for dense columns. A chunk is then a whole strip, so each lane always has the same
// 32 rows, and keeps their sums in registers.
struct StripAccumulator {
    float* smem;
    float sums[UNITS_PER_LANE * UNIT] = {};

    INLINE explicit StripAccumulator(float* smem) : smem(smem) {}

    INLINE void add(const LaneUnits& units, ColumnChunk chunk) {
#pragma unroll
        for (int i = 0; i < UNITS_PER_LANE * UNIT; ++i)
            sums[i] += chunk.x * unit_value_as_float(units.values[i / UNIT], i % UNIT);
    }

    INLINE void write_to_smem() {
#pragma unroll
        for (int i = 0; i < UNITS_PER_LANE * UNIT; ++i) smem[32 * i + lane_id()] = sums[i];
    }
};
#endif
