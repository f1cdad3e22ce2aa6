"""Launch the CUDA kernels for weights that are stored by column, on any GPU from Ampere on.

csrc/spmspv.cu multiplies an RLC-CSC or dense weight with thresholded inputs, and
csrc/rlc_csc_expand.cu unpacks an RLC-CSC weight. Their headers describe the kernels. The simulator
divides its work with the functions here, so that it models the same launch.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.formats.rlc_csc import STRIP_ROWS, UNIT_ENTRIES, RlcCsc, strip_count
from sparsetrain.kernels import cuda
from sparsetrain.kernels.tiling import sm_count

COLUMNS_PER_ROUND = 128
"""The columns that a warp tests against the threshold at once, as in spmspv.cu."""

# These must agree with the CUDA sources.
_EXPAND_WARPS = 8  # WARPS of rlc_csc_expand.cu
_OUTPUTS_PER_ADD_BLOCK = 128  # ADD_THREADS of spmspv.cu

_MIN_COLUMNS_PER_WARP = 4


class SpmspvBlockShape(NamedTuple):
    """The shape of a thread block of spmspv.cu, which is fixed when the kernel is compiled."""

    packed: bool
    """Whether the weight is in RLC-CSC, and not dense."""
    warps: int
    units_per_lane: int
    """The units of 8 entries that each lane decodes of a chunk of a column."""
    stages: int
    """The chunks that each warp has in flight."""

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory that a block needs."""
        chunk_units = 32 * self.units_per_lane
        stage_bytes = 16 * chunk_units
        if self.packed:
            stage_bytes += 4 * chunk_units + 16  # the runs, and room to align them
        # Each warp has its fp32 sums, its part of the list of columns, and its stages.
        return self.warps * (4 * STRIP_ROWS + 8 * COLUMNS_PER_ROUND + self.stages * stage_bytes)

    def defines(self) -> dict[str, int]:
        """Return the macros with which spmspv.cu is compiled for this shape."""
        return {
            "PACKED": int(self.packed),
            "WARPS": self.warps,
            "UNITS_PER_LANE": self.units_per_lane,
            "STAGES": self.stages,
        }


def choose_block_shape(weight: RlcCsc | Tensor, shared_limit: int) -> SpmspvBlockShape:
    """Return the shape that is fastest on an H100, or a smaller one that fits `shared_limit`."""
    if isinstance(weight, Tensor):
        shape = SpmspvBlockShape(packed=False, warps=8, units_per_lane=4, stages=4)
    else:
        rows, columns = weight.shape
        mean_units_per_strip = (
            len(weight._values) / UNIT_ENTRIES / columns / max(rows / STRIP_ROWS, 1)
        )
        # Counting on 28 of the 32 lanes lets one chunk hold a strip a little fuller than the mean.
        units_per_lane = min(int(mean_units_per_strip / 28) + 1, 4)
        shape = SpmspvBlockShape(packed=True, warps=12, units_per_lane=units_per_lane, stages=2)
    return shape if shape.shared_bytes < shared_limit else shape._replace(warps=8, stages=2)


def choose_warps_per_job(shape: SpmspvBlockShape, jobs: int, columns: int, blocks: int) -> int:
    """Return how many warps should split the columns of each job, to fill about `blocks` blocks.

    A job is one strip of rows for one token.
    """
    return max(min(blocks * shape.warps // jobs, columns // _MIN_COLUMNS_PER_WARP), 1)


@functools.cache
def choose_range_stride(warps_per_job: int) -> int:
    """Return the stride with which a job's consecutive warps take its ranges of columns.

    The stride is coprime to `warps_per_job`, so each range is taken once. It divides
    `warps_per_job` by about the golden ratio, so its multiples spread evenly.
    """
    candidates = itertools.count(round(warps_per_job * 0.382))
    return next(stride for stride in candidates if math.gcd(stride, warps_per_job) == 1)


def spmspv(
    x: Tensor,
    weight: RlcCsc | Tensor,
    bias: Tensor | None,
    threshold_bits: int,
    rows: int,
    input_counts: Tensor | None,
) -> Tensor:
    """Return x weightᵀ + bias as [tokens, rows], skipping the inputs that are within a threshold.

    x, the weight and the bias are all bf16 or all fp16, and none is empty.

    Args:
        x: [tokens, columns].
        weight: RLC-CSC, or a dense matrix whose transpose is contiguous and whose rows are padded
            to a multiple of 8.
        bias: [rows], or None.
        threshold_bits: The bits of the largest |x| that counts as zero.
        rows: The number of outputs, without any padding.
        input_counts: [2], int64, or None. The kernel adds the number of inputs that pass to the
            first element, and the number of all inputs to the second.
    """
    tokens, columns = x.shape
    if isinstance(weight, Tensor):
        values = weight
        runs = starts = None
    else:
        values, runs, starts = weight._tensors()
    shared_limit = cuda.shared_limit(x.device)
    shape = choose_block_shape(weight, shared_limit)
    defines = shape.defines()
    jobs = tokens * strip_count(rows)
    warps_per_job = choose_warps_per_job(shape, jobs, columns, sm_count(x.device))
    blocks = ceil_div(jobs * warps_per_job, shape.warps)

    # A block writes its partial sums for a job into the slot block + job.
    partial_sums = x.new_empty(blocks + jobs - 1, STRIP_ROWS, dtype=torch.float32)
    y = x.new_empty(tokens, rows)
    x = x.contiguous()
    if bias is not None:
        bias = bias.contiguous()
    cuda.launch(
        "spmspv",
        x,
        grid=blocks,
        shared_bytes=cuda.exclusive_shared_bytes(shape.shared_bytes, shared_limit),
        defines=defines,
        pdl=True,
        arguments={
            "x": x,
            "values": values,
            "runs": runs,
            "starts": starts,
            "partial_sums": partial_sums,
            "input_counts": input_counts,
            "threshold_bits": threshold_bits,
            "tokens": tokens,
            "column_units": ceil_div(rows, UNIT_ENTRIES),
            "columns": columns,
            "warps_per_job": warps_per_job,
            "range_stride": choose_range_stride(warps_per_job),
        },
    )
    cuda.launch(
        "spmspv.add_slots",
        x,
        grid=jobs * STRIP_ROWS // _OUTPUTS_PER_ADD_BLOCK,
        defines=defines,
        pdl=True,
        arguments={
            "partial_sums": partial_sums,
            "bias": bias,
            "y": y,
            "rows": rows,
            "warps_per_job": warps_per_job,
        },
    )
    return y


def expand(weight: RlcCsc) -> Tensor:
    """Return `weight.to_dense()`, laid out column by column."""
    rows, columns = weight.shape
    values, runs, starts = weight._tensors()
    column_units = ceil_div(rows, UNIT_ENTRIES)
    dense = values.new_empty(columns, column_units * UNIT_ENTRIES)
    cuda.launch(
        "rlc_csc_expand",
        dense,
        grid=ceil_div(strip_count(rows) * columns, _EXPAND_WARPS),
        arguments={
            "values": values,
            "runs": runs,
            "starts": starts,
            "dense": dense,
            "column_units": column_units,
            "columns": columns,
        },
    )
    return dense.as_strided((rows, columns), (1, column_units * UNIT_ENTRIES))
