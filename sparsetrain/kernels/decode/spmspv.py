"""Launch spmspv.cu and rlc_csc_expand.cu, on any NVIDIA GPU from Ampere on."""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.formats.rlc_csc import STRIP, UNIT, RlcCsc, strip_count
from sparsetrain.kernels import cuda
from sparsetrain.kernels.tiling import sm_count

LISTED, _EXPANDING_WARPS, _ADDED_BY_A_BLOCK = 128, 8, 128  # as in the sources
_LEAST_COLUMNS = 4  # for a warp to look at


class Shape(NamedTuple):
    """Of a block of spmspv.cu."""

    PACKED: int
    WARPS: int
    UNITS: int
    DEPTH: int

    @property
    def shared(self) -> int:
        stage = 32 * self.UNITS * 20 + 16 if self.PACKED else 32 * self.UNITS * 16
        return self.WARPS * (4 * STRIP + 8 * LISTED + self.DEPTH * stage)


def block_shape(weight: RlcCsc | Tensor, room: int) -> Shape:
    """The fastest on an H100 that fits in `room` bytes. One round takes a strip that is a little fuller than usual."""
    if isinstance(weight, Tensor):
        shape = Shape(0, 8, 4, 4)
    else:
        units = len(weight._values) / UNIT / weight.shape[1] / max(weight.shape[0] / STRIP, 1)
        shape = Shape(1, 12, min(int(units / 28) + 1, 4), 2)
    return shape if shape.shared < room else shape._replace(WARPS=8, DEPTH=2)


def team_size(shape: Shape, jobs: int, columns: int, blocks: int) -> int:
    """The warps for each job, with about so many blocks."""
    return max(min(blocks * shape.WARPS // jobs, columns // _LEAST_COLUMNS), 1)


@functools.cache
def scatter(team: int) -> int:
    """Its multiples spread evenly, as those of the golden ratio do."""
    return next(step for step in itertools.count(round(team * 0.382)) if math.gcd(step, team) == 1)


def spmspv(
    x: Tensor,
    weight: RlcCsc | Tensor,
    bias: Tensor | None,
    limit: int,
    rows: int,
    tally: Tensor | None,
) -> Tensor:
    """All are of one 16-bit type, and none is empty.

    Args:
        x: [tokens, inputs].
        weight: Packed, or dense with a contiguous transpose and its rows rounded up to 8.
        bias: [rows].
        limit: The bits of the largest |x| that counts as zero.
        rows: How many outputs there are.
        tally: Two int64, to which the inputs that pass are added, and all inputs.
    """
    (tokens, columns), room = x.shape, cuda.shared_limit(x.device)
    values, runs, starts = (weight, None, None) if isinstance(weight, Tensor) else weight._tensors()
    shape, jobs = block_shape(weight, room), tokens * strip_count(rows)
    team, switches = team_size(shape, jobs, columns, sm_count(x.device)), shape._asdict()
    blocks = -(-jobs * team // shape.WARPS)
    slots, y = x.new_empty(blocks + jobs - 1, STRIP, dtype=torch.float32), x.new_empty(tokens, rows)
    x, bias = x.contiguous(), None if bias is None else bias.contiguous()
    shared = max(
        shape.shared, room // 2 + 1024
    )  # or blocks that start early would pair up on one multiprocessor
    cuda.launch(
        "spmspv",
        x,
        grid=blocks,
        shared_bytes=shared,
        defines=switches,
        pdl=True,
        arguments={
            "x": x,
            "values": values,
            "runs": runs,
            "starts": starts,
            "slots": slots,
            "tally": tally,
            "limit": limit,
            "tokens": tokens,
            "row_units": -(-rows // UNIT),
            "columns": columns,
            "team": team,
            "scatter": scatter(team),
        },
    )
    cuda.launch(
        "spmspv.add_slots",
        x,
        grid=jobs * STRIP // _ADDED_BY_A_BLOCK,
        defines=switches,
        pdl=True,
        arguments={"slots": slots, "bias": bias, "y": y, "rows": rows, "team": team},
    )
    return y


def expand(weight: RlcCsc) -> Tensor:
    """`weight.to_dense()`, laid out column by column."""
    rows, columns = weight.shape
    dense = weight._values.new_empty(columns, rows + -rows % UNIT)
    blocks = -(-strip_count(rows) * columns // _EXPANDING_WARPS)
    values, runs, starts = weight._tensors()
    cuda.launch(
        "rlc_csc_expand",
        dense,
        grid=blocks,
        arguments={
            "values": values,
            "runs": runs,
            "starts": starts,
            "dense": dense,
            "row_units": dense.shape[1] // UNIT,
            "columns": columns,
        },
    )
    return dense[:, :rows].T
