// y = x wᵀ for one token, reading only the columns of w whose |x| passes a threshold. w is in RLC-CSC, or dense.
//
// A job is one strip of rows, for one token. Every job gets `team` warps, wherever blocks begin and end:
//
//     block   | 0 0 0 0 | 1 1 1 1 | 2 2 2 2 |      Each warp looks at its own few columns. The warps that share
//     job     | a a a a | a a b b | b b b b |      a block and a job pool those that pass, and deal them out evenly.
//
// A block leaves its warps' total for each job in the slot block + job. A second kernel adds a job's slots up, in a
// fixed order.
//
// Defined: PACKED, WARPS, UNITS (that a lane takes in one round), and DEPTH (rounds on their way to a warp).
#include "column_sums.cuh"

constexpr int LOOKS = 4, LISTED = 32 * LOOKS;  // the columns that a warp looks at in one go
constexpr int LIST = WARPS * STRIP * 4, RINGS = LIST + WARPS * LISTED * 8;  // in shared memory, after the sums

// One strip of a column.
struct Column {
    u32 start, units_and_x;
};

// Every `stride`th of the list's columns, from `at` on.
INLINE void add_columns(Sums& sums, const Ring& ring, const Column* list, u32 at, u32 end, u32 stride) {
    Round rest = {}, rounds[DEPTH];
    const auto fetch = [&](int slot) {
        rest.first = !rest.units;
        if (rest.first && at < end) {
            const Column column = list[at];
            rest = {column.start, column.units_and_x >> 16, widened(column.units_and_x), true}, at += stride;
        }
        rounds[slot] = {rest.start, min(rest.units, ROUND), rest.x, rest.first};
        ring.fetch(slot, rounds[slot]);
        rest.start += ROUND, rest.units -= rounds[slot].units;
    };
#pragma unroll
    for (int slot = 0; slot < DEPTH; ++slot) fetch(slot);
#pragma unroll 1
    while (true) {
#pragma unroll
        for (int slot = 0; slot < DEPTH; ++slot) {
            const Round round = rounds[slot];
            if (!__ballot_sync(WHOLE_WARP, round.units)) return;  // a vote tells the compiler that the lanes agree
            const Piece piece = ring.take(slot, round);
            fetch(slot);
            sums.add(piece, round);
        }
    }
}

// `limit` is the bits of the largest |x| that counts as zero. `scatter` has no factor in common with `team`, which is
// at most `columns`. `tally` may be null. It counts the inputs that pass, and all of them.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) spmspv_hopper(
    const u16* x, const uint4* values, const u32* runs, const u32* starts, float4* slots, u64* tally, u32 limit, u32 tokens,
    u32 row_units, u32 columns, u32 team, u32 scatter) {
    __shared__ u32 found[WARPS];
    const u32 warp = find_warp(), strips = (row_units + STRIP_UNITS - 1) / STRIP_UNITS, jobs = tokens * strips;
    const u32 base = blockIdx.x * WARPS, job = (base + warp) / team, strip = job % strips;
    const auto first_warp = [&](u32 of) { return min(max(of * team, base) - base, u32(WARPS)); };
    const u32 first = first_warp(job), end = first_warp(job + 1);
    // Neighbouring columns, such as a head's, tend to pass together. So a block's warps look at places far apart.
    const u32 part = (base + warp) % team * scatter % team, least = columns / team, longer = columns % team;
    const u32 from = part * least + min(part, longer), width = least + (part < longer);

    float* const all_sums = (float*)dynamic_memory();
    Column* const list = (Column*)(dynamic_memory() + LIST) + first * LISTED;
    x += i64(min(job, jobs - 1) / strips) * columns + from;
    if (PACKED) starts += strip * columns + from;
    if (PACKED && width >= 4 && lane() < 2) {
        const u64 own = u64(starts + lane() * columns);
        prefetch((const void*)(own & ~u64(15)), (own % 16 + 4 * width) & ~15);
    }
    Sums sums(all_sums + warp * STRIP);
    const Ring ring(values, runs, dynamic_memory() + RINGS + warp * DEPTH * STAGE_BYTES);
    await_last_kernel();
    let_next_kernel_start();
    u32 passed = 0;
#pragma unroll 1
    for (u32 looked = 0; looked < least + (longer > 0); looked += LISTED) {
        Column seen[LOOKS];
        u32 order[LOOKS], count = 0;
#pragma unroll
        for (int i = 0; i < LOOKS; ++i) {
            const u32 at = min(looked + 32 * i + lane(), width - 1);  // without a branch, all loads are under way together
            const u32 start = PACKED ? starts[at] : (from + at) * row_units + strip * STRIP_UNITS;
            const u32 units = PACKED ? starts[at + columns] - start : min(u32(STRIP_UNITS), row_units - strip * STRIP_UNITS);
            seen[i] = {start, units << 16 | x[at]};
        }
#pragma unroll
        for (int i = 0; i < LOOKS; ++i) {
            const bool passes = job < jobs && looked + 32 * i + lane() < width && (seen[i].units_and_x & 0x7fff) > limit;
            const bool listed = passes && seen[i].units_and_x >> 16;
            const u32 lanes = __ballot_sync(WHOLE_WARP, listed);
            order[i] = listed ? count + __popc(lanes & (1u << lane()) - 1) : LISTED, count += __popc(lanes), passed += passes;
        }
        if (lane() == 0) found[warp] = count;
        __syncthreads();
        const u32 theirs = first <= lane() && lane() < end ? found[lane()] : 0, total = __reduce_add_sync(WHOLE_WARP, theirs);
        const u32 before = __reduce_add_sync(WHOLE_WARP, lane() < warp ? theirs : 0);
#pragma unroll
        for (int i = 0; i < LOOKS; ++i)
            if (order[i] < LISTED) list[before + order[i]] = seen[i];
        __syncthreads();
        add_columns(sums, ring, list, warp - first, total, end - first);
    }
    sums.finish();
    passed = __reduce_add_sync(WHOLE_WARP, strip ? 0 : passed);
    if (lane() == 0) found[warp] = passed;
    __syncthreads();
    for (u32 of = base / team; of < jobs && of * team < base + WARPS; ++of)
        for (int at = threadIdx.x; at < STRIP / 4; at += 32 * WARPS) {
            float4 sum = {};
#pragma unroll
            for (u32 other = 0; other < WARPS; ++other)
                if (first_warp(of) <= other && other < first_warp(of + 1)) add(sum, ((const float4*)(all_sums + other * STRIP))[at]);
            slots[i64(blockIdx.x + of) * (STRIP / 4) + at] = sum;
        }
    if (tally && warp == WARPS - 1) {
        passed = __reduce_add_sync(WHOLE_WARP, lane() < WARPS ? found[lane()] : 0);
        if (lane() == 0 && passed) atomicAdd(tally, u64(passed));
        if (lane() == 0 && !base) atomicAdd(tally + 1, u64(tokens) * columns);
    }
}

// A thread takes one row of one job.
extern "C" __global__ void __launch_bounds__(128) add_slots_hopper(const float* slots, const u16* bias, u16* y, int rows, u32 team) {
    const u32 job = blockIdx.x / (STRIP / 128), strips = (rows + STRIP - 1) / STRIP, place = blockIdx.x % (STRIP / 128) * 128 + threadIdx.x;
    const int row = job % strips * STRIP + row_at(place), first = job * team / WARPS, count = ((job + 1) * team - 1) / WARPS + 1 - first;
    slots += i64(first + job) * STRIP + place, y += i64(job / strips) * rows;
    let_next_kernel_start();
    await_last_kernel();
    if (row >= rows) return;
    float sum = bias ? widened(bias[row]) : 0.0f;
    constexpr int TOGETHER = 32;  // loads under way
#pragma unroll 1
    for (int done = 0; done < count; done += TOGETHER) {
        float parts[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) parts[i] = done + i < count ? slots[(done + i) * STRIP] : 0.0f;
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) sum += parts[i];
    }
    y[row] = narrow_pair(sum, 0.0f);
}
