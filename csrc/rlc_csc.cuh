// How a warp finds the rows of one column's entries in formats.RlcCsc.
#pragma once
#include "ampere.cuh"
#include "warps.cuh"

constexpr int STRIP = 1024, UNIT = 8, STRIP_UNITS = STRIP / UNIT;

// A unit's runs, each with one added: the rows from entry to entry.
struct Steps {
    static constexpr u32 ONES = 0x01010101;
    u32 even, odd;

    INLINE static Steps of(u32 runs) { return {(runs & 15 * ONES) + ONES, (runs >> 4 & 15 * ONES) + ONES}; }
    INLINE u32 added_to(u32 start) const { return __dp4a(even + odd, ONES, start); }

    // Entry by entry, `cursor` grows by SCALE for each row.
    template <u32 SCALE> INLINE void walk(u32& cursor, u32 (&passed)[UNIT]) const {
#pragma unroll
        for (int at = 0; at < UNIT; ++at) passed[at] = cursor = __dp4a(at % 2 ? odd : even, SCALE << at / 2 * 8, cursor);
    }
};

INLINE u32 pair_with(const uint4& unit, int at) { return at < 2 ? unit.x : at < 4 ? unit.y : at < 6 ? unit.z : unit.w; }
INLINE u16 entry(const uint4& unit, int at) { return pair_with(unit, at) >> at % 2 * 16; }

INLINE float wide_entry(const uint4& unit, int at) {
#if BF16
    if (at % 2) return __uint_as_float(pair_with(unit, at) & 0xffff0000);  // the compiler would shift down and up again
#endif
    return widened(entry(unit, at));
}
