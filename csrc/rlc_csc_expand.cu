// Writes a matrix in RLC-CSC out in full, as [columns, rows rounded up to 8]. A warp takes one column of one strip.
#include "rlc_csc.cuh"

constexpr int WARPS = 8;

extern "C" __global__ void __launch_bounds__(32 * WARPS) rlc_csc_expand_hopper(
    const uint4* values, const u32* runs, const u32* starts, uint4* dense, int row_units, int columns) {
    __shared__ uint4 lines[WARPS][STRIP_UNITS];
    const int warp = find_warp(), strips = (row_units + STRIP_UNITS - 1) / STRIP_UNITS;
    const u32 job = blockIdx.x * WARPS + warp, column = job / strips, strip = job % strips;
    if (column >= columns) return;
    const u32 start = starts[strip * columns + column], end = starts[(strip + 1) * columns + column];
    uint4* const line = lines[warp];
#pragma unroll
    for (int at = 0; at < STRIP_UNITS; at += 32) line[at + lane()] = uint4{};
    __syncwarp();
    for (u32 first = start, last_row = ~0u; first < end; first += 32) {
        const bool real = first + lane() < end;
        const uint4 unit = real ? values[first + lane()] : uint4{};
        const Steps steps = Steps::of(real ? runs[first + lane()] : 0);
        const u32 own = steps.added_to(0), reached = last_row + running_sum(own);
        u32 cursor = reached - own, rows[UNIT];
        steps.walk<1>(cursor, rows);
#pragma unroll
        for (int at = 0; at < UNIT; ++at)
            if (real) ((u16*)line)[rows[at]] = entry(unit, at);
        last_row = __shfl_sync(WHOLE_WARP, reached, 31);
    }
    __syncwarp();
#pragma unroll
    for (int at = 0; at < STRIP_UNITS; at += 32)
        if (const int unit = strip * STRIP_UNITS + at + lane(); unit < row_units) dense[i64(column) * row_units + unit] = line[at + lane()];
}
