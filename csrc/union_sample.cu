// The sparse FFN's SDDMM: x weightᵀ + bias, computed for each token tile only at the neurons of its
// union. It gives u in forward, and dy down in backward. layouts.cuh defines the terms.
//
//   x [tokens, hidden], weight [neurons, hidden]   -->   out [sorted rows, capacity]
//
//   out[r, j] = x[token_order[r]] · weight[n] + bias[n],   where n = union_indices[r / 128, j]
//
// The kernel is persistent, and uses the pipeline of tiles.cuh. A job is a span of one to four
// buckets, and so a tile's 128 tokens × up to 256 positions of its union. Each block starts with
// the job of its own index, and then takes jobs from a work queue, which is an atomic counter.
//
//   warpgroups 0, 1   Consumers. They choose a wgmma of 64, 128, 192 or 256 columns for each job.
//   warpgroup 2       The producer. It gathers the rows of x and of the weight with cp.async, and
//                     labels each stage with its job, from which the consumers learn what to do.
//
// With FP8, x and the weight are E4M3, and `hidden` counts pairs of their values. The epilogue
// multiplies by both scales before it adds the bias. That recomputes what twell_gate.cu gave.
#include "tiles.cuh"

struct SddmmParams {
    const u16* x;
    const u16* weight;
    const float* bias;
    const int* token_order;
    const int* union_indices;
    const int* union_lengths;
    u16* out;
    int tokens;
    int hidden;
    int capacity;
    float scale;
};

// The part of the result that a span covers.
struct SddmmJob {
    int tile;
    int first_column;
    int columns;

    INLINE SddmmJob(const SddmmParams& p, BucketSpan span) {
        tile = span.first() / (p.capacity / BUCKET_WIDTH);
        first_column = span.first() % (p.capacity / BUCKET_WIDTH) * BUCKET_WIDTH;
        columns = min(p.union_lengths[tile] - first_column, span.count() * BUCKET_WIDTH);
    }
};

// The label of a stage that tells the consumers to exit.
constexpr BucketSpan STOP{-1};

// The producer's part of a job. Eight threads copy one row's 128 bytes of a step, so the warpgroup
// copies 16 rows at a time.
INLINE void produce(
    const SddmmParams& p, BucketSpan span, GemmPipeline& pipe, BucketSpan* stage_spans) {
    constexpr int X_COPIES = TILE / 16;  // per thread and step
    constexpr int WEIGHT_COPIES = TILE_N / 16;
    constexpr int COPY_STRIDE = 16 * 128;  // bytes of shared memory between a thread's copies
    const int thread = threadIdx.x % 128;
    const int row = thread / 8;
    const int column = thread % 8 * 8;
    const u32 offset = swizzle(thread * 16);
    const u32 row_bytes = 2 * p.hidden;
    const SddmmJob job(p, span);

    // 1. Look up the tokens and the neurons whose rows this thread copies.
    u32 tokens[X_COPIES];
    u32 neurons[WEIGHT_COPIES];
#pragma unroll
    for (int i = 0; i < X_COPIES; ++i)
        tokens[i] = p.token_order[min(job.tile * TILE + row + 16 * i, p.tokens - 1)];
#pragma unroll
    for (int i = 0; i < WEIGHT_COPIES; ++i) {
        const bool in_span = 16 * i < span.count() * BUCKET_WIDTH;
        neurons[i] = in_span ? p.union_indices[i64(span.first()) * BUCKET_WIDTH + row + 16 * i] : 0;
    }
    // Rows of B past the union's end are not loaded. Their stale data reaches only columns of the
    // result that nobody reads.
    const int weight_copies = ceil_div(job.columns - row, 16);

    // 2. Fill one stage for each step along K, with zeros past the end of `hidden`.
#pragma unroll 1
    for (int k = 0; k < p.hidden; k += TILE_K, pipe.advance()) {
        const bool valid = k + column < p.hidden;
        const u8* x = (const u8*)(p.x + (valid ? k + column : 0));
        const u8* weight = (const u8*)(p.weight + (valid ? k + column : 0));
        pipe.wait_empty();
        if (thread == 0) {
            stage_spans[pipe.stage] = span;
            mbarrier_arrive(pipe.full());
        }
#pragma unroll
        for (int i = 0; i < X_COPIES; ++i)
            cp_async(pipe.a() + offset + i * COPY_STRIDE, x + u64(tokens[i]) * row_bytes, valid);
#pragma unroll
        for (int i = 0; i < WEIGHT_COPIES; ++i) {
            if (i < weight_copies) {
                const u32 dst = pipe.b() + offset + i * COPY_STRIDE;
                cp_async(dst, weight + u64(neurons[i]) * row_bytes, valid);
            }
        }
        cp_async_mbarrier_arrive(pipe.full());
    }
}

// A consumer warpgroup's part of a job that is BUCKETS buckets wide.
template <int BUCKETS>
INLINE void consume(const SddmmParams& p, BucketSpan span, GemmPipeline& pipe, int warpgroup) {
    const SddmmJob job(p, span);
    // If they were left uninitialized, the accumulators of all four widths would be live at once.
    float acc[BUCKETS * BUCKET_WIDTH / 2] = {};
    gemm_mainloop<BOTH_K_MAJOR, 1>(acc, pipe, ceil_div(p.hidden, TILE_K), warpgroup);
    if constexpr (FP8) apply_scale(acc, p.scale);
    if (p.bias) {
        add_bias(acc, [&](int column) {
            return p.bias[p.union_indices[i64(span.first()) * BUCKET_WIDTH + column]];
        });
    }
    u16* dst = p.out + (i64(job.tile) * TILE + accumulator_row()) * p.capacity + job.first_column;
    store_row<0>(acc, dst, job.columns);
    store_row<1>(acc, dst + 8 * p.capacity, job.columns);
}

extern "C" __global__ void __launch_bounds__(384, 1) union_sample_hopper(
    const u16* x,              // [tokens, hidden]
    const u16* weight,         // [neurons, hidden]
    const float* bias,         // [neurons], or null
    const int* token_order,    // [tokens]
    const int* union_indices,  // [tiles, capacity]
    const int* union_lengths,  // [tiles]
    const BucketSpan* spans,   // both `SpanList`s
    FfnCounters* counters,
    u16* out,                  // out: [sorted rows, capacity]
    int span_list,             // the `SpanList` whose jobs to run
    int tokens,
    int hidden,
    int capacity,
    const float* x_scale,      // this and the next are scalars, or null without FP8
    const float* weight_scale) {
    const SddmmParams p{
        x, weight, bias, token_order, union_indices, union_lengths, out, tokens, hidden, capacity,
        FP8 ? *x_scale * *weight_scale : 1};
    const int jobs = counters->span_counts[span_list];
    const int warpgroup = uniform_warpgroup_id();
    if (blockIdx.x >= jobs) return;
    spans += span_list * ceil_div(tokens, TILE) * ceil_div(capacity, TILE_N);

    __shared__ BucketSpan stage_spans[STAGES];
    __shared__ int next_jobs[2];  // double-buffered, so that one barrier per job suffices
    // A stage is full once the copies of 128 threads have landed, and its label is written.
    GemmPipeline pipe;
    if (threadIdx.x == 0) pipe.init_barriers(128 + 1, CONSUMER_WARPS);
    __syncthreads();

    if (warpgroup == CONSUMER_WARPGROUPS) {
        // The producer.
        setmaxnreg_dec<88>();
        const bool leader = threadIdx.x % 128 == 0;
        for (int job = blockIdx.x, buffer = 0; job < jobs; job = next_jobs[buffer], buffer ^= 1) {
            // The list is taken from its end, where the spans of the longest unions are.
            produce(p, spans[jobs - 1 - job], pipe, stage_spans);
            // The counter is raised once per job, and the last time wraps it around to zero.
            if (leader) next_jobs[buffer] = gridDim.x + atomicInc(&counters->jobs_taken, jobs - 1);
            warpgroup_sync();
        }
        pipe.wait_empty();
        if (leader) {
            stage_spans[pipe.stage] = STOP;
            mbarrier_arrive(pipe.full());
        }
        mbarrier_arrive(pipe.full());
        cp_async_wait_all();
    } else {
        // The consumers.
        setmaxnreg_inc<208>();
        while (true) {
            pipe.wait_full();
            // Lane 0 reads the label, because it is the lane that will release the stage.
            const int code = threadIdx.x % 32 ? 0 : stage_spans[pipe.stage].code;
            const BucketSpan span{__shfl_sync(ALL_LANES, code, 0)};
            if (span.code == STOP.code) return;
            if (span.count() == 4) consume<4>(p, span, pipe, warpgroup);
            else if (span.count() == 3) consume<3>(p, span, pipe, warpgroup);
            else if (span.count() == 2) consume<2>(p, span, pipe, warpgroup);
            else consume<1>(p, span, pipe, warpgroup);
        }
    }
}
