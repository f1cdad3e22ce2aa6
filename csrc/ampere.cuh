// Plain PTX for the kernels that stream weights. All of it runs from Ampere on.
#pragma once
#include "hopper.cuh"

// 16 bytes, whose neighbours in a line of 128 will soon be wanted too.
INLINE void stream_chunk(u32 to, const void* from) { asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory"); }

// The chunks that this thread has asked for since the last call become one batch.
INLINE void commit_chunks() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void await_batches() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// `barrier` is from 1 to 15.
INLINE void sync_some(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

// A kernel that was launched `early` may start once all blocks of the one before have said so, and must then wait.
#if __CUDA_ARCH__ >= 900
INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void await_last_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// Starts bytes on their way to L2, which is safe before that wait too. Both arguments are multiples of 16.
INLINE void prefetch(const void* from, u32 bytes) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes)); }
#else
INLINE void let_next_kernel_start() {}
INLINE void await_last_kernel() {}
INLINE void prefetch(const void*, u32) {}
#endif

// The compiler then holds the value in registers, and does not work it out again in a loop.
INLINE u32 held(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}
template <class T> INLINE const T* held(const T* pointer) {
    asm volatile("" : "+l"(pointer));
    return pointer;
}

// `start` plus the two `halves` times the two bytes in that `HALF` of `bytes`.
template <int HALF> INLINE u32 dot_halves(u32 halves, u32 bytes, u32 start) {
    if constexpr (HALF) asm("dp2a.hi.u32.u32 %0, %1, %2, %0;" : "+r"(start) : "r"(halves), "r"(bytes));
    else asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(start) : "r"(halves), "r"(bytes));
    return start;
}
