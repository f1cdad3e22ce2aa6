// Stands in for csrc/hopper.cuh, so that g++ compiles the kernels that use no wgmma, for bf16.
// Blocks run one after the other. A block's threads are coroutines, which give way only where CUDA's would wait.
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

#define INLINE inline
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
constexpr u32 WHOLE_WARP = 0xffffffff;

static struct { u32 x; } threadIdx, blockIdx, gridDim;
static std::vector<u8> dynamic;
static ucontext_t scheduler;
struct Barrier { u32 arrived, phase; u64 values[2][32]; };
static Barrier whole_block, each_warp[32];
static struct Thread { ucontext_t context; Barrier* at; u32 phase; bool done; char stack[1 << 15]; } threads[1024];
static u32 block_size;

inline void meet(Barrier& barrier, u32 count) {
    Thread& self = threads[threadIdx.x];
    self.at = &barrier, self.phase = barrier.phase;
    if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.phase;
    swapcontext(&self.context, &scheduler);
}

inline const u64* of_all_lanes(u64 value) {
    Barrier& warp = each_warp[threadIdx.x / 32];
    u64* values = warp.values[warp.phase % 2];
    values[threadIdx.x % 32] = value;
    meet(warp, 32);
    return values;
}

inline void __syncthreads() { meet(whole_block, block_size); }
template <class T> T __shfl_sync(u32, T value, int lane) {
    u64 bits = 0;
    memcpy(&bits, &value, sizeof(T));
    memcpy(&value, of_all_lanes(bits) + lane, sizeof(T));
    return value;
}
template <class T> T __shfl_xor_sync(u32, T value, int step) { return __shfl_sync(0, value, threadIdx.x % 32 ^ step); }
template <class T> T __shfl_up_sync(u32, T value, u32 step) {
    return __shfl_sync(0, value, threadIdx.x % 32 - (threadIdx.x % 32 < step ? 0 : step));
}
inline u32 plus_earlier(u32 value, u32 step) { return value + __shfl_up_sync(0, value, step) * (threadIdx.x % 32 >= step); }

template <class T, class V> T atomicAdd(T* to, V value) { return std::exchange(*to, *to + value); }
inline void atomicOr(u32* to, u32 value) { *to |= value; }
inline void atomicMax(u32* to, u32 value) { *to = max(*to, value); }
inline int __popc(u32 bits) { return std::popcount(bits); }
inline int __clz(u32 bits) { return std::countl_zero(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline u8* dynamic_memory() { return dynamic.data(); }
inline float widened(u16 narrow) { return std::bit_cast<float>(u32(narrow) << 16); }
inline u32 narrow_pair(float low, float high) {
    const auto rounded = [](u32 bits) { return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
    return rounded(__float_as_uint(low)) | rounded(__float_as_uint(high)) << 16;
}

// Every argument is an integer or a pointer, so each fills one register or one slot of the stack.
static void* kernel;
static const i64* arguments;
template <size_t... AT> void call(std::index_sequence<AT...>) { ((void (*)(decltype(i64(AT))...))kernel)(arguments[AT]...); }

// Returns whether all threads ended. The last ones run first, as a GPU's might.
extern "C" bool emulate(void* function, int blocks, int size, int shared, const i64* given) {
    kernel = function, arguments = given, gridDim.x = blocks, block_size = size;
    for (blockIdx.x = blocks; blockIdx.x--;) {
        dynamic.assign(shared, 0xab);
        for (int at = 0; at < size; ++at) {
            Thread& thread = threads[at];
            getcontext(&thread.context);
            thread.context.uc_stack = {thread.stack, 0, sizeof(thread.stack)}, thread.context.uc_link = &scheduler;
            thread.at = nullptr, thread.done = false;
            makecontext(&thread.context, [] { call(std::make_index_sequence<24>()), threads[threadIdx.x].done = true; }, 0);
        }
        for (bool moved = true; std::exchange(moved, false);)
            for (threadIdx.x = size; threadIdx.x--;) {
                Thread& thread = threads[threadIdx.x];
                if (thread.done || (thread.at && thread.at->phase == thread.phase)) continue;
                swapcontext(&scheduler, &thread.context), moved = true;
            }
        if (!std::all_of(threads, threads + size, [](const Thread& thread) { return thread.done; })) return false;
    }
    return true;
}
