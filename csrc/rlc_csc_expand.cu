// Unpacks a weight from RLC-CSC (see rlc_csc.cuh) into a dense matrix, stored column by column.
//
//   values, runs, starts   -->   dense [columns, rows rounded up to a multiple of 8]
//
// A block has 8 warps, and a warp takes one strip of one column. It scatters the strip's entries
// into zeroed shared memory, one unit per lane at a time, and then stores the strip coalesced.
#include "rlc_csc.cuh"

constexpr int WARPS = 8;

extern "C" __global__ void __launch_bounds__(32 * WARPS) rlc_csc_expand_hopper(
    const uint4* values,
    const u32* runs,
    const u32* starts,
    uint4* dense,      // out: [columns, column_units]
    int column_units,  // the rows / 8, rounded up
    int columns) {
    __shared__ uint4 buffers[WARPS][STRIP_UNITS];
    const int warp = uniform_warp_id();
    const int strips = (column_units + STRIP_UNITS - 1) / STRIP_UNITS;
    const u32 job = blockIdx.x * WARPS + warp;
    const u32 column = job / strips;
    const u32 strip = job % strips;
    if (column >= columns) return;
    const u32 start = starts[strip * columns + column];
    const u32 end = starts[(strip + 1) * columns + column];

    // 1. Zero the warp's buffer.
    uint4* const buffer = buffers[warp];
#pragma unroll
    for (int i = 0; i < STRIP_UNITS; i += 32) buffer[i + lane_id()] = uint4{};
    __syncwarp();

    // 2. Decode 32 units at a time, and scatter their values. Counting starts from row -1.
    for (u32 first = start, previous_row = ~0u; first < end; first += 32) {
        const bool valid = first + lane_id() < end;
        const uint4 unit = valid ? values[first + lane_id()] : uint4{};
        const RowDeltas deltas = RowDeltas::from_runs(valid ? runs[first + lane_id()] : 0);
        const u32 lane_rows = deltas.sum(0);
        const u32 last_row = previous_row + warp_inclusive_sum(lane_rows);
        u32 cursor = last_row - lane_rows;
        u32 rows[UNIT];
        deltas.walk<1>(cursor, rows);
#pragma unroll
        for (int i = 0; i < UNIT; ++i)
            if (valid) ((u16*)buffer)[rows[i]] = unit_value(unit, i);
        previous_row = __shfl_sync(ALL_LANES, last_row, 31);
    }
    __syncwarp();

    // 3. Store the strip.
#pragma unroll
    for (int i = 0; i < STRIP_UNITS; i += 32) {
        const int unit = strip * STRIP_UNITS + i + lane_id();
        if (unit < column_units) dense[i64(column) * column_units + unit] = buffer[i + lane_id()];
    }
}
