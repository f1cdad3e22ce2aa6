// Replaces csrc/ampere.cuh, and adds the other built-ins that the kernels for packed weights use.
//
// cp.async behaves as badly as it may: a copy overwrites its destination with garbage at once, and
// its data lands only when the thread waits for it. A missing wait therefore gives a wrong result.
#pragma once
#include <deque>
#include <numeric>

#include "hopper.cuh"

struct PendingCopy {
    u32 dst;
    const void* src;  // null for zeros
};

struct PendingCopies {
    std::vector<PendingCopy> uncommitted;
    std::deque<std::vector<PendingCopy>> groups;
};

static PendingCopies thread_copies[1024];
static EmulatedBarrier named_barriers[16];

// ---- CUDA's built-ins ----

inline void __syncwarp() { warp_all_gather(0); }

inline u32 __reduce_add_sync(u32, u32 value) {
    const u64* values = warp_all_gather(value);
    return std::accumulate(values, values + 32, u64());
}

inline u32 __ballot_sync(u32, bool vote) {
    return __reduce_add_sync(ALL_LANES, u32(vote) << (threadIdx.x % 32));
}

inline u32 __dp4a(u32 a, u32 b, u32 sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += ((a >> shift) & 255) * ((b >> shift) & 255);
    return sum;
}

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
    const u64 bytes = u64(high) << 32 | low;
    u32 result = 0;
    for (int i = 0; i < 4; ++i)
        result |= u8(bytes >> (8 * ((selectors >> (4 * i)) & 7))) << (8 * i);
    return result;
}

// ---- The functions of csrc/hopper.cuh and csrc/ampere.cuh ----

inline u32 smem_address(const void* pointer) { return (const u8*)pointer - smem_bytes.data(); }
inline u32 swizzle(u32 offset) { return offset ^ ((offset >> 3) & 0x70); }

// It aborts on a copy that is misaligned, or that ends outside the dynamic shared memory.
inline void cp_async(u32 dst, const void* src, bool valid) {
    if (dst % 16 || u64(src) % 16 || dst + 16 > smem_bytes.size()) abort();
    memset(&smem_bytes[dst], 0xff, 16);
    thread_copies[threadIdx.x].uncommitted.push_back({dst, valid ? src : nullptr});
}

inline void cp_async_streaming(u32 dst, const void* src) { cp_async(dst, src, true); }

inline void cp_async_commit() {
    PendingCopies& copies = thread_copies[threadIdx.x];
    copies.groups.push_back(std::exchange(copies.uncommitted, {}));
}

template <int PENDING> void cp_async_wait() {
    auto& groups = thread_copies[threadIdx.x].groups;
    while (groups.size() > PENDING) {
        for (auto [dst, src] : groups.front()) {
            if (src) memcpy(&smem_bytes[dst], src, 16);
            else memset(&smem_bytes[dst], 0, 16);
        }
        groups.pop_front();
    }
}

inline void named_barrier_sync(int barrier, int threads) {
    arrive_and_wait(named_barriers[barrier], threads);
}

// Kernels run one after another here, so PDL has nothing to do.
inline void pdl_launch_dependents() {}
inline void pdl_wait() {}

inline void prefetch_l2(const void* src, u32 bytes) {
    if (u64(src) % 16 || bytes % 16) abort();
}

template <class T> T keep_in_register(T value) { return value; }

template <int HALF> u32 dp2a(u32 halves, u32 bytes, u32 sum) {
    const u32 two_bytes = bytes >> (16 * HALF);
    return sum + (halves & 0xffff) * (two_bytes & 255) + (halves >> 16) * ((two_bytes >> 8) & 255);
}

inline u32 and_or(u32 bits, u32 mask, u32 fill) { return (bits & mask) | fill; }

inline u32 fma_pairs(u32 a, u32 b, u32 c) {
    const auto half = [&](int shift) {
        return std::fma(to_float(a >> shift), to_float(b >> shift), to_float(c >> shift));
    };
    return pack_floats(half(0), half(16));
}
