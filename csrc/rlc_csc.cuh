// Decodes the RLC-CSC format of formats/rlc_csc.py, for spmspv.cu and rlc_csc_expand.cu.
//
// Each column of a weight is cut into *strips* of 1024 rows. A strip stores its non-zeros in
// *units* of 8 entries. Each entry has a 4-bit *run*, which counts the zeros before it:
//
//   values  [units]                 Each is a uint4 of 8 16-bit values.
//   runs    [units]                 Each is a u32 of 8 runs, with the first in the lowest bits.
//   starts  [strips + 1, columns]   The first unit of each strip of each column.
//
// An entry's row is therefore a prefix sum of run + 1. Each lane sums its own units, a scan over
// the warp gives it the row before its first entry, and it then walks through its entries.
#pragma once
#include "ampere.cuh"
#include "warps.cuh"

constexpr int STRIP = 1024;
constexpr int UNIT = 8;
constexpr int STRIP_UNITS = STRIP / UNIT;

// For each entry of a unit, the rows from the previous entry to it (run + 1), in one byte each.
struct RowDeltas {
    static constexpr u32 ONES = 0x01010101;
    u32 even;  // entries 0, 2, 4 and 6
    u32 odd;   // entries 1, 3, 5 and 7

    INLINE static RowDeltas from_runs(u32 runs) {
        return {(runs & (15 * ONES)) + ONES, ((runs >> 4) & (15 * ONES)) + ONES};
    }

    // Returns `start` plus all eight deltas.
    INLINE u32 sum(u32 start) const { return __dp4a(even + odd, ONES, start); }

    // Advances `cursor` by SCALE for each row, and writes its value at each entry into `rows`.
    template <u32 SCALE> INLINE void walk(u32& cursor, u32 (&rows)[UNIT]) const {
#pragma unroll
        for (int i = 0; i < UNIT; ++i) {
            cursor = __dp4a(i % 2 ? odd : even, SCALE << (i / 2 * 8), cursor);
            rows[i] = cursor;
        }
    }
};

// Returns the word of a unit that holds the value of entry `i`.
INLINE u32 unit_word(const uint4& unit, int i) {
    if (i < 2) return unit.x;
    if (i < 4) return unit.y;
    return i < 6 ? unit.z : unit.w;
}

INLINE u16 unit_value(const uint4& unit, int i) { return unit_word(unit, i) >> (i % 2 * 16); }

INLINE float unit_value_as_float(const uint4& unit, int i) {
#if BF16
    // A mask is enough for the upper half, where the compiler would shift down and up again.
    if (i % 2) return __uint_as_float(unit_word(unit, i) & 0xffff0000);
#endif
    return to_float(unit_value(unit, i));
}
