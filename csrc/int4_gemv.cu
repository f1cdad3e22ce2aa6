// A W4A16 GEMV for decoding: y = weight x + bias, which reads only the columns of the weight whose
// |x| is above a threshold. int4.cuh describes the weight, and defines strips, lines and slices.
//
//   x [columns], weight [rows, columns]   -->   y [rows]
//
// Every strip gets the same number of warps, regardless of where the blocks begin and end, and each
// of those warps takes a range of its columns (split-K):
//
//     warp's block   | 0 0 0 0 | 1 1 1 1 | 2 2 2 2 |
//     warp's strip   | a a a a | a a b b | b b b b |
//
// A warp lists the columns of its range that pass, and pads each group's to whole slices:
//
//     range   | a . b c . . d . | . . . . . . . . | e f . g h i . . |     groups of 8,
//     list    | a b c d | e f g h | i . . . |                             and slices of 4
//
// It then gathers slice after slice through a cp.async pipeline of its own, with no block barrier.
// The tensor cores multiply each, with x in all 8 columns of B, because an mma takes one issue slot
// where CUDA cores would take eight or more.
//
// A block writes one partial sum for each of its strips, into the slot block + strip. `add_slots`
// then adds up a strip's slots in a fixed order, so the result is deterministic. Both use PDL.
//
// Defines, besides those of int4.cuh:
//   WARPS    Warps in a block.
//   STAGES   The slices that a warp has in flight.
#include "int4.cuh"
#include "slot_sums.cuh"

constexpr int MAX_RANGE = 1024;  // columns
// A warp's shared memory holds its list, and then its stages. A stage holds a slice, and then the
// slice's group, if the slice is the first of that.
constexpr int LIST_BYTES = 4 * MAX_RANGE;
constexpr int STAGE_BYTES = SLICE_BYTES + GROUP_BYTES;
constexpr int WARP_BYTES = LIST_BYTES + STAGES * STAGE_BYTES;

// A warp's columns of one strip. An entry of its list is (column - first) << 16 | x, and padding is
// zero. A slice never starts with padding.
struct ColumnRange {
    u32 strip;
    u32 first;
    u32 end;
    u32* list;

    INLINE u32 group_of(u32 slice) const { return (first + (list[SLICE * slice] >> 16)) / GROUP; }

    // Fills the list, which must be all zeros, and returns its slices. `passed` gets its columns.
    INLINE u32 list_columns(const u16* x, u32 threshold_bits, u32& passed) const {
        constexpr int BATCH = 10;  // loads in flight together
        u32 length = 0;
        // Starting at a multiple of 32 keeps the columns of each vote within one group.
#pragma unroll 1
        for (u32 start = first / 32 * 32; start < end; start += 32 * BATCH) {
            u32 inputs[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const u32 column = start + 32 * i + lane_id();
                inputs[i] = first <= column && column < end ? x[column] : 0;
            }
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                // Magnitudes compare as their bits do, and a NaN always passes.
                const bool passes = (inputs[i] & 0x7fff) > threshold_bits;
                const u32 lanes = __ballot_sync(ALL_LANES, passes);
                const u32 entry = (start + 32 * i + lane_id() - first) << 16 | inputs[i];
                if (passes) list[length + __popc(lanes & ((1u << lane_id()) - 1))] = entry;
                length += __popc(lanes);
                passed += __popc(lanes);
                if ((start + 32 * i + 32) % GROUP == 0) length += -length % SLICE;
            }
        }
        __syncwarp();
        return (length + SLICE - 1) / SLICE;
    }

    // Returns a slice's inputs as the B operand of an mma.
    INLINE uint2 inputs_of(u32 slice) const {
        const uint2* pairs = (const uint2*)(list + SLICE * slice) + lane_id() % 4;
        return {__byte_perm(pairs[0].x, pairs[0].y, 0x5410),
                __byte_perm(pairs[4].x, pairs[4].y, 0x5410)};
    }
};

// Adds the listed columns, times their inputs, to `sums`.
INLINE void multiply_slices(ChunkSums (&sums)[CHUNKS], const Int4Weight& weight,
                            const ColumnRange& range, u32 slices, u8* stages) {
    // Eight lanes copy each line, and a lane takes part in four lines of a slice.
    const uint4* const lines =
        keep_in_register(weight.line(range.strip, range.first) + lane_id() % CHUNKS);
    u32 write_offsets[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int line = lane_id() / CHUNKS * 4 + i;
        write_offsets[i] = keep_in_register(swizzle(line * LINE_BYTES + lane_id() % CHUNKS * 16));
    }

    // Starts a slice's copies, as one cp.async group. Past the last slice, that group is empty. The
    // line of a padding entry keeps whatever codes it had, which the input 0 cancels.
    u32 loading_group = ~0u;
    const auto load_slice = [&](u32 slice, const u8* stage) {
        if (slice < slices) {
            const uint4 four = ((const uint4*)(range.list + SLICE * slice))[lane_id() / CHUNKS];
            const u32 entries[] = {four.x, four.y, four.z, four.w};
            const u32 group = range.group_of(slice);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const u32 dst = smem_address(stage) + write_offsets[i];
                if (entries[i]) cp_async_streaming(dst, lines + (entries[i] >> 16) * CHUNKS);
            }
            if (group != loading_group)
                weight.load_group(smem_address(stage) + SLICE_BYTES, range.strip, group);
            loading_group = group;
        }
        cp_async_commit();
    };
#pragma unroll
    for (int slice = 0; slice < STAGES; ++slice) load_slice(slice, stages + slice * STAGE_BYTES);

    Dequantizer dequantizers[CHUNKS] = {};
    u32 current_group = ~0u;
#pragma unroll 1
    for (u32 slice = 0; slice < slices; ++slice) {
        const u8* const stage = stages + slice % STAGES * STAGE_BYTES;
        const uint2 inputs = range.inputs_of(slice);
        const u32 group = range.group_of(slice);
        cp_async_wait<STAGES - 1>();
        __syncwarp();

        // Once the stage is in registers, it can be refilled before the arithmetic begins.
        ChunkCodes codes[CHUNKS];
#pragma unroll
        for (int pair = 0; pair < CHUNKS / 2; ++pair)
            read_chunk_pair(codes + 2 * pair, stage, pair);
        if (group != current_group) {
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk)
                dequantizers[chunk].read(stage + SLICE_BYTES, chunk);
        }
        current_group = group;
        __syncwarp();
        load_slice(slice + STAGES, stage);

#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const uint4 weights = dequantizers[chunk].operand(codes[chunk], half);
                mma_dense(sums[chunk][half], weights, inputs);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) int4_gemv_hopper(
    const u16* x,        // [columns]
    const uint4* codes,  // this and the next two are the fields of an `Int4Weight`
    const uint4* scales,
    const uint4* zero_points,
    float* partial_sums,  // out: [slots, STRIP]
    u64* input_counts,    // [2], or null. The kernel adds the inputs that pass, and all inputs.
    u32 threshold_bits,   // the bits of the largest |x| that counts as zero
    u32 strips,
    u32 columns,
    u32 warps_per_strip,     // so many that each range has from SLICE to MAX_RANGE columns
    u32 prefetch_columns) {  // how many of its first columns a warp prefetches before it sees x
    const Int4Weight weight = {codes, scales, zero_points, columns};

    // 1. Find this warp's range. The last block may have warps past the last strip.
    const u32 warp = uniform_warp_id();
    const u32 warps_before = blockIdx.x * WARPS;
    const u32 strip = (warps_before + warp) / warps_per_strip;
    const u32 index = (warps_before + warp) % warps_per_strip;
    const auto start_of = [&](u32 i) { return i * (columns / SLICE) / warps_per_strip * SLICE; };
    u8* const smem = dynamic_smem() + warp * WARP_BYTES;
    const ColumnRange range = {
        strip, start_of(index), start_of(index + (strip < strips)), (u32*)smem};

    // 2. Do what needs no result of the previous kernel.
    if (strip < strips && lane_id() == 0)
        weight.prefetch(strip, range.first, min(prefetch_columns, range.end - range.first));
#pragma unroll
    for (int i = 0; i < LIST_BYTES / 16; i += 32) ((uint4*)smem)[i + lane_id()] = uint4{};
    __syncwarp();
    pdl_wait();
    pdl_launch_dependents();

    // 3. List the columns that pass, and multiply them.
    u32 passed = 0;
    const u32 slices = range.list_columns(x, threshold_bits, passed);
    ChunkSums sums[CHUNKS] = {};
    multiply_slices(sums, weight, range, slices, smem + LIST_BYTES);
    // Every strip tests the same inputs, so only strip 0 counts them.
    if (input_counts && strip == 0 && lane_id() < 2)
        atomicAdd(input_counts + lane_id(), u64(lane_id() ? range.end - range.first : passed));

    // 4. The warp's sums take the place of its list.
    __syncwarp();
    if (lane_id() % 4 == 0) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk)
            ((float4*)smem)[8 * chunk + lane_id() / 4] = four_rows(sums[chunk], 0);
    }
    __syncthreads();

    // 5. Add up the warps of each strip, and write that to the slot of this block and strip.
    for (u32 row = threadIdx.x; row < STRIP; row += 32 * WARPS) {
        float terms[WARPS];
#pragma unroll
        for (int other = 0; other < WARPS; ++other)
            terms[other] = ((const float*)(dynamic_smem() + other * WARP_BYTES))[row];
        u32 sum_strip = warps_before / warps_per_strip;
        float sum = 0;
#pragma unroll
        for (int other = 0; other < WARPS; ++other) {
            sum += terms[other];
            const bool ends_strip = warps_before + other + 1 == (sum_strip + 1) * warps_per_strip;
            if (ends_strip || other == WARPS - 1) {
                if (sum_strip < strips) partial_sums[(blockIdx.x + sum_strip) * STRIP + row] = sum;
                sum = 0;
                ++sum_strip;
            }
        }
    }
}

// The split-K reduction. A block adds up one strip, over the blocks that worked on it.
extern "C" __global__ void __launch_bounds__(STRIP) add_slots_hopper(
    const float* partial_sums,  // [slots, STRIP]
    const u16* bias,            // [rows], or null
    u16* y,                     // out: [rows]
    u32 rows,
    u32 warps_per_strip) {
    const u32 strip = blockIdx.x;
    const u32 row = strip * STRIP + threadIdx.x;
    const u32 first_block = strip * warps_per_strip / WARPS;
    const u32 slots = ((strip + 1) * warps_per_strip - 1) / WARPS + 1 - first_block;
    partial_sums += (first_block + strip) * STRIP + threadIdx.x;
    pdl_launch_dependents();
    pdl_wait();
    if (row >= rows) return;

    const u16 bias_bits = bias ? bias[row] : 0;
    const float sum = add_slots<16, STRIP>(0.0f, partial_sums, slots);
    y[row] = pack_floats(sum + to_float(bias_bits), 0.0f);
}
