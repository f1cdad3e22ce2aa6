"""GPTQ's inner loop, which rounds a block of weight columns one by one, as a single kernel."""

import triton
import triton.language as tl
from torch import Tensor

from sparsetrain.common.arithmetic import ceil_div

_OUTPUTS_PER_PROGRAM = 16
_MAX_COLUMNS = 128


@triton.jit
def _round_half_to_even(x: tl.tensor) -> tl.tensor:
    """Round to the nearest integer, and on a tie to the even one, as `torch.round` does."""
    half_up = tl.floor(x + 0.5)
    return tl.where(half_up - x == 0.5, 2 * tl.floor(0.5 * half_up), half_up)


@triton.jit(do_not_specialize=["inputs", "first", "end"])
def gptq_columns_kernel(
    weights_ptr: tl.tensor,  # [inputs, outputs]
    targets_ptr: tl.tensor,  # [inputs, outputs]: the weights plus the error feedback so far
    codes_ptr: tl.tensor,  # [inputs, outputs], int8
    scales_ptr: tl.tensor,  # [groups, outputs]
    zeros_ptr: tl.tensor,  # [groups, outputs]
    groups_ptr: tl.tensor,  # [inputs]: each column's quantization group
    feedback_ptr: tl.tensor,  # [inputs, inputs]: at [k, j], the share of j's error that k gets
    inputs: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    MIN_CODE: tl.constexpr,
    MAX_CODE: tl.constexpr,
    MAX_COLUMNS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """Quantize the weight columns from `end` − 1 down to `first`, with GPTQ's error feedback.

    The weight is stored transposed, so each of its columns is a row of the tensors here. The
    kernel writes those columns' codes, and replaces their targets by their errors.

    Each column depends on those rounded before it, but outputs are independent. So a program, one
    warp, takes BLOCK_OUTPUTS outputs through all the columns, and keeps their errors in registers
    as a [MAX_COLUMNS, BLOCK_OUTPUTS] tile.
    """
    output = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    column = first + tl.arange(0, MAX_COLUMNS)
    output_mask = output < outputs
    errors = tl.zeros((MAX_COLUMNS, BLOCK_OUTPUTS), tl.float32)
    for step in range(end - first):
        k = (end - 1 - step).to(tl.int64)
        offset = k * outputs + output
        group_offset = tl.load(groups_ptr + k) * outputs + output
        feedback = tl.load(feedback_ptr + k * inputs + column, column < end, other=0.0)
        scale = tl.load(scales_ptr + group_offset, output_mask, other=1.0)
        zero = tl.load(zeros_ptr + group_offset, output_mask, other=0.0)
        weight = tl.load(weights_ptr + offset, output_mask, other=0.0)
        target = tl.load(targets_ptr + offset, output_mask, other=0.0)

        # Add the feedback from the columns already rounded. The others' errors are still zero.
        target += tl.sum(errors * feedback[:, None], 0)

        # Round column k, and record its error. A pruned weight stays zero, whatever its feedback.
        target = tl.where(weight == 0, 0.0, target)
        code = _round_half_to_even(tl.div_rn(target, scale)) + zero
        code = tl.minimum(tl.maximum(code, MIN_CODE), MAX_CODE)
        is_current = (column == k)[:, None]
        errors = tl.where(is_current, (weight - (code - zero) * scale)[None, :], errors)
        tl.store(codes_ptr + offset, code.to(tl.int8), output_mask)

    # Every thread must have read its targets before the errors overwrite them.
    tl.debug_barrier()
    tile_offset = column.to(tl.int64)[:, None] * outputs + output[None, :]
    tl.store(targets_ptr + tile_offset, errors, (column < end)[:, None] & output_mask[None, :])


def gptq_columns(
    *,
    weights: Tensor,
    targets: Tensor,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    groups: Tensor,
    feedback: Tensor,
    first: int,
    end: int,
    low: int,
    high: int,
) -> None:
    """Quantize at most 128 weight columns in place, from `end` − 1 down to `first`.

    The tensors are contiguous, and `gptq_columns_kernel` gives their shapes.

    Args:
        first: The first column of the block.
        end: One past the last column of the block.
        low: The smallest code.
        high: The largest code.
    """
    inputs, outputs = weights.shape
    gptq_columns_kernel[(ceil_div(outputs, _OUTPUTS_PER_PROGRAM),)](
        weights_ptr=weights,
        targets_ptr=targets,
        codes_ptr=codes,
        scales_ptr=scales,
        zeros_ptr=zero_points,
        groups_ptr=groups,
        feedback_ptr=feedback,
        inputs=inputs,
        outputs=outputs,
        first=first,
        end=end,
        MIN_CODE=low,
        MAX_CODE=high,
        MAX_COLUMNS=_MAX_COLUMNS,
        BLOCK_OUTPUTS=_OUTPUTS_PER_PROGRAM,
        num_warps=1,
    )
