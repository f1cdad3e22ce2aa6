"""Which program computes which tile of a product, and over which part of its depth."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

WHOLE = 2**12
"""A job's part of the depth is counted in so many shares, so that one table serves every depth."""
_DEPTH_PER_LAUNCH = 2**14
_ROWS_PER_BAND = 2048  # a wave of tiles then covers a square, and shares its loads in L2


class Jobs(NamedTuple):
    table: Tensor
    """[jobs, 6], int32: matrix, first row, first column, first share, end share, and slot (-1 for a whole tile)."""
    split: Tensor
    """[split tiles, 5], int32: matrix, first row, first column, first slot, end slot."""
    slots: int


def tile_order(rows: int, columns: int, height: int, width: int, lower: bool) -> Tensor:
    """Return [tiles, 2]: each tile's first row and column. With `lower`, none that lies above the diagonal."""
    corners = torch.cartesian_prod(
        *(torch.arange(0, *axis, device="cpu") for axis in ((rows, height), (columns, width)))
    )
    if lower:
        corners = corners[corners[:, 1] < corners[:, 0] + height]
    return corners[(corners[:, 0] // _ROWS_PER_BAND * columns + corners[:, 1]).argsort(stable=True)]


def launches(tiles: int, depth: int, workers: int) -> list[slice]:
    """Divide a table of jobs among launches. The last one takes whatever follows the tiles.

    Programs share their loads in L2 only while they are at the same depth. They drift apart, and a
    new launch lines them up again.
    """
    step = workers * max(_DEPTH_PER_LAUNCH // max(depth, 1), 1)
    starts = range(0, max(tiles - step + 1, 1), step)
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _cuts(tiles: int, workers: int, shortest: int) -> list[list[int]]:
    """Cut the depth of fewer tiles than workers so that all workers end together.

    Every tile is cut at the same places first, so that its pieces share their loads with the other tiles'.
    """
    length = max(-(-WHOLE * tiles // workers), shortest)
    if (
        2 * tiles > workers
    ):  # the spare workers take several pieces, and each costs a start and a store
        length += shortest // 2
    common = list(range(0, WHOLE - shortest + 1, length))[: workers // tiles + 1] or [0]
    rest, spare = WHOLE - common[-1], workers - tiles * (len(common) - 1)
    if spare >= tiles or not spare:
        return [[*common, WHOLE]] * tiles
    # The spare workers take whole rests while all of them can, and then share the last few.
    late = tiles % spare
    parts = max(min(spare // max(late, 1), rest // shortest), 1)
    fine = [common[-1] + rest * part // parts for part in range(1, parts + 1)]
    return [[*common, WHOLE]] * (tiles - late) + [[*common, *fine]] * late


@functools.cache  # never freed: a CUDA graph may still read a table
def triangle_jobs(
    matrices: int,
    size: int,
    height: int,
    width: int,
    workers: int,
    shortest: int,
    device: torch.device,
) -> Jobs:
    """Whole waves take whole tiles. The last one's are cut in depth, into pieces of at least `shortest` shares."""
    corners = tile_order(size, size, height, width, lower=True)
    which = torch.arange(matrices, device="cpu").repeat_interleave(len(corners))
    tiles = torch.column_stack([which, corners.repeat(matrices, 1)])
    last = len(tiles) % workers
    last = last if 2 * shortest <= WHOLE and last < 0.85 * workers else 0
    whole, pieces, split = tiles[: len(tiles) - last], list[list[int]](), []
    for tile, cuts in zip(
        tiles[len(whole) :].tolist(), _cuts(last, workers, shortest) if last else (), strict=True
    ):
        split.append([*tile, len(pieces), len(pieces) + len(cuts) - 1])
        pieces += [[*tile, *cuts[at : at + 2], len(pieces) + at] for at in range(len(cuts) - 1)]
    pieces.sort(key=lambda piece: piece[3] - piece[4])  # the longest start first
    table = torch.column_stack([whole, whole.new_tensor([0, WHOLE, -1]).expand(len(whole), 3)])
    table = torch.cat([table, whole.new_tensor(pieces).view(-1, 6)])
    return Jobs(
        table.to(device, torch.int32), whole.new_tensor(split).to(device, torch.int32), len(pieces)
    )
