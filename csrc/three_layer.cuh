// Loads one 64 × 64 tile of the three-layer format (formats/three_layer.py), and decodes it into
// two 2:4 matrices in shared memory. One warp does all of it, for spmm.cu or three_layer_expand.cu.
//
// The first two non-zeros of each group of four columns are the *Sparse-TC* layer. Any others are
// the *surplus*. They can only be in a group's last two columns, so they are a 2:4 matrix too. The
// format stores a surplus value in an empty Sparse-TC slot (*slot filling*), or else in a list (the
// *residual*). Decoding moves both kinds to their own slots of the surplus matrix:
//
//     dense                | a b c . | . d . . | e f g h |
//     as stored            |  a b    |  d [c]  |  e f    |   and the residual g, h
//     decoded: Sparse-TC   |  a b    |  d 0    |  e f    |
//              surplus     |  c 0    |  0 0    |  g h    |
//
// Either matrix has 2048 slots, in the order in which mma.sp wants them: the group at row
// 16 m + 8 h + g and column 16 c + 4 t is word 32 (8 m + 2 c + h) + 4 g + t.
#pragma once
#include "sparse_cores.cuh"
#include "warps.cuh"

constexpr int SIDE = 64;                   // of a tile
constexpr int MATRIX_BYTES = SIDE * SIDE;  // a 2:4 matrix has half the elements, of 2 bytes each
constexpr int WARP_COPY_BYTES = 32 * 16;   // what a warp copies with one instruction

// A tile in shared memory holds its values, and then 512 bytes each of positions, distances and
// residual. The rest of a longer residual is read from global memory.
constexpr int POSITIONS_OFFSET = MATRIX_BYTES;
constexpr int DISTANCES_OFFSET = POSITIONS_OFFSET + WARP_COPY_BYTES;
constexpr int RESIDUAL_OFFSET = DISTANCES_OFFSET + WARP_COPY_BYTES;
constexpr int TILE_BYTES = RESIDUAL_OFFSET + WARP_COPY_BYTES;

constexpr u32 SURPLUS_POSITIONS = 0xeeeeeeee;  // mma.sp metadata for columns 2 and 3 of every group

struct ThreeLayerWeight {
    const uint4* values;     // [tiles, 4096 bytes]: the Sparse-TC slots
    const uint4* positions;  // [tiles, 512 bytes]: their mma.sp metadata
    const uint4* distances;  // one byte per filled slot, at most 512 per tile
    const uint4* residual;   // words of slot << 16 | value
    const uint2* starts;     // [tiles + 1]: each tile's first uint4 of distances and of residual
};

INLINE void prefetch_tile(const ThreeLayerWeight& weight, int tile_index) {
    prefetch_l2(weight.starts + (tile_index & ~1), 16);
    prefetch_l2(weight.values + i64(tile_index) * (MATRIX_BYTES / 16), MATRIX_BYTES);
    prefetch_l2(weight.positions + i64(tile_index) * 32, WARP_COPY_BYTES);
}

// Starts to copy a tile's values and positions into `tile`.
INLINE void load_sparse_tc(u8* tile, const ThreeLayerWeight& weight, int tile_index) {
    const u32 dst = smem_address(tile) + 16 * lane_id();
    const uint4* values = weight.values + i64(tile_index) * (MATRIX_BYTES / 16) + lane_id();
#pragma unroll
    for (int i = 0; i < MATRIX_BYTES / WARP_COPY_BYTES; ++i)
        cp_async(dst + i * WARP_COPY_BYTES, values + 32 * i, true);
    cp_async(dst + POSITIONS_OFFSET, weight.positions + i64(tile_index) * 32 + lane_id(), true);
}

// Starts to copy a tile's distances and the start of its residual into `tile`, padded with zeros.
// `start` and `end` are the `starts` of this tile and of the next one.
INLINE void load_surplus_records(u8* tile, const ThreeLayerWeight& weight, uint2 start, uint2 end) {
    const u32 dst = smem_address(tile) + 16 * lane_id();
    const u32 distance = start.x + lane_id();
    const u32 residual = start.y + lane_id();
    // A lane past the end copies nothing, and passes an address that is certain to be valid.
    cp_async(dst + DISTANCES_OFFSET, distance < end.x ? weight.distances + distance : weight.values,
             distance < end.x);
    cp_async(dst + RESIDUAL_OFFSET, residual < end.y ? weight.residual + residual : weight.values,
             residual < end.y);
}

INLINE void zero_matrix(u8* matrix) {
#pragma unroll
    for (int i = 0; i < MATRIX_BYTES / WARP_COPY_BYTES; ++i)
        ((uint4*)matrix)[32 * i + lane_id()] = uint4{};
}

// Turns the distances between slots into byte offsets in a 2:4 matrix.
//
// Distances count the slots bank by bank, so that lanes, which decode far-apart distances, seldom
// conflict. Memory holds the slots register by register, so a slot's index in memory is its 11-bit
// count rotated right by 5. The cursor holds the count twice, side by side, which makes that
// rotation one shift and one mask.
struct SlotCursor {
    static constexpr u32 DUPLICATE = 1 << 11 | 1;
    u32 duplicated;

    // `distance_so_far` is counted from slot -1.
    INLINE explicit SlotCursor(u32 distance_so_far)
        : duplicated((distance_so_far - 1) * DUPLICATE) {}

    // Advances by the distance in one BYTE of `distances`, and returns the byte offset reached.
    template <int BYTE> INLINE u32 advance(u32 distances) {
        duplicated = dp2a<BYTE / 2>(DUPLICATE << (BYTE % 2 * 16), distances, duplicated);
        return (duplicated >> 4) & 0xffe;
    }

    // Advances by each of the four bytes of `distances`, and writes the four offsets reached.
    INLINE void advance(u32 distances, u32* offsets) {
        offsets[0] = advance<0>(distances);
        offsets[1] = advance<1>(distances);
        offsets[2] = advance<2>(distances);
        offsets[3] = advance<3>(distances);
    }
};

// Moves the filled slots' values from `tile` to `surplus`, given WORDS consecutive words of
// distances in each lane. A byte's low 4 bits are the distance to the next source slot, and its
// high 4 bits the distance to the next target slot. A byte with a zero in either half advances the
// cursors, but moves nothing.
template <int WORDS>
INLINE void move_filled_slots(u8* tile, u8* surplus, const u32 (&words)[WORDS]) {
    constexpr u32 ONES = 0x01010101;

    // 1. Split the bytes into their halves, and sum each kind. Multiplying by ONES adds up a word's
    //    four bytes in its top byte.
    u32 source_distances[WORDS];
    u32 target_distances[WORDS];
    u32 source_sums = 0;
    u32 target_sums = 0;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
        source_distances[i] = words[i] & (15 * ONES);
        source_sums += source_distances[i];
        target_distances[i] = (words[i] >> 4) & (15 * ONES);
        target_sums += target_distances[i];
    }
    const u32 lane_totals = (source_sums * ONES >> 24) | (target_sums * ONES >> 24) << 16;

    // 2. One scan over the warp gives the starts of both cursors.
    const u32 running_totals = warp_inclusive_sum(lane_totals);
    SlotCursor source_cursor((running_totals - lane_totals) & 0xffff);
    SlotCursor target_cursor((running_totals - lane_totals) >> 16);
    u32 sources[4 * WORDS];
    u32 targets[4 * WORDS];
    u16 values[4 * WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
        source_cursor.advance(source_distances[i], sources + 4 * i);
        target_cursor.advance(target_distances[i], targets + 4 * i);
    }

    // 3. All lanes read their values before any lane zeroes a slot.
#pragma unroll
    for (int i = 0; i < 4 * WORDS; ++i) values[i] = *(const u16*)(tile + sources[i]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * WORDS; ++i) {
        // Adding 127 sets the top bit of each byte that is not zero.
        const u32 both_nonzero =
            (source_distances[i / 4] + 127 * ONES) & (target_distances[i / 4] + 127 * ONES);
        if (both_nonzero & (128u << (i % 4 * 8))) {
            *(u16*)(tile + sources[i]) = 0;
            *(u16*)(surplus + targets[i]) = values[i];
        }
    }
}

// Moves the filled slots' values, with fewer words per lane if the tile has fewer distances. Only
// the padding has bytes of zero, so one vote finds their length.
INLINE void move_filled_slots(u8* tile, u8* surplus) {
    const u32* const words = (const u32*)(tile + DISTANCES_OFFSET);
    const uint4 four = ((const uint4*)words)[lane_id()];
    const uint2 two = ((const uint2*)words)[lane_id()];
    const u32 used_lanes = __ballot_sync(ALL_LANES, four.x);
    if (used_lanes >> 24) {
        move_filled_slots<4>(tile, surplus, {four.x, four.y, four.z, four.w});
    } else if (used_lanes >> 16) {
        const int first = 3 * lane_id();
        move_filled_slots<3>(tile, surplus, {words[first], words[first + 1], words[first + 2]});
    } else if (used_lanes) {
        move_filled_slots<2>(tile, surplus, {two.x, two.y});
    }
}

// Writes four records of the residual into `surplus`. A record of zero is padding.
INLINE void scatter_residual(uint4 records, u8* surplus) {
    const u32 words[] = {records.x, records.y, records.z, records.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (words[i]) *(u16*)(surplus + ((words[i] >> 15) & 0xffe)) = words[i];
}

// Decodes a loaded tile. Afterwards `tile` holds only the Sparse-TC values, and `surplus`, which
// must have been zero, holds all the others.
INLINE void decode_tile(u8* tile, u8* surplus, const ThreeLayerWeight& weight, int tile_index) {
    const uint4 records = ((const uint4*)(tile + RESIDUAL_OFFSET))[lane_id()];
    move_filled_slots(tile, surplus);
    scatter_residual(records, surplus);
    // If the last record in shared memory is in use, there may be more in global memory.
    if (__shfl_sync(ALL_LANES, records.w, 31)) {
        const u32 end = weight.starts[tile_index + 1].y;
        for (u32 i = weight.starts[tile_index].y + 32 + lane_id(); i < end; i += 32)
            scatter_residual(weight.residual[i], surplus);
    }
    __syncwarp();
}
