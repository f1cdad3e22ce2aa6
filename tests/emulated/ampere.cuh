// Stands in for csrc/ampere.cuh. A copy spoils its target at once, and arrives as late as it may.
#pragma once
#include <deque>
#include <numeric>

#include "hopper.cuh"

struct Chunk { u32 to; const void* from; };
static struct { std::vector<Chunk> open; std::deque<std::vector<Chunk>> batches; } copies[1024];
static Barrier named[16];

inline u32 shared_address(const void* pointer) { return (const u8*)pointer - dynamic.data(); }
inline u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & 0x70); }

inline void copy_chunk(u32 to, const void* from, bool real) {
    if (to % 16 || u64(from) % 16 || to + 16 > dynamic.size()) abort();
    memset(&dynamic[to], 0xff, 16);
    copies[threadIdx.x].open.push_back({to, real ? from : nullptr});
}
inline void stream_chunk(u32 to, const void* from) { copy_chunk(to, from, true); }
inline void commit_chunks() { copies[threadIdx.x].batches.push_back(std::exchange(copies[threadIdx.x].open, {})); }
template <int PENDING> void await_batches() {
    for (auto& batches = copies[threadIdx.x].batches; batches.size() > PENDING; batches.pop_front())
        for (auto [to, from] : batches.front()) from ? memcpy(&dynamic[to], from, 16) : memset(&dynamic[to], 0, 16);
}

inline void __syncwarp() { of_all_lanes(0); }
inline void sync_some(int barrier, int count) { meet(named[barrier], count); }
inline void let_next_kernel_start() {}
inline void await_last_kernel() {}
inline void prefetch(const void* from, u32 bytes) {
    if (u64(from) % 16 || bytes % 16) abort();
}
template <class T> T held(T value) { return value; }
inline u32 __reduce_add_sync(u32, u32 value) { const u64* all = of_all_lanes(value); return std::accumulate(all, all + 32, u64()); }
inline u32 __ballot_sync(u32, bool vote) { return __reduce_add_sync(0, u32(vote) << threadIdx.x % 32); }
inline u32 __dp4a(u32 a, u32 b, u32 start) {
    for (int i = 0; i < 32; i += 8) start += (a >> i & 255) * (b >> i & 255);
    return start;
}

template <int HALF> u32 dot_halves(u32 halves, u32 bytes, u32 start) {
    return start + (halves & 0xffff) * (bytes >> 16 * HALF & 255) + (halves >> 16) * (bytes >> 16 * HALF + 8 & 255);
}
