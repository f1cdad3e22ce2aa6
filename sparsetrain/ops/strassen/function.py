"""The entry point of Strassen's GEMM, which chooses a backend and bounds the scratch memory."""

import warnings

import torch
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.ops.strassen.algorithm import OperandScales, operand_sum_dtype
from sparsetrain.ops.strassen.backends import reference

_MAX_MEMORY_SHARE = 0.25


def _scratch_bytes(a: Tensor, b: Tensor | None, levels: int) -> int:
    """Estimate the scratch: two sub-GEMMs' operands, one product, and C in at least 32 bits."""
    right = a if b is None else b
    itemsize = operand_sum_dtype(a.dtype).itemsize
    operand_bytes = 2 * (a.numel() + right.numel()) * itemsize / 4**levels
    # A Aᵀ needs only one triangle of C, and is always fused, so its products are never stored.
    share_of_c = 0.5 if b is None else 1 + 4**-levels
    return int(operand_bytes + len(a) * len(right) * max(itemsize, 4) * share_of_c)


def _unsupported_reason(a: Tensor, b: Tensor | None, levels: int) -> str | None:
    """Return why no backend should run, or None if one can. A CPU always has the reference."""
    if a.device.type == "cpu":
        return None
    if reason := devices.triton_unsupported_reason(a.device):
        return reason
    scratch = _scratch_bytes(a, b, levels)
    if scratch > _MAX_MEMORY_SHARE * torch.cuda.get_device_properties(a.device).total_memory:
        return (
            f"it would need {scratch / 2**30:.1f} GiB of scratch, "
            f"over {_MAX_MEMORY_SHARE:.0%} of the GPU's memory"
        )
    return None


def _run_backend(a: Tensor, b: Tensor | None, out: Tensor, levels: int, add: bool) -> OperandScales:
    """Run the Triton backend where it can run, and otherwise the PyTorch reference."""
    if devices.triton_unsupported_reason(a.device):
        return reference.multiply(a, b, out, levels, add)
    from sparsetrain.ops.strassen.backends import triton  # Triton is installed only on Linux

    return triton.multiply(a, b, out, levels, add)


def strassen(
    a: Tensor, b: Tensor | None, out: Tensor, levels: int, add: bool = False
) -> OperandScales | None:
    """Compute A Bᵀ into `out` by Strassen's method.

    Args:
        a: [M, K].
        b: [N, K], or None for A Aᵀ. That leaves out the columns of A that the result lists in
            `excluded_k`, and the caller must add their part.
        out: [M, N], contiguous.
        levels: 1 or 2.
        add: Whether to add to `out`.

    Returns:
        A's scales. If Strassen cannot run, this warns, leaves `out` untouched and returns None,
        and the caller must run an ordinary GEMM.
    """
    reason = _unsupported_reason(a, b, levels)
    if reason is None:
        try:
            with devices.device_guard(a.device):
                return _run_backend(a, b, out, levels, add)
        except torch.OutOfMemoryError:
            # A backend allocates all that it needs before it writes, so `out` is untouched.
            reason = "its scratch does not fit in the free memory"
    warnings.warn(
        f"An ordinary GEMM runs in place of Strassen's: {reason}.", FallbackWarning, stacklevel=2
    )
    return None
