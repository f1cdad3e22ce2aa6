// Unpacks a weight from the three-layer format (see three_layer.cuh) into a dense matrix.
//
//   a `ThreeLayerWeight`   -->   dense [rows, columns], both rounded up to multiples of 64
//
// A block has 4 warps, and a warp takes one tile. It decodes the tile into its two 2:4 matrices,
// and merges them as it writes the tile's rows. Dynamic shared memory has TILE_BYTES + MATRIX_BYTES
// for each warp.
#include "three_layer.cuh"

constexpr int WARPS = 4;

// Returns a group's four dense values. The low 4 bits of `positions` give the columns of the two
// Sparse-TC values, and the two surplus values belong in columns 2 and 3.
INLINE u64 expand_group(u32 sparse_tc, u32 positions, u32 surplus) {
    const u64 first = u64(sparse_tc & 0xffff) << (16 * (positions & 3));
    const u64 second = u64(sparse_tc >> 16) << (16 * ((positions >> 2) & 3));
    return first | second | u64(surplus) << 32;
}

// The first five parameters are the fields of a `ThreeLayerWeight`.
extern "C" __global__ void __launch_bounds__(32 * WARPS) three_layer_expand_hopper(
    const uint4* values,
    const uint4* positions,
    const uint4* distances,
    const uint4* residual,
    const uint2* starts,
    uint4* dense,  // out
    int tiles,
    int k_tiles) {  // the tiles across the weight's columns
    const ThreeLayerWeight weight = {values, positions, distances, residual, starts};
    const int warp = uniform_warp_id();
    const int tile_index = blockIdx.x * WARPS + warp;
    if (tile_index >= tiles) return;

    // 1. Load the tile, and decode it.
    u8* const tile = dynamic_smem() + warp * (TILE_BYTES + MATRIX_BYTES);
    u8* const surplus = tile + TILE_BYTES;
    const uint2 start = starts[tile_index];
    const uint2 end = starts[tile_index + 1];
    load_sparse_tc(tile, weight, tile_index);
    load_surplus_records(tile, weight, start, end);
    cp_async_commit();
    zero_matrix(surplus);
    cp_async_wait<0>();
    __syncwarp();
    decode_tile(tile, surplus, weight, tile_index);

    // 2. Write four rows at a time. Eight lanes write a row, with two neighbouring groups each. The
    //    left one is at row 16 m + 8 h + g and column 16 c + 4 t, as in three_layer.cuh.
    const int c = lane_id() % 8 / 2;
    const int t = lane_id() % 2 * 2;
#pragma unroll
    for (int first_row = 0; first_row < SIDE; first_row += 4) {
        const int m = first_row / 16;
        const int h = first_row / 8 % 2;
        const int g = first_row % 8 + lane_id() / 8;
        const int pair = ((8 * m + 2 * c + h) * 32 + 4 * g + t) / 2;
        const uint2 tc_values = ((const uint2*)tile)[pair];
        const uint2 surplus_values = ((const uint2*)surplus)[pair];
        const u32 columns = tile[POSITIONS_OFFSET + (4 * g + c) * 16 + 4 * m + 2 * h + t / 2];
        const u64 left = expand_group(tc_values.x, columns, surplus_values.x);
        const u64 right = expand_group(tc_values.y, columns >> 4, surplus_values.y);
        const i64 row = tile_index / k_tiles * SIDE + first_row + lane_id() / 8;
        dense[(row * k_tiles + tile_index % k_tiles) * 8 + lane_id() % 8] = {
            u32(left), u32(left >> 32), u32(right), u32(right >> 32)};
    }
}
