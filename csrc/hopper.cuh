// Hopper's barriers, copy engine and tensor cores, as plain PTX: no header of CUDA's or torch's is needed.
// The including file is compiled with BF16 defined as 1, or as 0 for fp16.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
#if BF16
#define NARROW "bf16"
#else
#define NARROW "f16"
#endif

constexpr u32 WHOLE_WARP = 0xffffffff;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

INLINE u8* dynamic_memory() {
    extern __shared__ __align__(16) u8 dynamic[];
    return dynamic;
}

INLINE float widened(u16 narrow) {
    float value;
    asm("cvt.f32." NARROW " %0, %1;" : "=f"(value) : "h"(narrow));
    return value;
}

// Two floats, rounded, with `low` in the lower half.
INLINE u32 narrow_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn." NARROW "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// All ones in each half that is above zero or NaN.
INLINE u32 positive_halves(u32 pair) {
    u32 mask;
    asm("set.gtu.u32." NARROW "x2 %0, %1, %2;" : "=r"(mask) : "r"(pair), "r"(0));
    return mask;
}

// Plus the value of the lane `step` before, where there is one. The whole warp calls it.
INLINE u32 plus_earlier(u32 value, int step) {
    asm volatile("{ .reg .b32 earlier; .reg .pred there;\n"
                 "shfl.sync.up.b32 earlier|there, %0, %1, 0, -1; @there add.u32 %0, %0, earlier; }" : "+r"(value) : "r"(step));
    return value;
}

// Clusters and registers

INLINE u32 rank_in_cluster() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// The 128 threads of one warp group meet. Only one group of a block may do so.
INLINE void sync_group() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

template <int COUNT> INLINE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Barriers in shared memory, by their address

INLINE void init_barrier(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

// At the same barrier of the cluster's block `rank`.
INLINE void arrive_at(u32 barrier, u32 rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier), "r"(rank) : "memory");
}

INLINE void await(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

// The copy engine. What lies outside the matrix arrives as zeros.

INLINE void copy_tile(u32 to, const TensorMap& from, int matrix, int row, int column, u32 barrier) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
        ::"r"(to), "l"(&from), "r"(column), "r"(row), "r"(matrix), "r"(barrier) : "memory");
}

INLINE void copy_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// To the same place in each block of the cluster whose bit is set in `blocks`.
INLINE void copy_tile_to(u16 blocks, u32 to, const TensorMap& from, int matrix, int row, int column, u32 barrier) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;"
        ::"r"(to), "l"(&from), "r"(column), "r"(row), "r"(matrix), "r"(barrier), "h"(blocks) : "memory");
}

// Copies by single threads, for rows that do not lie together

// 16 bytes, or zeros if not `real`.
INLINE void copy_chunk(u32 to, const void* from, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

// Counts as one of the barrier's arrivals, once this thread's chunks are there.
INLINE void arrive_after_chunks(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void await_chunks() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lets the tensor cores see what this thread has stored in shared memory. It also waits for the thread's loads.
INLINE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Tensor cores

// Operands lie in lines of 64 numbers, from a multiple of 1024 bytes on. This moves a byte's offset to its true place.
INLINE u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & 0x70); }

// A line runs along the depth, or if `TURNED` across it: then each 64 lines hold the next 64 columns.
template <bool TURNED> INLINE u64 describe(u32 address, int depth) {
    const u64 start = (address + depth * (TURNED ? 128 : 2)) >> 4 & 0x3fff, between_columns = TURNED ? 8192 >> 4 : 1;
    return start | between_columns << 16 | u64(1024 >> 4) << 32 | 1ull << 62;
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from reading sums before the wait that precedes this.
template <int COUNT> INLINE void settle(float (&sums)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_32(i) \
    SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12), SUMS_4(i + 16), SUMS_4(i + 20), SUMS_4(i + 24), SUMS_4(i + 28)
#define FIRST_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_64 FIRST_32 ", " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FIRST_96 FIRST_64 ", " \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FIRST_128 FIRST_96 ", " \
    "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// A, B, ADD and TURN number the operands that follow the sums.
#define MULTIPLY(COLUMNS, REGISTERS, A, B, ADD, TURN, ...) \
    asm volatile( \
        "{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n" \
        "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." NARROW "." NARROW " {" REGISTERS "}, " \
        "%" #A ", %" #B ", add, 1, 1, %" #TURN ", %" #TURN "; }" \
        : __VA_ARGS__ : "l"(a), "l"(b), "r"(int(add)), "n"(int(TURNED)))

// sums [64, 2 COUNT] = a bᵀ over a depth of 16, plus what they held if `add`. In warp w of the group, a lane's
// sums[4 j + 2 h + e] is at row 16 w + 8 h + lane / 4 and column 8 j + 2 (lane % 4) + e.
template <bool TURNED, int COUNT> INLINE void multiply_whole(float (&sums)[COUNT], u64 a, u64 b, bool add) {
    if constexpr (COUNT == 32) MULTIPLY(64, FIRST_32, 32, 33, 34, 35, SUMS_32(0));
    else if constexpr (COUNT == 64) MULTIPLY(128, FIRST_64, 64, 65, 66, 67, SUMS_32(0), SUMS_32(32));
    else if constexpr (COUNT == 96) MULTIPLY(192, FIRST_96, 96, 97, 98, 99, SUMS_32(0), SUMS_32(32), SUMS_32(64));
    else MULTIPLY(256, FIRST_128, 128, 129, 130, 131, SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96));
}

// The same for half of the columns, with only b turned. A block of 512 threads starts with too few registers for all.
template <int HALF> INLINE void multiply_half(float (&sums)[128], u64 a, u64 b, bool add) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %66, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32." NARROW "." NARROW " {" FIRST_64 "}, %64, %65, add, 1, 1, 0, 1; }"
        : SUMS_32(64 * HALF), SUMS_32(64 * HALF + 32)
        : "l"(a), "l"(b), "r"(int(add)));
}
