// Basic types, and thin wrappers of the PTX for clusters, mbarriers, TMA, cp.async and wgmma.
//
// Every source includes this file, and none needs a header of CUDA's or torch's. A kernel for older
// GPUs may include it too, as long as it calls nothing that needs Hopper.
//
// Defines:
//   BF16   1 if 16-bit floats are bf16, and 0 if they are fp16. Either is held in a u16.
//   FP8    1 if `wgmma` multiplies K-major operands in E4M3. It is optional.
#pragma once

#ifndef FP8
#define FP8 0
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
#if BF16
#define PTX_DTYPE "bf16"
#else
#define PTX_DTYPE "f16"
#endif

constexpr u32 ALL_LANES = 0xffffffff;

// A TMA descriptor (CUtensorMap), which `cuda.tensor_map` builds on the host.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

// Converts a pointer into shared memory to the 32-bit address that PTX takes.
INLINE u32 smem_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Returns the start of the block's dynamic shared memory.
INLINE u8* dynamic_smem() {
    extern __shared__ __align__(16) u8 dynamic[];
    return dynamic;
}

// ---- 16-bit floats ----

INLINE float to_float(u16 bits) {
    float value;
    asm("cvt.f32." PTX_DTYPE " %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Rounds two floats to 16 bits each, and packs them with `low` in the lower half.
INLINE u32 pack_floats(float low, float high) {
    u32 pair;
    asm("cvt.rn." PTX_DTYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Returns 0xffff in each half of `pair` that is above zero or NaN, and 0 in any other half.
INLINE u32 positive_mask(u32 pair) {
    u32 mask;
    asm("set.gtu.u32." PTX_DTYPE "x2 %0, %1, %2;" : "=r"(mask) : "r"(pair), "r"(0));
    return mask;
}

// ---- Warps, warpgroups and clusters ----

// Adds the value of the lane `delta` below this one, if there is one. The whole warp must call it.
INLINE u32 shfl_up_add(u32 value, int delta) {
    asm volatile(
        "{ .reg .b32 below; .reg .pred exists;\n"
        "shfl.sync.up.b32 below|exists, %0, %1, 0, -1; @exists add.u32 %0, %0, below; }"
        : "+r"(value) : "r"(delta));
    return value;
}

// Returns this block's index within its cluster.
INLINE u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

INLINE void cluster_sync() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Synchronizes the 128 threads of a warpgroup. The barrier's number is fixed, so only one warpgroup
// of a block may call it.
INLINE void warpgroup_sync() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

// These set a warpgroup's registers per thread, so that producers can give theirs to consumers.
template <int REGISTERS> INLINE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> INLINE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// ---- mbarriers, each named by its address in shared memory ----

INLINE void mbarrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes the barriers that this thread has initialized visible to the cluster.
INLINE void mbarrier_init_fence() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Arrives, and makes the current phase also wait for `bytes` from TMA.
INLINE void mbarrier_arrive_expect_tx(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void mbarrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier that has this address in the cluster's block `rank`.
INLINE void mbarrier_arrive_remote(u32 barrier, u32 rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier), "r"(rank) : "memory");
}

// Waits until the phase with this parity is complete.
INLINE void mbarrier_wait(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

// ---- TMA loads into shared memory, which report their bytes to `barrier` ----

// Loads the box that starts at (matrix, row, column). Elements outside the tensor arrive as zeros.
INLINE void tma_load(u32 dst, const TensorMap& src, int matrix, int row, int column, u32 barrier) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];"
        ::"r"(dst), "l"(&src), "r"(column), "r"(row), "r"(matrix), "r"(barrier) : "memory");
}

// Loads a box as `tma_load` does, into each block of the cluster whose bit is set in `block_mask`.
INLINE void tma_load_multicast(
    u16 block_mask, u32 dst, const TensorMap& src, int matrix, int row, int column, u32 barrier) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
        ::"r"(dst), "l"(&src), "r"(column), "r"(row), "r"(matrix), "r"(barrier), "h"(block_mask)
        : "memory");
}

// Loads contiguous bytes, which needs no descriptor.
INLINE void tma_load_bytes(u32 dst, const void* src, u32 bytes, u32 barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        ::"r"(dst), "l"(src), "r"(bytes), "r"(barrier) : "memory");
}

// ---- cp.async: copies by single threads, for gathering rows that are not adjacent ----

// Copies 16 bytes into shared memory, or writes 16 bytes of zeros there if not `valid`.
INLINE void cp_async(u32 dst, const void* src, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(dst), "l"(src), "r"(valid ? 16 : 0) : "memory");
}

// Counts as one of the barrier's expected arrivals, once this thread's copies have landed.
INLINE void cp_async_mbarrier_arrive(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Makes this thread's ordinary stores to shared memory visible to wgmma. It also waits for the
// thread's outstanding loads.
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- wgmma ----
//
// An operand starts at a multiple of 1024 bytes in shared memory. It consists of lines of 64
// elements (128 bytes), with the 128-byte swizzle, in one of two layouts:
//   K-major    A line holds 64 values of k for one row of A or one column of B.
//   MN-major   A line holds 64 rows or columns for one k. Each 64 lines hold the next 64 of them.

// Maps a byte offset to where the swizzle puts it, by XORing the index of its 16-byte chunk with
// the index of its line modulo 8.
INLINE u32 swizzle(u32 offset) { return offset ^ ((offset >> 3) & 0x70); }

// Returns the matrix descriptor of the operand at `address`, from `k` on.
template <bool MN_MAJOR> INLINE u64 wgmma_descriptor(u32 address, int k) {
    // Addresses and offsets count units of 16 bytes.
    const u64 start = ((address + k * (MN_MAJOR ? 128 : 2)) >> 4) & 0x3fff;
    const u64 leading_offset = MN_MAJOR ? 8192 >> 4 : 1;  // to the next 64 rows or columns
    constexpr u64 STRIDE_OFFSET = 1024 >> 4;              // to the next 8 lines
    constexpr u64 SWIZZLE_128B = 1;
    return start | leading_offset << 16 | STRIDE_OFFSET << 32 | SWIZZLE_128B << 62;
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed groups of wgmmas are unfinished.
template <int PENDING> INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from reading the accumulators before the preceding `wgmma_wait`.
template <int COUNT> INLINE void fence_accumulators(float (&acc)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

// wgmma names each accumulator register. ACC_n lists n of them as asm operands, and REGS_n lists
// the placeholders of the first n operands.
#define ACC_4(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define ACC_32(i) \
    ACC_4(i), ACC_4(i + 4), ACC_4(i + 8), ACC_4(i + 12), \
    ACC_4(i + 16), ACC_4(i + 20), ACC_4(i + 24), ACC_4(i + 28)
#define REGS_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGS_64 REGS_32 ", " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGS_96 REGS_64 ", " \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define REGS_128 REGS_96 ", " \
    "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
    "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, " \
    "%125, %126, %127"
// A, B, ADD and TRANSPOSE are the numbers of the four asm operands that follow the accumulators.
#if FP8
// An instruction takes the same 32 bytes of each line, which now hold 32 values of k. So a kernel
// loads and addresses an E4M3 matrix as if it were a 16-bit one of half the width.
#define WGMMA(N, REGS, A, B, ADD, TRANSPOSE, ...) \
    static_assert(!MN_MAJOR, "wgmma cannot transpose 8-bit operands"); \
    asm volatile( \
        "{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n" \
        "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" REGS "}, " \
        "%" #A ", %" #B ", add, 1, 1; }" \
        : __VA_ARGS__ : "l"(a), "l"(b), "r"(int(accumulate)))
#else
#define WGMMA(N, REGS, A, B, ADD, TRANSPOSE, ...) \
    asm volatile( \
        "{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n" \
        "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." PTX_DTYPE "." PTX_DTYPE " {" REGS "}, " \
        "%" #A ", %" #B ", add, 1, 1, %" #TRANSPOSE ", %" #TRANSPOSE "; }" \
        : __VA_ARGS__ : "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(MN_MAJOR)))
#endif

// Starts acc [64, N] = A [64, 16] B [16, N] in a warpgroup, where N = 2 COUNT. With `accumulate`,
// the result is added to acc. `a` and `b` are descriptors of operands with the same layout.
//
// In warp w of the warpgroup, a lane's acc[4 j + 2 h + e] is the element at
//   row 16 w + 8 h + lane / 4   and   column 8 j + 2 (lane % 4) + e.
template <bool MN_MAJOR, int COUNT>
INLINE void wgmma(float (&acc)[COUNT], u64 a, u64 b, bool accumulate) {
    if constexpr (COUNT == 32) {
        WGMMA(64, REGS_32, 32, 33, 34, 35, ACC_32(0));
    } else if constexpr (COUNT == 64) {
        WGMMA(128, REGS_64, 64, 65, 66, 67, ACC_32(0), ACC_32(32));
    } else if constexpr (COUNT == 96) {
        WGMMA(192, REGS_96, 96, 97, 98, 99, ACC_32(0), ACC_32(32), ACC_32(64));
    } else {
        WGMMA(256, REGS_128, 128, 129, 130, 131, ACC_32(0), ACC_32(32), ACC_32(64), ACC_32(96));
    }
}

// Starts a wgmma for the left or right HALF of 256 columns, with A K-major and B MN-major. A block
// of 512 threads starts with too few registers for one instruction over all 256.
template <int HALF> INLINE void wgmma_half(float (&acc)[128], u64 a, u64 b, bool accumulate) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %66, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32." PTX_DTYPE "." PTX_DTYPE " {" REGS_64 "}, "
        "%64, %65, add, 1, 1, 0, 1; }"
        : ACC_32(64 * HALF), ACC_32(64 * HALF + 32)
        : "l"(a), "l"(b), "r"(int(accumulate)));
}
