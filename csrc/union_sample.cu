// x Wᵀ + b at each token tile's union of neurons. A job is a tile of tokens and 256 members of its union.
// The copy engine brings the tokens, and the threads of warp group 2 gather the members' rows of W.
#include "tiles.cuh"

// Counts through the tiles' jobs, which no list holds. Each warp follows by itself.
struct Cursor {
    const int* lengths;
    int tiles, window, before = 0;  // `before` jobs lie ahead of the 32 tiles from `window` on
    int tile, first, length;

    INLINE bool find(int job) {
        const int lane = threadIdx.x % 32;
        for (; window < tiles; window += 32) {
            const int own = window + lane < tiles ? lengths[window + lane] : 0;
            int end = parts(own, WIDTH);
#pragma unroll
            for (int step = 1; step < 32; step *= 2) {
                const int earlier = __shfl_up_sync(WHOLE_WARP, end, step);
                if (lane >= step) end += earlier;
            }
            end += before;
            if (const u32 later = __ballot_sync(WHOLE_WARP, job < end)) {
                const int owner = __ffs(later) - 1;
                tile = window + owner, length = __shfl_sync(WHOLE_WARP, own, owner);
                first = (job - __shfl_sync(WHOLE_WARP, end, owner) + parts(length, WIDTH)) * WIDTH;
                return true;
            }
            before = __shfl_sync(WHOLE_WARP, end, 31);
        }
        return false;
    }
};

// `out` is [padded tokens, capacity]. Given `last_tiles`, only that many token tiles at the end are computed.
extern "C" __global__ void __launch_bounds__(384, 1) union_sample_hopper(
    const __grid_constant__ TensorMap x, const u16* weight, const float* bias, const int* members, const int* lengths,
    u16* out, const int* last_tiles, int tiles, int hidden, int capacity) {
    Cursor at{lengths, tiles, last_tiles ? tiles - *last_tiles : 0};
    const int steps = parts(hidden, DEPTH), group = warp_group();
    Stages ring;
    if (threadIdx.x == 0) ring.init(128 + 1, MULTIPLYING_WARPS);
    __syncthreads();

    if (group == MULTIPLYING_GROUPS) {
        give_up_registers<72>();
        constexpr int LINES = WIDTH / 16;
        const int line = threadIdx.x % 128 / 8, column = threadIdx.x % 8 * 8;
        const u32 offset = swizzled(threadIdx.x % 128 * 16);
        for (int job = blockIdx.x; at.find(job); job += gridDim.x) {
            // What lies in the lines past the union's end only reaches columns that nobody reads.
            const int lines = parts(at.length - at.first - line, 16);
            u32 neurons[LINES];
#pragma unroll
            for (int i = 0; i < LINES; ++i) neurons[i] = i < lines ? members[i64(at.tile) * capacity + at.first + line + 16 * i] : 0;
#pragma unroll 1
            for (int step = 0; step < steps; ++step, ring.advance()) {
                const bool real = step * DEPTH + column < hidden;
                const u16* from = weight + (real ? step * DEPTH + column : 0);
                ring.await_empty();
                if (offset == 0) {
                    arrive_expecting(ring.full(), TILE_BYTES);
                    copy_tile(ring.a(), x, 0, at.tile * TILE, step * DEPTH, ring.full());
                }
#pragma unroll
                for (int i = 0; i < LINES; ++i)
                    if (i < lines) copy_chunk(ring.b() + offset + i * 2048, (const u8*)from + u64(neurons[i]) * u32(2 * hidden), real);
                arrive_after_chunks(ring.full());
            }
        }
        await_chunks();
    } else {
        claim_registers<216>();
        float sums[128];
        for (int job = blockIdx.x; at.find(job); job += gridDim.x) {
            multiply<STRAIGHT, 1>(sums, ring, steps, group);
            const int left = at.length - at.first, *its = members + i64(at.tile) * capacity + at.first;
            if (bias) add_bias(sums, [&](int column) { return bias[its[min(column, left - 1)]]; });
            u16* row = out + (i64(at.tile) * TILE + first_row()) * capacity + at.first;
            store_row<0>(sums, row, left);
            store_row<1>(sums, row + 8 * capacity, left);
        }
    }
}
