// Thin wrappers of the PTX that the kernels for packed weights need: cp.async groups, named
// barriers and programmatic dependent launch (PDL). Everything here compiles for Ampere and later.
#pragma once
#include "hopper.cuh"

// Copies 16 bytes into shared memory, and has L2 fetch the rest of their 128-byte line.
INLINE void cp_async_streaming(u32 dst, const void* src) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                 ::"r"(dst), "l"(src) : "memory");
}

// Makes one group of the copies that this thread has started since its last commit.
INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's groups are unfinished.
template <int PENDING> INLINE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Synchronizes `threads` threads of the block at a named barrier, whose number is from 1 to 15.
INLINE void named_barrier_sync(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A kernel launched with PDL may start as soon as every block of the previous kernel has called
// `pdl_launch_dependents`. It must call `pdl_wait` before it touches memory that the previous
// kernel uses. GPUs before Hopper have neither PDL nor the bulk prefetch.
#if __CUDA_ARCH__ >= 900
INLINE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Prefetches into L2, which is safe even before `pdl_wait`. Both arguments are multiples of 16.
INLINE void prefetch_l2(const void* src, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(src), "r"(bytes));
}
#else
INLINE void pdl_launch_dependents() {}
INLINE void pdl_wait() {}
INLINE void prefetch_l2(const void*, u32) {}
#endif

// Hides from the compiler how a value was computed, so that it keeps the value in a register and
// does not recompute it in a loop.
INLINE u32 keep_in_register(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}
template <class T> INLINE const T* keep_in_register(const T* pointer) {
    asm volatile("" : "+l"(pointer));
    return pointer;
}

// Returns `sum` plus the dot product of the two 16-bit `halves` with the two bytes in the lower or
// upper HALF of `bytes`.
template <int HALF> INLINE u32 dp2a(u32 halves, u32 bytes, u32 sum) {
    if constexpr (HALF) {
        asm("dp2a.hi.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
    } else {
        asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
    }
    return sum;
}

// Returns (bits & mask) | fill in one instruction. The compiler takes two if both are constants.
INLINE u32 and_or(u32 bits, u32 mask, u32 fill) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(fill));
    return result;
}

// Returns a × b + c for two pairs of 16-bit floats. Ampere has no other arithmetic in bf16.
INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn." PTX_DTYPE "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}
