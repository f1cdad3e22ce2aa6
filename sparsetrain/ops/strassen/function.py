"""The entry point of Strassen's GEMM, which chooses a backend and bounds the scratch memory."""

import warnings

import torch
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.common.arithmetic import ceil_div
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.ops.dtypes import fp32_product_is_refused
from sparsetrain.ops.strassen.algorithm import MAX_MEMORY_SHARE, GramBlock, operand_sum_dtype
from sparsetrain.ops.strassen.backends import reference

# Each part of one operand forms the other's sums again, which would cost a shorter part its gain.
_MIN_PART_ROWS = 16384
# From so many tokens and features, two levels are the faster for a Gram matrix's block. With far
# fewer tokens their error would also come near its limit.
_TWO_LEVEL_TOKENS = 24576
_TWO_LEVEL_BLOCK_FEATURES = 20480


def _unsupported_reason(a: Tensor, b: Tensor, levels: int, is_gram: bool) -> str | None:
    """Return why no backend should run, or None if one can. A CPU always has the reference."""
    if a.device.type == "cpu":
        return None
    if reason := devices.triton_unsupported_reason(a.device):
        return reason
    if fp32_product_is_refused(operand_sum_dtype(a.dtype)):
        return "with allow_fp16_accumulation, PyTorch gives no fp32 product of fp16 sums"
    from sparsetrain.ops.strassen.backends import triton  # Triton is installed only on Linux

    scratch = triton.scratch_bytes(a, b, levels, is_gram)
    if scratch > MAX_MEMORY_SHARE * torch.cuda.get_device_properties(a.device).total_memory:
        return (
            f"it would need {scratch / 2**30:.1f} GiB of scratch, "
            f"over {MAX_MEMORY_SHARE:.0%} of the GPU's memory"
        )
    return None


def _part_rows(a: Tensor, b: Tensor, levels: int) -> tuple[int, int]:
    """Return how many rows of A and of B to take at a time, so that the scratch fits."""
    a_rows, b_rows = len(a), len(b)
    while max(a_rows, b_rows) >= 2 * _MIN_PART_ROWS:
        if not _unsupported_reason(a[:a_rows], b[:b_rows], levels, is_gram=False):
            break
        if a_rows >= b_rows:
            a_rows = ceil_div(a_rows, 2)
        else:
            b_rows = ceil_div(b_rows, 2)
    return a_rows, b_rows


def gram_levels(a: Tensor, b: Tensor) -> int:
    """Return the levels for the block of a Gram matrix whose features are the rows of A and B."""
    is_large = len(a) >= _TWO_LEVEL_BLOCK_FEATURES and a.shape[1] >= _TWO_LEVEL_TOKENS
    return 2 if is_large and not _unsupported_reason(a, b, levels=2, is_gram=True) else 1


def _run_backend(a: Tensor, b: Tensor, out: Tensor, levels: int, gram: GramBlock | None) -> None:
    """Run the Triton backend where it can run, and otherwise the PyTorch reference."""
    if devices.triton_unsupported_reason(a.device):
        reference.multiply(a, b, out, levels, gram)
        return
    from sparsetrain.ops.strassen.backends import triton

    triton.multiply(a, b, out, levels, gram)


def strassen(a: Tensor, b: Tensor, out: Tensor, levels: int, gram: GramBlock | None = None) -> bool:
    """Compute A Bᵀ into `out` by Strassen's method.

    Args:
        a: [M, K].
        b: [N, K].
        out: [M, N], contiguous, or with `gram` a block of a contiguous fp32 matrix.
        levels: 1 or 2.
        gram: Given if `out` is a block of a Gram matrix. A and B must then have 16 bits.

    Returns:
        Whether it ran. If not, this warns, and the caller must run an ordinary GEMM. The blocks of
        a Gram matrix are then untouched.
    """
    a_rows, b_rows = (len(a), len(b)) if gram else _part_rows(a, b, levels)
    reason = _unsupported_reason(a[:a_rows], b[:b_rows], levels, gram is not None)
    if reason is None:
        try:
            with devices.device_guard(a.device):
                for a_part, band in zip(a.split(a_rows), out.split(a_rows), strict=True):
                    for b_part, block in zip(b.split(b_rows), band.split(b_rows, 1), strict=True):
                        _run_backend(a_part, b_part, block, levels, gram)
            return True
        except torch.OutOfMemoryError:
            # For a Gram matrix, a backend allocates all that it needs before it writes.
            reason = "its scratch does not fit in the free memory"
    warnings.warn(
        f"An ordinary GEMM runs in place of Strassen's: {reason}.", FallbackWarning, stacklevel=2
    )
    return False
