// Replaces csrc/hopper.cuh and CUDA's built-ins, so that g++ can compile the kernels that use no
// wgmma, and run them on a CPU. Only bf16 is supported.
//
// Thread blocks run one after another. A block's threads are coroutines, which yield only where a
// CUDA thread would wait: at a barrier, a shuffle or a vote.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <ucontext.h>
#include <utility>
#include <vector>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using std::max, std::min;
struct uint2 { u32 x, y; };
struct uint4 { u32 x, y, z, w; };
struct float4 { float x, y, z, w; };

#define BF16 1
#define INLINE inline
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
constexpr u32 ALL_LANES = 0xffffffff;

// ---- The state of the block that is running ----

struct EmulatedBarrier {
    u32 arrived;
    u32 phase;
    // What the lanes of a warp exchange. There are two sets, because one lane may enter the next
    // phase before another has read the last one's values.
    u64 lane_values[2][32];
};

struct EmulatedThread {
    ucontext_t context;
    EmulatedBarrier* barrier;  // the last one that it arrived at
    u32 phase;                 // it waits for as long as that barrier is in this phase
    bool done;
    char stack[1 << 15];
};

static struct { u32 x; } threadIdx, blockIdx, gridDim;
static u32 block_size;
static std::vector<u8> smem_bytes;  // the dynamic shared memory
static ucontext_t scheduler_context;
static EmulatedBarrier block_barrier;
static EmulatedBarrier warp_barriers[32];
static EmulatedThread block_threads[1024];

// Yields to the scheduler until `threads` threads have arrived.
inline void arrive_and_wait(EmulatedBarrier& barrier, u32 threads) {
    EmulatedThread& self = block_threads[threadIdx.x];
    self.barrier = &barrier;
    self.phase = barrier.phase;
    if (++barrier.arrived == threads) {
        barrier.arrived = 0;
        ++barrier.phase;
    }
    swapcontext(&self.context, &scheduler_context);
}

// Returns the values of all 32 lanes of the warp.
inline const u64* warp_all_gather(u64 value) {
    EmulatedBarrier& warp = warp_barriers[threadIdx.x / 32];
    u64* values = warp.lane_values[warp.phase % 2];
    values[threadIdx.x % 32] = value;
    arrive_and_wait(warp, 32);
    return values;
}

// ---- CUDA's built-ins ----

inline void __syncthreads() { arrive_and_wait(block_barrier, block_size); }

template <class T> T __shfl_sync(u32, T value, int lane) {
    u64 bits = 0;
    memcpy(&bits, &value, sizeof(T));
    memcpy(&value, warp_all_gather(bits) + lane, sizeof(T));
    return value;
}
template <class T> T __shfl_xor_sync(u32, T value, int mask) {
    return __shfl_sync(ALL_LANES, value, (threadIdx.x % 32) ^ mask);
}
template <class T> T __shfl_up_sync(u32, T value, u32 delta) {
    const u32 lane = threadIdx.x % 32;
    return __shfl_sync(ALL_LANES, value, lane < delta ? lane : lane - delta);
}

// Only one thread runs at a time, so plain operations are atomic.
template <class T, class V> T atomicAdd(T* dst, V value) {
    return std::exchange(*dst, *dst + value);
}
inline void atomicOr(u32* dst, u32 value) { *dst |= value; }
inline void atomicMax(u32* dst, u32 value) { *dst = max(*dst, value); }

inline int __popc(u32 bits) { return std::popcount(bits); }
inline int __clz(u32 bits) { return std::countl_zero(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }

// ---- The functions of csrc/hopper.cuh ----

inline u8* dynamic_smem() { return smem_bytes.data(); }
inline float to_float(u16 bits) { return std::bit_cast<float>(u32(bits) << 16); }

inline u32 pack_floats(float low, float high) {
    const auto round_to_even = [](u32 bits) { return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16; };
    return round_to_even(__float_as_uint(low)) | round_to_even(__float_as_uint(high)) << 16;
}

inline u32 shfl_up_add(u32 value, u32 delta) {
    const u32 below = __shfl_up_sync(ALL_LANES, value, delta);
    return threadIdx.x % 32 >= delta ? value + below : value;
}

// ---- The launcher, which gpu.py calls ----

constexpr int MAX_ARGUMENTS = 24;  // as in gpu.py
static void* kernel_function;
static const i64* kernel_arguments;

// Every parameter is an integer or a pointer, so each fills one register or one slot of the stack.
// Any kernel can therefore be called as if it took MAX_ARGUMENTS 64-bit integers.
template <size_t... INDEX> void call_kernel(std::index_sequence<INDEX...>) {
    ((void (*)(decltype(i64(INDEX))...))kernel_function)(kernel_arguments[INDEX]...);
}

static void thread_main() {
    call_kernel(std::make_index_sequence<MAX_ARGUMENTS>());
    block_threads[threadIdx.x].done = true;
}

// Runs a kernel, and returns false if it deadlocks. The last blocks and threads run first, as they
// might on a GPU, which exposes any reliance on their order.
extern "C" bool emulate(
    void* function, int blocks, int threads, int shared_bytes, const i64* arguments) {
    kernel_function = function;
    kernel_arguments = arguments;
    gridDim.x = blocks;
    block_size = threads;
    for (blockIdx.x = blocks; blockIdx.x--;) {
        smem_bytes.assign(shared_bytes, 0xab);  // shared memory starts as garbage
        for (int i = 0; i < threads; ++i) {
            EmulatedThread& thread = block_threads[i];
            getcontext(&thread.context);
            thread.context.uc_stack = {thread.stack, 0, sizeof(thread.stack)};
            thread.context.uc_link = &scheduler_context;
            thread.barrier = nullptr;
            thread.done = false;
            makecontext(&thread.context, thread_main, 0);
        }
        // Resume every thread that can go on, until none can.
        bool progressed = true;
        while (progressed) {
            progressed = false;
            for (threadIdx.x = threads; threadIdx.x--;) {
                EmulatedThread& thread = block_threads[threadIdx.x];
                const bool waiting = thread.barrier && thread.barrier->phase == thread.phase;
                if (thread.done || waiting) continue;
                swapcontext(&scheduler_context, &thread.context);
                progressed = true;
            }
        }
        for (int i = 0; i < threads; ++i)
            if (!block_threads[i].done) return false;
    }
    return true;
}
