"""GPTQ's loop over a block of columns. Outputs are independent, so each program takes a few through all of it."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

_OUTPUTS_PER_PROGRAM = 16


@triton.jit
def _round(x: tl.tensor) -> tl.tensor:
    """To the nearest whole number, and on a tie to the even one, as torch does."""
    up = tl.floor(x + 0.5)
    return tl.where(up - x == 0.5, 2 * tl.floor(0.5 * up), up)


@triton.jit(do_not_specialize=["inputs", "first", "end"])
def gptq_columns_kernel(
    weights: tl.tensor,
    targets: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    feedback: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    COLUMNS: tl.constexpr,
    B: tl.constexpr,
) -> None:
    output, column = tl.program_id(0) * B + tl.arange(0, B), first + tl.arange(0, COLUMNS)
    real = output < outputs
    errors = tl.zeros((COLUMNS, B), tl.float32)
    for step in range(end - first):
        k = (end - 1 - step).to(tl.int64)
        at, group = k * outputs + output, tl.load(groups + k) * outputs + output
        shares = tl.load(feedback + k * inputs + column, column < end, 0.0)
        scale, zero = tl.load(scales + group, real, 1.0), tl.load(zeros + group, real, 0.0)
        weight, target = tl.load(weights + at, real, 0.0), tl.load(targets + at, real, 0.0)
        target += tl.sum(errors * shares[:, None], 0)
        code = tl.minimum(tl.maximum(_round(tl.div_rn(target, scale)) + zero, LOW), HIGH)
        errors = tl.where((column == k)[:, None], (weight - (code - zero) * scale)[None, :], errors)
        tl.store(codes + at, code.to(tl.int8), real)
    tl.debug_barrier()  # every thread has read its targets
    place = column.to(tl.int64)[:, None] * outputs + output[None, :]
    tl.store(targets + place, errors, (column < end)[:, None] & real[None, :])


def gptq_columns(columns: Sequence[Tensor], first: int, end: int, low: int, high: int) -> None:
    """Round columns `end` − 1 down to `first`, at most 128, of the contiguous tensors in a `compress.gptq.Columns`."""
    inputs, outputs = columns[0].shape
    gptq_columns_kernel[(triton.cdiv(outputs, _OUTPUTS_PER_PROGRAM),)](
        *columns, inputs, outputs, first, end, low, high, 128, _OUTPUTS_PER_PROGRAM, num_warps=1
    )
