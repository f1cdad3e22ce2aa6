// SpMSpV for decoding: y = x weightᵀ + bias, which reads only the columns of the weight whose |x|
// is above a threshold. The weight is in RLC-CSC (see rlc_csc.cuh), or dense and column-major.
//
//   x [tokens, columns], weight [rows, columns]   -->   y [tokens, rows]
//
// A job is one strip of 1024 rows for one token. Every job gets the same number of warps,
// regardless of where the blocks begin and end, and those warps split its columns (split-K):
//
//     warp's block   | 0 0 0 0 | 1 1 1 1 | 2 2 2 2 |
//     warp's job     | a a a a | a a b b | b b b b |
//
// Each warp tests its own range of columns against the threshold. The warps that share both a block
// and a job form a *team*. They pool the columns that pass in one list, and split that list evenly.
// Each warp adds its columns to fp32 sums of its own (see column_sums.cuh).
//
// A block writes one partial sum for each of its jobs, into the slot block + job. `add_slots` then
// adds up a job's slots in a fixed order, so the result is deterministic. Both kernels use PDL.
//
// Defines:
//   PACKED           1 for RLC-CSC, and 0 for a dense weight.
//   WARPS            Warps in a block.
//   UNITS_PER_LANE   The units that a lane decodes of each chunk. It must be 4 for a dense weight.
//   STAGES           The chunks that a warp has in flight.
#include "column_sums.cuh"
#include "slot_sums.cuh"

// A warp tests this many columns in one round.
constexpr int COLUMNS_PER_LANE = 4;
constexpr int COLUMNS_PER_ROUND = 32 * COLUMNS_PER_LANE;

// Dynamic shared memory holds the warps' sums, then the teams' lists, and then the warps' stages.
constexpr int LISTS_OFFSET = WARPS * STRIP * 4;
constexpr int STAGES_OFFSET = LISTS_OFFSET + WARPS * COLUMNS_PER_ROUND * 8;

// The job's strip of one column, together with the column's input.
struct ColumnStrip {
    u32 start;        // its first unit
    u32 units_and_x;  // units << 16 | x
};

// Adds the columns list[next], list[next + stride], ... before list[end] to the warp's sums.
INLINE void accumulate_columns(StripAccumulator& acc, const ChunkPipeline& pipe,
                               const ColumnStrip* list, u32 next, u32 end, u32 stride) {
    ColumnChunk remainder = {};  // the part of the current column that is still to be loaded
    ColumnChunk in_flight[STAGES];

    // Loads the next chunk into a stage. After the last column, the chunks are empty.
    const auto load_next = [&](int stage) {
        remainder.starts_strip = !remainder.units;
        if (remainder.starts_strip && next < end) {
            const ColumnStrip column = list[next];
            remainder = {
                column.start, column.units_and_x >> 16, to_float(column.units_and_x), true};
            next += stride;
        }
        in_flight[stage] = {
            remainder.start, min(remainder.units, CHUNK_UNITS), remainder.x,
            remainder.starts_strip};
        pipe.load(stage, in_flight[stage]);
        remainder.start += CHUNK_UNITS;
        remainder.units -= in_flight[stage].units;
    };

#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) load_next(stage);
#pragma unroll 1
    while (true) {
#pragma unroll
        for (int stage = 0; stage < STAGES; ++stage) {
            const ColumnChunk chunk = in_flight[stage];
            // All lanes have the same chunk, and the vote tells the compiler so.
            if (!__ballot_sync(ALL_LANES, chunk.units)) return;
            const LaneUnits units = pipe.read(stage, chunk);
            load_next(stage);
            acc.add(units, chunk);
        }
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) spmspv_hopper(
    const u16* x,          // [tokens, columns]
    const uint4* values,   // RLC-CSC's values, or the dense weight as [columns, column_units]
    const u32* runs,       // only for RLC-CSC
    const u32* starts,     // only for RLC-CSC
    float4* partial_sums,  // out: [slots, 1024], each in the order of `row_of_sum`
    u64* input_counts,     // [2], or null. The kernel adds the inputs that pass, and all inputs.
    u32 threshold_bits,    // the bits of the largest |x| that counts as zero
    u32 tokens,
    u32 column_units,      // the rows / 8, rounded up
    u32 columns,
    u32 warps_per_job,     // at most `columns`
    u32 range_stride) {    // coprime to `warps_per_job`
    __shared__ u32 warp_counts[WARPS];

    // 1. Find this warp's job and its team. The last block may have warps past the last job.
    const u32 warp = uniform_warp_id();
    const u32 strips = (column_units + STRIP_UNITS - 1) / STRIP_UNITS;
    const u32 jobs = tokens * strips;
    const u32 warps_before = blockIdx.x * WARPS;
    const u32 job = (warps_before + warp) / warps_per_job;
    const u32 strip = job % strips;
    // Returns the first warp of this block that has the given job or a later one.
    const auto first_warp_of = [&](u32 some_job) {
        return min(max(some_job * warps_per_job, warps_before) - warps_before, u32(WARPS));
    };
    const u32 team_start = first_warp_of(job);
    const u32 team_end = first_warp_of(job + 1);

    // 2. Find its range of columns. Neighbouring columns, such as those of one attention head, tend
    //    to pass together, so the warps of a block take ranges that lie far apart.
    const u32 range = (warps_before + warp) % warps_per_job * range_stride % warps_per_job;
    const u32 min_width = columns / warps_per_job;
    const u32 wider_ranges = columns % warps_per_job;  // which have one more column
    const u32 first_column = range * min_width + min(range, wider_ranges);
    const u32 width = min_width + (range < wider_ranges);

    // 3. Do what needs no result of the previous kernel: prefetch the range's starts and ends, and
    //    set up shared memory.
    float* const block_sums = (float*)dynamic_smem();
    ColumnStrip* const list =
        (ColumnStrip*)(dynamic_smem() + LISTS_OFFSET) + team_start * COLUMNS_PER_ROUND;
    x += i64(min(job, jobs - 1) / strips) * columns + first_column;
    if (PACKED) starts += strip * columns + first_column;
    if (PACKED && width >= 4 && lane_id() < 2) {
        const u64 address = u64(starts + lane_id() * columns);
        prefetch_l2((const void*)(address & ~u64(15)), (address % 16 + 4 * width) & ~15);
    }
    StripAccumulator acc(block_sums + warp * STRIP);
    const ChunkPipeline pipe(
        values, runs, dynamic_smem() + STAGES_OFFSET + warp * STAGES * STAGE_BYTES);
    pdl_wait();
    pdl_launch_dependents();

    // Every warp runs as many rounds as the widest range needs, since a round has block barriers.
    u32 passed = 0;
#pragma unroll 1
    for (u32 tested = 0; tested < min_width + (wider_ranges > 0); tested += COLUMNS_PER_ROUND) {
        // 4. Load the round's inputs and the extents of their strips. Clamping the index, in place
        //    of a branch, keeps all the loads in flight together.
        ColumnStrip candidates[COLUMNS_PER_LANE];
        u32 list_offsets[COLUMNS_PER_LANE];  // among this warp's, or COLUMNS_PER_ROUND if skipped
        u32 count = 0;
#pragma unroll
        for (int i = 0; i < COLUMNS_PER_LANE; ++i) {
            const u32 column = min(tested + 32 * i + lane_id(), width - 1);
            const u32 start = PACKED ? starts[column]
                                     : (first_column + column) * column_units + strip * STRIP_UNITS;
            const u32 units = PACKED ? starts[column + columns] - start
                                     : min(u32(STRIP_UNITS), column_units - strip * STRIP_UNITS);
            candidates[i] = {start, units << 16 | x[column]};
        }

        // 5. Number the columns that pass and whose strip is not empty. Magnitudes compare as their
        //    bits do, and a NaN always passes.
#pragma unroll
        for (int i = 0; i < COLUMNS_PER_LANE; ++i) {
            const bool passes = job < jobs && tested + 32 * i + lane_id() < width &&
                                (candidates[i].units_and_x & 0x7fff) > threshold_bits;
            const bool listed = passes && candidates[i].units_and_x >> 16;
            const u32 listed_lanes = __ballot_sync(ALL_LANES, listed);
            list_offsets[i] =
                listed ? count + __popc(listed_lanes & ((1u << lane_id()) - 1)) : COLUMNS_PER_ROUND;
            count += __popc(listed_lanes);
            passed += passes;
        }

        // 6. Pool them in the team's list. Lane i reads the count of warp i.
        if (lane_id() == 0) warp_counts[warp] = count;
        __syncthreads();
        const bool in_team = team_start <= lane_id() && lane_id() < team_end;
        const u32 teammate_count = in_team ? warp_counts[lane_id()] : 0;
        const u32 list_length = __reduce_add_sync(ALL_LANES, teammate_count);
        const u32 list_start = __reduce_add_sync(ALL_LANES, lane_id() < warp ? teammate_count : 0);
#pragma unroll
        for (int i = 0; i < COLUMNS_PER_LANE; ++i) {
            if (list_offsets[i] < COLUMNS_PER_ROUND)
                list[list_start + list_offsets[i]] = candidates[i];
        }
        __syncthreads();

        // 7. The team's warps take the list's columns in turn.
        accumulate_columns(acc, pipe, list, warp - team_start, list_length, team_end - team_start);
    }
    acc.write_to_smem();
    // Every strip tests the same inputs, so only strip 0 counts them.
    passed = __reduce_add_sync(ALL_LANES, strip ? 0 : passed);
    if (lane_id() == 0) warp_counts[warp] = passed;
    __syncthreads();

    // 8. Add up each team's sums, and write them to the slot of its block and job.
    for (u32 team_job = warps_before / warps_per_job;
         team_job < jobs && team_job * warps_per_job < warps_before + WARPS; ++team_job) {
        for (int i = threadIdx.x; i < STRIP / 4; i += 32 * WARPS) {
            float4 sum = {};
#pragma unroll
            for (u32 other = 0; other < WARPS; ++other) {
                if (first_warp_of(team_job) <= other && other < first_warp_of(team_job + 1))
                    add_to(sum, ((const float4*)(block_sums + other * STRIP))[i]);
            }
            partial_sums[i64(blockIdx.x + team_job) * (STRIP / 4) + i] = sum;
        }
    }
    if (input_counts && warp == WARPS - 1) {
        passed = __reduce_add_sync(ALL_LANES, lane_id() < WARPS ? warp_counts[lane_id()] : 0);
        if (lane_id() == 0 && passed) atomicAdd(input_counts, u64(passed));
        if (lane_id() == 0 && !warps_before) atomicAdd(input_counts + 1, u64(tokens) * columns);
    }
}

constexpr int ADD_THREADS = 128;

// The split-K reduction. A thread adds up one row of one job, over the blocks that worked on it.
extern "C" __global__ void __launch_bounds__(ADD_THREADS) add_slots_hopper(
    const float* partial_sums,  // [slots, 1024]
    const u16* bias,            // [rows], or null
    u16* y,                     // out: [tokens, rows]
    int rows,
    u32 warps_per_job) {
    const u32 job = blockIdx.x / (STRIP / ADD_THREADS);
    const u32 strips = (rows + STRIP - 1) / STRIP;
    const u32 index = blockIdx.x % (STRIP / ADD_THREADS) * ADD_THREADS + threadIdx.x;
    const int row = job % strips * STRIP + row_of_sum(index);
    const int first_block = job * warps_per_job / WARPS;
    const int slots = ((job + 1) * warps_per_job - 1) / WARPS + 1 - first_block;
    partial_sums += i64(first_block + job) * STRIP + index;
    y += i64(job / strips) * rows;
    pdl_launch_dependents();
    pdl_wait();
    if (row >= rows) return;

    const float bias_value = bias ? to_float(bias[row]) : 0.0f;
    y[row] = pack_floats(add_slots<32, STRIP>(bias_value, partial_sums, slots), 0.0f);
}
