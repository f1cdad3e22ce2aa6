// The sparse FFN's SpMMs, whose left operand A is given as buckets of entries. layouts.cuh defines
// the terms, and ffn_entries.cu lists the entries' fields.
//
//   by rows      tiles of 128 tokens     y = h downᵀ, or dx = dg gate + du up     [tokens, hidden]
//   by columns   groups of 64 neurons    dgᵀ x, duᵀ x and hᵀ dy                   [neurons, hidden]
//
// The kernel is persistent, and uses the pipeline of tiles.cuh. A job is one tile × 256 columns of
// the result. K runs along the tile's union, one bucket at a time:
//
//     a bucket's entries   --- scattered into zeros --->   A [128, 64]
//     its 64 union indices --- gather rows of the dense operand --->   B [64, 256]
//
// So the dense A exists only in shared memory. With two matrices, by rows, each bucket takes two
// steps: dg with the rows of gate, and du with the rows of up. By columns, dg and du are the upper
// and the lower half of A, and share their rows of x. hᵀ dy is a separate *down job*, which uses
// only the upper half.
//
//   warpgroups 0, 1        Consumers.
//   warpgroup 2            Gathers each step's rows of B with cp.async, 16 rows per warp.
//   warpgroup 3, warps 0-2 Take turns at scattering a step's entries into A.
//   warpgroup 3, warp 3    The scheduler, of which one thread works. It takes jobs from an atomic
//                          counter, and posts their steps in the block's `WorkQueue` well ahead, so
//                          that no other warp waits for an index.
//
// Defines:
//   BY_COLUMNS   1 for the weight gradients, and 0 for y and dx.
//   MATRICES     1 or 2: by rows the weights, and by columns the gradients other than down's.
//   FP32_OUT     1 if the results are fp32, and 0 if they have 16 bits.
//   ACCUMULATE   1 to add to the fp32 results in place. Down jobs still overwrite theirs.
#include "tiles.cuh"

constexpr int ENTRY_VALUES = BY_COLUMNS ? MATRICES + 1 : MATRICES;
constexpr int TILE_ROWS = BY_COLUMNS ? GROUP : TILE;
constexpr int STEPS_PER_BUCKET = BY_COLUMNS ? 1 : MATRICES;
constexpr int GATHER_WARPS = 4;
constexpr int SCATTER_WARPS = 3;
// The work queue is short, because taking jobs late balances the blocks better. Its length is a
// multiple of SCATTER_WARPS so that a slot always goes to the same scatter warp, since an
// mbarrier's parity can only tell neighbouring phases apart.
constexpr int QUEUE_SLOTS = 3 * SCATTER_WARPS;
constexpr int ENTRIES_PER_LANE = 10;  // that a scatter warp loads at once

template <int VALUES> struct EntryWith { using Type = u64; };
template <> struct EntryWith<1> { using Type = u32; };
using Entry = EntryWith<ENTRY_VALUES>::Type;
#if FP32_OUT
using OutValue = float;
#else
using OutValue = u16;
#endif

// The kernel's parameters, which its signature describes.
struct SpmmParams {
    const Entry* entries;
    int* bucket_sizes;
    const int* union_indices;
    const int* union_lengths;
    const int* row_order;
    const u16* dense[2];
    const float* bias;
    OutValue* outs[3];
    int tiles;
    int capacity;
    int hidden;
    int rows;
    int heavy_tiles;
};

struct alignas(16) SpmmJob {
    int tile;
    int first_column;
    int is_down;
    int steps;  // 0 tells a warp to exit

    // Returns how many halves of A are in use. Each belongs to one consumer warpgroup.
    INLINE int halves() const {
        if (!BY_COLUMNS) return 2;
        return is_down ? 1 : MATRICES;
    }
};

struct alignas(16) SpmmStep {
    SpmmJob job;
    int bucket;
    int indices_left;  // the length of the union from this bucket on
    int operand;       // which dense operand to gather, and so which values to scatter
};

// A circular buffer in shared memory, through which the scheduler feeds the gather and the scatter
// warps. Steps are numbered through all the block's jobs.
struct WorkQueue {
    alignas(16) u32 indices[QUEUE_SLOTS][TILE_K];  // each step's part of the union
    SpmmStep steps[QUEUE_SLOTS];
    SpmmJob stage_jobs[STAGES];  // the job of each pipeline stage, for the consumers
    u64 full[QUEUE_SLOTS];       // mbarriers
    u64 empty[QUEUE_SLOTS];

    INLINE SpmmStep wait_for_step(u32 number) const {
        mbarrier_wait(smem_address(full + number % QUEUE_SLOTS), number / QUEUE_SLOTS % 2);
        return steps[number % QUEUE_SLOTS];
    }

    // Call this only after what was read from the slot has been used. TMA does not wait for loads
    // that are still in flight before it overwrites the slot.
    INLINE void release(u32 number) const {
        mbarrier_arrive(smem_address(empty + number % QUEUE_SLOTS));
    }
};

// The scheduler thread.
INLINE void schedule_steps(const SpmmParams& p, WorkQueue& queue) {
    // A slice is 256 columns of the result. By columns, the down jobs count as further slices.
    const int slices = ceil_div(p.hidden, TILE_N);
    const int jobs_per_tile = (BY_COLUMNS ? 2 : 1) * slices;
    const int jobs = p.tiles * jobs_per_tile;
    const int tile_buckets = p.capacity / TILE_K;

    u32 posted = 0;
    const auto post = [&](const SpmmStep& step) {
        const u32 slot = posted % QUEUE_SLOTS;
        const u32 full = smem_address(queue.full + slot);
        mbarrier_wait(smem_address(queue.empty + slot), (posted++ / QUEUE_SLOTS % 2) ^ 1);
        queue.steps[slot] = step;
        if (!step.job.steps) return mbarrier_arrive(full);
        mbarrier_arrive_expect_tx(full, 4 * TILE_K);
        tma_load_bytes(smem_address(queue.indices[slot]),
                       p.union_indices + i64(step.bucket) * TILE_K, 4 * TILE_K, full);
    };

    for (int number = blockIdx.x; number < jobs;) {
        // The heavy tiles take longest, so all their jobs start first. The other tiles go slice by
        // slice, so that a slice of the dense operand stays in L2.
        const int light_number = number - p.heavy_tiles * jobs_per_tile;
        const int slice = light_number < 0 ? number % jobs_per_tile
                                           : light_number / (p.tiles - p.heavy_tiles);
        const int tile = light_number < 0
                             ? number / jobs_per_tile
                             : p.heavy_tiles + light_number % (p.tiles - p.heavy_tiles);
        const int length = p.union_lengths[tile];

        // An empty union still takes one step, to write its zeros, unless they would be added.
        const SpmmJob job{tile, slice % slices * TILE_N, slice >= slices,
                          max(ceil_div(length, TILE_K) * STEPS_PER_BUCKET, 1)};
        const bool skip = ACCUMULATE && !job.is_down && !length;
        for (int step = 0; step < job.steps && !skip; ++step) {
            const int bucket = step / STEPS_PER_BUCKET;
            post({job, tile * tile_buckets + bucket, length - bucket * TILE_K,
                  BY_COLUMNS ? job.is_down : step % STEPS_PER_BUCKET});
        }
        // The counter is raised once per job, and the last time wraps it around to zero.
        number = gridDim.x + atomicInc((u32*)p.bucket_sizes + p.tiles * tile_buckets, jobs - 1);
    }
    // Each scatter warp gets a step that tells it to exit. Their `operand` numbers these steps.
    for (int i = 0; i < SCATTER_WARPS; ++i) post({{}, 0, 0, i});
}

// A gather warp. It copies 16 rows of B in each step, and its lanes cover a row's 256 columns.
INLINE void gather_rows(const SpmmParams& p, const WorkQueue& queue, GemmPipeline& pipe) {
    constexpr int ROWS = TILE_K / GATHER_WARPS;
    const int lane = threadIdx.x % 32;
    const int first_row = threadIdx.x / 32 % GATHER_WARPS * ROWS;
    for (u32 number = 0;; ++number, pipe.advance()) {
        const SpmmStep step = queue.wait_for_step(number);
        u32 indices[ROWS];
#pragma unroll
        for (int k = 0; k < ROWS; k += 4) {
            *(uint4*)(indices + k) =
                *(const uint4*)(queue.indices[number % QUEUE_SLOTS] + first_row + k);
        }
        // Rows past the union's end, and columns past `hidden`, are filled with zeros.
        const int column = step.job.first_column + 8 * lane;
        const int valid_rows = column < p.hidden ? step.indices_left - first_row : 0;
        const u8* src = (const u8*)((step.operand ? p.dense[1] : p.dense[0]) + column);
        // B is MN-major, so each 8 lanes write to their own 64 lines of 128 bytes.
        const u32 dst = pipe.b() + lane / 8 * (TILE_K * 128) + first_row * 128;
        pipe.wait_empty();
        if (step.job.steps) {
#pragma unroll
            for (int k = 0; k < ROWS; ++k) {
                const int swizzled_chunk = (lane % 8) ^ (k % 8);
                cp_async(dst + k * 128 + swizzled_chunk * 16,
                         src + u64(indices[k]) * u32(2 * p.hidden), k < valid_rows);
            }
        }
        cp_async_mbarrier_arrive(pipe.full());
        queue.release(number);
        if (!step.job.steps) return cp_async_wait_all();
    }
}

// Stores the low 16 bits of `value` in shared memory if `valid`, with a predicate and no branch.
INLINE void store_shared_if(u32 dst, u32 value, bool valid) {
    asm volatile("{ .reg .pred valid; setp.ne.b32 valid, %2, 0; @valid st.shared.u16 [%0], %1; }"
                 ::"r"(dst), "h"(u16(value)), "r"(int(valid)) : "memory");
}

// A step's bucket, whose first entries a scatter warp has prefetched into its registers.
struct PrefetchedBucket {
    SpmmStep step;
    int size;
    int loaded_end;
    Entry entries[ENTRIES_PER_LANE];

    // Loads the entries from `first` up to `end`, or as many of them as the registers hold.
    INLINE void load(const SpmmParams& p, int first, int end) {
        const Entry* src =
            p.entries + i64(step.bucket) * (TILE_ROWS * TILE_K) + first + threadIdx.x % 32;
        loaded_end = first + min(ceil_div(end - first, 32), ENTRIES_PER_LANE) * 32;
#pragma unroll
        for (int i = 0; i < ENTRIES_PER_LANE; ++i)
            entries[i] = first + 32 * i < end ? src[32 * i] : 0;
    }

    // Waiting for the size would take as long as loading the entries, so this loads about
    // `expected_size` entries before the size is known.
    INLINE PrefetchedBucket(
        const SpmmParams& p, const WorkQueue& queue, u32 number, int expected_size)
        : step(queue.wait_for_step(number)) {
        size = p.bucket_sizes[step.bucket];
        load(p, 0, expected_size);
    }

    // Writes each entry's value into the zeroed A at the address `a`, loading more as needed.
    INLINE void scatter(const SpmmParams& p, u32 a) {
        for (int first = 0;; load(p, first, size)) {
            const int end = min(size, loaded_end);
#pragma unroll
            for (int i = 0; i < ENTRIES_PER_LANE; ++i) {
                if (i % 2 == 0 && first + 32 * i >= end) break;
                const bool valid = first + 32 * i + int(threadIdx.x % 32) < end;
                const u32 dst = a + swizzle(2 * u16(entries[i]));
                // Field 0 is the coordinate. A down job takes h, which is the last field.
                const int field = 1 + step.operand * (BY_COLUMNS ? MATRICES : 1);
                store_shared_if(dst, entries[i] >> (16 * field), valid);
                if constexpr (BY_COLUMNS && MATRICES == 2) {
                    // du goes to the lower half of A.
                    store_shared_if(
                        dst + A_BYTES / 2, u64(entries[i]) >> 32, valid && !step.operand);
                }
            }
            first = loaded_end;
            if (first >= size) return;
        }
    }
};

// A scatter warp, which builds A for every third step.
INLINE void scatter_entries(const SpmmParams& p, WorkQueue& queue, GemmPipeline& pipe, int warp) {
    const int lane = threadIdx.x % 32;
    PrefetchedBucket current(p, queue, warp, 32 * ENTRIES_PER_LANE);
    pipe.advance(warp);
    for (u32 number = warp; current.step.job.steps;) {
        // 1. Start to load this warp's next bucket, guessing its size from the current one's.
        const int expected_size = current.size + current.size / 2 + 64;
        const PrefetchedBucket next(p, queue, number + SCATTER_WARPS, expected_size);

        // 2. Label the stage with its job, and zero the halves of A that are in use.
        pipe.wait_empty();
        if (lane == 0) queue.stage_jobs[pipe.stage] = current.step.job;
#pragma unroll 16
        for (int offset = 0; offset < current.step.job.halves() * (A_BYTES / 2); offset += 512) {
            asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};"
                         ::"r"(pipe.a() + offset + 16 * lane) : "memory");
        }
        __syncwarp();

        // 3. Scatter the entries, and hand the stage to the consumers.
        current.scatter(p, pipe.a());
        fence_proxy_async();
        mbarrier_arrive(pipe.full());
        queue.release(number);

        current = next;
        number += SCATTER_WARPS;
        pipe.advance(SCATTER_WARPS);
    }
    // The warp that got the first of the exit steps passes it on to the consumers.
    if (current.step.operand == 0) {
        pipe.wait_empty();
        if (lane == 0) queue.stage_jobs[pipe.stage] = {};
        mbarrier_arrive(pipe.full());
    }
}

// Returns where one of the 128 rows of a job's result goes, or null for a row past the end.
INLINE OutValue* output_row(const SpmmParams& p, const SpmmJob& job, int row) {
    const int sorted_row = job.tile * TILE_ROWS + row % TILE_ROWS;
    if (sorted_row >= p.rows) return nullptr;
    OutValue* out;
    if (job.is_down) out = p.outs[MATRICES];
    else out = row < TILE_ROWS ? p.outs[0] : p.outs[1];
    return out + i64(p.row_order[sorted_row]) * p.hidden + job.first_column;
}

// Returns the job of the current stage. Lane 0 reads it, because it is the lane that will release
// the stage.
INLINE SpmmJob read_stage_job(const WorkQueue& queue, const GemmPipeline& pipe) {
    const SpmmJob job = threadIdx.x % 32 ? SpmmJob{} : queue.stage_jobs[pipe.stage];
    const auto broadcast = [](int value) { return __shfl_sync(ALL_LANES, value, 0); };
    return {broadcast(job.tile), broadcast(job.first_column), broadcast(job.is_down),
            broadcast(job.steps)};
}

// A consumer warpgroup.
INLINE void consume(
    const SpmmParams& p, const WorkQueue& queue, GemmPipeline& pipe, int warpgroup) {
    float acc[128];
    while (true) {
        pipe.wait_full();
        const SpmmJob job = read_stage_job(queue, pipe);
        const int steps = job.steps;
        if (!steps) return;
        if (warpgroup >= job.halves()) {
            // This warpgroup has no rows in the job, but it must still release the stages.
            for (int step = 0; step < steps; ++step, pipe.advance()) {
                pipe.wait_full();
                __syncwarp();
                release_stage<1>(pipe.empty());
            }
            continue;
        }
        OutValue* first_dst = output_row(p, job, accumulator_row());
        OutValue* second_dst = output_row(p, job, accumulator_row() + 8);
        gemm_mainloop<B_MN_MAJOR, 1>(acc, pipe, steps, warpgroup);
        if (!BY_COLUMNS && p.bias) {
            add_bias(acc, [&](int column) {
                return p.bias[min(job.first_column + column, p.hidden - 1)];
            });
        }
#if ACCUMULATE
        if (!job.is_down) {
            accumulate_row<0>(acc, first_dst, p.hidden - job.first_column);
            accumulate_row<1>(acc, second_dst, p.hidden - job.first_column);
            continue;
        }
#endif
        store_row<0>(acc, first_dst, p.hidden - job.first_column);
        store_row<1>(acc, second_dst, p.hidden - job.first_column);
    }
}

// The grid must have no more blocks than there are jobs.
extern "C" __global__ void __launch_bounds__(512, 1) union_products_hopper(
    const Entry* entries,      // [buckets, TILE_ROWS × 64]
    int* bucket_sizes,         // [buckets + 1]. The last counts the jobs taken, from 0 back to 0.
    const int* union_indices,  // [tiles, capacity]
    const int* union_lengths,  // [tiles]
    const int* row_order,      // [rows]: the token or the neuron at each sorted position
    const u16* dense,          // by rows the first weight [neurons, hidden], and by columns x
    const u16* second_dense,   // by rows the second weight, and by columns dy
    const float* bias,         // [hidden], or null; only by rows
    OutValue* out,             // out: [rows, hidden]
    OutValue* second_out,      // out: only by columns, where the last result is the down job's
    OutValue* third_out,       // out: only by columns, with two matrices
    int tiles,
    int capacity,
    int hidden,  // a multiple of 8
    int rows,
    int heavy_tiles) {  // how many of the first tiles start ahead of all others
    const SpmmParams p{entries, bucket_sizes, union_indices, union_lengths, row_order,
                       {dense, second_dense}, bias, {out, second_out, third_out},
                       tiles, capacity, hidden, rows, heavy_tiles};
    __shared__ WorkQueue queue;
    GemmPipeline pipe;
    if (threadIdx.x == 0) {
        // All the gather warps and one scatter warp work on each step.
        constexpr int THREADS_PER_STEP = 32 * (GATHER_WARPS + 1);
        for (int slot = 0; slot < QUEUE_SLOTS; ++slot) {
            mbarrier_init(smem_address(queue.full + slot), 1);
            mbarrier_init(smem_address(queue.empty + slot), THREADS_PER_STEP);
        }
        pipe.init_barriers(THREADS_PER_STEP, CONSUMER_WARPS);
    }
    __syncthreads();

    const int warpgroup = uniform_warpgroup_id();
    if (warpgroup < CONSUMER_WARPGROUPS) {
        setmaxnreg_inc<176>();
        consume(p, queue, pipe, warpgroup);
    } else if (warpgroup == CONSUMER_WARPGROUPS) {
        setmaxnreg_dec<64>();
        gather_rows(p, queue, pipe);
    } else {
        setmaxnreg_dec<96>();
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32 % 4, 0);
        if (warp < SCATTER_WARPS) scatter_entries(p, queue, pipe, warp);
        else if (threadIdx.x % 32 == 0) schedule_steps(p, queue);
    }
}
