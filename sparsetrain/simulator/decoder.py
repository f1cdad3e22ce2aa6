"""The Sparse SIMT Core's run-length decoder, and the bank and port conflicts of decoded rows."""

import numpy as np

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.formats.rlc_csc import STRIP_ROWS, UNIT_ENTRIES, RlcCsc

LANES = 32
DECODER_STAGES = 3
NO_ROW = -1
"""The row index of a position that holds no entry."""

_BANKS = 32


def strip_extents(weight: RlcCsc) -> tuple[np.ndarray, np.ndarray]:
    """Return each strip's start and its length, in units, as two [strips, inputs] arrays."""
    starts = weight._starts.numpy().astype(np.int64)
    return starts[:-1], np.diff(starts, axis=0)


def decode_rows(weight: RlcCsc, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Decode some strips of `weight`, cycle by cycle as the hardware would.

    Each strip passes through a pipeline of its own, which takes one word of eight runs in a cycle:

        word ─▶ split the runs, add 1 ─▶ prefix sum of eight ─▶ add the last row ─▶ 8 rows

    Args:
        weight: The packed weight.
        starts: [strips], where each strip starts, in units.
        units: [strips], the length of each strip, in units.

    Returns:
        [strips, STRIP], the row of each entry within its strip, padded with `NO_ROW`.
    """
    words = weight._runs.numpy().view("<u4")
    nibble_shifts = 4 * np.arange(UNIT_ENTRIES)
    rows = np.full((len(starts), STRIP_ROWS // UNIT_ENTRIES, UNIT_ENTRIES), NO_ROW, np.int16)
    # These are the latches after each of the three stages.
    gaps = np.zeros((len(starts), UNIT_ENTRIES), np.int64)
    prefix_sums = np.zeros_like(gaps)
    last_row = np.full((len(starts), 1), -1)

    # The stages run from last to first, so that each reads what was latched a cycle earlier.
    for cycle in range(units.max(initial=0) + DECODER_STAGES - 1):
        finished_unit = cycle - (DECODER_STAGES - 1)
        if finished_unit >= 0:
            in_strip = finished_unit < units[:, None]
            rows[:, finished_unit] = np.where(in_strip, last_row + prefix_sums, NO_ROW)
            last_row = last_row + prefix_sums[:, -1:]
        prefix_sums = gaps.cumsum(1)
        has_word = cycle < units
        gaps = np.zeros_like(gaps)
        gaps[has_word] = ((words[starts[has_word] + cycle, None] >> nibble_shifts) & 15) + 1
    return rows.reshape(-1, STRIP_ROWS)


def rows_by_lane(rows: np.ndarray, units_per_lane: int, interleaved: bool) -> np.ndarray:
    """Arrange [strips, STRIP] decoded rows by the step at which each lane of a warp holds them.

    In each round, the kernel gives a lane `units_per_lane` consecutive units. If `interleaved`, as
    with the Core, entry i goes to lane i mod 32 instead.

    Returns:
        [strips, rounds, units_per_lane, UNIT, LANES].
    """
    entries_per_round = LANES * units_per_lane * UNIT_ENTRIES
    rounds = ceil_div(STRIP_ROWS, entries_per_round)
    padding = rounds * entries_per_round - STRIP_ROWS
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=NO_ROW)
    if interleaved:
        return rows.reshape(-1, rounds, units_per_lane, UNIT_ENTRIES, LANES)
    return np.moveaxis(rows.reshape(-1, rounds, LANES, units_per_lane, UNIT_ENTRIES), 2, -1)


def _max_lanes_per_bank(bank: np.ndarray, active: np.ndarray, banks: int) -> np.ndarray:
    """Return the most active lanes that share a bank, for each step of two [..., LANES] arrays."""
    step_shape = active.shape[:-1]
    steps = int(np.prod(step_shape))
    # One `bincount` serves all steps, since each step gets bins of its own.
    bins = np.arange(steps).reshape(*step_shape, 1) * banks + bank
    counts = np.bincount(bins[active], minlength=steps * banks)
    return counts.reshape(*step_shape, banks).max(-1)


def bank_cycles(rows: np.ndarray, interleaved: bool) -> np.ndarray:
    """Return the cycles of one access to the accumulators in shared memory, for [..., LANES] rows.

    The kernel rotates a row's ten bits by five to get its address, which suits lanes that hold
    consecutive units. Interleaved lanes do best without that swizzle.
    """
    address = rows if interleaved else rows % 32 * 32 + rows // 32
    return _max_lanes_per_bank(address % _BANKS, rows != NO_ROW, _BANKS)


def port_cycles(rows: np.ndarray, ports: int) -> np.ndarray:
    """Return the cycles of one addition to accumulators in registers, for [..., LANES] rows.

    The rows must rise from lane to lane. A register holds 32 neighbouring rows, one for each lane.
    Registers are assigned to the ports in turn, and a port updates one register in a cycle.
    """
    register = rows // LANES
    # Lanes that share a register are served together, so only the first of them counts.
    is_first_in_register = np.diff(register, prepend=NO_ROW) != 0
    return _max_lanes_per_bank(register % ports, (rows != NO_ROW) & is_first_in_register, ports)
