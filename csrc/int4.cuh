// A 4-bit weight that is stored by column (formats/int4_columns.py), and how a warp turns its codes
// into operands of the tensor cores. int4_gemv.cu and int4_gemm.cu share this.
//
// The rows are cut into *strips* of 256. One column of one strip is a *line* of 128 bytes, which
// can be fetched or skipped by itself. A line has eight *chunks* of 16 bytes, with 32 rows each.
// Any 16 lines of one group make a *slice*, which is the K of one mma.
//
// An mma wants two columns of one row in a register, but a line holds one column of many rows. So a
// slice goes through shared memory, where ldmatrix transposes it in units of 16 bits. For a chunk,
// lane 4 g + t then has the codes of the rows 4 g to 4 g + 3:
//
//     bits      31 ........... 16   15 ............ 0
//     line           2 t + 1               2 t              and a second register for 8 lines on
//     row        | 3 | 2 | 1 | 0 |   | 3 | 2 | 1 | 0 |
//
// One lop3 masks a row's two codes, and gives them the exponent under which their lowest bit is
// worth 1. One FMA subtracts that power of two together with the zero point, which is exact, and
// another applies the scale. So each weight is rounded once, just as in the expanded matrix.
//
// Defines:
//   GROUP         The columns that share a scale: a multiple of 32 that divides the columns.
//   ZERO_POINTS   1 if the weight has zero points, and 0 if they are all 8.
#pragma once
#include "sparse_cores.cuh"
#include "warps.cuh"

constexpr int STRIP = 256;
constexpr int LINE_BYTES = STRIP / 2;
constexpr int CHUNKS = LINE_BYTES / 16;
constexpr int SLICE = 16;
constexpr int SLICE_BYTES = SLICE * LINE_BYTES;
// In shared memory, a strip's group is its scales, and then a line of its zero points.
constexpr int SCALES_BYTES = 2 * STRIP;
constexpr int GROUP_BYTES = SCALES_BYTES + (ZERO_POINTS ? LINE_BYTES : 0);

// Pairs of 16-bit floats. MAGIC is 128 in bf16, and 1024 in fp16.
constexpr u32 MAGIC = BF16 ? 0x43004300 : 0x64006400;
constexpr u32 ONES = BF16 ? 0x3f803f80 : 0x3c003c00;
constexpr u32 SIGNS = 0x80008000;
constexpr u32 LOW_CODES = 0x000f000f;

struct Int4Weight {
    const uint4* codes;        // [strips, columns, a line]
    const uint4* scales;       // [strips, groups, STRIP]
    const uint4* zero_points;  // [strips, groups, a line]
    u32 columns;

    INLINE const uint4* line(u32 strip, u32 column) const {
        return codes + (u64(strip) * columns + column) * CHUNKS;
    }
    INLINE const uint4* group_scales(u32 strip, u32 group) const {
        return scales + (u64(strip) * (columns / GROUP) + group) * (SCALES_BYTES / 16);
    }
    INLINE const uint4* group_zero_points(u32 strip, u32 group) const {
        return zero_points + (u64(strip) * (columns / GROUP) + group) * CHUNKS;
    }

    // Starts to copy a group into shared memory. The whole warp must call it.
    INLINE void load_group(u32 dst, u32 strip, u32 group) const {
        dst += 16 * lane_id();
        cp_async_streaming(dst, group_scales(strip, group) + lane_id());
        if (ZERO_POINTS && lane_id() < CHUNKS)
            cp_async_streaming(dst + SCALES_BYTES, group_zero_points(strip, group) + lane_id());
    }

    // Prefetches into L2 the first group of these columns, and their first `lines` lines.
    INLINE void prefetch(u32 strip, u32 column, u32 lines) const {
        prefetch_l2(group_scales(strip, column / GROUP), SCALES_BYTES);
        if (ZERO_POINTS) prefetch_l2(group_zero_points(strip, column / GROUP), LINE_BYTES);
        if (lines) prefetch_l2(line(strip, column), lines * LINE_BYTES);
    }
};

// The codes of one chunk in a slice: those of its first 8 lines, and of its last 8.
using ChunkCodes = uint2;

// Reads the chunks `2 * pair` and `2 * pair + 1` of a slice, whose lines are swizzled.
INLINE void read_chunk_pair(ChunkCodes* codes, const u8* slice, int pair) {
    const int chunk = 2 * pair + lane_id() / SLICE;
    const uint4 words =
        ldmatrix_x4_transposed(slice + swizzle(lane_id() % SLICE * LINE_BYTES + 16 * chunk));
    codes[0] = {words.x, words.y};
    codes[1] = {words.z, words.w};
}

// What a lane needs to dequantize its four rows of one chunk. Each register holds its value twice.
struct Dequantizer {
    u32 scales[4];
    u32 offsets[4];  // -(MAGIC + zero point)

    INLINE void read(const u8* group, int chunk) {
        const int index = 8 * chunk + lane_id() / 4;
        const uint2 four_scales = ((const uint2*)group)[index];
        const u32 zero_points = ZERO_POINTS ? ((const u16*)(group + SCALES_BYTES))[index] : 0x8888;
#pragma unroll
        for (int row = 0; row < 4; ++row) {
            const u32 two_scales = row < 2 ? four_scales.x : four_scales.y;
            scales[row] = __byte_perm(two_scales, 0, row % 2 ? 0x3232 : 0x1010);
            const u32 twice = zero_points * 0x10001 >> (4 * row);
            offsets[row] =
                ZERO_POINTS ? and_or(twice, LOW_CODES, MAGIC | SIGNS) : 0x00080008 | MAGIC | SIGNS;
        }
    }

    INLINE u32 two_weights(u32 codes, int row) const {
        const u32 biased = and_or(codes >> (4 * row), LOW_CODES, MAGIC);
        return fma_pairs(fma_pairs(biased, ONES, offsets[row]), scales[row], SIGNS);  // adds -0
    }

    // Returns the A operand whose rows g and g + 8 are the lane's rows 2 * half and 2 * half + 1.
    INLINE uint4 operand(ChunkCodes codes, int half) const {
        return {two_weights(codes.x, 2 * half), two_weights(codes.x, 2 * half + 1),
                two_weights(codes.y, 2 * half), two_weights(codes.y, 2 * half + 1)};
    }
};

// The sums of one chunk for 8 tokens: the result of an mma for each `half`.
using ChunkSums = float[2][4];

// Returns the sums of the lane's four rows, for the token 2 t + `odd`.
INLINE float4 four_rows(const ChunkSums& sums, int odd) {
    return {sums[0][odd], sums[0][2 + odd], sums[1][odd], sums[1][2 + odd]};
}
