"""Run Strassen by kernels or in plain torch, within a bound on its scratch memory."""

import importlib
import warnings

import torch
from torch import Tensor

from sparsetrain.common import devices
from sparsetrain.common.errors import FallbackWarning
from sparsetrain.ops.strassen.balance import Scales, sum_dtype

_MEMORY_SHARE = 0.25


def scratch_bytes(a: Tensor, b: Tensor | None, levels: int) -> int:
    """The operand sums of two products, one product, and C in at least 32 bits."""
    other, size = a if b is None else b, sum_dtype(a.dtype).itemsize
    results = len(a) * len(other) * max(size, 4) * (0.5 if b is None else 1 + 4**-levels)
    return int(2 * (a.numel() + other.numel()) * size / 4**levels + results)


def strassen(
    a: Tensor, b: Tensor | None, out: Tensor, levels: int, add: bool = False
) -> Scales | None:
    """Write or add A Bᵀ, or A Aᵀ without `b`, to `out`, and return A's scales.

    If it cannot, it warns, leaves `out` untouched and returns None.
    """
    obstacle, needed = devices.triton_unsupported_reason(a.device), scratch_bytes(a, b, levels)
    if (
        a.is_cuda
        and not obstacle
        and needed > _MEMORY_SHARE * torch.cuda.get_device_properties(a.device).total_memory
    ):
        obstacle = f"it would need {needed / 2**30:.1f} GiB of scratch, over {_MEMORY_SHARE:.0%} of the GPU"
    if not obstacle or a.device.type == "cpu":
        passes = importlib.import_module(
            f"{__package__}.{'torch_passes' if obstacle else 'triton_passes'}"
        )
        try:
            with devices.device_guard(a.device):
                return passes.multiply(
                    a, b, out, levels, add
                )  # which allocates all it needs before it writes
        except torch.OutOfMemoryError:
            obstacle = "its scratch does not fit in the free memory"
    warnings.warn(
        f"A plain product runs in place of Strassen's: {obstacle}.", FallbackWarning, stacklevel=2
    )
    return None
