"""Schedule the tiles of a GEMM: their order, their launches, and split-K for the last wave.

A *worker* is whatever computes one tile at a time: a Triton program on its SM, or a cluster of two
thread blocks on Hopper. A *job* is one tile over all of K, or over one part of it.
"""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div

K_SHARES = 2**12
"""A job's part of K is counted in this many equal shares, so that one table serves every K."""

# How far along K a worker may get, summed over its jobs, before a new launch lines all of them up.
_K_PER_LAUNCH = 2**14
# Tiles are ordered in bands of this many rows, so that a wave covers roughly a square, and its
# workers share their loads in L2.
_ROWS_PER_BAND = 2048
# A last wave that keeps at least this fraction of the workers busy is not split.
_FULL_WAVE = 0.85


class TriangleSchedule(NamedTuple):
    """The jobs that compute the lower triangles of a batch of square matrices."""

    table: Tensor
    """[jobs, 6], int32: matrix, first row, first column, first share, end share and slot.

    The slot is where a split-K job stores its partial sums. It is -1 for a whole tile, and those
    jobs come first.
    """
    split_tiles: Tensor
    """[split tiles, 5], int32: matrix, first row, first column, first slot and end slot."""
    slots: int
    """The number of split-K jobs."""


def tile_order(rows: int, columns: int, height: int, width: int, lower: bool) -> Tensor:
    """Return each tile's first row and column as [tiles, 2], on the CPU, in the order to run them.

    Args:
        rows: The rows of the result.
        columns: The columns of the result.
        height: The rows of a tile.
        width: The columns of a tile.
        lower: Whether to leave out the tiles that lie wholly above the diagonal.
    """
    corners = torch.cartesian_prod(
        torch.arange(0, rows, height, device="cpu"), torch.arange(0, columns, width, device="cpu")
    )
    if lower:
        corners = corners[corners[:, 1] < corners[:, 0] + height]
    # Go band by band, and down each column of a band in turn.
    band = corners[:, 0] // _ROWS_PER_BAND
    return corners[(band * columns + corners[:, 1]).argsort(stable=True)]


def launch_slices(tiles: int, k: int, workers: int) -> list[slice]:
    """Divide a table of jobs among several launches, each of a whole number of waves.

    Workers share their loads in L2 only while they are at the same place along K. They drift apart
    over time, and a new launch lines them up again.

    Args:
        tiles: The number of whole tiles at the start of the table. The last slice is open-ended, so
            it also takes any jobs that follow them.
        k: The length of K.
        workers: The number of jobs in a wave.
    """
    waves_per_launch = max(_K_PER_LAUNCH // max(k, 1), 1)
    jobs_per_launch = workers * waves_per_launch
    starts = range(0, max(tiles - jobs_per_launch + 1, 1), jobs_per_launch)
    return [slice(start, end) for start, end in itertools.pairwise([*starts, None])]


def _split_points(tiles: int, workers: int, min_shares: int) -> list[list[int]]:
    """Split K for a wave with fewer tiles than workers, so that all the workers finish together.

    Returns:
        For each tile, the boundaries of its jobs in shares, from 0 to `K_SHARES`.
    """
    # An even share of the wave is the length to aim for.
    job_shares = max(ceil_div(K_SHARES * tiles, workers), min_shares)
    if 2 * tiles > workers:
        # The spare workers then take several jobs each, and every job costs a start and a store.
        job_shares += min_shares // 2

    # All tiles are first cut at the same places, so that their jobs share their loads in L2. What
    # follows the last of these cuts is a tile's tail.
    common_starts = list(range(0, K_SHARES - min_shares + 1, job_shares)) or [0]
    common_starts = common_starts[: workers // tiles + 1]
    whole_tail = [*common_starts, K_SHARES]
    spare_workers = workers - tiles * (len(common_starts) - 1)
    if spare_workers >= tiles or not spare_workers:
        return [whole_tail] * tiles

    # The spare workers take whole tails while there is one for each, and share the last few.
    tail_start = common_starts[-1]
    tail_shares = K_SHARES - tail_start
    last_tiles = tiles % spare_workers
    parts = max(min(spare_workers // max(last_tiles, 1), tail_shares // min_shares), 1)
    part_ends = [tail_start + tail_shares * part // parts for part in range(1, parts + 1)]
    split_tail = [*common_starts, *part_ends]
    return [whole_tail] * (tiles - last_tiles) + [split_tail] * last_tiles


@functools.cache  # A table is never freed, because a CUDA graph may still read it.
def triangle_jobs(
    matrices: int,
    size: int,
    height: int,
    width: int,
    workers: int,
    min_shares: int,
    device: torch.device,
    split: int = 0,
    below: bool = False,
) -> TriangleSchedule:
    """Schedule the lower triangles: whole tiles in the full waves, and split-K in the last one.

    Args:
        matrices: The number of results.
        size: The rows and columns of each result.
        height: The rows of a tile.
        width: The columns of a tile.
        workers: The number of jobs in a wave.
        min_shares: The shortest part of K that is worth a job. `K_SHARES` turns split-K off.
        device: Where the kernels will read the tables.
        split: The tiles that lie below this row and left of this column are left out.
        below: Whether to take just those tiles instead.
    """
    corners = tile_order(size, size, height, width, lower=True)
    corners = corners[((corners[:, 0] >= split) & (corners[:, 1] < split)) == below]
    matrix = torch.arange(matrices, device="cpu").repeat_interleave(len(corners))
    tiles = torch.column_stack([matrix, corners.repeat(matrices, 1)])  # [tiles, 3]

    last_wave = len(tiles) % workers
    splits = 0 < last_wave < _FULL_WAVE * workers and 2 * min_shares <= K_SHARES
    whole_tiles = tiles[:-last_wave] if splits else tiles
    split_tiles = []
    split_jobs: list[list[int]] = []
    if splits:
        all_points = _split_points(last_wave, workers, min_shares)
        for tile, points in zip(tiles[-last_wave:].tolist(), all_points, strict=True):
            first_slot = len(split_jobs)
            for slot, (start, end) in enumerate(itertools.pairwise(points), first_slot):
                split_jobs.append([*tile, start, end, slot])
            split_tiles.append([*tile, first_slot, len(split_jobs)])
        split_jobs.sort(key=lambda job: job[3] - job[4])  # The longest jobs start first.

    all_of_k = tiles.new_tensor([0, K_SHARES, -1]).expand(len(whole_tiles), 3)
    whole_jobs = torch.column_stack([whole_tiles, all_of_k])
    table = torch.cat([whole_jobs, tiles.new_tensor(split_jobs).view(-1, 6)])
    return TriangleSchedule(
        table=table.to(device, torch.int32),
        split_tiles=tiles.new_tensor(split_tiles).to(device, torch.int32),
        slots=len(split_jobs),
    )
