"""The Sparse SIMT Core's decoder, and the conflicts that the decoded rows cause in shared memory and in registers."""

import numpy as np

from sparsetrain.formats.rlc_csc import STRIP, UNIT, RlcCsc

LANES = BANKS = 32
STAGES = 3
NO_ROW = -1


def extents(weight: RlcCsc) -> tuple[np.ndarray, np.ndarray]:
    """[strips, inputs] twice: where each strip of each column starts, and how long it is, in units."""
    starts = weight._starts.numpy().astype(np.int64)
    return starts[:-1], np.diff(starts, axis=0)


def decode(weight: RlcCsc, starts: np.ndarray, units: np.ndarray) -> np.ndarray:
    """[strips, STRIP]: the row of each entry of these strips, and then NO_ROW.

    Each strip passes through a pipeline of its own, one word of eight runs a cycle:

        word ─▶ split the runs, add 1 ─▶ prefix sum of eight ─▶ add the last row ─▶ 8 rows
    """
    words, shifts = weight._runs.numpy().view("<u4"), 4 * np.arange(UNIT)
    rows = np.full((len(starts), STRIP // UNIT, UNIT), NO_ROW, np.int16)
    steps = sums = np.zeros(
        (len(starts), UNIT), np.int64
    )  # the latches after the first and the second stage
    last = np.full((len(starts), 1), -1)
    for cycle in range(units.max(initial=0) + STAGES - 1):
        if (leaving := cycle - (STAGES - 1)) >= 0:
            rows[:, leaving] = np.where(leaving < units[:, None], last + sums, NO_ROW)
            last = last + sums[:, -1:]
        sums, steps, fed = steps.cumsum(1), np.zeros_like(steps), cycle < units
        steps[fed] = (words[starts[fed] + cycle, None] >> shifts & 15) + 1
    return rows.reshape(-1, STRIP)


def by_lane(rows: np.ndarray, units: int, interleaved: bool) -> np.ndarray:
    """[strips, rounds, units, UNIT, LANES]: the rows that a warp's lanes hold at each step.

    The kernel gives each lane a stretch of `units` units. Interleaving deals the entries out one by one.
    """
    length = LANES * units * UNIT
    rounds = -(-STRIP // length)
    rows = np.pad(rows, ((0, 0), (0, rounds * length - STRIP)), constant_values=NO_ROW)
    if interleaved:
        return rows.reshape(-1, rounds, units, UNIT, LANES)
    return np.moveaxis(rows.reshape(-1, rounds, LANES, units, UNIT), 2, -1)


def _fullest(bank: np.ndarray, active: np.ndarray, banks: int) -> np.ndarray:
    steps = active.shape[:-1]
    count = int(np.prod(steps))
    places = np.arange(count).reshape(*steps, 1) * banks + bank
    return np.bincount(places[active], minlength=count * banks).reshape(*steps, banks).max(-1)


def bank_cycles(rows: np.ndarray, interleaved: bool) -> np.ndarray:
    """Of one access to the sums in shared memory, for [..., LANES] rows: the most lanes that meet in a bank.

    The kernel turns a row's ten bits around by five, which suits stretches. Interleaved lanes do best without that.
    """
    word = rows if interleaved else rows % 32 * 32 + rows // 32
    return _fullest(word % BANKS, rows != NO_ROW, BANKS)


def port_cycles(rows: np.ndarray, ports: int) -> np.ndarray:
    """Of one addition to sums in registers, for [..., LANES] rows in rising order.

    A register holds 32 neighbouring rows, one for each lane, and registers take turns at the ports. A port updates one
    register a cycle.
    """
    register = rows // LANES
    return _fullest(
        register % ports, (rows != NO_ROW) & (np.diff(register, prepend=NO_ROW) != 0), ports
    )
