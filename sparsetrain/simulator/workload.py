"""The strips of one SpMSpV, assigned to thread blocks and warps as spmspv.cu assigns them."""

import itertools
from dataclasses import dataclass

import numpy as np

from sparsetrain.formats.rlc_csc import UNIT_ENTRIES, RlcCsc, strip_count
from sparsetrain.kernels.decode.spmspv import (
    COLUMNS_PER_ROUND,
    SpmspvBlockShape,
    choose_block_shape,
    choose_range_stride,
    choose_warps_per_job,
)
from sparsetrain.simulator.decoder import decode_rows, strip_extents

UNIT_BYTES = 2 * UNIT_ENTRIES + UNIT_ENTRIES // 2
"""The size of a unit, each of whose entries has a 16-bit value and a 4-bit run."""

_SAMPLED_SMS = 12
_SHARED_BYTES_PER_BLOCK = 227 * 1024  # on an H100

BlockSchedule = list[list[np.ndarray]]
"""The strips that a thread block processes, indexed by scan and then by warp.

In one scan, each warp tests up to `COLUMNS_PER_ROUND` inputs against the threshold, and then the
block's warps process the strips that they found.
"""


@dataclass(frozen=True)
class SpmspvWorkload:
    """The work of a sample of the SMs, each of which runs one thread block.

    Attributes:
        block_shape: The kernel's compile-time parameters.
        schedules: The schedule of each sampled block, from the busiest to the idlest. Its numbers
            are indices into `units` and `rows`.
        units: [strips], the length of each sampled strip, in units.
        rows: [strips, STRIP], the decoded rows of each sampled strip.
        total_bytes: The bytes that all SMs read, and not only the sampled ones.
    """

    block_shape: SpmspvBlockShape
    schedules: list[BlockSchedule]
    units: np.ndarray
    rows: np.ndarray
    total_bytes: int


def schedule_strips(
    active: np.ndarray, shape: SpmspvBlockShape, sm_count: int
) -> list[BlockSchedule]:
    """Return the schedule of every thread block, in flat indices into `active`.

    Each band of 1024 output rows gets a team of consecutive warps, which may span several blocks.

    Args:
        active: [bands, inputs], true for the strips that have entries and a non-zero input.
        shape: The kernel's compile-time parameters.
        sm_count: The number of SMs, which bounds the number of blocks.
    """
    bands, columns = active.shape
    team = choose_warps_per_job(shape, bands, columns, sm_count)
    # A team divides the columns into one range for each warp. The first few have one more column.
    range_width, wider_ranges = divmod(columns, team)

    def scan_columns(warp: int, offset: int) -> np.ndarray:
        """Return the active strips that a warp finds in the scan at `offset` into its range."""
        band, index_in_team = divmod(warp, team)
        range_index = index_in_team * choose_range_stride(team) % team
        first = range_index * range_width + min(range_index, wider_ranges)
        width = range_width + 1 if range_index < wider_ranges else range_width
        scanned = first + np.arange(offset, min(offset + COLUMNS_PER_ROUND, width))
        return band * columns + scanned[active[band, scanned]]

    def schedule_scan(block_warps: range, offset: int) -> list[np.ndarray]:
        """Return each warp's strips. The warps of a block and team share theirs out evenly."""
        assigned: list[np.ndarray] = []
        for _, teammates in itertools.groupby(block_warps, lambda warp: warp // team):
            strips_by_warp = [scan_columns(warp, offset) for warp in teammates]
            pooled = np.concatenate(strips_by_warp)
            count = len(strips_by_warp)
            assigned += [pooled[index::count] for index in range(count)]
        return assigned

    warps = range(bands * team)
    widest_range = range_width + 1 if wider_ranges else range_width
    offsets = range(0, widest_range, COLUMNS_PER_ROUND)
    return [
        [schedule_scan(warps[first_warp : first_warp + shape.warps], offset) for offset in offsets]
        for first_warp in warps[:: shape.warps]
    ]


def _all_strips(schedule: BlockSchedule) -> np.ndarray:
    return np.concatenate([strips for scan in schedule for strips in scan])


def sample_workload(
    weight: RlcCsc, nonzero_inputs: np.ndarray, sm_count: int, sampled_sms: int = _SAMPLED_SMS
) -> SpmspvWorkload:
    """Schedule one SpMSpV on `sm_count` SMs, and return the work of `sampled_sms` of them.

    Args:
        weight: Only the columns whose input is non-zero, since the kernel reads no others.
        nonzero_inputs: [inputs], true for the inputs that pass the threshold.
        sm_count: The number of SMs of the GPU.
        sampled_sms: The most SMs to keep.
    """
    shape = choose_block_shape(weight, _SHARED_BYTES_PER_BLOCK)
    # Put the columns back at their places among all inputs. The other columns' strips are empty.
    starts = np.zeros((strip_count(weight.shape[0]), len(nonzero_inputs)), int)
    units = np.zeros_like(starts)
    starts[:, nonzero_inputs], units[:, nonzero_inputs] = strip_extents(weight)
    schedules = schedule_strips(units > 0, shape, sm_count)

    # Sort the blocks by their load, and take evenly spaced ones from the busiest to the idlest.
    loads = np.array([units.flat[_all_strips(schedule)].sum() for schedule in schedules])
    busiest_first = np.argsort(-loads, kind="stable")
    positions = np.linspace(0, len(schedules) - 1, min(sampled_sms, len(schedules)))
    sampled = [schedules[block] for block in busiest_first[positions.round().astype(int)]]

    # Decode only the sampled blocks' strips, and number those from 0.
    sampled_strips = np.sort(np.concatenate([_all_strips(schedule) for schedule in sampled]))
    renumbered = [
        [[np.searchsorted(sampled_strips, strips) for strips in scan] for scan in schedule]
        for schedule in sampled
    ]
    return SpmspvWorkload(
        block_shape=shape,
        schedules=renumbered,
        units=units.flat[sampled_strips],
        rows=decode_rows(weight, starts.flat[sampled_strips], units.flat[sampled_strips]),
        total_bytes=int(loads.sum()) * UNIT_BYTES,
    )
